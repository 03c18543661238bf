"""Replacements for MJX's functions whose derivatives are NaN or wrong at some pose.

Most take a root or a power on a branch that a later `where` discards, and zero times NaN is NaN.
Each takes MJX's function first, and returns the very same values.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import mujoco
from jax.typing import ArrayLike
from mujoco import mjx

from surefoot.upstream import solver
from surefoot.upstream.solver import quat_inv, quat_mul


def with_derivative_of(smooth: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Makes a replacement that keeps the original's values and takes `smooth`'s derivatives."""

    def replacement(original: Callable[..., jax.Array], *args: ArrayLike) -> jax.Array:
        fn = jax.custom_jvp(original)
        fn.defjvp(lambda primals, tangents: (fn(*primals), jax.jvp(smooth, primals, tangents)[1]))
        return fn(*args)

    return replacement


_AxisAngle = tuple[jax.Array, jax.Array]
_SMALL = 1e-6  # Below this squared angle, two terms of each series are exact to rounding.


def integrate(quat: jax.Array, velocity: jax.Array, dt: jax.Array) -> jax.Array:
    half = 0.5 * dt * velocity
    squared = jnp.sum(half * half)
    small = squared < _SMALL
    angle = jnp.sqrt(jnp.where(small, 1, squared))
    cos = jnp.where(small, 1 - squared / 2 + squared**2 / 24, jnp.cos(angle))
    sinc = jnp.where(small, 1 - squared / 6 + squared**2 / 120, jnp.sin(angle) / angle)
    turned = quat_mul(quat, jnp.concatenate([cos[None], sinc * half]))
    return turned / jnp.sqrt(jnp.sum(turned * turned))


def subtract(a: jax.Array, b: jax.Array) -> jax.Array:
    """The rotation vector that takes `b` to `a`."""
    quat = quat_mul(quat_inv(b), a)
    quat = jnp.where(quat[0] < 0, -quat, quat)
    squared = jnp.sum(quat[1:] ** 2)
    small = squared < _SMALL
    sin = jnp.sqrt(jnp.where(small, 1, squared))
    cos = jnp.where(small, quat[0], 1)
    series = (1 - squared / (3 * cos**2) + squared**2 / (5 * cos**4)) / cos
    return 2 * quat[1:] * jnp.where(small, series, jnp.arctan2(sin, quat[0]) / sin)


def axis_and_angle(original: Callable[..., _AxisAngle], quat: jax.Array) -> _AxisAngle:
    """For a caller that uses only their product. At rest it stays zero, and gets its gradient."""
    axis, angle = original(quat)
    at_rest = angle == 0
    change = 2 * jnp.sign(quat[0]) * (quat - jax.lax.stop_gradient(quat))[1:]
    return jnp.where(at_rest, change, axis), jnp.where(at_rest, 1, angle)


_Roots = tuple[jax.Array, jax.Array]
_Impedance = tuple[jax.Array, jax.Array, jax.Array]  # With the stiffness and the damping first.
_PLANE_AND_CYLINDER = (mujoco.mjtGeom.mjGEOM_PLANE, mujoco.mjtGeom.mjGEOM_CYLINDER)
_ON_AXIS = 1e-8  # In metres. MJX treats a shorter vector as zero.


def ray_roots(original: Callable[..., _Roots], a: jax.Array, b: jax.Array, c: jax.Array) -> _Roots:
    """A ray that misses has no roots of its quadratic, so it is given one that has."""
    misses = b * b - a * c < mujoco.mjMINVAL
    near, far = original(jnp.where(misses, 1, a), b, jnp.where(misses, -1, c))
    return jnp.where(misses, jnp.inf, near), jnp.where(misses, jnp.inf, far)


def safe_division(
    original: Callable[..., jax.Array], numerator: ArrayLike, denominator: ArrayLike
) -> jax.Array:
    """The gradient divides by the denominator's square, which underflows long before that does."""
    is_tiny = jnp.abs(denominator) < mujoco.mjMINVAL
    constant = original(*jax.lax.stop_gradient((numerator, denominator)))
    return jnp.where(is_tiny, constant, original(numerator, jnp.where(is_tiny, 1, denominator)))


