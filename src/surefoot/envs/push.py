"""Pushing a puck to a goal: a task that only contact and friction can solve."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from mujoco import mjx
from mujoco_playground import State

from surefoot.core.nested import Settings
from surefoot.envs.reference import ReferenceEnv

_PADDLE, _PUCK = slice(0, 2), slice(2, 4)


class PushPuck(ReferenceEnv):
    """Push a puck over a table to a random goal, with a paddle that steers it by friction.

    The solver runs six iterations, so stock MJX has no reverse mode here. `metrics["success"]` is 1
    on the episode's last step if the puck is then within `tolerance` of the goal.
    """

    xml_name = "push.xml"
    contacts_per_env = 2
    defaults: ClassVar[Settings] = {
        "ctrl_dt": 0.04,
        "sim_dt": 0.01,
        "episode_length": 50,
        "njmax": 8,
        "tolerance": 0.03,
    }

    def reset(self, rng: jax.Array) -> State:
        goal_key, puck_key = jax.random.split(rng)
        low, high = jnp.array([0.3, -0.12]), jnp.array([0.5, 0.12])
        goal = jax.random.uniform(goal_key, (2,), minval=low, maxval=high)
        puck = jax.random.uniform(puck_key, (2,), minval=-0.02, maxval=0.02)
        data = self._data_at(jnp.zeros(5).at[_PUCK].set(puck), jnp.zeros(5))
        state = self._start(data, self._observe(data, goal), goal=goal)
        return state.replace(metrics={"success": jnp.zeros(())})

    def step(self, state: State, action: jax.Array) -> State:
        data = self._stepped(state.data, action)
        goal = state.info["goal"]
        distance = _length(data.qpos[_PUCK] - goal)
        # A paddle that is not touching the puck gets no gradient from it, so it is drawn there.
        gap = data.qpos[_PUCK] - data.qpos[_PADDLE]
        is_last = jnp.abs(data.time / self.dt - self._config.episode_length) < 0.5
        success = is_last & (distance < self._config.tolerance)
        return state.replace(
            data=data,
            obs=self._observe(data, goal),
            reward=1 - 2 * distance - 0.1 * _length(gap),
            metrics=state.metrics | {"success": success.astype(float)},
        )

    def _observe(self, data: mjx.Data, goal: jax.Array) -> jax.Array:
        puck = data.qpos[_PUCK]
        # Scaled to about one, so that no running normalizer is needed.
        offsets = [8 * (goal - puck), 20 * (puck - data.qpos[_PADDLE])]
        return jnp.concatenate([*offsets, 3 * data.qvel[:4]])


def _length(vector: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(vector**2) + 1e-6)  # A plain norm has no gradient at zero.
