"""What few steps need: a refill, a report, and clearing the NaNs of a fault from the scratch.

A GPU stalls at every branch, so all hide behind one. The branches are loops, because `lax.cond`
becomes "always" under an outer `vmap`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from surefoot.core.trees import PyTree
from surefoot.upstream import xla
from surefoot.wrappers.autoreset.starts import Pool
from surefoot.wrappers.autoreset.stored import finite
from surefoot.wrappers.base import HostCall

_Carry = tuple[jax.Array, Pool | None, PyTree]


class Refilling(NamedTuple):
    is_short: Callable[[Pool], jax.Array]
    refill: Callable[[Pool], Pool]


def attend(
    pool: Pool,
    refilling: Refilling | None,
    report: HostCall | None,
    scratch: PyTree,
    fault: jax.Array | None,
) -> tuple[Pool, PyTree]:
    """Returns the pool, no longer short, and the scratch, finite. It adds no branch for that."""

    def refilled(pool: Pool) -> Pool:
        return xla.rare_loop(*refilling, pool) if refilling else pool

    needs = [refilling.is_short(pool)] if refilling else []
    needs += [report.due] if report else []
    # Looking at all of the scratch in every step would cost a cartpole a twentieth of its time.
    waits = False
    if needs and fault is not None and jax.tree.leaves(scratch):
        waits, needs = True, [*needs, fault.any()]
    if len(needs) < 2:
        if report:
            report.send()
        return refilled(pool), finite(scratch)

    def work(carry: _Carry) -> _Carry:
        pending, pool, scratch = carry
        if report:
            report.send()
        return ~pending, pool and refilled(pool), finite(scratch)

    carried = jax.lax.stop_gradient((pool if refilling else None, scratch if waits else None))
    first = (jnp.stack(needs).any(), *carried)
    _, full, cleared = xla.rare_loop(lambda carry: carry[0], work, first)
    return full or pool, _with_gradient_of(scratch, cleared) if waits else finite(scratch)


@jax.custom_jvp
def _with_gradient_of(scratch: PyTree, cleared: PyTree) -> PyTree:
    """Returns `cleared`, which came through a loop that no gradient can pass."""
    return cleared


_with_gradient_of.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
