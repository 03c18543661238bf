"""The pool of starts that `AutoReset` draws from. It has one slot for each env.

In a shared pool any env may take any start, and the used slots are always the first. Where a start
suits one env only, because of its model or its curriculum, each env takes that of its own slot.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp

from surefoot.core.trees import PyTree
from surefoot.physics.worlds import rows, select
from surefoot.upstream import xla

# Takes a key for each start to make, the slots that they are for, and the pool's starts. To close
# over those instead would make XLA copy the pool in every step.
MakeStarts = Callable[[jax.Array, jax.Array, PyTree], PyTree]


class Pool(NamedTuple):
    """Every leaf leads with the env axis, so it shards with the envs."""

    starts: PyTree
    keys: jax.Array  # The source of each slot's next start.
    used: jax.Array  # Whether the slot's start has been handed out.


def refill(
    pool: Pool,
    needs: jax.Array,
    make: MakeStarts,
    *,
    shared: bool,
    prefill: bool = False,
    only_needed: bool = False,
    on_refill: Callable[[Pool], Pool] = lambda pool: pool,
) -> Pool:
    """Replaces used starts, a sub-batch at a time, until each env that `needs` one can have it.

    Args:
        pool: any.
        needs: a flag for each env.
        make: resets a sub-batch of envs.
        shared: whether any env may take any start.
        prefill: also provide for ends that cannot be foreseen. That is a start for every env. A
            shared pool waits for a whole sub-batch, as long as half the envs have one to spare.
        only_needed: leave the other envs' slots, whose starts depend on how their episodes end.
        on_refill: runs after each sub-batch, and so needs no branch of its own.
    """
    size = len(needs)
    width = min(size, max(8, size // (4 if shared else 16)))

    def is_short(pool: Pool) -> jax.Array:
        if not shared:
            return (pool.used if prefill else pool.used & needs).any()
        used = pool.used.sum()
        left = size - used - needs.sum()
        return (used > 0) & ((used >= size // 4) | (left < size // 2) if prefill else left < 0)

    def replace_some(pool: Pool) -> Pool:
        is_open = pool.used & needs if only_needed else pool.used
        if shared:  # The last that are used, so that the rest stay in front.
            slots = jnp.maximum(pool.used.sum(dtype=jnp.int32) - width, 0) + jnp.arange(width)
        else:
            slots = jax.lax.top_k(jnp.where(is_open, 1 + needs, 0), width)[1]
        keys = jax.vmap(jax.random.split)(rows(pool.keys, slots))
        made = Pool(make(keys[:, 1], slots, pool.starts), keys[:, 0], jnp.zeros(width, bool))

        def write(old: jax.Array, new: jax.Array) -> jax.Array:
            if shared:
                return jax.lax.dynamic_update_slice_in_dim(old, new, slots[0], 0)
            # The padding is dropped, so that an env's starts do not depend on when others end.
            return old.at[jnp.where(is_open[slots], slots, size)].set(new, mode="drop")

        return on_refill(jax.tree.map(write, pool, made))

    return xla.rare_loop(is_short, replace_some, pool)


def take(
    pool: Pool, done: jax.Array, *, shared: bool, turn: jax.Array | None
) -> tuple[Pool, jax.Array | None, jax.Array]:
    """Hands a start to each env that is done.

    With a `turn` the pool may run out. Used starts then go round, from that one on.

    Returns:
        The pool; each env's slot, or None for its own; and which envs got a used start.
    """
    if not shared:
        return pool._replace(used=pool.used | done), None, pool.used & done
    size = len(done)
    slots = pool.used.sum(dtype=jnp.int32) + jnp.cumsum(done, dtype=jnp.int32) - 1
    pool, is_reused = pool._replace(used=jnp.arange(size) <= slots[-1]), done & (slots >= size)
    if turn is not None:  # XLA repeats this for each number that it copies, so `%` is too slow.
        slots = jnp.where(slots >= size, slots - size + turn % size, slots)
        slots = jnp.where(slots >= size, slots - size, slots)
    return pool, slots, is_reused


def with_substitutes(starts: PyTree, spares: PyTree = None) -> PyTree:
    """Puts a healthy start, from these or from `spares`, in the place of each that has a fault."""
    if (faults := starts["info"].get("start_fault")) is None:
        return starts

    def healthiest(starts: PyTree) -> PyTree:
        return rows(starts, jnp.argmin(starts["info"]["start_fault"]))

    healthy = healthiest(starts)
    if spares is not None:
        healthy = select(faults.all(), healthiest(spares), healthy)
    copies = jax.tree.map(lambda x, one: jnp.broadcast_to(one, x.shape), starts, healthy)
    return select(faults, copies, starts)


def with_evidence(substitutes: PyTree, drawn: PyTree, keys: Collection[str]) -> PyTree:
    """Makes each substitute take one step, which ends with the fault of the start it replaced."""
    evidence = {key: value for key, value in drawn["info"].items() if key in keys}
    return substitutes | {"info": substitutes["info"] | evidence}
