"""Go1 imitates a trot that is given as joint angles."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from mujoco import mjx

from surefoot.core.env import Info
from surefoot.envs.go1_gait import Go1Gait, Terms, smooth_norm

_LEG_LENGTH = 0.426  # Thigh and calf are half of it each.
_THIGH_AND_KNEE = np.array([0, 1, -2], np.float32)  # Bent so, the foot stays beneath the hip.


class Go1Trot(Go1Gait):
    """Trot on the spot. `reward/gait_distance` is minus the twelve joints' distance in radians."""

    scales: ClassVar[dict[str, float]] = {
        "alive": 2.0,
        "gait_distance": -1.0,
        "tracking_lin_vel": 0.2,
        "orientation": -5.0,
        "height": -10.0,
        "action_rate": -0.02,
    }

    @classmethod
    def default_config(cls) -> ConfigDict:
        config = super().default_config()
        config.command_config.a = [0.0, 0.0, 0.0]
        return config

    def _terms(self, data: mjx.Data, action: jax.Array, info: Info) -> Terms:
        distance = smooth_norm(data.qpos[7:] - self._reference(data), rounding=0.01)
        return super()._terms(data, action, info) | {"gait_distance": distance}

    def _reference(self, data: mjx.Data) -> jax.Array:
        """The standing pose, with each swinging foot drawn straight up."""
        standing = self._default_pose.reshape(4, 3)
        lift = self._config.gait_config.step_height * self._lifts(data)
        thighs = jnp.arccos(jnp.cos(standing[:, 1]) - lift / _LEG_LENGTH)
        return (standing + (thighs - standing[:, 1])[:, None] * _THIGH_AND_KNEE).ravel()