def impedance(
    original: Callable[..., _Impedance],
    model: mjx.Model,
    solref: jax.Array,
    solimp: jax.Array,
    pos: jax.Array,
) -> _Impedance:
    """Beyond its width, MJX raises a negative number to `solimp`'s power."""
    is_beyond = jnp.abs(pos) / jnp.maximum(mujoco.mjMINVAL, solimp[2]) > 1
    # A stiffness given directly may have no damping, by which the other formula divides.
    is_undamped = (solref[0] <= 0) & (solref[1] == 0)
    safe_solref = jnp.stack([solref[0], jnp.where(is_undamped, -1, solref[1])])
    stiffness, damping, within = original(model, safe_solref, solimp, jnp.where(is_beyond, 0, pos))
    most = jnp.clip(solimp[1], mujoco.mjMINIMP, mujoco.mjMAXIMP)
    damping = jnp.where(is_undamped, -solref[1] / most, damping)
    return stiffness, damping, jnp.where(is_beyond, most, within)


def upright_cylinders(
    original: Callable[..., mjx.Data], model: mjx.Model, data: mjx.Data
) -> mjx.Data:
    """MJX gives two of a cylinder's three contacts with a plane one depth.

    Upright, that leaves out a tilt between them. Each takes the gradient of its own point's height.
    """
    data = original(model, data)
    is_plane, is_cylinder = (model.geom_type == int(kind) for kind in _PLANE_AND_CYLINDER)
    collides = (model.geom_contype | model.geom_conaffinity) != 0
    collides[[*model.pair_geom1, *model.pair_geom2]] = True
    contact = solver.contacts_of(data)
    if not (is_plane.any() and (is_cylinder & collides).any() and contact.dist.size):
        return data
    plane, cylinder = contact.geom.T
    normal = contact.frame[:, 0]
    height = ((contact.pos - data.geom_xpos[plane]) * normal).sum(axis=1)  # Half way up.
    applies = jnp.asarray(is_plane)[plane] & jnp.asarray(is_cylinder)[cylinder]
    excess = jnp.where(applies, height - contact.dist / 2, 0)
    missing = excess - jax.lax.stop_gradient(excess)
    pos = contact.pos - normal * missing[:, None] / 2
    return solver.with_contacts(data, contact.replace(dist=contact.dist + missing, pos=pos))


def cylinder_distance(
    original: Callable[..., jax.Array], pos: jax.Array, size: jax.Array
) -> jax.Array:
    """MJX's rule for it leaves out the size, and has no derivative of its own on the axis.

    That is needed because the contact is found by descending the distance's gradient.
    """
    distance = jax.custom_jvp(lambda pos, size: original(pos, size))

    @distance.defjvp
    def _(primals: _Roots, tangents: _Roots) -> _Roots:
        normal = with_derivative_of(_cylinder_normal)(solver.cylinder_normal, *primals)
        by_size = _side_and_cap(*primals) @ tangents[1][:2]
        return distance(*primals), jnp.dot(normal, tangents[0]) - by_size

    return distance(pos, size)


def _side_and_cap(pos: jax.Array, size: jax.Array) -> jax.Array:
    """The distance's gradients away from the axis and along it."""
    gaps = jnp.stack([_length(pos[:2]), jnp.abs(pos[2])]) - size[:2]
    inside = jax.nn.one_hot(jnp.argmax(gaps), 2, dtype=gaps.dtype)
    return jnp.where(gaps.max() < 0, inside, _direction(jnp.maximum(gaps, 0)))


def _cylinder_normal(pos: jax.Array, size: jax.Array) -> jax.Array:
    side, cap = _side_and_cap(pos, size)
    return jnp.append(side * _direction(pos[:2]), cap * jnp.sign(pos[2]))


def _length(vector: jax.Array) -> jax.Array:
    return _direction(vector) @ vector


def _direction(vector: jax.Array) -> jax.Array:
    squared = vector @ vector
    is_zero = squared < _ON_AXIS**2
    return jnp.where(is_zero, 0, vector * jax.lax.rsqrt(jnp.where(is_zero, 1, squared)))
