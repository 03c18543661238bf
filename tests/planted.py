"""One small env in which each cause of a fault can be planted. Marked lines are the culprits."""

import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
from mujoco import mjx

XML = """<mujoco><option timestep="0.01" {options}><flag eulerdamp="disable"/></option>
  <worldbody>
    <body><joint name="calm" type="slide"/><geom size="0.1" contype="0" conaffinity="0"/></body>
    <body pos="0 0 1"><joint name="spring" type="slide" {joint}/>
      <geom name="ball" size="0.1" mass="1"/></body>{extra}
  </worldbody>
  <actuator><motor joint="calm" ctrlrange="-1 1"/></actuator></mujoco>"""
MODELS = {
    "stiff spring": {"joint": 'stiffness="2e5"'},
    "stiff damper": {"joint": 'damping="1000"'},
    "stiff contact": {
        "options": 'iterations="4" ls_iterations="4"',
        "extra": '<geom name="wall" type="plane" size="1 1 1" pos="0 0 0.95" condim="1"'
        ' priority="1" solref="-1e8 -1"/>',
    },
}


class Planted:
    action_size = 1

    def __init__(self, cause="none", impl="jax"):
        self.cause, self.impl = cause, impl
        parts = {"options": "", "joint": "", "extra": ""} | MODELS.get(cause, {})
        self.mj_model = mujoco.MjModel.from_xml_string(XML.format(**parts))
        self.mjx_model = mjx.put_model(self.mj_model, impl=impl)

    def reset(self, rng):
        qpos = jax.random.uniform(rng, (2,), minval=0.01, maxval=0.02)
        if self.cause == "reset":
            qpos = jnp.log(qpos - 0.015)  # reset
        data = mjx.make_data(self.mj_model, impl=self.impl).replace(qpos=qpos)
        return playground.State(data, qpos, jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state, action):
        if self.cause == "control":
            action = jnp.arccos(action + 1.0 + 10 * state.data.time)  # control
        data = playground.step(self.mjx_model, state.data, action, 2)
        if self.cause == "leak":
            self.last_data = data
        height = data.qpos[1]
        # A NaN that is masked, and so is never the cause of anything.
        reward = height + jnp.where(height < 9, 0.0, jax.lax.stop_gradient(jnp.log(height - 9)))
        if self.cause == "root":
            reward += jnp.sqrt(height)  # root
        elif self.cause == "huge":
            reward += jnp.exp(-1000 * height)  # huge
        elif self.cause == "rounding":
            vector = jnp.array([1.0004, 0.0])
            reward += jnp.sqrt(vector @ vector - 1.0006 + 0 * height)  # rounding
        elif self.cause == "division":
            reward += jnp.where(action[0] != 0, height / action[0], 0.0)  # division
        elif self.cause == "norm":
            reward -= jnp.linalg.norm(action)  # norm
        return state.replace(data=data, obs=data.qpos, reward=reward)


class Rig:
    """Any small model, with one physics step for each action."""

    def __init__(self, xml, impl="jax"):
        self.impl = impl
        self.mj_model = mujoco.MjModel.from_xml_string(f"<mujoco>{xml}</mujoco>")
        self.mjx_model = mjx.put_model(self.mj_model, impl=impl)
        self.action_size = self.mj_model.nu

    def reset(self, rng):
        qvel = jax.random.uniform(rng, (self.mj_model.nv,), minval=0.1, maxval=0.5)
        data = mjx.make_data(self.mj_model, impl=self.impl).replace(qvel=qvel)
        return playground.State(data, data.qpos, jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state, action):
        data = playground.step(self.mjx_model, state.data, action, 1)
        return state.replace(data=data, obs=data.qpos)


def line_of(cause):
    with open(__file__) as source:
        return next(i for i, line in enumerate(source, 1) if line.endswith(f"  # {cause}\n"))
