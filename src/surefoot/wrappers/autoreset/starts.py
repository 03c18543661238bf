"""Ways to have a start ready for every env that is done, from a pool of one start per env.

A step that may branch calls `refill` while the pool `is_short`. One that may not counts on
`stocked`, before its unroll, and gets a used start if that was not enough.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from surefoot.core.trees import PyTree
from surefoot.physics.worlds import rows
from surefoot.upstream import jaxprs, xla

# Resets the envs at the given indices (None for starts that suit any env), with a key for each.
Draw = Callable[[jax.Array, jax.Array | None], PyTree]
Slots = jax.Array | None  # The slot that each env takes, or None for its own.
_LONG_LOOP = 10


class Pool(NamedTuple):
    """Starts that were made ahead. Every leaf leads with the env axis, so it shards with them."""

    starts: PyTree
    keys: jax.Array  # The source of each slot's next start.
    used: jax.Array  # Whether the slot's start has been handed out.


Mend = Callable[[Pool], Pool]  # Deals with the bad starts among new ones.


class Taken(NamedTuple):
    pool: Pool  # What is left.
    slots: Slots
    is_reused: jax.Array | bool  # For each env: whether it got a start that another episode had.


class Cache:
    """Every env replays its first start."""

    def take(self, pool: Pool, done: jax.Array, turn: jax.Array | None = None) -> Taken:
        return Taken(pool, None, False)


class Queue:
    """Done envs take the next unused starts. The used ones are always at the front."""

    def is_short(self, pool: Pool, done: jax.Array) -> jax.Array:
        return (pool.used.astype(jnp.int32) + done).sum() > len(done)

    def refill(self, pool: Pool, done: jax.Array, draw: Draw) -> Pool:
        keys, reset_keys = _split(pool.keys)
        return Pool(draw(reset_keys, None), keys, jnp.zeros_like(pool.used))

    def stocked(self, pool: Pool, will_end: jax.Array, draw: Draw, mend: Mend) -> Pool:
        """Has a start for each env that `will_end`, and for three quarters of the envs besides.

        A quarter is made at a time, which throws none away and needs little memory. But a small
        batch takes a GPU as long as a large one, so dear ones are all made when a quarter is left.
        """
        size = len(pool.used)
        width = size if _is_dear(draw, pool.keys, None) else _sub_batch(size, 4)
        slack = 3 * size // 4 if width == size else size // 4
        is_busy = pool.used.sum() >= 2 * width
        tolerated = jnp.where(is_busy, 0, jnp.maximum(slack - will_end.sum(), 0))

        def refill_last(pool: Pool) -> Pool:
            first = jnp.maximum(pool.used.sum(dtype=jnp.int32) - width, 0)
            keys, reset_keys = _split(jax.lax.dynamic_slice_in_dim(pool.keys, first, width))
            made = Pool(draw(reset_keys, None), keys, jnp.zeros(width, bool))
            return mend(
                jax.tree.map(
                    lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, first, 0),
                    pool,
                    made,
                )
            )

        return xla.rare_loop(lambda pool: pool.used.sum() > tolerated, refill_last, pool)

    def take(self, pool: Pool, done: jax.Array, turn: jax.Array | None = None) -> Taken:
        """With `turn`, the pool may run out. Used starts then go round, from that one on."""
        size = len(done)
        ends = pool.used.sum(dtype=jnp.int32) + jnp.cumsum(done, dtype=jnp.int32)
        left = pool._replace(used=jnp.arange(size) < ends[-1])
        if turn is None:
            return Taken(left, ends - 1, False)
        is_reused = done & (ends > size)
        return Taken(left, jnp.where(is_reused, (ends - 1 + turn) % size, ends - 1), is_reused)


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
        width = _sub_batch(size, 4 if self._ahead else 16)
        urgency = pool.used.astype(jnp.int32) + (pool.used & done)
        index = jax.lax.top_k(urgency, width)[1]
        keys, reset_keys = _split(rows(pool.keys, index))
        made = Pool(draw(reset_keys, index), keys, jnp.zeros(width, bool))
        # Padding is dropped, so that an env's starts do not depend on when the others end.
        target = jnp.where(urgency[index] >= (1 if self._ahead else 2), index, size)
        return jax.tree.map(lambda old, new: old.at[target].set(new, mode="drop"), pool, made)

    def stocked(self, pool: Pool, will_end: jax.Array, draw: Draw, mend: Mend) -> Pool:
        """Has a start for every env, since none can borrow another's.

        Dear starts wait for a whole sub-batch, unless their env `will_end` in this unroll.
        """
        size = len(pool.used)
        width = _sub_batch(size, 4)
        fewest = width if _is_dear(draw, pool.keys, jnp.arange(size, dtype=jnp.int32)) else 1
        return xla.rare_loop(
            lambda pool: self.is_short(pool, will_end) | (pool.used.sum() >= fewest),
            lambda pool: mend(self.refill(pool, will_end, draw)),
            pool,
        )

    def take(self, pool: Pool, done: jax.Array, turn: jax.Array | None = None) -> Taken:
        is_reused = False if turn is None else pool.used & done
        return Taken(pool._replace(used=pool.used | done), None, is_reused)


def _is_dear(draw: Draw, keys: jax.Array, index: jax.Array | None) -> bool:
    """Whether a reset loops for long, as one does that lets the physics settle."""
    width = _sub_batch(len(keys), 4)  # As in most refills, which can then reuse the trace.
    program = jax.make_jaxpr(draw)(*jax.tree.map(lambda x: x[:width], (keys, index)))
    written, run = jaxprs.operations(program)
    return run > _LONG_LOOP * written


def _sub_batch(size: int, parts: int) -> int:
    return min(size, max(4, size // parts))


def _split(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    pairs = jax.vmap(jax.random.split)(keys)
    return pairs[:, 0], pairs[:, 1]
