"""Makes Warp's dropped contacts and constraints visible."""

import contextlib

import jax
import jax.numpy as jnp

from surefoot.core.env import Env, InfoKey, Lifetime, State, physics_of, with_info, with_physics
from surefoot.upstream import envs, warp
from surefoot.wrappers.base import Wrapper

OVERFLOW = InfoKey("overflow", Lifetime.STEP)


class ReportOverflow(Wrapper, builtin=True):
    """Sets `info["overflow"]` on the steps where Warp dropped contacts or constraints.

    The value is a mask of Warp's `OverflowType`, without the bits for solver iteration limits, and
    `metrics["overflow"]` counts such steps. Warp's own warnings, one per world and step, are turned
    off. On the JAX backend nothing can overflow: the entry is always 0, and there is no metric.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._is_nested = OVERFLOW in self._traits.info_keys
        self.declare_info(OVERFLOW)

    def reset(self, rng: jax.Array) -> State:
        with self._quietly():
            state = super().reset(rng)
        self._refuse_envs_own(state)
        if self._traits.uses_warp and not self._is_nested:
            self._refuse_envs_metrics(state, ["overflow"])
        return self._reported(state, jnp.zeros_like(state.done, jnp.int32))

    def step(self, state: State, action: jax.Array) -> State:
        with self._quietly():
            state = super().step(state, action)
        data = physics_of(state)
        if self._is_nested or not warp.is_warp_data(data):  # The inner one has cleared the mask.
            return state
        # Cleared after the step, not before: what overflowed in reset counts for the first step.
        state = with_physics(state, warp.without_overflow(data))
        return self._reported(state, warp.overflow_of(data))

    def _quietly(self) -> contextlib.AbstractContextManager[None]:
        if not self._traits.uses_warp:
            return contextlib.nullcontext()
        return envs.using_model(self.env, warp.with_warnings(envs.model_of(self.env), 0))

    def _reported(self, state: State, overflow: jax.Array) -> State:
        if warp.is_warp_data(physics_of(state)):
            count = (overflow != 0).astype(state.reward.dtype)
            state = state.replace(metrics=state.metrics | {"overflow": count})
        return with_info(state, overflow=overflow)
