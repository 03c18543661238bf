"""Runs a recorded step again, as it was or under other settings."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx

from surefoot.core.env import Env, State
from surefoot.core.errors import SurefootError
from surefoot.core.state import physics_of, with_info, with_physics
from surefoot.core.trees import PyTree, T, from_storable, map_named, named_leaves, storable
from surefoot.diagnose import c_mujoco, provenance, stages, variants
from surefoot.faults.detection import flag, watched
from surefoot.faults.recorder import INPUT_FIELDS, replay_inputs
from surefoot.faults.records import FaultRecord
from surefoot.physics.randomization import with_parameters
from surefoot.physics.worlds import filled_from, per_world
from surefoot.upstream import envs, stepping
from surefoot.upstream.traits import Traits, traits_of
from surefoot.wrappers import (
    Bounds,
    Fault,
    Precision,
    ReportOverflow,
    TerminateOnFault,
    TunePhysics,
)

_MAX_WORLDS = 64  # An overflow depends on the batch, so it is replayed in copies of the env.
_MAX_LEAD_UP, _MARGIN = 200, 20  # Steps before the fault, and after it.


class Outcome(NamedTuple):
    """Masks of `Fault`, in which an overflow counts too."""

    same_step: int
    whole_episode: int  # From the episode's start, with the known actions.


class Starts(NamedTuple):
    recorded: State
    episode: State


class Replay:
    """One env, one record and one choice of settings.

    Attributes:
        substeps: the calls of `mjx.step` in the recorded step, after `run(capture=True)`.
    """

    def __init__(
        self, env: Env, record: FaultRecord, precision: str | None = None, **physics: Any
    ) -> None:
        header = record.header
        self.record = record
        self.bounds = Bounds(**header.settings.get("bounds", {}))
        self.substeps: list[stages.Substep] = []
        self._precision = precision or header.settings.get("precision", "float32")
        self._emulates = self._precision == "default" and emulates_tf32(record)
        self._repeat = header.settings.get("action_repeat", 1)
        self._worlds = 0
        if header.demand and header.overflow and envs.uses_warp(env):
            self._worlds = min(header.num_envs, _MAX_WORLDS)
            physics = {"naconmax": header.demand.naconmax, "njmax": header.demand.njmax} | physics
            share = physics["naconmax"] * self._worlds / header.num_envs
            physics["naconmax"] = math.ceil(share)
        self._env = TunePhysics(env, **physics) if physics else env
        self._before_fault: State | None = None

    def starts(self) -> Starts:
        with self._settings() as (_, guarded):
            return jax.jit(self._batched(lambda key: self._starts(guarded, key)))(self._key())

    def run(self, starts: Starts | None = None, capture: bool = False) -> Outcome:
        """`starts` from another replay of the same backend and buffers saves compiling a reset."""
        starts = starts or self.starts()
        with self._settings() as (_, guarded):
            if self._precision == "float64":
                like = jax.eval_shape(self._batched(guarded.reset), self._key())
                starts = Starts(*(variants.recast(state, like) for state in starts))
            capturing = capture and not self._worlds
            with stepping.around("step", self._capture) if capturing else contextlib.nullcontext():
                step = jax.jit(self._batched(guarded.step))
                whole = self._rollout(step, starts.episode, self._episode_actions())
                jax.effects_barrier()
                self.substeps.clear()
                same = self._rollout(step, starts.recorded, [self.record.action])
                jax.effects_barrier()
        return Outcome(same, whole)

    def origin_in_env(self) -> tuple[str, provenance.Origin | None]:
        """After `run`: names the first bad entry of the state, and the code that made it."""
        at_reset = self.record.header.fault & Fault.RESET
        state, key = self._before_fault, self._key()
        if self._worlds:
            return "state", None
        with self._settings() as (plain, _):

            def entries(*args: PyTree) -> list[tuple[Fault, str, jax.Array]]:
                return _leaves(
                    plain.reset(*args) if at_reset else plain.step(*args), traits_of(plain)
                )

            args = (key,) if at_reset else (state, self.record.action)
            names: list[tuple[Fault, str]] = []

            def values(*args: PyTree) -> list[jax.Array]:
                found = entries(*args)
                names[:] = [entry[:2] for entry in found]
                return [entry[2] for entry in found]

            results = jax.jit(values)(*args)
            bad = [i for i, x in enumerate(results) if flag(names[i][0], x, self.bounds)]
            if not bad:
                return "state", None
            # Bad controls spoil everything after them, so they come first.
            index = min(bad, key=lambda i: names[i][0] != Fault.CTRL)
            source, name = names[index]
            is_finite = bool(np.isfinite(results[index]).all())
            with stepping.around("step", provenance.as_one_operation):
                return name, provenance.origin_of_value(
                    lambda *args: values(*args)[index],
                    *args,
                    bound=self.bounds.of(source) if is_finite else np.inf,
                )

    @contextlib.contextmanager
    def _settings(self) -> Iterator[tuple[Env, Env]]:
        """Yields the env without its guard, and with it."""
        env = self._env
        with contextlib.ExitStack() as stack:
            if parameters := self.record.group("info/randomized"):
                model = envs.model_of(env)
                own = named_leaves(model, ".")
                fitted = {
                    name: jnp.asarray(value, own[name].dtype).reshape(own[name].shape)
                    for name, value in parameters.items()
                    if name in own
                }
                stack.enter_context(envs.using_model(env, with_parameters(model, fitted)))
            stack.enter_context(variants.arithmetic(env, self._precision, self._emulates))
            plain = ReportOverflow(Precision(env, self._precision))  # type: ignore[arg-type]
            yield plain, TerminateOnFault(plain, self.bounds, end_on_overflow=bool(self._worlds))

    def _key(self) -> jax.Array:
        return self._tiled(self.record.arrays["info/start_key"])

    def _tiled(self, value: np.ndarray) -> jax.Array:
        return jnp.asarray(np.stack([value] * self._worlds) if self._worlds else value)

    def _batched(self, fn: Callable[..., T]) -> Callable[..., T]:
        return jax.vmap(fn) if self._worlds else fn

    def _starts(self, guarded: Env, key: jax.Array) -> Starts:
        first = guarded.reset(key)
        if self.record.header.fault & Fault.RESET:
            return Starts(first, first)
        inputs = replay_inputs(first, traits_of(guarded))
        inputs = filled_from(map_named(self._recorded, per_world(inputs)), inputs)
        physics = inputs["physics"]
        if isinstance(data := physics_of(first), mjx.Data):
            # Envs may read fields that the last step computed, and a record does not hold those.
            physics = mjx.forward(envs.model_of(self._env), data.replace(**physics)).replace(
                **physics
            )
        state = first.replace(obs=inputs["obs"], metrics=inputs["metrics"])
        return Starts(with_info(with_physics(state, physics), **inputs["info"]), first)

    def _recorded(self, name: str, leaf: jax.Array) -> jax.Array:
        value = self.record.arrays.get(name)
        if value is None:
            return leaf
        if value.shape != storable(leaf).shape:
            raise SurefootError(
                f"The record's {name} has shape {value.shape}, and this env's has {leaf.shape}. "
                "Explain it with the env that made it."
            )
        return from_storable(value, leaf)

    def _episode_actions(self) -> list[np.ndarray]:
        """The history's actions where there is one, and otherwise the recorded action held."""
        arrays = self.record.arrays
        count = int(arrays.get("steps", 0)) // self._repeat
        known = list(arrays.get("history/action", ()))[-count:] if count else []
        earlier = [(known or [arrays["action"]])[0]] * (min(count, _MAX_LEAD_UP) - len(known))
        return [*earlier, *known, *[arrays["action"]] * (1 + _MARGIN)]

    def _rollout(
        self, step: Callable[[State, jax.Array], State], state: State, actions: list[np.ndarray]
    ) -> int:
        for action in np.repeat(actions, self._repeat, axis=0):
            self._before_fault, state = state, step(state, self._tiled(action))
            if np.any(state.done):
                break
        return int(np.bitwise_or.reduce(np.ravel(state.info["fault"])))

    def _capture(self, step: stepping.PhysicsFn, model: mjx.Model, data: mjx.Data) -> mjx.Data:
        def store(fields: PyTree) -> None:
            self.substeps.append(stages.Substep(*jax.tree.map(np.asarray, fields)))

        options = {name: jnp.asarray(getattr(model.opt, name) + 0) for name in c_mujoco.OPTIONS}
        before = {name: getattr(data, name) for name in INPUT_FIELDS}
        data = step(model, data)
        jax.debug.callback(store, (options, before, stages.snapshot(data)), ordered=True)
        return data


def emulates_tf32(record: FaultRecord) -> bool:
    """Whether the fault happened on TF32 hardware that this machine lacks."""
    return record.header.tf32 and not variants.device_has_tf32()


def _leaves(state: State, traits: Traits) -> list[tuple[Fault, str, jax.Array]]:
    return [
        (source, name + jax.tree_util.keystr(path), leaf)
        for source, name, value in watched(state, traits)
        for path, leaf in jax.tree.leaves_with_path(value)
    ]
