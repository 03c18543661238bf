"""Runs a recorded step again, as it was or under other settings."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from mujoco import mjx

from surefoot.core.env import Env, State, physics_of, with_info, with_physics
from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree, T, from_storable, map_named, named_leaves, storable
from surefoot.diagnose import c_mujoco, forces, onset, stages, variants
from surefoot.faults.detection import GROWTH, USUAL_SPEED
from surefoot.faults.recorder import replay_inputs
from surefoot.faults.records import FaultRecord
from surefoot.physics.randomization import Template
from surefoot.physics.worlds import filled_from, per_world
from surefoot.upstream import envs, stepping
from surefoot.upstream.envs import traits_of
from surefoot.upstream.mjx_fields import STATE_FIELDS
from surefoot.wrappers import (
    Bounds,
    Fault,
    Precision,
    ReportOverflow,
    TerminateOnFault,
    TunePhysics,
)
from surefoot.wrappers.in_c import on_backend

_MAX_WORLDS = 64  # An overflow depends on the batch, so it is replayed in copies of the env.
_MAX_LEAD_UP, _MARGIN = 200, 20  # Steps before the fault, and after it.
_OF_THE_ENV = Fault.OBS | Fault.REWARD | Fault.METRICS | Fault.INFO | Fault.DONE


class Scene(NamedTuple):
    state: State
    actions: Sequence[np.ndarray]


class Trace(NamedTuple):
    """A scene, run to its end or to its first fault."""

    fault: int  # A mask of `Fault`, in which an overflow counts too.
    sizes: list[float]  # Their `onset.size_of`, at the start and after each action.
    state: State  # The last.
    inputs: list[tuple[State, np.ndarray]]  # Of the env's last two steps.


class Outcome(NamedTuple):
    step: Trace  # The recorded one.
    episode: Trace  # From its start, with the known actions.
    onward: Trace  # The recorded step and some more, with only the physics watched.


Follower = Callable[[Scene, forces.Masks], Trace]


class Starts(NamedTuple):
    recorded: State
    episode: State


class Replay:
    """One env, one record and one choice of settings.

    Attributes:
        substeps: the calls of `mjx.step` in the recorded step, after `run(capture=True)`.
        worlds: how many copies of the env are stepped together, or 0 for one without a batch.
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
        self._capturing = False
        self.worlds = 0
        if header.demand and header.overflow and envs.uses_warp(env):
            self.worlds = min(header.num_envs, _MAX_WORLDS)
            physics = {"naconmax": header.demand.naconmax, "njmax": header.demand.njmax} | physics
            share = physics["naconmax"] * self.worlds / header.num_envs
            physics["naconmax"] = math.ceil(share)
        env = on_backend(env)
        self._env = TunePhysics(env, **physics) if physics else env

    def starts(self) -> Starts:
        with self.settings() as (_, guarded):
            return jax.jit(self._batched(lambda key: self._starts(guarded, key)))(self.key())

    def run(self, starts: Starts | None = None, capture: bool = False) -> Outcome:
        """`starts` from another replay of the same backend and buffers saves compiling a reset."""
        starts = starts or self.starts()
        with self.settings() as (_, guarded):
            capturing = capture and not self.worlds
            step = jax.jit(self._batched(guarded.step))
            action = self.record.action
            if self._precision == "float64":
                like = variants.float64_like(
                    jax.eval_shape(self._batched(guarded.reset), self.key()),
                    traits_of(guarded),
                    lambda state: step.trace(state, self._tiled(action)),
                )
                starts = Starts(*(variants.recast(state, like) for state in starts))
            with stepping.around("step", self._capture) if capturing else contextlib.nullcontext():
                episode = self._follow(step, Scene(starts.episode, self._episode_actions()))
                later = Scene(self._unwatched(starts), [action] * (1 + _MARGIN))
                onward = self._follow(step, later, ignored=_OF_THE_ENV)
                jax.effects_barrier()
                self._capturing = True
                same = self._follow(step, Scene(starts.recorded, [action]))
                jax.effects_barrier()
                self._capturing = False
        return Outcome(same, episode, onward)

    def scenes(self, starts: Starts) -> list[Scene]:
        """Ways to run into the fault from before it grew, the truest first."""
        record, history = self.record, self.record.history
        last = Scene(self._unwatched(starts), [record.action])
        episode = Scene(starts.episode, self._episode_actions())
        known = [*history.get("action", ()), record.action]
        data, speed = physics_of(last.state), onset.size_of(last.state)

        def moved(**fields: ArrayLike) -> State:
            fields["qacc_warmstart"] = jnp.zeros_like(data.qacc_warmstart)
            return with_physics(last.state, data.replace(**jax.tree.map(jnp.asarray, fields)))

        scenes = [last] if speed <= onset.CALM else []
        if 1 < len(known) <= record.age:
            first = {name: past[0] for name, past in history.items() if name != "action"}
            scenes.append(Scene(moved(**first), known))
        scenes.append(episode)
        if speed > onset.CALM:
            scenes += [Scene(moved(qvel=data.qvel / speed), last.actions), last]
        return [*scenes, Scene(starts.recorded, last.actions)]

    @contextlib.contextmanager
    def without_forces(self) -> Iterator[Follower]:
        """Yields a function that runs a scene without some forces, and watches its physics."""
        with self.settings() as (_, guarded):

            @jax.jit
            def step(masks: forces.Masks, state: State, action: jax.Array) -> State:
                with stepping.around("step", functools.partial(forces.step_without, masks)):
                    return guarded.step(state, action)

            def follow(scene: Scene, masks: forces.Masks) -> Trace:
                masked = functools.partial(step, jax.device_put(masks))
                return self._follow(masked, scene, ignored=_OF_THE_ENV)

            yield follow

    @contextlib.contextmanager
    def settings(self) -> Iterator[tuple[Env, Env]]:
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
                stack.enter_context(Template.of(env, model, parameters).given_to(env, fitted))
            stack.enter_context(variants.arithmetic(env, self._precision, self._emulates))
            if engine := envs.c_physics_of(env):  # Also for the calls of `mjx.forward` here.
                stack.enter_context(stepping.taken_over_by(engine))
            plain = ReportOverflow(Precision(env, self._precision))  # type: ignore[arg-type]
            runaways = self.record.header.settings.get("runaways", True)
            yield (
                plain,
                TerminateOnFault(
                    plain, self.bounds, end_on_overflow=bool(self.worlds), runaways=runaways
                ),
            )

    def key(self) -> jax.Array:
        return self._tiled(self.record.arrays["info/start_key"])

    def _tiled(self, value: np.ndarray) -> jax.Array:
        return jnp.asarray(np.stack([value] * self.worlds) if self.worlds else value)

    def _batched(self, fn: Callable[..., T]) -> Callable[..., T]:
        return jax.vmap(fn) if self.worlds else fn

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
        state = first.replace(obs=inputs["obs"], reward=inputs["reward"], metrics=inputs["metrics"])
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

    def _unwatched(self, starts: Starts) -> State:
        """The recorded state, but its guard has seen no growth yet."""
        info = starts.episode.info
        fresh = {key.name: info[key.name] for key in (GROWTH, USUAL_SPEED) if key.name in info}
        return with_info(starts.recorded, **fresh)

    def _episode_actions(self) -> list[np.ndarray]:
        """The history's actions where there is one, and otherwise the recorded action held."""
        record = self.record
        known = [x.astype(record.action.dtype) for x in record.history.get("action", ())]
        earlier = [[*known, record.action][0]] * (min(record.age, _MAX_LEAD_UP) - len(known))
        return [*earlier, *known, *[record.action] * (1 + _MARGIN)]

    def _follow(
        self, step: Callable[[State, jax.Array], State], scene: Scene, ignored: int = 0
    ) -> Trace:
        state, fault = scene.state, 0
        sizes = [onset.size_of(state)]
        inputs: list[tuple[State, np.ndarray]] = []
        has_physics = isinstance(physics_of(state), mjx.Data) and not self.worlds
        for action in scene.actions:
            for _ in range(self.record.action_repeat):
                inputs = [*inputs[-1:], (state, action)]
                state = step(state, self._tiled(action))
                fault = int(np.bitwise_or.reduce(np.ravel(state.info["fault"]))) & ~int(ignored)
                if is_over := bool(fault or (np.any(state.done) and not has_physics)):
                    break
                if np.any(state.done):  # A robot that falls sooner has not been cured by that.
                    ignored = _OF_THE_ENV
            sizes.append(onset.size_of(state))
            if is_over:
                break
        if has_physics and not fault and onset.goes_on(sizes):
            fault = int(Fault.RUNAWAY)
        return Trace(fault, sizes, state, inputs)

    def _capture(self, step: stepping.PhysicsFn, model: mjx.Model, data: mjx.Data) -> mjx.Data:
        def store(fields: PyTree) -> None:
            if self._capturing:
                self.substeps.append(stages.Substep(*jax.tree.map(np.asarray, fields)))

        options = c_mujoco.stepped_values(model)
        before = {name: getattr(data, name) for name in STATE_FIELDS}
        data = step(model, data)
        after = {} if stepping.engine() else stages.snapshot(data)  # See `c_mujoco.with_results`.
        jax.debug.callback(store, (options, before, after), ordered=True)
        return data


def emulates_tf32(record: FaultRecord) -> bool:
    """Whether the fault happened on TF32 hardware that this machine lacks."""
    return record.header.tf32 and not variants.device_has_tf32()
