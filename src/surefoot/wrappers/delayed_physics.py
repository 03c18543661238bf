"""Runs an env's step with one action for its physics, and another for all that it remembers.

An env has one argument for both: what its motors get, and what it observes as its last action. So
its step is traced, and what follows from the action alone is worked out twice. Physics takes the
late version, and everything else the chosen one. Physics itself runs once.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn
from mujoco import mjx

from surefoot.core.env import State, physics_of, with_physics
from surefoot.core.trees import PyTree
from surefoot.physics.worlds import per_world
from surefoot.upstream import jaxprs, stepping

Twins = dict[str, PyTree]  # The other version of what lasts: the late `info`, the chosen `ctrl`.
_Name = Hashable


class _Operation(NamedTuple):
    eqn: JaxprEqn
    inputs: list[_Name]
    outputs: list[_Name]


def first_twins(state: State) -> Twins:
    return jax.tree.map(jax.numpy.copy, per_world(_lasting(state, state.info)))


def step_with_both(
    step: Callable[[State, jax.Array], State],
    state: State,
    twins: Twins,
    chosen: jax.Array,
    late: jax.Array,
    impl: str,
) -> tuple[State, Twins]:
    # MJX works out a motor's force from `ctrl` alone. Other backends take their step in one piece.
    on_jax = impl == "jax" and not stepping.engine()
    with stepping.around("step", _in_one_piece) if on_jax else contextlib.nullcontext():
        traced, shapes = jax.make_jaxpr(step, return_shape=True)(state, chosen)
    old, old_names = _named(state)
    values: dict[_Name, PyTree] = old | {"action": chosen}
    operations: list[_Operation] = []
    results = _inlined(traced, list(values), values, operations)
    new_names = jax.tree.unflatten(jax.tree.structure(shapes), results)

    def lasting_names(names: State) -> list[_Name]:
        own = _lasting(names, twins["info"])
        return jax.tree.leaves(
            jax.tree.map(
                lambda x, name: None if x is None else name, twins, own, is_leaf=lambda x: x is None
            )
        )

    before, after = lasting_names(old_names), lasting_names(new_names)
    made_by = dict(zip(before, after, strict=True))
    of_world = set(jax.tree.leaves(physics_of(old_names))) - set(before)
    feeding = _feeding(operations, jax.tree.leaves(physics_of(new_names)), made_by)
    if "action" not in feeding:  # Without physics, its world is what `info` accumulates.
        moved = _following(operations, {"action"}, made_by=made_by)
        of_world = {x for x in moved & made_by.keys() if made_by[x] in _following(operations, {x})}
        feeding = _feeding(operations, [made_by[x] for x in of_world], made_by)
    if "action" not in feeding:  # Its world is its observation.
        return step(state, late), twins
    physical = _following(operations, of_world) & feeding

    doubled = _following(operations, {"action"}, physical, made_by)
    others = dict(zip(before, jax.tree.leaves(twins), strict=True))
    lates: dict[_Name, PyTree] = {"action": late}
    for name in doubled & others.keys():
        pair = (values[name], others[name])
        values[name], lates[name] = pair[::-1] if name == _ctrl_of(old_names) else pair

    def late_value(name: _Name) -> PyTree:
        return lates[name] if name in lates else values[name]

    for eqn, inputs, outputs in operations:
        is_physical = not physical.isdisjoint(outputs)
        if is_physical or not (lates.keys().isdisjoint(inputs) or feeding.isdisjoint(outputs)):
            made = jaxprs.run(eqn, list(map(late_value, inputs)))
            (values if is_physical else lates).update(zip(outputs, made, strict=True))
        if not is_physical:
            values.update(zip(outputs, jaxprs.run(eqn, [values[x] for x in inputs]), strict=True))

    new = jax.tree.map(values.__getitem__, new_names)
    new = with_physics(new, jax.tree.map(late_value, physics_of(new_names)))
    leaves = [
        other if x not in doubled else values[y] if x == _ctrl_of(old_names) else late_value(y)
        for (x, other), y in zip(others.items(), after, strict=True)
    ]
    return new, jax.tree.unflatten(jax.tree.structure(twins), leaves)


def _in_one_piece(step: stepping.PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
    tied = jax.lax.optimization_barrier((d.ctrl, d.time))[0]
    return step(m, d.replace(ctrl=tied)).replace(ctrl=d.ctrl)


def _lasting(state: State, keys: PyTree) -> Twins:
    return {"info": {key: state.info[key] for key in keys}, "ctrl": _ctrl_of(state)}


def _ctrl_of(state: State) -> PyTree:
    """It is in the physics' state, but a controller knows it as it knows its own action."""
    physics = physics_of(state)
    return physics.ctrl if isinstance(physics, mjx.Data) else None


