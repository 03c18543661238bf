"""One model with many kinds of state, for tests of what a step reads."""

import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
from mujoco import mjx

from surefoot.upstream import warp

XML = """<mujoco><option timestep="0.004" iterations="2" ls_iterations="4" {options}>{flag}</option>
  <worldbody>
    <geom type="plane" size="2 2 1" contype="0"/><site name="hook" pos="0 0 1"/>
    <body mocap="true" pos="1 0 .2"><geom size=".1" contype="0" conaffinity="0"/></body>
    <body name="base" pos="0 0 .06" gravcomp=".3"><freejoint/>
      <geom size=".1" conaffinity="0"/><site name="imu" size=".2"/><camera mode="track"/>
      <body name="arm" pos=".2 0 0"><joint name="hinge" range="-1 1" frictionloss=".1"/>
        <geom size=".05" contype="0" conaffinity="0"/><site name="tip" pos=".1 0 0"/></body>
    </body>
  </worldbody>
  <equality><connect body1="arm" anchor="0 0 0" solref="1 1"/></equality>
  <tendon><spatial range="0 .95"><site site="hook"/><site site="tip"/></spatial></tendon>
  <actuator><general joint="hinge" dyntype="filter" dynprm=".1"/></actuator>
  <sensor><accelerometer site="imu"/><subtreelinvel body="base"/></sensor></mujoco>"""


class Tethered:
    """Its start varies in every kind of input. Its step reads `peek` before the physics."""

    action_size = 1

    def __init__(self, impl, options="", flag="", peek=lambda data: 0.0):
        warp.repair_large_scalars()  # Some tests step it bare.
        self.impl, self.peek = impl, peek
        self.mj_model = mujoco.MjModel.from_xml_string(XML.format(options=options, flag=flag))
        self.mjx_model = mjx.put_model(self.mj_model, impl=impl)

    def reset(self, rng):
        sizes = {"naconmax": 32, "njmax": 32} if self.impl == "warp" else {}
        data = mjx.make_data(self.mj_model, impl=self.impl, **sizes)
        noise = jax.random.randint(rng, (7,), -300, 300) / 1024  # Exact, however XLA fuses it.
        data = data.replace(
            qpos=data.qpos.at[7].set(noise[0]),
            qvel=noise,
            act=noise[1:2],
            mocap_pos=data.mocap_pos + noise[2],
            qfrc_applied=noise,
            qfrc_inverse=noise,  # Nothing reads this or writes it.
            geom_xpos=data.geom_xpos.at[0, 2].set(noise[3] / 128),  # On Warp, it moves the floor.
        )
        data = mjx.forward(self.mjx_model, data)
        return playground.State(data, data.sensordata, jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state, action):
        reward = jnp.sum(self.peek(state.data))
        qvel = state.data.qvel * jnp.where(action[0] > 1, jnp.nan, 1)
        data = playground.step(self.mjx_model, state.data.replace(qvel=qvel), action, 2)
        return state.replace(data=data, obs=data.sensordata, reward=reward)
