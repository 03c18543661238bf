"""Hooks on the MJX functions that envs call."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import mujoco
from mujoco import mjx

from surefoot.upstream.patching import TracePatch
from surefoot.upstream.private import private

PhysicsFn = Callable[..., mjx.Data]


def _through_hook(name: str) -> PhysicsFn:
    def replacement(original: PhysicsFn, *args: Any, **kwargs: Any) -> mjx.Data:
        return _hooks[name].setting(original, *args, **kwargs)

    return replacement


_hooks = {
    name: TracePatch((mjx, name, _through_hook(name))) for name in ("step", "forward", "make_data")
}


def _noting_model(original: PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
    _inside_step.setting(m)
    return original(m, d)


_inside_step = TracePatch(
    ("mujoco.mjx._src.forward", "forward", _noting_model),
    ("mujoco.mjx.warp.forward", "step", _noting_model),
    needed_for="checking that randomization reaches the physics",
)


def noting_models(note: Callable[[mjx.Model], None]) -> AbstractContextManager[None]:
    """In a block, shows `note` the model of each step, even of an `mjx.step` that was stored."""
    return _inside_step(note)


def around(name: str, hook: PhysicsFn) -> AbstractContextManager[None]:
    """In a block, sends calls of `mjx.step`, `forward` or `make_data` to `hook(original, ...)`."""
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


def default_contacts_per_world(model: mujoco.MjModel) -> int:
    """Warp's own guess, which `mjx.make_data` applies to a whole batch as if it were one world."""
    path = "mujoco.mjx.third_party.mujoco_warp._src.io:_default_nconmax"
    return int(private(path, "sizing Warp's contact buffer, unless naconmax is set")(model))
