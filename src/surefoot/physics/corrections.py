"""Where MJX's JAX backend parts from C MuJoCo without a word, and can be put right."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.custom_derivatives import SymbolicZero
from mujoco import mjx

from surefoot.core.errors import SurefootError
from surefoot.core.trees import is_traced
from surefoot.upstream import mjx_fields, solver, stepping
from surefoot.upstream.patching import TracePatch

Hit = tuple[jax.Array, jax.Array]  # The distance and the geom, or -1 for both.
_EDGE = 1e-4  # Of a cell, so that no ray slips between two triangles.


def cast(
    original: Callable[..., Hit],
    m: mjx.Model,
    d: mjx.Data,
    pnt: jax.Array,
    vec: jax.Array,
    geomgroup: Sequence[int] = (),
    flg_static: bool = True,
    bodyexclude: Sequence[int] | int = -1,
) -> Hit:
    """`mjx.ray`, with those geoms too."""
    nearest, hit = original(m, d, pnt, vec, geomgroup, flg_static, bodyexclude)
    is_met = np.isin(m.geom_type, [mjx.GeomType.CYLINDER, mjx.GeomType.HFIELD])
    is_met &= (flg_static | (m.body_weldid[m.geom_bodyid] != 0)) & ~np.isin(
        m.geom_bodyid, bodyexclude
    )
    if len(geomgroup):
        is_met &= np.array(geomgroup, bool)[np.clip(m.geom_group, 0, mujoco.mjNGROUP - 1)]
    for geom in np.flatnonzero(is_met):
        start, direction = (pnt - d.geom_xpos[geom]) @ d.geom_xmat[geom], vec @ d.geom_xmat[geom]
        if m.geom_type[geom] == mjx.GeomType.CYLINDER:
            distance = _to_cylinder(m.geom_size[geom], start, direction)
        else:
            distance = _to_height_field(m, m.geom_dataid[geom], start, direction)
        material = m.geom_matid[geom]
        alpha = jnp.where(material == -1, m.geom_rgba[geom, 3], m.mat_rgba[material, 3])
        is_nearer = (alpha != 0) & (distance < jnp.where(hit < 0, jnp.inf, nearest))
        nearest, hit = jnp.where(is_nearer, distance, nearest), jnp.where(is_nearer, int(geom), hit)
    return nearest, hit


def _to_cylinder(size: jax.Array, start: jax.Array, direction: jax.Array) -> jax.Array:
    radius, height, signs = size[0], size[1], jnp.array([-1, 1])
    a, b = direction[:2] @ direction[:2], direction[:2] @ start[:2]
    discriminant = b * b - a * (start[:2] @ start[:2] - radius**2)
    root = jnp.sqrt(jnp.where(discriminant > 0, discriminant, 1))
    side, cap = _ratio(signs * root - b, a), _ratio(signs * height - start[2], direction[2])
    on_side = (discriminant > 0) & (jnp.abs(start[2] + side * direction[2]) <= height)
    on_cap = jnp.square(start[:2] + cap[:, None] * direction[:2]).sum(axis=1) <= radius**2
    return jnp.minimum(_first(side, on_side), _first(cap, on_cap))


def _to_height_field(m: mjx.Model, field: int, start: jax.Array, direction: jax.Array) -> jax.Array:
    rows, columns, first = m.hfield_nrow[field], m.hfield_ncol[field], m.hfield_adr[field]
    size = jnp.asarray(m.hfield_size[field], start.dtype)
    data = jnp.asarray(m.hfield_data[first : first + rows * columns], start.dtype)
    heights = size[2] * data.reshape(rows, columns).T
    # From here on, x and y count cells.
    cells = np.array([columns - 1, rows - 1])
    scale = cells / (2 * size[:2])
    origin, heading = (start[:2] + size[:2]) * scale, direction[:2] * scale

    def at(distance: jax.Array) -> tuple[jax.Array, jax.Array]:
        return origin + distance[..., None] * heading, start[2] + distance * direction[2]

    def to_lines(axis: int, lines: np.ndarray) -> jax.Array:
        return _ratio(lines - origin[axis], heading[axis])

    # The ray passes over its first cell, and over the one behind each grid line that it crosses.
    passed = [jnp.floor(origin)[None]]
    for axis in (0, 1):
        lines = np.arange(cells[axis] + 1)
        beside = jnp.floor(at(to_lines(axis, lines))[0])
        passed.append(beside.at[:, axis].set(lines - (heading[axis] < 0)))
    cell = jnp.clip(jnp.concatenate(passed), 0, cells - 1).astype(int)
    i, j = cell.T
    low, high = heights[i, j], heights[i + 1, j + 1]
    distances = []
    for sign, slope in (
        (1, jnp.stack([heights[i + 1, j] - low, high - heights[i + 1, j]], axis=1)),
        (-1, jnp.stack([high - heights[i, j + 1], heights[i, j + 1] - low], axis=1)),
    ):
        above = start[2] - low - (slope * (origin - cell)).sum(axis=1)
        distance = _ratio(above, slope @ heading - direction[2])
        within = at(distance)[0] - cell
        is_inside = (jnp.abs(within - 0.5) <= 0.5 + _EDGE).all(axis=1)
        distances.append(
            _first(distance, is_inside & (sign * (within[:, 0] - within[:, 1]) >= -_EDGE))
        )

    for axis in (0, 1):  # The walls.
        for line, edge in ((0, 0), (cells[axis], -1)):
            distance = to_lines(axis, np.array([line]))
            point, z = at(distance)
            along, profile = point[:, 1 - axis], jnp.take(heights, edge, axis)
            top = jnp.interp(along, jnp.arange(len(profile)), profile)
            distances.append(
                _first(
                    distance,
                    (along >= 0) & (along <= cells[1 - axis]) & (z >= -size[3]) & (z <= top),
                )
            )
    floors = _ratio(jnp.stack([-size[3], 0]) - start[2], direction[2])  # Of its base.
    point = at(floors)[0]
    distances.append(_first(floors, ((point >= 0) & (point <= cells)).all(axis=1)))
    return jnp.stack(distances).min()


def _ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """-1, which is behind the ray, for a parallel one."""
    is_zero = jnp.abs(denominator) < 1e-12
    return jnp.where(is_zero, -1, numerator / jnp.where(is_zero, 1, denominator))


def _first(distances: jax.Array, is_hit: jax.Array) -> jax.Array:
    return jnp.where(is_hit & (distances >= 0), distances, jnp.inf).min()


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
        if name not in already_checked.value and not mjx_fields.rows_in_force(m, name).all()
    }
    if is_traced(m.opt.magnetic) and is_traced(m.jnt_solimp):  # So is every field, under `jit`.
        unused = {k: x for k, x in left_out.items() if not mjx_fields.rows_in_force(m, k).any()}
        qvel = _refusing_derivatives(d.qvel, unused, m.opt.magnetic) if unused else d.qvel
        return original(m, d.replace(qvel=qvel))
    needed = [
        name
        for name, value in left_out.items()
        if is_traced(value) or np.any((np.asarray(value) != 0) & ~mjx_fields.rows_in_force(m, name))
    ]
    if not (losses := [name for name in needed if name in _LOSSES]):
        return original(mjx_fields.with_forces(m, needed), d)
    whole = mjx_fields.with_forces(m, needed)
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
    ("mujoco.mjx._src.ray", "ray", cast),
    (mjx, "ray", cast),
    needed_for="physics on JAX",
)
