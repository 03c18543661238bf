"""The insides of MJX's constraint solver, and the places to hook derivatives into MJX."""

from collections.abc import Callable

import jax
import numpy as np
from mujoco import mjx

from surefoot.core.trees import PyTree
from surefoot.upstream.patching import TracePatch, private

_SOLVER, _MATH = "mujoco.mjx._src.solver", "mujoco.mjx._src.math"
_SDF = "mujoco.mjx._src.collision_sdf"
_MODULES = {
    **dict.fromkeys(("quat_integrate", "quat_sub", "quat_to_axis_angle", "safe_div"), _MATH),
    "solve": _SOLVER,
    "_ray_quad": "mujoco.mjx._src.ray",
    "_kbi": "mujoco.mjx._src.constraint",
    "_cylinder": _SDF,
    "collision": "mujoco.mjx._src.collision_driver",
    "transmission": "mujoco.mjx._src.smooth",
}
_PURPOSE = "gradients"


def derivative_hooks(**replacements: Callable[..., object]) -> TracePatch:
    """MJX looks these functions up on their modules each time that it traces a step."""
    targets = ((_MODULES[name], name, x) for name, x in replacements.items())
    return TracePatch(*targets, needed_for=_PURPOSE)


def solution_of(data: mjx.Data) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The fields that the solver writes."""
    return data.qacc, data.qfrc_constraint, data._impl.efc_force


def with_solution(data: mjx.Data, solution: tuple[jax.Array, ...]) -> mjx.Data:
    names = ("qacc", "qfrc_constraint", "_impl.efc_force")
    return data.tree_replace(dict(zip(names, solution, strict=True)))


def forces_at(
    model: mjx.Model, data: mjx.Data, qacc: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns `M qacc - qfrc_smooth`, `qfrc_constraint` and `efc_force` at an acceleration."""
    create = private(f"{_SOLVER}:Context", _PURPOSE).create
    context = create(model, data.replace(qacc=qacc), grad=False)
    return context.Ma - data.qfrc_smooth, context.qfrc_constraint, context.efc_force


def contacts_of(data: mjx.Data) -> mjx.Contact:
    return data._impl.contact


def with_contacts(data: mjx.Data, contacts: mjx.Contact) -> mjx.Data:
    return data.tree_replace({"_impl.contact": contacts})


def with_invweight(rows: PyTree, invweight: jax.Array) -> PyTree:
    return rows.replace(invweight=invweight)


def with_more_rows(
    forward: Callable[..., mjx.Data], own: mjx.Model, whole: mjx.Model, data: mjx.Data
) -> mjx.Data:
    """Runs `forward` on a model with more friction losses, and returns data that fits `own`."""
    kinds = ("dof_hasfrictionloss", "tendon_hasfrictionloss")
    had, has = (np.concatenate([getattr(m._impl, x) for x in kinds]) for m in (own, whole))
    old, wide = data._impl, mjx.make_data(whole, impl="jax")._impl
    if wide.nefc == old.nefc:  # Friction losses are disabled.
        return forward(own, data)
    sized = [x.name for x in old.fields() if x.name.startswith("efc_")]
    counts = {name: getattr(wide, name) for name in ("nf", "nefc", "contact", *sized)}
    new = forward(whole, data.replace(_impl=old.replace(**counts)))
    kept = np.ones(wide.nefc, bool)
    kept[wide.ne : wide.ne + has.sum()] = had[has]
    rows = {name: getattr(new._impl, name)[kept] for name in sized} | {"efc_type": old.efc_type}
    contact = new._impl.contact.replace(efc_address=old.contact.efc_address)
    return new.replace(_impl=new._impl.replace(nf=old.nf, nefc=old.nefc, contact=contact, **rows))


def has_capstan_friction(model: mjx.Model) -> bool:
    return bool(getattr(model._impl, "ncap", 0))


def quat_mul(a: jax.Array, b: jax.Array) -> jax.Array:
    return private(f"{_MATH}:quat_mul", _PURPOSE)(a, b)


def quat_inv(quat: jax.Array) -> jax.Array:
    return private(f"{_MATH}:quat_inv", _PURPOSE)(quat)


def cylinder_normal(pos: jax.Array, size: jax.Array) -> jax.Array:
    return private(f"{_SDF}:_cylinder_grad", _PURPOSE)(pos, size)
