"""Keeps a fault from living on in the `info` entries that survive a reset."""

import jax
import jax.numpy as jnp

from surefoot.core.env import Info, InfoKey, Lifetime, State, with_info
from surefoot.core.trees import is_float, is_key
from surefoot.faults.detection import Bounds, Fault
from surefoot.physics.worlds import filled_from, per_world, select

FIRST_VALUES = InfoKey("first_kept_values", Lifetime.ENV)
FAULTS_IN_A_ROW = InfoKey("faults_in_a_row", Lifetime.ENV)

_STUCK = 8  # Faults in a row, which chance does not explain.


def init(state: State, keys: tuple[str, ...]) -> Info:
    kept = jax.lax.stop_gradient(per_world({key: state.info[key] for key in keys}))
    return {
        FIRST_VALUES.name: jax.tree.map(jnp.copy, kept),
        FAULTS_IN_A_ROW.name: jnp.zeros(state.done.shape, jnp.int32),
    }


def roll_back(before: State, after: State, own: Info) -> tuple[State, jax.Array]:
    """Restores the kept entries after a fault, and counts the faults in a row that they may cause.

    A fault takes them back to before its step. But an infinity may have got in a step earlier,
    unnoticed, and would then end every episode, so that goes back to its first value. So does a
    huge value once it has met two faults in a row, and any value of an env that is stuck.
    """
    fault, first = after.info["fault"], own[FIRST_VALUES.name]
    is_unexplained = (fault != 0) & (fault & int(Fault.ACTION | Fault.RESET) == 0)
    in_a_row = jnp.where(is_unexplained, own[FAULTS_IN_A_ROW.name] + 1, 0)

    def safe(new: jax.Array, old: jax.Array, start: jax.Array) -> jax.Array:
        if is_random_key(new):  # Taken back, it would draw the same fault again.
            return new
        if is_float(old):
            is_huge = select(in_a_row > 1, jnp.abs(old) > Bounds.obs, jnp.zeros(old.shape, bool))
            old = jnp.where(~jnp.isfinite(old) | is_huge, start, old)
        return select(in_a_row >= _STUCK, start, old)

    new, old = ({key: state.info[key] for key in first} for state in (after, before))
    restored = jax.tree.map(safe, per_world(new), per_world(old), first)
    return with_info(after, **select(fault != 0, filled_from(restored, new), new)), in_a_row


def unless_nan(kept: Info, fallback: Info) -> Info:
    def finite(leaf: jax.Array, other: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(leaf), other, leaf) if is_float(leaf) else leaf

    return jax.tree.map(finite, jax.lax.stop_gradient(kept), fallback)


def is_random_key(leaf: jax.Array) -> bool:
    return is_key(leaf) or (leaf.dtype == jnp.uint32 and leaf.ndim > 1 and leaf.shape[-1] in (2, 4))
