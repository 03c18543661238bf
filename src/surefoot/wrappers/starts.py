"""Three ways to have a start ready for every env that is done.

Each keeps a stock of one start per env, and answers with the slot that each done env takes. They
refill under `lax.while_loop`, because `lax.cond` becomes "always" under an outer `vmap`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from surefoot.physics.worlds import rows

# Resets the envs at the given indices (None for starts that suit any env), with a key for each.
Draw = Callable[[jax.Array, jax.Array | None], Any]


class Stock(NamedTuple):
    """Starts that were made ahead. Every leaf leads with the env axis, so it shards with them."""

    starts: Any
    keys: jax.Array  # The source of each slot's next start.
    used: jax.Array  # Whether the slot's start has been handed out.


def from_cache(stock: Stock, done: jax.Array, draw: Draw) -> tuple[Stock, jax.Array]:
    """Every env replays its first start."""
    del draw
    return stock, jnp.arange(len(done), dtype=jnp.int32)


def from_queue(stock: Stock, done: jax.Array, draw: Draw) -> tuple[Stock, jax.Array]:
    """Done envs take the next unused starts; when too few are left, one batch refills them all."""
    size = len(done)
    rank = jnp.cumsum(done, dtype=jnp.int32)
    wanted = rank[-1]

    def refill(stock: Stock) -> Stock:
        keys, reset_keys = _split(stock.keys)
        return Stock(draw(reset_keys, None), keys, jnp.zeros_like(stock.used))

    def cursor(stock: Stock) -> jax.Array:
        return stock.used.sum(dtype=jnp.int32)

    stock = jax.lax.while_loop(lambda stock: cursor(stock) + wanted > size, refill, stock)
    first = cursor(stock)
    return stock._replace(used=jnp.arange(size) < first + wanted), first + rank - 1


def from_spares(
    stock: Stock, done: jax.Array, draw: Draw, *, ahead: bool
) -> tuple[Stock, jax.Array]:
    """Every env gets starts made for it alone, in sub-batches.

    With `ahead`, a sub-batch is filled up with envs that are still running, so that few resets are
    wasted. Without it, only done envs are reset, for starts that depend on how the episode went.
    """
    size = len(done)
    width = min(size, max(4, size // (4 if ahead else 16)))

    def refill(stock: Stock) -> Stock:
        urgency = stock.used.astype(jnp.int32) + (stock.used & done)
        index = jax.lax.top_k(urgency, width)[1]
        keys, reset_keys = _split(rows(stock.keys, index))
        made = Stock(draw(reset_keys, index), keys, jnp.zeros(width, bool))
        # Padding is dropped, so that an env's starts do not depend on when the others end.
        target = jnp.where(urgency[index] >= (1 if ahead else 2), index, size)
        return jax.tree.map(lambda old, new: old.at[target].set(new, mode="drop"), stock, made)

    stock = jax.lax.while_loop(lambda stock: (stock.used & done).any(), refill, stock)
    return stock._replace(used=stock.used | done), jnp.arange(size, dtype=jnp.int32)


def _split(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    pairs = jax.vmap(jax.random.split)(keys)
    return pairs[:, 0], pairs[:, 1]
