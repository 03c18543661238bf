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
from surefoot.core.trees import T, from_storable, map_named, named_leaves, storable
from surefoot.diagnose import precisions, stages
from surefoot.faults.detection import GROWTH, USUAL_SPEED, speed_of
from surefoot.faults.recorder import replay_inputs
from surefoot.faults.records import FaultRecord
from surefoot.physics.randomization import Template
from surefoot.physics.worlds import filled_from, per_world
from surefoot.upstream import envs, stepping
from surefoot.wrappers import Fault, Precision, ReportOverflow, TerminateOnFault, TunePhysics
from surefoot.wrappers.in_c import on_backend

CALM, FAST = 20.0, 100.0  # A speed that ordinary motion reaches, and one that it seldom does.
ENV_FAULTS = Fault.OBS | Fault.REWARD | Fault.METRICS | Fault.INFO | Fault.DONE
_MAX_WORLDS = 64  # An overflow depends on the batch, so it is replayed in copies of the env.
_STEPS_BEFORE, _STEPS_AFTER = 200, 20
_DIP = 3  # An oscillation can hide its growth for this many steps.
_speed_of = jax.jit(speed_of)

Step = Callable[[State, jax.Array], State]


class Scenario(NamedTuple):
    state: State
    actions: Sequence[np.ndarray]


class Rollout(NamedTuple):
    """A scenario, run to its end or to its first fault."""

    fault: int  # A mask of `Fault`, in which an overflow counts too.
    speeds: list[float]  # At the start, and after each action.
    state: State  # The last.
    inputs: list[tuple[State, np.ndarray]]  # Of the env's last two steps.


class Starts(NamedTuple):
    recorded: State
    episode: State


class Outcome(NamedTuple):
    starts: Starts
    step: Rollout  # The recorded one.
    episode: Rollout  # From its start, with the known actions.
    onward: Rollout  # The recorded step and some more, with only the physics watched.
    substeps: list[stages.Substep]  # Of the recorded step, if they were observed.


