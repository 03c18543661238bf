"""A box dropped on a plane."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from mujoco import mjx
from mujoco_playground import State

from surefoot.core.nested import Settings
from surefoot.envs.reference import ReferenceEnv


class BoxDrop(ReferenceEnv):
    """Keep a box hovering with one thruster. The episode ends when it falls below `min_height`."""

    xml_name = "box_drop.xml"
    contacts_per_env = 8
    defaults: ClassVar[Settings] = {
        "ctrl_dt": 0.02,
        "sim_dt": 0.01,
        "episode_length": 100,
        "njmax": 32,
        "min_height": 0.12,
        "target_height": 0.5,
    }

    def reset(self, rng: jax.Array) -> State:
        data = self._data_at(self._random_pose(rng), jnp.zeros(6))
        return self._start(data, self._observe(data))

    def step(self, state: State, action: jax.Array) -> State:
        data = self._stepped(state.data, action)
        height = data.qpos[2]
        return state.replace(
            data=data,
            obs=self._observe(data),
            reward=jnp.exp(-10 * (height - self._config.target_height) ** 2),
            done=(height < self._config.min_height).astype(float),
        )

    def _random_pose(self, rng: jax.Array) -> jax.Array:
        height_key, tilt_key = jax.random.split(rng)
        height = jax.random.uniform(height_key, minval=0.3, maxval=0.7)
        quat = jnp.append(1.0, 0.1 * jax.random.normal(tilt_key, (3,)))
        return jnp.concatenate([jnp.array([0.0, 0.0, height]), quat / jnp.linalg.norm(quat)])

    def _observe(self, data: mjx.Data) -> jax.Array:
        return jnp.concatenate([data.qpos[2:], data.qvel])
