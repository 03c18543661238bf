"""Wrappers of a single env that make it more like hardware. They go inside `wrap`."""

import contextlib
import contextvars
import math
import numbers
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from surefoot.core.env import (
    Env,
    InfoKey,
    Lifetime,
    Observation,
    State,
    physics_of,
    with_info,
    with_physics,
)
from surefoot.core.errors import SurefootError, require_count, suggest
from surefoot.core.terms import POLICY_KEY, is_sensed
from surefoot.core.trees import PyTree, is_float
from surefoot.faults.env_spec import AddedWrapper
from surefoot.upstream import envs
from surefoot.upstream.patching import assigned
from surefoot.wrappers.base import SingleEnvWrapper
from surefoot.wrappers.delayed_physics import first_twins, step_with_both
from surefoot.wrappers.episode import steps_per_action

Entries = dict[str, jax.Array]  # Of an observation, by key.
Keys = str | Iterable[str] | None
Steps = int | Sequence[int]
MAX_STEPS = 1000  # Of a delay or a history. Every env, and every stored start, holds that many.
_in_place_of_rng = contextvars.ContextVar[jax.Array | None]("in_place_of_rng", default=None)


def drawing_from(key: jax.Array | None) -> contextlib.AbstractContextManager[None]:
    """In a block, the wrappers draw from this key, while the env makes the start of its own."""
    return assigned(_in_place_of_rng, key)


class SimToReal(SingleEnvWrapper):
    """Keeps its memory in one `info` entry of the episode, so that a reset replaces it."""

    memory_name: ClassVar[str]
    draws_at_reset: ClassVar[bool] = True

    def __init__(self, env: Env, **arguments: object) -> None:
        """`arguments` build it again, and must be plain data."""
        super().__init__(env)
        # Around another of its kind, it needs a memory and random numbers of its own.
        kinds = (x.memory_name for x in envs.layers(env) if isinstance(x, SimToReal))
        depth = sum(kind == self.memory_name for kind in kinds)
        self._memory = self.memory_name + (f"_{depth}" if depth else "")
        holds_observations = isinstance(self, ObservationWrapper)
        self.declare_info(
            InfoKey(self._memory, Lifetime.EPISODE, holds_observations=holds_observations)
        )
        if type(self).__module__.startswith("surefoot."):  # A subclass may do anything.
            added = AddedWrapper(name=type(self).__name__, arguments=arguments)
            self.surefoot_spec = {"wrappers": [added]}

    def _own_key(self, rng: jax.Array) -> jax.Array:
        """A stream of its own, so that the env's starts are those that it makes unwrapped."""
        if (other := _in_place_of_rng.get()) is not None:
            rng = other
        return jax.random.fold_in(rng, zlib.crc32(self._memory.encode()) >> 1)

    def _start(self, rng: jax.Array) -> State:
        state = super().reset(rng)
        self._refuse_envs_own(state)
        return state

    def _remembering(self, state: State, **memory: PyTree) -> State:
        return with_info(state, **{self._memory: memory})


