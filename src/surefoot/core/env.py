"""What Surefoot needs of an env and of its state. Playground's and Brax's both fit."""

import dataclasses
import enum
from collections.abc import Callable, Container, Mapping
from typing import Any, Protocol, Self, TypeVar

import jax

from surefoot.core.trees import PyTree

Observation = jax.Array | Mapping[str, jax.Array]
Shapes = tuple[int, ...] | Mapping[str, tuple[int, ...]]  # Of one env's observation.
Info = dict[str, PyTree]
# Brax's `model -> (batched model, in_axes)`, which may also take `rng`.
RandomizationFn = Callable[..., tuple[PyTree, PyTree]]


class State(Protocol):
    """A frozen pytree. Its physics is `data` in Playground and `pipeline_state` in Brax."""

    @property
    def obs(self) -> Observation: ...

    @property
    def reward(self) -> jax.Array: ...

    @property
    def done(self) -> jax.Array: ...

    @property
    def metrics(self) -> dict[str, jax.Array]: ...

    @property
    def info(self) -> Info: ...

    def replace(self, **fields: Any) -> Self: ...


class Env(Protocol):
    """One env, or a batch of them with a leading axis on every key, state and action."""

    @property
    def action_size(self) -> int: ...

    def reset(self, rng: jax.Array) -> State: ...

    def step(self, state: State, action: jax.Array) -> State: ...


class Curriculum(Env, Protocol):
    """An env whose starts, after the first, continue from the `info` entries that it keeps."""

    def reset_from(self, rng: jax.Array, kept: Info) -> State: ...


class Lifetime(enum.Enum):
    """What an entry describes, which decides what a reset does to it."""

    STEP = "step"  # The step that ended. A reset leaves it, so that the learner sees that step.
    EPISODE = "episode"  # The running episode. A reset replaces it, like the env's own entries.
    ENV = "env"  # The env, across its episodes. A reset leaves it.


@dataclasses.dataclass(frozen=True)
class InfoKey:
    """One entry of `state.info`.

    Only an episode's entries are checked for NaN, rolled back after a fault and put in its record.

    Attributes:
        name: its key.
        lifetime: how long a value holds.
        restarts_at_zero: a step's entry that the next step reads, and so must find at 0 after a
            reset.
        identifies_start: it says how the episode's start was made. Fault records hold it whatever
            its lifetime, and it stays with a bad start when a healthy one replaces it.
        holds_observations: its floats are held to the bound of observations, and count as those.
    """

    name: str
    lifetime: Lifetime
    restarts_at_zero: bool = False
    identifies_start: bool = False
    holds_observations: bool = False


# The env's own, if it has one, for Brax's `bootstrap_on_timeout`.
TIME_OUT = InfoKey("time_out", Lifetime.STEP, restarts_at_zero=True)
# Brax's trainers give these their meaning, whether `Episode` or Brax's own wrapper sets them.
BRAX_KEYS = (
    InfoKey("steps", Lifetime.STEP, restarts_at_zero=True),
    InfoKey("truncation", Lifetime.STEP),
    InfoKey("episode_done", Lifetime.STEP),
    InfoKey("episode_metrics", Lifetime.STEP),
    TIME_OUT,
)


V = TypeVar("V")


def physics_of(state: State) -> PyTree:
    """Usually an `mjx.Data`, but an env may keep any pytree there."""
    return getattr(state, _physics_field(state))


def with_physics(state: State, physics: PyTree) -> State:
    return state.replace(**{_physics_field(state): physics})


def with_info(state: State, **entries: PyTree) -> State:
    return state.replace(info={**state.info, **entries})


def without_info(state: State, *keys: str) -> State:
    return state.replace(info=without(state.info, keys))


def without(mapping: Mapping[str, V], keys: Container[str]) -> dict[str, V]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _physics_field(state: State) -> str:
    return "data" if hasattr(state, "data") else "pipeline_state"
