"""A many-jointed body on a cheap, unconverged solver."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from mujoco import mjx
from mujoco_playground import State

from surefoot.core.nested import Settings
from surefoot.envs.reference import ReferenceEnv


class Starfish(ReferenceEnv):
    """Lift the tips of four arms, with twelve joints, off the floor to their goal heights.

    It uses CG with 6 iterations and 3 line-search steps, where an unrolled gradient explodes.
    """

    xml_name = "starfish.xml"
    contacts_per_env = 24
    defaults: ClassVar[Settings] = {
        "ctrl_dt": 0.02,
        "sim_dt": 0.01,
        "episode_length": 50,
        "njmax": 112,
    }

    def reset(self, rng: jax.Array) -> State:
        goal = jax.random.uniform(rng, (4,), minval=0.08, maxval=0.2)
        data = self._data_at(jnp.zeros(self.mj_model.nq), jnp.zeros(self.mj_model.nv))
        return self._start(data, self._observe(data, goal), goal=goal)

    def step(self, state: State, action: jax.Array) -> State:
        data = self._stepped(state.data, action)
        obs = self._observe(data, state.info["goal"])
        return state.replace(data=data, obs=obs, reward=1 - 10 * jnp.sum(obs[:4] ** 2))

    def _observe(self, data: mjx.Data, goal: jax.Array) -> jax.Array:
        return jnp.concatenate([goal - data.site_xpos[:, 2], data.qpos, 0.1 * data.qvel])