class ObservationWrapper(SimToReal):
    """Changes some entries of the observation. The env gets its own back, as some read them."""

    def __init__(self, env: Env, keys: Keys, **arguments: object) -> None:
        is_one = isinstance(keys, str) or not isinstance(keys, Iterable)
        self.keys = None if keys is None else tuple(cast(Iterable[str], [keys] if is_one else keys))
        if self.keys is not None and not (self.keys and all(isinstance(x, str) for x in self.keys)):
            raise SurefootError(f"keys must name entries of the observation; got {keys!r}.")
        super().__init__(env, **arguments, keys=self.keys and list(self.keys))

    def affects(self, key: str | None) -> bool:
        """Whether it changes this entry. None is a flat observation."""
        if key is None or self.keys is None:
            return key in (None, POLICY_KEY) or str(key).startswith("pixels/")
        return key in self.keys

    def _chosen(self, obs: Observation) -> Entries:
        entries = entries_of(obs)
        if not (names := self.keys or [key for key in entries if self.affects(key)]):
            raise SurefootError(
                f"{type(self).__name__} changes the entry {POLICY_KEY!r} by default, and the "
                f"observation has {', '.join(entries)}. Name the policy's own as `keys`."
            )
        return {name: self._entry(obs, name) for name in names}

    def _columns(self, obs: Observation, key: str, names: Sequence[str]) -> np.ndarray:
        """Marks the values of this entry that are of these terms, or with none of any sensor."""
        size = self._entry(obs, key).shape[-1]
        terms = envs.description_of(self.env).observation_terms.get(key, ())
        is_wanted = [x.name in names if names else is_sensed(x) for x in terms]
        marks = np.repeat(is_wanted, [x.size for x in terms]) if terms else np.ones(1, bool)
        if size % len(marks):
            raise SurefootError(
                f"observation_terms has {len(marks)} values for {key!r}, which has {size}. List "
                "every term, also in a wrapper that adds one."
            )
        return np.tile(marks, size // len(marks))  # A history repeats them.

    def _is_term(self, name: str) -> bool:
        """Whether it names a term of the policy's entry. An entry of that name comes first."""
        terms = envs.description_of(self.env).observation_terms
        return name not in terms and any(x.name == name for x in terms.get(POLICY_KEY, ()))

    def _entry(self, obs: Observation, name: str) -> jax.Array:
        if name not in (entries := entries_of(obs)):
            terms = envs.description_of(self.env).observation_terms.get(POLICY_KEY, ())
            raise SurefootError(
                f"{type(self).__name__} cannot change {name!r}: the observation has "
                f"{', '.join(entries)}. {suggest(name, [*entries, *(x.name for x in terms)])}"
            )
        if not isinstance(entries[name], jax.Array) or not entries[name].ndim:
            raise SurefootError(f"{type(self).__name__} needs {name!r} to be an array with axes.")
        return entries[name]


def entries_of(obs: Observation) -> Entries:
    return dict(obs) if isinstance(obs, Mapping) else {POLICY_KEY: obs}


def showing(state: State, entries: Entries) -> State:
    if isinstance(state.obs, Mapping):
        return state.replace(obs={**state.obs, **entries})
    return state.replace(obs=entries[POLICY_KEY])


def filled_queue(value: jax.Array, length: int) -> jax.Array:
    return jnp.repeat(value[None], length, axis=0)


def enqueued(queue: jax.Array, value: jax.Array) -> jax.Array:
    """The oldest comes first, and drops out."""
    return jnp.concatenate([queue[1:], value[None]], dtype=queue.dtype)


def steps_range(name: str, steps: Steps, least: int = 0, most: int = MAX_STEPS) -> tuple[int, int]:
    low, high = _ends(name, steps)
    for end in (low, high):
        require_count(name, end, least)
    _require_order(name, low, high)
    if high > most:
        raise SurefootError(f"{name} must be at most {most:,} steps, the limit; got {high:,}.")
    return int(low), int(high)


def sizes_range(name: str, size: float | Sequence[float]) -> tuple[float, float]:
    low, high = (require_size(name, end) for end in _ends(name, size))
    _require_order(name, low, high)
    return low, high


def require_size(name: str, value: object) -> float:
    if type(value) is bool or not (
        isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
    ):
        raise SurefootError(f"{name} must be a finite number, 0 or more; got {value!r}.")
    return float(value)


def plain(value: PyTree) -> PyTree:
    return value.tolist() if isinstance(value, np.ndarray | jax.Array) else value


def drawn_steps(key: jax.Array, steps: tuple[int, int]) -> jax.Array:
    return jax.random.randint(key, (), steps[0], steps[1] + 1, jnp.int32)


def _ends(name: str, value: float | Sequence[float]) -> tuple[float, float]:
    value = plain(value)
    ends = cast(Sequence[float], value if isinstance(value, list | tuple) else [value])
    if len(ends) not in (1, 2):
        raise SurefootError(f"{name} is one number, or the least and the most; got {value!r}.")
    return ends[0], ends[-1]


def _require_order(name: str, low: float, high: float) -> None:
    if low > high:
        raise SurefootError(f"{name} is the least and then the most; got {low} and {high}.")


class ActionDelay(SimToReal):
    """Hands the physics each action some steps late, and zeros until the first arrives.

    The env's observation, reward and `info` have the action as it was chosen, as a robot's would.

    Args:
        env: a single env.
        steps: the delay, or `(least, most)` to draw one for each episode, both ends included.
    """

    memory_name = "delayed_actions"

    def __init__(self, env: Env, steps: Steps) -> None:
        self.steps = steps_range("The action delay", steps)
        super().__init__(env, steps=list(self.steps))

    def reset(self, rng: jax.Array) -> State:
        state = self._start(rng)
        queue = jnp.zeros((self.steps[1], self.action_size), state.reward.dtype)
        delay = drawn_steps(self._own_key(rng), self.steps)
        return self._remembering(state, delay=delay, queue=queue, twins=first_twins(state))

    def step(self, state: State, action: jax.Array) -> State:
        delay, queue, twins = (state.info[self._memory][x] for x in ("delay", "queue", "twins"))
        sent = jnp.concatenate([queue, action[None]])
        late = sent[len(queue) - delay]
        state, twins = step_with_both(
            super().step, state, twins, sent[-1], late, envs.impl_of(self)
        )
        return self._remembering(
            state, delay=delay, queue=sent[1:].astype(queue.dtype), twins=twins
        )

    def with_delay(self, state: State, steps: np.ndarray) -> State:
        """In place of the one that each episode drew. It must be at most the most."""
        return self._remembering(state, **state.info[self._memory] | {"delay": jnp.int32(steps)})


class ObservationDelay(ObservationWrapper):
    """Shows each observation some steps late, and the episode's first until the next arrives.

    If the env declares its observation terms, only the sensors are late.

    Args:
        env: a single env.
        steps: the delay, or `(least, most)` to draw one for each episode, both ends included.
        keys: the entries of a dict observation to delay, "state" and "pixels/*" by default, or
            terms of "state".
    """

    memory_name = "delayed_observations"

    def __init__(self, env: Env, steps: Steps, keys: Keys = None) -> None:
        self.steps = steps_range("The observation delay", steps)
        super().__init__(env, keys, steps=list(self.steps))
        named = self.keys or ()
        self._terms = [] if POLICY_KEY in named else [x for x in named if self._is_term(x)]
        self.keys = tuple(POLICY_KEY if self._is_term(x) else x for x in named) or None

    def reset(self, rng: jax.Array) -> State:
        state = self._start(rng)
        queues = jax.tree.map(lambda x: filled_queue(x, self.steps[1] + 1), self._chosen(state.obs))
        return self._delayed(state, drawn_steps(self._own_key(rng), self.steps), queues)

    def step(self, state: State, action: jax.Array) -> State:
        delay, queues = (state.info[self._memory][name] for name in ("delay", "queues"))
        state = super().step(showing(state, {key: x[-1] for key, x in queues.items()}), action)
        return self._delayed(state, delay, jax.tree.map(enqueued, queues, self._chosen(state.obs)))

    def _delayed(self, state: State, delay: jax.Array, queues: Entries) -> State:
        late = {}
        for key, queue in queues.items():
            is_late = self._columns(state.obs, key, self._terms if key == POLICY_KEY else ())
            late[key] = jnp.where(is_late, queue[self.steps[1] - delay], queue[-1])
        return self._remembering(showing(state, late), delay=delay, queues=queues)


Size = int | tuple[int, ...]


class ObservationHistory(ObservationWrapper):
    """Joins the latest observations along their last axis, the oldest first.

    An episode begins with copies of its first observation. There is one for each action, also
    where an action lasts several steps.

    Args:
        env: a single env.
        length: how many, the newest included.
        keys: the entries of a dict observation to stack: "state" and "pixels/*" by default.
    """

    memory_name = "past_observations"
    draws_at_reset = False

    def __init__(self, env: Env, length: int, keys: Keys = None) -> None:
        require_count("The observation history", length)
        self.length, _ = steps_range("The observation history", length)
        super().__init__(env, keys, length=self.length)

    @property
    def observation_size(self) -> Size | Mapping[str, Size]:
        sizes = self.env.observation_size  # type: ignore[attr-defined]
        if not isinstance(sizes, Mapping):
            return self._longer(sizes)
        return {key: self._longer(x) if self.affects(key) else x for key, x in sizes.items()}

    def reset(self, rng: jax.Array) -> State:
        state = self._start(rng)
        first = self._chosen(state.obs)
        queues = jax.tree.map(lambda x: filled_queue(x, self.length), first)
        if (period := steps_per_action.value) == 1:
            return self._stacked(state, queues)
        return self._stacked(state, queues, phase=jnp.int32(0), period=jnp.int32(period))

    def step(self, state: State, action: jax.Array) -> State:
        memory = state.info[self._memory]
        queues = memory["queues"]
        state = super().step(showing(state, {key: x[-1] for key, x in queues.items()}), action)
        newest = self._chosen(state.obs)
        if "phase" not in memory:
            return self._stacked(state, jax.tree.map(enqueued, queues, newest))
        phase, period = memory["phase"], memory["period"]

        def updated(queue: jax.Array, value: jax.Array) -> jax.Array:
            return jnp.where(phase == 0, enqueued(queue, value), queue.at[-1].set(value))

        queues = jax.tree.map(updated, queues, newest)
        return self._stacked(state, queues, phase=(phase + 1) % period, period=period)

    def _stacked(self, state: State, queues: Entries, **clock: jax.Array) -> State:
        joined = {
            key: jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1) for key, x in queues.items()
        }
        return self._remembering(showing(state, joined), queues=queues, **clock)

    def _longer(self, size: Size) -> Size:
        if isinstance(size, tuple | list):
            return (*size[:-1], size[-1] * self.length)
        return size * self.length


