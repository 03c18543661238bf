"""Playground's Go1 with a gait clock, and with rewards that have a gradient everywhere."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from mujoco import mjx
from mujoco_playground import State, registry

from surefoot.core.env import Info
from surefoot.core.nested import Settings
from surefoot.envs import gait
from surefoot.envs.gait import smooth_norm
from surefoot.upstream import playground

_PARENT = "Go1JoystickFlatTerrain"
_Joystick = playground.registrations()[_PARENT].cls
_TROT = np.array([0, 0.5, 0.5, 0])  # Front right, front left, rear right, rear left.
_STANCE = np.array([[0.19, -0.12], [0.19, 0.12], [-0.19, -0.12], [-0.19, 0.12]])
_FOOT_RADIUS = 0.023
_LEAD = 0.4  # In m/s.
_FALLEN = np.cos(np.radians(60))

Terms = dict[str, jax.Array]


class Go1Gait(_Joystick):  # type: ignore[misc, valid-type]
    """Follow joystick commands in a trot.

    The model, the commands, the sensor noise and `tracking_lin_vel` are Playground's. The reward is
    the plain sum of its terms: Playground's clip at zero would have no gradient.
    """

    variant_of = _PARENT
    _loads_offline = True  # On placeholder meshes, unless `assets` names the real ones.
    scales: ClassVar[dict[str, float]] = {
        "alive": 2.0,
        "tracking_lin_vel": 1.0,
        "lin_vel_error": -0.6,
        "ang_vel_error": -0.5,
        "orientation": -20.0,
        "height": -30.0,
        "lin_vel_z": -0.2,
        "ang_vel_xy": -0.05,
        "pose": -0.1,
        "action_rate": -0.02,
        "trot": -150.0,
        "stride": -30.0,
    }

    @classmethod
    def default_config(cls) -> ConfigDict:
        config = registry.get_default_config(_PARENT)
        sigma = config.reward_config.tracking_sigma
        config.reward_config = ConfigDict({"scales": dict(cls.scales), "tracking_sigma": sigma})
        config.gait_config = ConfigDict({"frequency": 3.0, "step_height": 0.07, "height": 0.29})
        config.impl = "jax"
        return config

    def __init__(
        self, config: ConfigDict | None = None, config_overrides: Settings | None = None
    ) -> None:
        super().__init__("flat_terrain", config or self.default_config(), config_overrides)

    def reset(self, rng: jax.Array) -> State:
        state = super().reset(rng)
        return state.replace(metrics=state.metrics | {"fell": jnp.zeros_like(state.done)})

    def step(self, state: State, action: jax.Array) -> State:
        state = super().step(state, action)
        names = self._config.reward_config.scales
        reward = sum(state.metrics[f"reward/{name}"] for name in names)
        return state.replace(reward=reward, metrics=state.metrics | {"fell": state.done})

    def _get_termination(self, data: mjx.Data) -> jax.Array:
        return self.get_upvector(data)[2] < _FALLEN

    def _get_obs(self, data: mjx.Data, info: Info) -> dict[str, jax.Array]:
        phase = 2 * jnp.pi * self._config.gait_config.frequency * data.time
        clock = jnp.stack([jnp.sin(phase), jnp.cos(phase)])
        # Playground's has contact flags and an accelerometer, whose gradients are none and spiky.
        exact = [
            *(self.get_local_linvel(data), self.get_gyro(data), self.get_gravity(data)),
            *(data.qpos[7:] - self._default_pose, data.qvel[6:]),
            *(data.qpos[2], self._feet_heights(data), info["command"]),
        ]
        return {
            "state": jnp.hstack([super()._get_obs(data, info)["state"], clock]),
            "privileged_state": jnp.hstack([*exact, clock]),
        }

    def _get_reward(self, data: mjx.Data, action: jax.Array, info: Info, *_: object) -> Terms:
        terms = self._terms(data, action, info)
        return {name: terms[name] for name in self._config.reward_config.scales}

    def _terms(self, data: mjx.Data, action: jax.Array, info: Info) -> Terms:
        command, config = info["command"], self._config.gait_config
        velocity, turn_rate = self.get_local_linvel(data), self.get_gyro(data)[2]
        swing = _FOOT_RADIUS + config.step_height * gait.lifts(self._cycles(data))
        aim = gait.within_reach(command[:2], velocity[:2], _LEAD)
        strides = gait.strides(self._cycles(data), config.frequency, _STANCE, aim, command[2])
        torso = self._torso_body_id
        feet = (data.site_xpos[self._feet_site_id] - data.xpos[torso]) @ data.xmat[torso]
        off_pose = jnp.square(data.qpos[7:] - self._default_pose).reshape(4, 3)
        return {
            "alive": jnp.ones(()),
            "tracking_lin_vel": self._reward_tracking_lin_vel(command, velocity),
            "lin_vel_error": smooth_norm(velocity[:2] - command[:2]),
            "ang_vel_error": smooth_norm(turn_rate - command[2]),
            "orientation": self._cost_orientation(self.get_upvector(data)),
            "height": jnp.square(data.qpos[2] - config.height),
            "lin_vel_z": self._cost_lin_vel_z(self.get_global_linvel(data)),
            "ang_vel_xy": self._cost_ang_vel_xy(self.get_global_angvel(data)),
            "pose": (off_pose * np.array([1, 1, 0.1], np.float32)).sum(),
            "action_rate": jnp.square(action - info["last_act"]).sum(),
            "trot": jnp.square(self._feet_heights(data) - swing).sum(),
            "stride": jnp.square(feet[:, :2] - strides).sum(),
        }

    def _cycles(self, data: mjx.Data) -> jax.Array:
        return self._config.gait_config.frequency * data.time + _TROT

    def _feet_heights(self, data: mjx.Data) -> jax.Array:
        return data.site_xpos[self._feet_site_id, 2]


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
        lift = self._config.gait_config.step_height * gait.lifts(self._cycles(data))
        thighs = jnp.arccos(jnp.cos(standing[:, 1]) - lift / _LEG_LENGTH)
        return (standing + (thighs - standing[:, 1])[:, None] * _THIGH_AND_KNEE).ravel()
