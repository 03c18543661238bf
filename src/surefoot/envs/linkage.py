"""A walker on two closed loops, solved with a single iteration."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from mujoco import mjx
from mujoco_playground import State

from surefoot.core.nested import Settings
from surefoot.envs.reference import ReferenceEnv


class Linkage(ReferenceEnv):
    """Shuffle forward on two four-bar legs.

    Two equality constraints and twelve contacts at one solver iteration make this the kind of model
    on which low precision shows.
    """

    xml_name = "linkage.xml"
    contacts_per_env = 12
    defaults: ClassVar[Settings] = {
        "ctrl_dt": 0.02,
        "sim_dt": 0.002,
        "episode_length": 250,
        "njmax": 64,
    }

    def reset(self, rng: jax.Array) -> State:
        height_key, velocity_key = jax.random.split(rng)
        # The joints start at zero, where the loops are closed.
        qpos = jnp.zeros(self.mj_model.nq).at[1].set(0.02 * jax.random.uniform(height_key))
        qvel = jnp.zeros(self.mj_model.nv).at[:3].set(0.1 * jax.random.normal(velocity_key, (3,)))
        data = self._data_at(qpos, qvel)
        return self._start(data, self._observe(data))

    def step(self, state: State, action: jax.Array) -> State:
        data = self._stepped(state.data, action)
        return state.replace(
            data=data,
            obs=self._observe(data),
            reward=0.1 + data.qvel[0] - 0.01 * jnp.sum(action**2),
            done=(jnp.abs(data.qpos[2]) > 1.0).astype(float),
        )

    def _observe(self, data: mjx.Data) -> jax.Array:
        return jnp.concatenate([data.qpos[1:], data.qvel])
