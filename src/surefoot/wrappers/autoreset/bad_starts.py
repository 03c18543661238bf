"""What happens to a start that `reset` made with a fault in it."""

import jax
import jax.numpy as jnp

from surefoot.core.env import State
from surefoot.core.state import with_info
from surefoot.core.trees import PyTree
from surefoot.physics.worlds import rows, select
from surefoot.upstream import xla
from surefoot.upstream.sharding import varying_like
from surefoot.upstream.traits import Traits


def stand_ins(starts: PyTree) -> PyTree:
    """Puts a healthy start in the place of each bad one, if there is a healthy one.

    In a loop, XLA does this in place, and only if a start is bad. A gather would copy them all.
    """
    faults = starts["info"]["start_fault"]
    healthy = rows(starts, jnp.argmin(faults))

    def replace(carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        pending, old = carry
        new = jax.tree.map(lambda row, x: jnp.broadcast_to(row, x.shape), healthy, old)
        return ~pending, select(faults, new, old)

    first = (faults.any(), varying_like(starts, faults))
    return xla.rare_loop(lambda carry: carry[0], replace, first)[1]


def with_evidence(healthy: PyTree, drawn: PyTree, traits: Traits) -> PyTree:
    """Makes each stand-in take one step, which ends with the fault of the start it replaced."""
    evidence = {k: v for k, v in drawn["info"].items() if k in traits.identifying_start}
    return healthy | {"info": healthy["info"] | evidence}


def without_repeated_fault(state: State, is_reused: jax.Array | bool) -> State:
    """A bad start is one fault. Given again, its stand-in runs on like any other used start."""
    if "start_fault" not in state.info:
        return state
    return with_info(state, start_fault=jnp.where(is_reused, 0, state.info["start_fault"]))
