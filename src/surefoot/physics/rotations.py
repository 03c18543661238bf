"""Rotation functions whose derivatives are right at zero.

MJX splits a rotation into an axis and an angle, which makes its derivative zero for a body that is
not turning, or for a ball joint at its rest pose. These forms agree with it and are smooth there.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from surefoot.upstream.solver import quat_inv, quat_mul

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
    """For a caller that uses only their product. At rest it stays zero, and gets its slope."""
    axis, angle = original(quat)
    at_rest = angle == 0
    change = 2 * jnp.sign(quat[0]) * (quat - jax.lax.stop_gradient(quat))[1:]
    return jnp.where(at_rest, change, axis), jnp.where(at_rest, 1, angle)