Level = float | Sequence[float]  # For all the chosen values, or for each.
Levels = Level | Mapping[str, Level]
WHOLE = "[:]"
_SELECTOR = re.compile(r"(?P<key>[^\[\]]*)(\[\s*(?P<start>-?\d+)?\s*(:\s*(?P<stop>-?\d+)?\s*)?\])?")


class ObservationNoise(ObservationWrapper):
    """Adds Gaussian noise at every step, and a bias that holds for the episode.

    Each level is a number, a list with one for each value, or a dict of those by key and slice:
    `{"state": 0.01, "state[3:6]": 0.2, "[0]": 0}`. Where two overlap, the narrower holds. If the
    env declares its observation terms, a key may name one of "state", and a number for a whole
    entry is only for its sensors.

    Args:
        env: a single env.
        noise: the standard deviation.
        bias: each value's is drawn evenly from plus or minus this.
        keys: the entries that a level without a key is for: "state" and "pixels/*" by default.
    """

    memory_name = "noisy_observations"

    def __init__(self, env: Env, noise: Levels = 0, bias: Levels = 0, keys: Keys = None) -> None:
        self.noise = checked_levels("The observation noise", noise)
        self.bias = checked_levels("The observation bias", bias)
        super().__init__(env, keys, noise=self.noise, bias=self.bias)

    def reset(self, rng: jax.Array) -> State:
        state = self._start(rng)
        key, for_bias = jax.random.split(self._own_key(rng))
        bias = {
            name: x * jax.random.uniform(jax.random.fold_in(for_bias, i), x.shape, x.dtype, -1, 1)
            for i, (name, x) in enumerate(self._spread(self.bias, state.obs).items())
        }
        return self._disturbed(state, key, bias)

    def step(self, state: State, action: jax.Array) -> State:
        memory = state.info[self._memory]
        state = super().step(showing(state, memory["clean"]) if memory["clean"] else state, action)
        return self._disturbed(state, memory["key"], memory["bias"])

    def _disturbed(self, state: State, key: jax.Array, bias: Entries) -> State:
        key, for_noise = jax.random.split(key)
        noise = {
            name: x * jax.random.normal(jax.random.fold_in(for_noise, i), x.shape, x.dtype)
            for i, (name, x) in enumerate(self._spread(self.noise, state.obs).items())
        }
        clean = {name: self._entry(state.obs, name) for name in noise | bias}
        seen = {name: x + noise.get(name, 0) + bias.get(name, 0) for name, x in clean.items()}
        state = showing(state, seen) if seen else state
        return self._remembering(state, key=key, bias=bias, clean=clean)

    def _spread(self, levels: Mapping[str, Level], obs: Observation) -> Entries:
        """The level of every value, for each entry that has any."""
        parts = []
        for selector, level in levels.items():
            key = _parsed(selector)["key"]
            key, terms = (POLICY_KEY, [key]) if self._is_term(key) else (key, [])
            for name, entry in ({key: self._entry(obs, key)} if key else self._chosen(obs)).items():
                if not is_float(entry):
                    raise SurefootError(f"Noise needs floats, and {name!r} is {entry.dtype}.")
                indices = np.arange(entry.shape[-1])
                if terms or (selector in (key, WHOLE, key + WHOLE) and isinstance(level, float)):
                    indices = indices[self._columns(obs, name, terms)]
                indices = indices[_indices(selector, len(indices), level)]
                parts.append((-len(indices), bool(key), selector, name, indices, level))
        rows: dict[str, np.ndarray] = {}
        for *_, name, indices, level in sorted(parts, key=lambda part: part[:4]):
            rows.setdefault(name, np.zeros(self._entry(obs, name).shape[-1]))[indices] = level
        return {name: jnp.full_like(self._entry(obs, name), rows[name]) for name in sorted(rows)}


