"""Ways to have a start ready for every env that is done, from a pool of one start per env.

`take` returns the pool that is left, and the slot that each done env takes: None for its own.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from surefoot.core.trees import PyTree
from surefoot.physics.worlds import rows

# Resets the envs at the given indices (None for starts that suit any env), with a key for each.
Draw = Callable[[jax.Array, jax.Array | None], PyTree]
Slots = jax.Array | None


class Pool(NamedTuple):
    """Starts that were made ahead. Every leaf leads with the env axis, so it shards with them."""

    starts: PyTree
    keys: jax.Array  # The source of each slot's next start.
    used: jax.Array  # Whether the slot's start has been handed out.


class Cache:
    """Every env replays its first start."""

    def take(self, pool: Pool, done: jax.Array) -> tuple[Pool, Slots]:
        return pool, None


class Queue:
    """Done envs take the next unused starts; when too few are left, one batch refills them all."""

    def is_short(self, pool: Pool, done: jax.Array) -> jax.Array:
        return (pool.used.astype(jnp.int32) + done).sum() > len(done)

    def refill(self, pool: Pool, done: jax.Array, draw: Draw) -> Pool:
        keys, reset_keys = _split(pool.keys)
        return Pool(draw(reset_keys, None), keys, jnp.zeros_like(pool.used))

    def take(self, pool: Pool, done: jax.Array) -> tuple[Pool, Slots]:
        ends = pool.used.sum(dtype=jnp.int32) + jnp.cumsum(done, dtype=jnp.int32)
        return pool._replace(used=jnp.arange(len(done)) < ends[-1]), ends - 1


class PerEnv:
    """Every env gets starts made for it alone, in sub-batches.

    With `ahead`, a sub-batch is filled up with envs that are still running, so that few resets are
    wasted. Without it, only done envs are reset, for starts that depend on how the episode went.
    """

    def __init__(self, *, ahead: bool) -> None:
        self._ahead = ahead

    def is_short(self, pool: Pool, done: jax.Array) -> jax.Array:
        return (pool.used & done).any()

    def refill(self, pool: Pool, done: jax.Array, draw: Draw) -> Pool:
        size = len(done)
        width = min(size, max(4, size // (4 if self._ahead else 16)))
        urgency = pool.used.astype(jnp.int32) + (pool.used & done)
        index = jax.lax.top_k(urgency, width)[1]
        keys, reset_keys = _split(rows(pool.keys, index))
        made = Pool(draw(reset_keys, index), keys, jnp.zeros(width, bool))
        # Padding is dropped, so that an env's starts do not depend on when the others end.
        target = jnp.where(urgency[index] >= (1 if self._ahead else 2), index, size)
        return jax.tree.map(lambda old, new: old.at[target].set(new, mode="drop"), pool, made)

    def take(self, pool: Pool, done: jax.Array) -> tuple[Pool, Slots]:
        return pool._replace(used=pool.used | done), None


def _split(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    pairs = jax.vmap(jax.random.split)(keys)
    return pairs[:, 0], pairs[:, 1]
