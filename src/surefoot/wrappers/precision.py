"""Applies a precision policy to an env, and to nothing else."""

import contextlib

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from surefoot.core.env import Env, State
from surefoot.core.trees import cast_floats
from surefoot.physics.precision import (
    PrecisionPolicy,
    float64_data,
    matmul_precision,
    require_ready,
)
from surefoot.upstream import envs
from surefoot.wrappers.base import Wrapper


class Precision(Wrapper, builtin=True):
    """Sets the precision of the physics, and leaves the networks' alone.

    Args:
        env: any env.
        policy: "default" is the device's own, which is TF32 on Ampere and later GPUs. "float32"
            makes the env's matmuls true float32. "float64" needs JAX's x64 mode, and hands the
            learner float32 observations, rewards and metrics.
    """

    def __init__(self, env: Env, policy: PrecisionPolicy = "float32") -> None:
        super().__init__(env)
        require_ready(policy, envs.model_of(env))
        self._policy = policy

    def reset(self, rng: jax.Array) -> State:
        with matmul_precision(self._policy), self._widening():
            return self._with_signals_as(jnp.float32, super().reset(rng))

    def step(self, state: State, action: jax.Array) -> State:
        if self._policy == "float64":
            action = cast_floats(action, jnp.float64)
        with matmul_precision(self._policy), self._widening():
            state = super().step(self._with_signals_as(jnp.float64, state), action)
        return self._with_signals_as(jnp.float32, state)

    def _widening(self) -> contextlib.AbstractContextManager[None]:
        return float64_data() if self._policy == "float64" else contextlib.nullcontext()

    def _with_signals_as(self, dtype: DTypeLike, state: State) -> State:
        if self._policy != "float64":
            return state
        signals = {name: getattr(state, name) for name in ("obs", "reward", "done", "metrics")}
        return state.replace(**cast_floats(signals, dtype))