class Replay:
    """One env, one record and one choice of settings. `physics` is for `TunePhysics`.

    Attributes:
        worlds: how many copies of the env are stepped together, or 0 for one without a batch.
        emulates_tf32: whether the fault's matmuls were TF32, which this machine lacks.
    """

    def __init__(
        self, env: Env, record: FaultRecord, precision: str | None = None, **physics: Any
    ) -> None:
        header, self._record = record.header, record
        self._precision = precision or record.precision
        self.emulates_tf32 = (
            self._precision == "default" and header.tf32 and not precisions.device_has_tf32()
        )
        self.worlds = 0
        if header.demand and header.overflow and envs.uses_warp(env):
            self.worlds = min(header.num_envs, _MAX_WORLDS)
            physics = {"naconmax": header.demand.naconmax, "njmax": header.demand.njmax} | physics
            physics["naconmax"] = math.ceil(physics["naconmax"] * self.worlds / header.num_envs)
        env = on_backend(env)
        self._env = TunePhysics(env, **physics) if physics else env
        self.key = self._tiled(record.arrays["info/start_key"])

    @contextlib.contextmanager
    def settings(self) -> Iterator[tuple[Env, Env]]:
        """Yields the env under the record's model and arithmetic, without its guard and with it."""
        env, record = self._env, self._record
        with contextlib.ExitStack() as stack:
            if record.randomized:
                model = envs.model_of(env)
                own = named_leaves(model, ".")
                fitted = {
                    name: jnp.asarray(value, own[name].dtype).reshape(own[name].shape)
                    for name, value in record.randomized.items()
                    if name in own
                }
                template = Template.of(env, model, record.randomized)
                stack.enter_context(template.given_to(env, fitted))
            stack.enter_context(precisions.arithmetic(env, self._precision, self.emulates_tf32))
            if engine := envs.c_physics_of(env):  # Also for the calls of `mjx.forward` here.
                stack.enter_context(stepping.taken_over_by(engine))
            plain = ReportOverflow(Precision(env, self._precision))  # type: ignore[arg-type]
            runaways = record.header.settings.get("runaways", True)
            guarded = TerminateOnFault(
                plain, record.bounds, end_on_overflow=bool(self.worlds), runaways=runaways
            )
            yield plain, guarded

    def run(self, starts: Starts | None = None, observe: bool = False) -> Outcome:
        """`starts` from another replay of the same backend and buffers saves compiling a reset."""
        action, model = self._record.action, envs.mj_model_of(self._env)
        substeps: list[stages.Substep] = []
        with self.settings() as (_, guarded), contextlib.ExitStack() as hooks:
            step = jax.jit(self._batched(guarded.step))
            begin = self._batched(functools.partial(self._starts, guarded))
            own = starts = starts or jax.jit(begin)(self.key)
            if self._precision == "float64":
                like = precisions.float64_like(
                    jax.eval_shape(self._batched(guarded.reset), self.key),
                    envs.traits_of(guarded),
                    lambda state: step.trace(state, self._tiled(action)),
                )
                own = Starts(*(precisions.recast(state, like) for state in starts))
            if observe and model is not None and not self.worlds:
                observer = stages.observer(model, substeps.append)
                hooks.enter_context(stepping.around("step", observer))
            same = self.roll_out(step, Scenario(own.recorded, [action]))
            jax.effects_barrier()
            observed = substeps.copy()
            episode = self.roll_out(step, Scenario(own.episode, self._episode_actions()))
            later = Scenario(_unwatched(own), [action] * (1 + _STEPS_AFTER))
            return Outcome(starts, same, episode, self.roll_out(step, later, ENV_FAULTS), observed)

    def roll_out(self, step: Step, scenario: Scenario, ignored: int = 0) -> Rollout:
        """Call it under `settings`. `ignored` is a mask of the faults that do not count."""
        state, fault = scenario.state, 0
        speeds = [float(_speed_of(state))]
        inputs: list[tuple[State, np.ndarray]] = []
        has_physics = isinstance(physics_of(state), mjx.Data) and not self.worlds
        for action in scenario.actions:
            for _ in range(self._record.action_repeat):
                inputs = [*inputs[-1:], (state, action)]
                state = step(state, self._tiled(action))
                fault = int(np.bitwise_or.reduce(np.ravel(state.info["fault"]))) & ~int(ignored)
                if is_over := bool(fault or (np.any(state.done) and not has_physics)):
                    break
                if np.any(state.done):  # A robot that falls sooner has not been fixed by that.
                    ignored = ENV_FAULTS
            speeds.append(float(_speed_of(state)))
            if is_over:
                break
        if has_physics and not fault and still_grows(speeds):
            fault = int(Fault.RUNAWAY)
        return Rollout(fault, speeds, state, inputs)

    def scenarios(self, starts: Starts) -> list[Scenario]:
        """Ways to run into the fault from before it grew, the truest first."""
        record, history = self._record, self._record.history
        last = Scenario(_unwatched(starts), [record.action])
        known = [*history.get("action", ()), record.action]
        data, speed = physics_of(last.state), float(_speed_of(last.state))

        def moved(**fields: ArrayLike) -> State:
            fields["qacc_warmstart"] = jnp.zeros_like(data.qacc_warmstart)
            return with_physics(last.state, data.replace(**jax.tree.map(jnp.asarray, fields)))

        found = [last] if speed <= CALM else []
        if 1 < len(known) <= record.age:
            first = {name: past[0] for name, past in history.items() if name != "action"}
            found.append(Scenario(moved(**first), known))
        found.append(Scenario(starts.episode, self._episode_actions()))
        if speed > CALM:
            found += [Scenario(moved(qvel=data.qvel / speed), last.actions), last]
        return [*found, Scenario(starts.recorded, last.actions)]

    def _tiled(self, value: np.ndarray) -> jax.Array:
        return jnp.asarray(np.stack([value] * self.worlds) if self.worlds else value)

    def _batched(self, fn: Callable[..., T]) -> Callable[..., T]:
        return jax.vmap(fn) if self.worlds else fn

    def _starts(self, guarded: Env, key: jax.Array) -> Starts:
        first = guarded.reset(key)
        if self._record.header.fault & Fault.RESET:
            return Starts(first, first)
        inputs = replay_inputs(first, envs.traits_of(guarded))
        inputs = filled_from(map_named(self._recorded, per_world(inputs)), inputs)
        physics = inputs["physics"]
        if isinstance(data := physics_of(first), mjx.Data):
            # Envs may read fields that the last step computed, and a record does not hold those.
            data = mjx.forward(envs.model_of(self._env), data.replace(**physics))
            physics = data.replace(**physics)
        state = first.replace(obs=inputs["obs"], reward=inputs["reward"], metrics=inputs["metrics"])
        return Starts(with_info(with_physics(state, physics), **inputs["info"]), first)

    def _recorded(self, name: str, leaf: jax.Array) -> jax.Array:
        value = self._record.arrays.get(name)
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
        record = self._record
        known = [x.astype(record.action.dtype) for x in record.history.get("action", ())]
        earlier = [[*known, record.action][0]] * (min(record.age, _STEPS_BEFORE) - len(known))
        return [*earlier, *known, *[record.action] * (1 + _STEPS_AFTER)]


def onset(speeds: Sequence[float]) -> int:
    """The index of the last speed before the growth that ends a series, or else its last step."""
    known = np.maximum(speeds if np.isfinite(speeds[-1]) else speeds[:-1], 1e-3)
    peaks = [known[max(i + 1 - _DIP, 0) : i + 1].max() for i in range(len(known))]
    start = len(peaks) - 1
    while True:
        least = 1.01 if peaks[start] > CALM else 1.2  # Ordinary motion speeds up too.
        gaps = range(1, min(_DIP, start) + 1)
        if not (gap := next((n for n in gaps if peaks[start - n] * least**n <= peaks[start]), 0)):
            return min(start, len(speeds) - 2)
        start -= gap


def still_grows(speeds: Sequence[float]) -> bool:
    """Whether a series ends in a geometric growth that is too slow for the guard to have seen."""
    if len(speeds) <= 20:
        return False
    first, middle, last = (max(speeds[: len(speeds) - back][-_DIP:]) for back in (20, 10, 0))
    # A steady acceleration at most doubles a speed twice running.
    return last > FAST and last > 2.5 * middle > 2.5**2 * first


def _unwatched(starts: Starts) -> State:
    """The recorded state, but its guard has seen no growth yet."""
    info = starts.episode.info
    fresh = {key.name: info[key.name] for key in (GROWTH, USUAL_SPEED) if key.name in info}
    return with_info(starts.recorded, **fresh)
