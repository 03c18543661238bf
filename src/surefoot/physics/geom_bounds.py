"""The bounding volumes that collision detection derives from the sizes of primitive geoms."""

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx

_TYPES = mjx.GeomType


def geom_bounds(model: mjx.Model) -> dict[str, jax.Array]:
    """Returns `geom_rbound` and `geom_aabb` for the model's `geom_size`, as the compiler would."""
    size = jnp.asarray(model.geom_size)
    radius, length = size[:, 0], size[:, 1]
    shapes = {  # The half-extents of the box around each, and the radius of the sphere.
        _TYPES.SPHERE: (jnp.stack([radius, radius, radius], -1), radius),
        _TYPES.CAPSULE: (jnp.stack([radius, radius, radius + length], -1), radius + length),
        _TYPES.CYLINDER: (jnp.stack([radius, radius, length], -1), jnp.hypot(radius, length)),
        _TYPES.ELLIPSOID: (size, size.max(axis=-1)),
        _TYPES.BOX: (size, jnp.linalg.norm(size, axis=-1)),
    }
    boxes, rbound = jnp.reshape(model.geom_aabb, (-1, 2, 3)), jnp.asarray(model.geom_rbound)
    extents = boxes[:, 1]
    for geom_type, (own_extents, own_rbound) in shapes.items():
        is_one = np.asarray(model.geom_type) == geom_type
        extents = jnp.where(is_one[:, None], own_extents, extents)
        rbound = jnp.where(is_one, own_rbound, rbound)
    aabb = boxes.at[:, 1].set(extents).reshape(model.geom_aabb.shape)
    return {"geom_rbound": rbound, "geom_aabb": aabb}
