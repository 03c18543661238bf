"""What the sim-to-real wrappers share: a memory that restarts with the episode, and ranges."""

import contextlib
import contextvars
import math
import numbers
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.env import Env, Observation, State
from surefoot.core.errors import SurefootError, require_count, suggest
from surefoot.core.info import InfoKey, Lifetime
from surefoot.core.recipe import AddedWrapper
from surefoot.core.state import with_info
from surefoot.core.trees import PyTree
from surefoot.upstream import envs
from surefoot.wrappers.base import SingleEnvWrapper

Entries = dict[str, jax.Array]  # Of an observation, by key.
Keys = str | Iterable[str] | None
Steps = int | Sequence[int]
MAX_STEPS = 1000  # Of a delay or a history. Every env, and every stored start, holds that many.
POLICY_KEY = "state"  # Brax's default. A flat observation goes by this name too.
_in_place_of_rng = contextvars.ContextVar[jax.Array | None]("in_place_of_rng", default=None)


@contextlib.contextmanager
def drawing_from(key: jax.Array | None) -> Iterator[None]:
    """In a block, the wrappers draw from this key, while the env makes the start of its own."""
    token = _in_place_of_rng.set(key)
    try:
        yield
    finally:
        _in_place_of_rng.reset(token)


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
            self.surefoot_recipe = {"wrappers": [added]}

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

    def _entry(self, obs: Observation, name: str) -> jax.Array:
        if name not in (entries := entries_of(obs)):
            raise SurefootError(
                f"{type(self).__name__} cannot change {name!r}: the observation has "
                f"{', '.join(entries)}. {suggest(name, entries)}"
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