def checked_levels(name: str, levels: Levels) -> dict[str, Level]:
    """By selector, as plain data."""
    if not isinstance(levels, Mapping):
        checked = checked_levels(name, {WHOLE: levels})
        return {} if checked[WHOLE] == 0 else checked
    checked = {}
    for selector, level in levels.items():
        _parsed(selector)
        if isinstance(level := plain(level), list | tuple):
            checked[selector] = [require_size(name, x) for x in level]
        else:
            checked[selector] = require_size(name, level)
    return checked


def _parsed(selector: str) -> re.Match[str]:
    if not (found := isinstance(selector, str) and _SELECTOR.fullmatch(selector)) or (
        selector == "" or selector.endswith("[]")
    ):
        raise SurefootError(
            f'{selector!r} chooses no part of an observation. Write "state", "state[3:6]" or "[0]".'
        )
    return found


def _indices(selector: str, size: int, level: Level) -> list[int]:
    found = _parsed(selector)
    start, stop = (None if found[end] is None else int(found[end]) for end in ("start", "stop"))
    is_one = start is not None and ":" not in selector[found.end("key") :]
    indices = list(range(size))[start:stop][: 1 if is_one else None]
    if not indices or any(abs(end) > size for end in (start, stop) if end is not None):
        raise SurefootError(f"{selector!r} is not within the observation's {size} values.")
    if isinstance(level, list) and len(level) != len(indices):
        raise SurefootError(f"{selector!r} has {len(indices)} values, and {len(level)} levels.")
    return indices


