"""Balls that start apart in the air and pile up, on Warp."""

import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
from mujoco import mjx

BALLS = "".join(
    f'<body pos="{0.19 * (i % 2)} 0 {0.13 + 0.23 * i}"><freejoint/><geom size="0.1"/></body>'
    for i in range(3)
)
XML = f"""<mujoco><option timestep="0.01" iterations="1" ls_iterations="1"/>
    <worldbody><geom type="plane" size="5 5 1"/>{BALLS}</worldbody></mujoco>"""


class Pile:
    action_size = 1

    def __init__(self, naconmax=None, njmax=None):
        self.sizes = {"naconmax": naconmax, "njmax": njmax}
        self.mj_model = mujoco.MjModel.from_xml_string(XML)
        self.mjx_model = mjx.put_model(self.mj_model, impl="warp")

    def reset(self, rng):
        data = mjx.make_data(self.mj_model, impl="warp", **self.sizes)
        return playground.State(data, data.qpos, jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state, action):
        data = playground.step(self.mjx_model, state.data, jnp.zeros(0), 2)
        return state.replace(data=data, obs=data.qpos)
