"""MJX's rays look up each geom's material, which raises in a model that has none."""

import jax.numpy as jnp
import mujoco
from mujoco import mjx

from surefoot.core.trees import PyTree


def castable(model: PyTree) -> PyTree:
    """Where a rangefinder needs it, adds the colour of a material that no geom uses."""
    if not isinstance(model, mjx.Model) or model.impl != mjx.Impl.JAX or model.mat_rgba.size:
        return model
    if int(mujoco.mjtSensor.mjSENS_RANGEFINDER) not in model.sensor_type:
        return model
    return model.replace(
        mat_rgba=jnp.ones((*model.mat_rgba.shape[:-2], 1, 4), model.mat_rgba.dtype)
    )
