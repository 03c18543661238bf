"""Hooks on the MJX functions that envs call."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import jax
import mujoco
from mujoco import mjx

from surefoot.upstream.patching import TracePatch, private

PhysicsFn = Callable[..., mjx.Data]


class Engine(Hashable, Protocol):
    """Physics in the place of MJX's. Its methods get MJX's own function first."""

    def make_data(self, make: PhysicsFn, m: mjx.Model, *args: object, **kw: object) -> mjx.Data: ...

    def forward(self, physics: PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data: ...

    def step(self, physics: PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data: ...

    def steps(self, m: mjx.Model, d: mjx.Data, count: int) -> mjx.Data | None:
        """Several steps in one call, or None if they must be taken one by one."""


def _through_hook(name: str) -> PhysicsFn:
    def replacement(original: PhysicsFn, *args: Any, **kwargs: Any) -> mjx.Data:
        if name in _OF_AN_ENGINE and (physics := engine()) is not None:
            original = functools.partial(getattr(physics, name), original)
        return _hooks[name].setting(original, *args, **kwargs)

    return replacement


_OF_AN_ENGINE = ("step", "forward", "make_data")
_hooks = {
    name: TracePatch((mjx, name, _through_hook(name))) for name in (*_OF_AN_ENGINE, "put_model")
}
# Beneath `mjx.make_data`, so they also see a call of one that was imported by name. On Warp, the
# arguments are the model, the device, naconmax, naccdmax, njmax and nvmax.
_hooks |= {
    f"make_{impl}_data": TracePatch(
        ("mujoco.mjx._src.io", f"_make_data_{impl}", _through_hook(f"make_{impl}_data")),
        needed_for="sizing an env's data",
    )
    for impl in ("jax", "warp")
}


def _unchanged(physics: PhysicsFn, *args: Any, **kwargs: Any) -> mjx.Data:
    return physics(*args, **kwargs)


def _fused(
    original: PhysicsFn, model: mjx.Model, data: mjx.Data, action: jax.Array, n_substeps: int = 1
) -> mjx.Data:
    """Playground's loop over substeps. A hook on `mjx.step` must still see each of them."""
    if _hooks["step"].setting is _unchanged and n_substeps > 0:
        stepped = _engine.setting.steps(model, data.replace(ctrl=action), int(n_substeps))
        if stepped is not None:
            return stepped
    return original(model, data, action, n_substeps)


_engine = TracePatch(
    ("mujoco_playground._src.mjx_env", "step", _fused),
    ("mujoco_playground", "step", _fused),
    needed_for='impl="c"',
)


@contextmanager
def taken_over_by(physics: Engine) -> Iterator[None]:
    """In a block, `physics` does the work of MJX's functions, beneath all hooks on them."""
    step, forward, make_data = (_hooks[x](_hooks[x].setting or _unchanged) for x in _OF_AN_ENGINE)
    with _engine(physics), step, forward, make_data:
        yield


def engine() -> Engine | None:
    return _engine.setting


def _noting_model(original: PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
    if d.qpos.ndim == 1:  # Under `vmap`, Warp's step later calls itself again, on the batch.
        _inside_step.setting(m)
    return original(m, d)


_inside_step = TracePatch(
    ("mujoco.mjx._src.forward", "forward", _noting_model),
    ("mujoco.mjx.warp.forward", "step", _noting_model),
    needed_for="checking that randomization reaches the physics",
)


def noting_models(
    note: Callable[[mjx.Model], None], alone: bool = False
) -> AbstractContextManager[None]:
    """In a block, shows `note` the model of each step, even of an `mjx.step` that was stored."""
    outer = _inside_step.setting
    return _inside_step(_Both(note, outer) if outer and not alone else note)


class _Both(NamedTuple):
    first: Callable[[mjx.Model], None]
    second: Callable[[mjx.Model], None]

    def __call__(self, model: mjx.Model) -> None:
        self.first(model)
        self.second(model)


def note_model(model: mjx.Model) -> None:
    """For an engine's step, which MJX does not see."""
    if _inside_step.setting:
        _inside_step.setting(model)


def around(name: str, hook: PhysicsFn) -> AbstractContextManager[None]:
    """In a block, sends calls of that function of `mjx` to `hook(original, ...)`."""
    outer = _hooks[name].setting
    return _hooks[name](hook if outer is None else _Chained(hook, outer))


class _Chained(NamedTuple):
    """Unlike a closure, it equals the last one made of the same hooks, so JAX reuses its traces."""

    hook: PhysicsFn
    outer: PhysicsFn

    def __call__(self, original: PhysicsFn, *args: Any, **kwargs: Any) -> mjx.Data:
        return self.hook(functools.partial(self.outer, original), *args, **kwargs)


def integrator_named(name: str) -> mjx.IntegratorType:
    return mjx.IntegratorType[name.upper()]


def integrator_name(integrator: int) -> str:
    return mujoco.mjtIntegrator(int(integrator)).name.removeprefix("mjINT_").lower()


def default_contacts_per_world(model: mujoco.MjModel) -> int:
    """Warp's own guess, which `mjx.make_data` applies to a whole batch as if it were one world."""
    path = "mujoco.mjx.third_party.mujoco_warp._src.io:_default_nconmax"
    return int(private(path, "sizing Warp's contact buffer, unless naconmax is set")(model))
