"""Runs many copies of an env, each with its own model if randomized."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Literal, Self, get_args

import jax
import jax.numpy as jnp

from surefoot.core.env import (
    Env,
    Info,
    InfoKey,
    Lifetime,
    RandomizationFn,
    State,
    physics_of,
    with_info,
    with_physics,
    without,
    without_info,
)
from surefoot.core.errors import SurefootError, require_choice
from surefoot.core.trees import PyTree
from surefoot.physics import buffers
from surefoot.physics.randomization import Parameters, Randomizer
from surefoot.upstream import envs, trainers
from surefoot.upstream.envs import traits_of
from surefoot.upstream.patching import replaced
from surefoot.wrappers.base import SingleEnvWrapper
from surefoot.wrappers.sim_to_real import drawing_from

Randomize = Literal["once", "episode"]
MODEL = "randomized"  # The `info` entry that holds each env's own model parameters.


class Batch(SingleEnvWrapper, builtin=True):
    """Vectorizes an env over the leading axis of its keys, states and actions.

    On Warp, the contact buffer grows with the batch, unless its size was stated.

    Args:
        env: a single env. Its own wrappers keep running under randomization.
        randomization_fn: Brax's `model -> (batched model, in_axes)`. If its `rng` is left unbound,
            it is drawn from the reset keys.
        randomize: "once" gives each env one model for good; "episode" draws one at every reset.
        recompute: derive the constants that follow the randomized fields, as the compiler would.

    Attributes:
        fixed_keys: the `info` entries that belong to an env rather than to an episode.
    """

    batches = True

    def __init__(
        self,
        env: Env,
        randomization_fn: RandomizationFn | None = None,
        randomize: Randomize = "once",
        *,
        recompute: bool = True,
    ) -> None:
        super().__init__(env)
        require_choice("randomize", randomize, get_args(Randomize))
        self._randomizer = None
        if randomization_fn is not None:
            self._randomizer = Randomizer(randomization_fn, env, randomize == "episode", recompute)
        self.fixed_keys = (MODEL,) if self._randomizer and randomize == "once" else ()
        self.is_randomized = self._randomizer is not None
        self._carried: Info = {}
        self._disturbance_keys: jax.Array | None = None
        self._is_view, self._size = False, 0
        self._traced_reset: Callable[..., State] | None = None
        self._hook_keys: set[str] = set()  # Shared with the copies, which are what find them.
        self._curriculum = traits_of(env).curriculum
        if self._randomizer:
            lifetime = Lifetime.ENV if self.fixed_keys else Lifetime.EPISODE
            self.declare_info(InfoKey(MODEL, lifetime, identifies_start=True))

    @property
    def hook_keys(self) -> frozenset[str]:
        """The `info` entries that the env's `reset_from` sets, once it has been traced."""
        return frozenset(self._hook_keys)

    @property
    def shared_model(self) -> PyTree:
        """The env's, with any change that the randomizer makes for all envs."""
        return self._randomizer.template.model if self._randomizer else envs.model_of(self.env)

    def continuing_from(self, info: Info) -> Self:
        """A copy whose resets continue from these envs' fixed and kept `info` entries."""
        view = copy.copy(self)
        view._carried, view._is_view = info, True
        return view

    def disturbed_by(self, rng: jax.Array) -> Self:
        """A copy whose sim-to-real wrappers draw from these keys, and not from those of `reset`."""
        view = copy.copy(self)
        view._disturbance_keys = rng
        return view

    def carrying(self, info: Info) -> contextlib.AbstractContextManager[None]:
        """Like `continuing_from`, for this very object and the length of a block."""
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
        if not self._is_view:
            self._size = len(rng)
            # Later starts reuse this trace. Outside a trainer, the env may be changed before then.
            reset_one = functools.partial(self._reset_one)  # JAX knows an equal method again.
            self._traced_reset = (
                jax.jit(reset_one, inline=True) if trainers.trainer_at_work() else None
            )
        kept = without(self._carried, {MODEL})
        with buffers.sized_for(self.env, self._size or len(rng)):
            state = jax.vmap(self._traced_reset or self._reset_one)(
                rng, parameters, kept, self._disturbance_keys
            )
        self._refuse_envs_own(state)
        return _with_model(state, parameters)

    def step(self, state: State, action: jax.Array) -> State:
        parameters = state.info[MODEL] if self._randomizer else None
        if parameters is not None:
            state = without_info(state, MODEL)
        with buffers.sized_for(self.env, len(state.done)):  # An env may make data as it steps.
            state = jax.vmap(self._step_one)(state, action, parameters)
        return _with_model(state, parameters)

    def map_physics(self, fn: Callable[[PyTree, PyTree], PyTree], state: State) -> State:
        """Replaces each env's physics by `fn(its model, its physics)`."""

        def of_one(physics: PyTree, parameters: Parameters | None) -> PyTree:
            with self._using(parameters):
                return fn(envs.model_of(self.env), physics)

        parameters = state.info[MODEL] if self._randomizer else None
        return with_physics(state, jax.vmap(of_one)(physics_of(state), parameters))

    def _reset_one(
        self,
        rng: jax.Array,
        parameters: Parameters | None,
        kept: Info,
        disturbance_key: jax.Array | None,
    ) -> State:
        with self._using(parameters), self._continuing(kept), drawing_from(disturbance_key):
            return super().reset(rng)

    def _step_one(self, state: State, action: jax.Array, parameters: Parameters | None) -> State:
        check = self._randomizer.reaching_physics if self._randomizer else contextlib.nullcontext
        with self._using(parameters), check():
            return super().step(state, action)

    def _using(self, parameters: Parameters | None) -> contextlib.AbstractContextManager[None]:
        if self._randomizer is None or parameters is None:
            return contextlib.nullcontext()
        return self._randomizer.template.given_to(self.env, parameters)

    @contextlib.contextmanager
    def _continuing(self, kept: Info) -> Iterator[None]:
        """Routes the env's reset to its `reset_from` hook, beneath all its wrappers."""
        owner = self._curriculum if kept else None
        if owner is None:
            yield
            return
        plain_reset = owner.reset

        def reset(rng: jax.Array) -> State:
            with replaced(owner, "reset", plain_reset):  # The hook may well call it.
                state = owner.reset_from(rng, dict(kept))
            self._hook_keys.update(state.info)
            return state

        with replaced(owner, "reset", reset):
            yield


def _with_model(state: State, parameters: Parameters | None) -> State:
    return state if parameters is None else with_info(state, **{MODEL: parameters})
