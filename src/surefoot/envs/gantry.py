"""A gantry whose randomized servo gain is now and then too high for its time step."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from mujoco import mjx
from mujoco_playground import State

from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.envs.reference import ReferenceEnv

_GAIN_SPREAD = 0.42  # Of its logarithm. One draw in a hundred takes the gain from 150 past 400.
_SERVO_FIELDS = ("actuator_gainprm", "actuator_biasprm")


class Gantry(ReferenceEnv):
    """Move a carriage to a goal with two velocity servos.

    Euler's method holds a velocity servo only while `kv < 2 * mass / timestep`, which is 400 for
    the carriage. Under `domain_randomize`, about 1% of episodes are past that, and blow up over
    anything from two steps to dozens. The `implicitfast` integrator is the cure.
    """

    xml_name = "gantry.xml"
    contacts_per_env = 1
    defaults: ClassVar[Settings] = {
        "ctrl_dt": 0.04,
        "sim_dt": 0.005,
        "episode_length": 50,
        "njmax": 1,
    }

    def reset(self, rng: jax.Array) -> State:
        start, goal = jax.random.uniform(rng, (2, 2), minval=-0.5, maxval=0.5)
        data = self._data_at(start, jnp.zeros(2))
        return self._start(data, self._observe(data, goal), goal=goal)

    def step(self, state: State, action: jax.Array) -> State:
        data, goal = self._stepped(state.data, action), state.info["goal"]
        reward = jnp.exp(-10 * jnp.sum((goal - data.qpos) ** 2))
        return state.replace(data=data, obs=self._observe(data, goal), reward=reward)

    @staticmethod
    def domain_randomize(model: mjx.Model, rng: jax.Array) -> tuple[mjx.Model, PyTree]:
        factors = jnp.exp(_GAIN_SPREAD * jax.vmap(jax.random.normal)(rng))[:, None, None]
        drawn = {name: factors * getattr(model, name) for name in _SERVO_FIELDS}
        in_axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(drawn, 0))
        return model.tree_replace(drawn), in_axes

    def _observe(self, data: mjx.Data, goal: jax.Array) -> jax.Array:
        return jnp.concatenate([goal - data.qpos, data.qvel])
