"""Keeps what the learner sees finite and bounded."""

import jax
import jax.numpy as jnp

from surefoot.core.env import Env, State
from surefoot.core.trees import PyTree, is_float
from surefoot.faults.detection import Bounds, checked_bounds, representable
from surefoot.wrappers.base import Wrapper


class Sanitize(Wrapper, builtin=True):
    """`nan_to_num` with bounds, for observations, rewards and metrics.

    NaN becomes 0, and anything beyond `bounds` becomes the bound: the usual 3.4e38 would ruin an
    observation normalizer for good. Healthy values and their gradients pass unchanged.
    """

    def __init__(self, env: Env, bounds: Bounds | None = None) -> None:
        super().__init__(env)
        self._bounds = checked_bounds(bounds)

    def reset(self, rng: jax.Array) -> State:
        return self._sanitized(super().reset(rng))

    def step(self, state: State, action: jax.Array) -> State:
        return self._sanitized(super().step(state, action))

    def _sanitized(self, state: State) -> State:
        return state.replace(
            obs=_within(state.obs, self._bounds.obs),
            reward=_within(state.reward, self._bounds.reward),
            done=_within(state.done, self._bounds.state),
            metrics=_within(state.metrics, self._bounds.metrics),
        )


def _within(tree: PyTree, bound: float) -> PyTree:
    def limit(leaf: jax.Array) -> jax.Array:
        if not is_float(leaf):
            return leaf
        top = representable(bound, leaf)
        bounded = jnp.where(leaf > 0, top, jnp.where(leaf < 0, -top, jnp.zeros_like(leaf)))
        return jnp.where(jnp.abs(leaf) <= top, leaf, bounded)

    return jax.tree.map(limit, tree)
