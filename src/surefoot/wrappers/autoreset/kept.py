"""Keeps a fault from living on in the `info` entries that survive a reset."""

import jax
import jax.numpy as jnp

from surefoot.core.env import Info, State
from surefoot.core.info import InfoKey, Lifetime
from surefoot.core.trees import PyTree, is_float, is_key
from surefoot.faults.detection import Bounds
from surefoot.physics.worlds import filled_from, per_world, select

FIRST_VALUES = InfoKey("first_kept_values", Lifetime.ENV)


def mended(before: State, after: State, first: Info) -> Info:
    """The kept entries after a step. `first` holds them as the env's first reset made them.

    A fault takes them back to before its step. But an infinity may have got in a step earlier,
    unnoticed, and would then end every episode, so that goes back to its first value. So does a
    huge value, once it has met two faults in a row.
    """
    faulted, again = after.info["fault"] != 0, before.info["fault"] != 0

    def safe(new: jax.Array, old: jax.Array, start: jax.Array) -> jax.Array:
        if _is_random_key(new):  # Taken back, it would draw the same fault again.
            return new
        if not is_float(old):
            return old
        is_huge = select(again, jnp.abs(old) > Bounds.obs, jnp.zeros(old.shape, bool))
        return jnp.where(~jnp.isfinite(old) | is_huge, start, old)

    new, old = ({key: state.info[key] for key in first} for state in (after, before))
    restored = jax.tree.map(safe, per_world(new), per_world(old), first)
    return select(faulted, filled_from(restored, new), new)


def first_values(state: State, keys: tuple[str, ...]) -> PyTree:
    kept = per_world({key: state.info[key] for key in keys})
    return jax.tree.map(jnp.copy, jax.lax.stop_gradient(kept))


def _is_random_key(leaf: jax.Array) -> bool:
    return is_key(leaf) or (leaf.dtype == jnp.uint32 and leaf.ndim > 1 and leaf.shape[-1] in (2, 4))
