"""The private fields of one world's data, under names that JAX and Warp share."""

import jax
import jax.numpy as jnp
from mujoco import mjx

from surefoot.upstream.warp import is_warp_data


def contacts(data: mjx.Data) -> dict[str, jax.Array]:
    """Each contact's distance and its two geoms. An unused row has a distance of 0."""
    impl = data._impl
    if not is_warp_data(data):
        return {"contact_dist": impl.contact.dist, "contact_geom": impl.contact.geom}
    distances = impl.contact__dist
    distances = jnp.where(jnp.arange(len(distances)) < impl.nacon.max(), distances, 0)
    return {"contact_dist": distances, "contact_geom": impl.contact__geom}
