"""Where MJX's JAX backend parts from C MuJoCo without a word, and can be put right."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.custom_derivatives import SymbolicZero
from mujoco import mjx

from surefoot.core.errors import SurefootError
from surefoot.core.trees import is_traced
from surefoot.physics import rays
from surefoot.upstream import model_fields, solver, stepping
from surefoot.upstream.patching import TracePatch

_LEAST_FRICTION = 0.05  # That the softness of a contact is worked out for.
_LEAST_LOSS = 1e-10  # At 0, MJX's solver locks the joint.
_LOSSES = ("dof_frictionloss", "tendon_frictionloss")
_OPTIONAL = (*_LOSSES, "body_gravcomp", "opt.density", "opt.viscosity", "opt.wind")

# The fields of a block's traced model that are known to have no force that MJX leaves out.
already_checked = jax.make_user_context(frozenset())


def _with_some_friction(original: stepping.PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
    """The cones divide by it, so C has a least friction."""
    contacts = solver.contacts_of(d)
    friction = jnp.where(contacts.friction < mujoco.mjMINMU, mujoco.mjMINMU, contacts.friction)
    return original(m, solver.with_contacts(d, contacts.replace(friction=friction)))


def _pyramids(original: Callable[..., Any], m: mjx.Model, d: mjx.Data, condim: int) -> Any:
    """A pyramid's softness goes with its friction squared, and near 0 float32 cannot solve it."""
    rows, contacts = original(m, d, condim), solver.contacts_of(d)
    if rows is None or rows.invweight.dtype != jnp.float32:
        return rows
    friction = jnp.repeat(contacts.friction[contacts.dim == condim, 0], 2 * (condim - 1))
    softening = jnp.square(jnp.maximum(_LEAST_FRICTION / friction, 1))
    return solver.with_invweight(rows, rows.invweight * softening)


def _forward(original: stepping.PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
    """MJX leaves a force out of its program if that is 0 in the XML, whatever comes later."""
    if stepping.engine():
        return original(m, d)
    left_out = {
        name: functools.reduce(getattr, name.split("."), m)
        for name in _OPTIONAL
        if name not in already_checked.value and not model_fields.rows_in_force(m, name).all()
    }
    if is_traced(m.opt.magnetic) and is_traced(m.jnt_solimp):  # So is every field, under `jit`.
        unused = {k: x for k, x in left_out.items() if not model_fields.rows_in_force(m, k).any()}
        qvel = _refusing_derivatives(d.qvel, unused, m.opt.magnetic) if unused else d.qvel
        return original(m, d.replace(qvel=qvel))
    needed = [
        name
        for name, value in left_out.items()
        if is_traced(value)
        or np.any((np.asarray(value) != 0) & ~model_fields.rows_in_force(m, name))
    ]
    if not (losses := [name for name in needed if name in _LOSSES]):
        return original(model_fields.with_forces(m, needed), d)
    whole = model_fields.with_forces(m, needed)
    for name in losses:
        loss = getattr(m, name)
        whole = whole.replace(
            **{name: loss + jax.lax.stop_gradient(jnp.maximum(_LEAST_LOSS - loss, 0))}
        )
    return solver.with_more_rows(original, m, whole, d)


@jax.custom_jvp
def _refusing_derivatives(
    qvel: jax.Array, fields: dict[str, jax.Array], other: jax.Array
) -> jax.Array:
    return qvel


def _refuse(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    of_qvel, of_fields, of_other = tangents
    varied = [name for name, x in of_fields.items() if not isinstance(x, SymbolicZero)]
    if varied and isinstance(of_other, SymbolicZero):  # Or else it is by the whole model.
        raise SurefootError(
            f"{varied[0]} is 0 in the XML, so MJX leaves that force out, and its gradient would be "
            "0. Give it a small value there."
        )
    return _refusing_derivatives(*primals), of_qvel


_refusing_derivatives.defjvp(_refuse, symbolic_zeros=True)


# A block in which MJX's JAX backend has them.
applied = TracePatch(
    ("mujoco.mjx._src.constraint", "make_constraint", _with_some_friction),
    ("mujoco.mjx._src.constraint", "_efc_contact_pyramidal", _pyramids),
    ("mujoco.mjx._src.forward", "forward", _forward),
    ("mujoco.mjx._src.ray", "ray", rays.cast),
    (mjx, "ray", rays.cast),
    needed_for="physics on JAX",
)
