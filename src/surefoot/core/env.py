"""What Surefoot needs of an env and of its state. Playground's and Brax's both fit."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self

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
