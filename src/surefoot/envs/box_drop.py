"""A box dropped on a plane, and a curriculum on it."""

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


class BoxLevels(BoxDrop):
    """Catch a box that is thrown down harder at each level.

    An env that lasts `promote_after` seconds moves up a level, and one that does not moves down.
    """

    keep = ("level", "airtime")
    defaults: ClassVar[Settings] = BoxDrop.defaults | {
        "promote_after": 1.0,
        "max_level": 5,
        "speed_per_level": 0.25,
    }

    def reset(self, rng: jax.Array) -> State:
        return self._start_at(rng, jnp.zeros((), jnp.int32))

    def reset_from(self, rng: jax.Array, kept: dict[str, jax.Array]) -> State:
        """Makes the next start from the `keep` entries that the last episode ended with."""
        change = jnp.where(kept["airtime"] >= self._config.promote_after, 1, -1)
        return self._start_at(rng, jnp.clip(kept["level"] + change, 0, self._config.max_level))

    def step(self, state: State, action: jax.Array) -> State:
        state = super().step(state, action)
        return state.replace(
            info=state.info | {"airtime": state.data.time},
            metrics=state.metrics | {"level_per_step": state.info["level"].astype(float)},
        )

    def _start_at(self, rng: jax.Array, level: jax.Array) -> State:
        speed = self._config.speed_per_level * level
        data = self._data_at(self._random_pose(rng), jnp.zeros(6).at[2].set(-speed))
        state = self._start(data, self._observe(data), level=level, airtime=jnp.zeros(()))
        return state.replace(metrics={"level_per_step": jnp.zeros(())})