INTERVAL = (100, 250)
LONGEST_INTERVAL = 2**24


class Pushes(SimToReal):
    """Now and then adds to a body's horizontal velocity, in a random direction.

    A jump in velocity needs no scaling by mass, and an env cannot overwrite it as it can a force.

    Args:
        env: a single env with a MuJoCo model.
        strength: in m/s, or `(least, most)` to draw one for each push. A body that cannot move
            horizontally is pushed along whatever joints it has, so this may be in rad/s.
        interval: the steps between pushes, or `(least, most)`. The first comes at a random step
            within one interval.
        body: its name. By default, the env's `base_body`, or else the first that has a joint,
            but for loose objects that come before the robot.
    """

    memory_name = "pending_push"

    def __init__(
        self,
        env: Env,
        strength: float | Sequence[float],
        interval: Steps = INTERVAL,
        body: str | None = None,
    ) -> None:
        self.strength = sizes_range("The push strength", strength)
        self.interval = steps_range("The push interval", interval, 1, LONGEST_INTERVAL)
        super().__init__(env, strength=list(self.strength), interval=list(self.interval), body=body)
        model = envs.mj_model_of(env)
        if model is None or not model.njnt:
            raise SurefootError("Pushes needs an env with an `mj_model` that has joints.")
        self._dofs = pushed_dofs(model, base_of(env, model) if body is None else _id(model, body))

    def reset(self, rng: jax.Array) -> State:
        state = self._start(rng)
        if not hasattr(physics_of(state), "qvel"):
            raise SurefootError("Pushes needs an env whose state holds an `mjx.Data`.")
        key, for_interval, for_phase = jax.random.split(self._own_key(rng), 3)
        interval = drawn_steps(for_interval, self.interval)
        steps_left = jax.random.randint(for_phase, (), 0, interval, jnp.int32)
        return self._remembering(state, key=key, steps_left=steps_left)

    def step(self, state: State, action: jax.Array) -> State:
        memory, data = state.info[self._memory], physics_of(state)
        key, for_direction, for_strength, for_interval = jax.random.split(memory["key"], 4)
        direction = jax.random.normal(for_direction, self._dofs.shape, data.qvel.dtype)
        direction /= jnp.maximum(jnp.linalg.norm(direction), 1e-12)
        strength = jax.random.uniform(for_strength, (), data.qvel.dtype, *self.strength)
        is_due = memory["steps_left"] == 0
        qvel = data.qvel.at[self._dofs].add(jnp.where(is_due, strength * direction, 0))
        steps = jnp.where(is_due, drawn_steps(for_interval, self.interval), memory["steps_left"])
        state = super().step(with_physics(state, data.replace(qvel=qvel)), action)
        return self._remembering(state, key=key, steps_left=steps - 1)


