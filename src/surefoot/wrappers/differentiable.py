"""Gradients that exist, and that one env cannot spoil for the rest."""

import functools
import math
import threading
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.env import Env, State
from surefoot.core.errors import SurefootError, SurefootWarning, require_positive
from surefoot.faults.detection import representable
from surefoot.physics.c_backend import NO_GRADIENTS
from surefoot.physics.implicit import implicit_gradients, require_differentiable
from surefoot.upstream import envs
from surefoot.upstream.cotangents import filter_cotangents
from surefoot.upstream.host_calls import call_when
from surefoot.wrappers.base import SingleEnvWrapper

# Summed over a million env steps, this can still be squared in float32, as Adam does.
_HUGE = 1e12


class Differentiable(SingleEnvWrapper, builtin=True):
    """Differentiates an unmodified env's physics implicitly, and isolates its gradient.

    In reverse mode, nothing passes through a step whose cotangent is not finite or is above 1e12.
    Under `vmap` that is decided env by env, so the other envs' gradients are exact.

    Args:
        env: a single env on the JAX backend.
        max_cotangent_norm: scale each env's cotangent down to this norm at every step. A huge one
            is then scaled and not dropped.
        remat: recompute each step in the backward pass, and store only the state between steps.
        on_dropped: called on the host with the number of envs dropped at a step. By default, the
            first drop gives a warning.

    Attributes:
        dropped_gradients: the env steps dropped so far. Call `jax.effects_barrier()` first.
    """

    def __init__(
        self,
        env: Env,
        *,
        max_cotangent_norm: float | None = None,
        remat: bool = False,
        on_dropped: Callable[[int], None] | None = None,
    ) -> None:
        super().__init__(env)
        if envs.c_physics_of(env):
            raise SurefootError(NO_GRADIENTS)
        require_differentiable(envs.model_of(env))
        if max_cotangent_norm is not None:
            require_positive("max_cotangent_norm", max_cotangent_norm)
        self._max_norm = max_cotangent_norm
        self._remats = remat
        self._on_dropped = on_dropped
        self._lock = threading.Lock()
        self.dropped_gradients = 0

    def reset(self, rng: jax.Array) -> State:
        with implicit_gradients():
            return super().reset(rng)

    def step(self, state: State, action: jax.Array) -> State:
        inner_step = super().step
        # The model is included for those who differentiate with respect to it.
        inputs = filter_cotangents((state, action, envs.model_of(self.env)), self._isolate)
        state, action, model = inputs

        def step(state: State, action: jax.Array) -> State:
            with implicit_gradients():
                if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(model)):
                    return inner_step(state, action)
                with envs.using_model(self.env, model):
                    return inner_step(state, action)

        return (jax.checkpoint(step) if self._remats else step)(state, action)

    def _isolate(self, cotangents: list[jax.Array], env_axes: int) -> list[jax.Array]:
        def per_env(x: jax.Array) -> jax.Array:
            return x.reshape(*x.shape[:env_axes], -1)

        def aligned(value: jax.Array, x: jax.Array) -> jax.Array:
            return value.reshape(value.shape + (1,) * (x.ndim - env_axes))

        limit = _HUGE if self._max_norm is None else math.inf
        within = ((jnp.abs(per_env(c)) <= representable(limit, c)).all(-1) for c in cotangents)
        usable = functools.reduce(jnp.logical_and, within)
        call_when(~usable.all(), self._count, (~usable).sum())
        cotangents = [jnp.where(aligned(usable, c), c, 0) for c in cotangents]
        if self._max_norm is None:
            return cotangents
        scale = _shrinkage(jnp.concatenate([per_env(c) for c in cotangents], -1), self._max_norm)
        return [c * aligned(scale, c).astype(c.dtype) for c in cotangents]

    def _count(self, dropped: np.ndarray) -> None:
        with self._lock:
            is_first = self.dropped_gradients == 0
            self.dropped_gradients += int(dropped)
        if self._on_dropped:
            self._on_dropped(int(dropped))
        elif is_first:
            warnings.warn(
                f"Dropped the gradient of {dropped} env(s) at one step, because it was not finite "
                f"or above {_HUGE:.0e}. `env.dropped_gradients` keeps the count. `surefoot check` "
                "finds a NaN's cause, and max_cotangent_norm tames growth over the horizon.",
                SurefootWarning,
                stacklevel=1,
            )


def _shrinkage(vectors: jax.Array, max_norm: float) -> jax.Array:
    """The factor that brings each vector within `max_norm`, without squaring huge values."""
    peak = jnp.maximum(jnp.abs(vectors).max(-1), jnp.finfo(vectors.dtype).tiny)
    relative_norm = jnp.linalg.norm(vectors / peak[..., None], axis=-1)
    return jnp.minimum(1, max_norm / peak / relative_norm)
