"""Runs many copies of an env, each with its own model if randomized."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from surefoot.errors import SurefootError, require_choice
from surefoot.upstream import envs
from surefoot.upstream.patching import replaced
from surefoot.wrappers.base import SingleEnvWrapper
from surefoot.wrappers.randomization import (
    Parameters,
    RandomizationFn,
    Randomizer,
    with_parameters,
)
from surefoot.wrappers.state import State, with_info, without

Randomize = Literal["once", "episode"]
MODEL = "randomized"  # The `info` entry that holds each env's own model parameters.


def curriculum_of(env: Any) -> Any:
    """Returns the layer that defines the `reset_from` hook, or None."""
    return next((layer for layer in envs.layers(env) if hasattr(type(layer), "reset_from")), None)


class Batch(SingleEnvWrapper):
    """Vectorizes an env over the leading axis of its keys, states and actions.

    Args:
        env: a single env. Its own wrappers keep running under randomization.
        randomization_fn: Brax's `model -> (batched model, in_axes)`. If its `rng` is left unbound,
            it is drawn from the reset keys.
        randomize: "once" gives each env one model for good; "episode" draws one at every reset.

    Attributes:
        fixed_keys: the `info` entries that belong to an env rather than to an episode.
        hook_keys: the `info` entries that the env's `reset_from` sets, once it has been traced.
    """

    batches = True

    def __init__(
        self,
        env: Any,
        randomization_fn: RandomizationFn | None = None,
        randomize: Randomize = "once",
    ) -> None:
        super().__init__(env)
        require_choice("randomize", randomize, get_args(Randomize))
        self._randomizer = None
        if randomization_fn is not None:
            model = envs.model_of(env)
            self._randomizer = Randomizer(randomization_fn, model, randomize == "episode")
        self.fixed_keys = (MODEL,) if self._randomizer and randomize == "once" else ()
        self.hook_keys: frozenset[str] = frozenset()
        self._carried: dict[str, Any] = {}

    def carrying(self, info: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Makes the resets in a block continue from these envs' fixed and kept `info` entries."""
        return replaced(self, "_carried", info)

    def reset(self, rng: jax.Array) -> State:
        if rng.ndim != (2 if jnp.issubdtype(rng.dtype, jnp.integer) else 1):
            raise SurefootError(
                f"A batched reset takes one key for each env; got shape {rng.shape}. "
                "Pass jax.random.split(key, num_envs)."
            )
        parameters = self._carried.get(MODEL)
        if parameters is None and self._randomizer:
            parameters = self._randomizer.draw(rng)
        state = jax.vmap(self._reset_one)(rng, parameters, without(self._carried, {MODEL}))
        return _with_model(state, parameters)

    def step(self, state: State, action: jax.Array) -> State:
        parameters = state.info[MODEL] if self._randomizer else None
        if parameters is not None:
            state = state.replace(info=without(state.info, {MODEL}))
        return _with_model(jax.vmap(self._step_one)(state, action, parameters), parameters)

    def _reset_one(self, rng: jax.Array, parameters: Parameters | None, kept: Any) -> State:
        with self._using(parameters), self._continuing(kept):
            return super().reset(rng)

    def _step_one(self, state: State, action: jax.Array, parameters: Parameters | None) -> State:
        with self._using(parameters):
            return super().step(state, action)

    def _using(self, parameters: Parameters | None) -> contextlib.AbstractContextManager[None]:
        if self._randomizer is None or parameters is None:
            return contextlib.nullcontext()
        return envs.using_model(self.env, with_parameters(self._randomizer.model, parameters))

    @contextlib.contextmanager
    def _continuing(self, kept: dict[str, Any]) -> Iterator[None]:
        """Routes the env's reset to its `reset_from` hook, beneath all its wrappers."""
        owner = curriculum_of(self.env) if kept else None
        if owner is None:
            yield
            return
        plain_reset = owner.reset

        def reset(rng: jax.Array) -> State:
            with replaced(owner, "reset", plain_reset):  # The hook may well call it.
                state = owner.reset_from(rng, dict(kept))
            self.hook_keys = frozenset(state.info)
            return state

        with replaced(owner, "reset", reset):
            yield


def _with_model(state: State, parameters: Parameters | None) -> State:
    return state if parameters is None else with_info(state, **{MODEL: parameters})