def _named(state: State) -> tuple[dict[_Name, PyTree], State]:
    leaves, structure = jax.tree.flatten(state)
    values: dict[_Name, PyTree] = dict(enumerate(leaves))
    return values, jax.tree.unflatten(structure, values)


def _inlined(
    program: jaxprs.Program,
    inputs: Sequence[_Name],
    constants: dict[_Name, PyTree],
    operations: list[_Operation],
) -> list[_Name]:
    """Adds its operations and constants to those, also from within `jit`. Returns its results."""
    body, consts = jaxprs.opened(program)
    names = dict(zip(map(id, body.invars), inputs, strict=True))

    def constant(value: PyTree) -> _Name:
        constants[name := object()] = value
        return name

    def name_of(atom: PyTree) -> _Name:
        return constant(atom.val) if jaxprs.is_literal(atom) else names[id(atom)]

    names |= zip(map(id, body.constvars), map(constant, consts), strict=True)
    for eqn in body.eqns:
        given = list(map(name_of, eqn.invars))
        if eqn.primitive.name == "jit" and not jaxprs.is_jax_function(eqn.params["jaxpr"]):
            made = _inlined(eqn.params["jaxpr"], given, constants, operations)
        else:
            made = [object() for _ in eqn.outvars]
            operations.append(_Operation(eqn, given, list(made)))
            for output, source in _copied_by_loop(eqn):
                made[output] = given[source]
        names |= zip(map(id, eqn.outvars), made, strict=True)
    return list(map(name_of, body.outvars))


def _copied_by_loop(eqn: JaxprEqn) -> Iterator[tuple[int, int]]:
    """Playground's loop over substeps sets `ctrl` to one of its constants."""
    if eqn.primitive.name == "scan" and eqn.params["length"]:
        body, (constants, carried) = jaxprs.opened(eqn.params["jaxpr"])[0], jaxprs.scan_layout(eqn)
        sources = {id(x): i for i, x in enumerate(body.invars[:constants])}
        yield from (
            (i, sources[id(x)]) for i, x in enumerate(body.outvars[:carried]) if id(x) in sources
        )


def _following(
    operations: list[_Operation],
    sources: set[_Name],
    but_not: set[_Name] | None = None,
    made_by: dict[_Name, _Name] | None = None,
) -> set[_Name]:
    """All that `sources` reach, in this step or, by way of `made_by`, in a later one."""
    found = set(sources)
    while True:
        for _, inputs, outputs in operations:
            if not found.isdisjoint(inputs) and (but_not or set()).isdisjoint(outputs):
                found.update(outputs)
        if not (more := {x for x, y in (made_by or {}).items() if y in found} - found):
            return found
        found |= more


def _feeding(
    operations: list[_Operation], targets: Sequence[_Name], made_by: dict[_Name, _Name]
) -> set[_Name]:
    """All that reaches `targets`, in this step or, by way of what lasts, in a later one."""
    found = set(targets)
    while True:
        for _, inputs, outputs in reversed(operations):
            if not found.isdisjoint(outputs):
                found.update(inputs)
        if not (more := {made_by[x] for x in found & made_by.keys()} - found):
            return found
        found |= more