def _id(model: mujoco.MjModel, name: str) -> int:
    jointed = {model.body(i).name: int(i) for i in model.jnt_bodyid if model.body(i).name}
    if name not in jointed:
        raise SurefootError(
            f"There is no body {name!r} with a joint, to push. {suggest(str(name), jointed)}"
        )
    return jointed[name]


def base_of(env: Env, model: mujoco.MjModel) -> int:
    """The stated one, or else the first with a joint, of the first tree that has actuators."""
    on_joints = model.actuator_trntype == int(mujoco.mjtTrn.mjTRN_JOINT)
    trees = model.body_treeid[model.jnt_bodyid]
    is_driven = np.isin(trees, trees[model.actuator_trnid[on_joints, 0]])
    return envs.description_of(env).base_body or int(model.jnt_bodyid[is_driven.argmax()])


def pushed_dofs(model: mujoco.MjModel, body: int) -> np.ndarray:
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    horizontal = []
    for joint in np.flatnonzero(model.jnt_bodyid == body):
        kind, dof = mujoco.mjtJoint(model.jnt_type[joint]), model.jnt_dofadr[joint]
        if kind == mujoco.mjtJoint.mjJNT_FREE:
            horizontal += [dof, dof + 1]
        elif kind == mujoco.mjtJoint.mjJNT_SLIDE and abs(data.xaxis[joint, 2]) < 0.5:
            horizontal.append(dof)
    return np.array(horizontal) if horizontal else np.flatnonzero(model.dof_bodyid == body)


WRAPPERS = {
    cls.__name__: cls
    for cls in (ActionDelay, ObservationDelay, ObservationHistory, ObservationNoise, Pushes)
}
