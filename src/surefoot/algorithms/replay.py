"""A replay buffer that holds each observation once, and gives n-step transitions.

Each env has a ring of rows. A transition leads to the observation in the next row, so where an
episode or the data ends, one more row holds that observation alone.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from surefoot.core.env import Observation


class Steps(NamedTuple):
    """One step of each env, or a batch of several steps each. `discount` is for `next_obs`."""

    obs: Observation
    action: jax.Array
    reward: jax.Array
    discount: jax.Array  # For one step, 0 at a termination and otherwise 1.
    next_obs: Observation  # From before any reset.
    is_valid: jax.Array


class Replay(NamedTuple):
    """Every leaf leads with the env axis, and all but `newest` then with the ring's."""

    obs: Observation
    action: jax.Array
    reward: jax.Array
    discount: jax.Array
    is_valid: jax.Array  # The row holds a transition, and not an observation alone.
    newest: jax.Array  # The row with the last observation. It counts on past the ring's end.

    @classmethod
    def empty(cls, obs: Observation, action_size: int, rows: int) -> Self:
        """For a batch of envs with observations like `obs`."""
        envs = len(jax.tree.leaves(obs)[0])

        def zeros(*shape: int) -> jax.Array:
            return jnp.zeros((envs, rows, *shape), jnp.float32)

        return cls(
            obs=jax.tree.map(lambda x: zeros(*x.shape[1:]).astype(x.dtype), obs),
            action=zeros(action_size),
            reward=zeros(),
            discount=zeros(),
            is_valid=jnp.zeros((envs, rows), bool),
            newest=jnp.zeros(envs, jnp.int32),
        )

    def with_unroll(self, unroll: Steps) -> "Replay":
        """Adds the valid steps of an unroll, which has time first and then the envs."""
        return jax.lax.scan(lambda replay, step: (replay._with_step(step), None), self, unroll)[0]

    def _with_step(self, step: Steps) -> "Replay":
        count, rows = self.reward.shape
        envs = jnp.arange(count)

        def is_same(stored: jax.Array, new: jax.Array) -> jax.Array:
            return (stored[envs, self.newest % rows] == new).all(axis=-1)

        def put(stored: jax.Array, new: jax.Array | bool, row: jax.Array) -> jax.Array:
            return stored.at[envs, jnp.where(step.is_valid, row % rows, rows)].set(new, mode="drop")

        # False after a reset, a gap of invalid steps, or a resume with new envs.
        goes_on = jax.tree.reduce(jnp.logical_and, jax.tree.map(is_same, self.obs, step.obs))
        own = jnp.where(goes_on, self.newest, self.newest + 1)
        obs = jax.tree.map(lambda stored, new: put(stored, new, own), self.obs, step.obs)
        return Replay(
            obs=jax.tree.map(lambda stored, new: put(stored, new, own + 1), obs, step.next_obs),
            action=put(self.action, step.action, own),
            reward=put(self.reward, step.reward, own),
            discount=put(self.discount, step.discount, own),
            is_valid=put(put(self.is_valid, True, own), False, own + 1),
            newest=jnp.where(step.is_valid, own + 1, self.newest),
        )

    def sample(self, key: jax.Array, size: int, n_steps: int, discounting: float) -> Steps:
        """Uniformly. The few that land on an observation alone are not valid."""
        count, rows = self.reward.shape
        env_key, row_key = jax.random.split(key)
        envs = jax.random.randint(env_key, (size,), 0, count)
        first = jax.random.randint(row_key, (size,), 0, jnp.minimum(self.newest[envs], rows))
        return self.steps_from(envs, first, n_steps, discounting)

    def steps_from(
        self, envs: jax.Array, first: jax.Array, n_steps: int, discounting: float
    ) -> Steps:
        """Joins up to `n_steps` transitions: fewer where the episode or the data ends."""
        rows = self.reward.shape[1]
        ahead = (envs[:, None], (first[:, None] + jnp.arange(n_steps)) % rows)
        is_joined = jnp.cumprod(self.is_valid[ahead], axis=1) > 0
        discounts = jnp.where(is_joined, discounting * self.discount[ahead], 1)
        weights = jnp.cumulative_prod(discounts, axis=1, include_initial=True)
        last = (first + is_joined.sum(axis=1)) % rows
        return Steps(
            obs=jax.tree.map(lambda x: x[envs, first], self.obs),
            action=self.action[envs, first],
            reward=jnp.where(is_joined, weights[:, :-1] * self.reward[ahead], 0).sum(axis=1),
            discount=weights[:, -1],
            next_obs=jax.tree.map(lambda x: x[envs, last], self.obs),
            is_valid=is_joined[:, 0],
        )
