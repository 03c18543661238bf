"""Which inputs of a jaxpr its outputs depend on.

JAX's own dead-code pass counts a loop's carry as read wherever its result is. But a loop over
physics substeps runs at least once, and overwrites most of what it carries.
"""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from surefoot.upstream import jaxprs


def live_inputs(program: jaxprs.Program, live_outputs: Sequence[bool]) -> list[bool]:
    """Marks each input that reaches one of the marked outputs, or an effect. In doubt, it does."""
    body = jaxprs.opened(program)[0]
    live = {id(x) for x, is_live in zip(body.outvars, live_outputs, strict=True) if is_live}
    for eqn in reversed(body.eqns):
        wanted = [id(x) in live for x in eqn.outvars]
        if any(wanted) or eqn.effects:
            needed = _live_operands(eqn, wanted)
            live.update(id(x) for x, is_live in zip(eqn.invars, needed, strict=True) if is_live)
    return [id(x) in live for x in body.invars]


def _live_operands(eqn: JaxprEqn, wanted: list[bool]) -> list[bool]:
    name, called = eqn.primitive.name, jaxprs.called_program(eqn)
    # A custom derivative may read more than its function does.
    if called is not None and not name.startswith("custom_"):
        return live_inputs(called, wanted)
    if name == "cond":
        by_branch = [live_inputs(branch, wanted) for branch in eqn.params["branches"]]
        return [True, *map(any, zip(*by_branch, strict=True))]
    if name == "scan" and eqn.params["length"] > 0:
        return _live_in_scan(eqn, wanted)
    return [True] * len(eqn.invars)


def _live_in_scan(eqn: JaxprEqn, wanted: list[bool]) -> list[bool]:
    constants, carried = jaxprs.scan_layout(eqn)
    while True:
        needed = live_inputs(eqn.params["jaxpr"], wanted)
        # What one pass reads, the pass before it must make.
        carry = [a or b for a, b in zip(wanted[:carried], needed[constants:], strict=False)]
        if carry == wanted[:carried]:
            return needed
        wanted = carry + wanted[carried:]
