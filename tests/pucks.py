"""The smallest joystick task: a free body that its motors push about."""

import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
from mujoco import mjx

XML = """<mujoco><option timestep="0.01" gravity="0 0 0"/><worldbody>
  <geom type="plane" size="1 1 1"/>
  <body pos="0 0 1" euler="0 0 90"><freejoint/><geom size=".1" mass="1"/><site name="s"/></body>
  </worldbody><actuator><motor site="s" gear="25 0 0 0 0 0"/><motor site="s" gear="0 25 0 0 0 0"/>
  </actuator></mujoco>"""


class Puck:
    """An action of 1 gains it 0.5 m/s. Its clipped reward is 0 unless it is within 0.01 m/s."""

    action_size, dt = 2, 0.02

    def __init__(self, impl="jax", reads_contacts=False, solver="Newton"):
        self.mj_model = mujoco.MjModel.from_xml_string(
            XML.replace("<option", f'<option solver="{solver}"')
        )
        self.mjx_model = mjx.put_model(self.mj_model, impl=impl)
        self.reads_contacts = reads_contacts

    def reset(self, rng):
        command = jax.random.uniform(rng, (3,), minval=-1, maxval=1)
        data = mjx.make_data(self.mj_model, impl=self.mjx_model.impl)
        return playground.State(
            data, command[:2], 0.0, 0.0, {"reward/near": 0.0}, {"command": command}
        )

    def step(self, state, action):
        data = playground.step(self.mjx_model, state.data, action, 2)
        gap = state.info["command"][:2] - jnp.array([data.qvel[1], -data.qvel[0]])
        near = 0.01 - jnp.linalg.norm(gap)
        if self.reads_contacts:
            near += 0 * data._impl.contact.dist.sum()
        reward = self.dt * jnp.maximum(near, 0)
        return state.replace(data=data, obs=gap, reward=reward, metrics={"reward/near": near})
