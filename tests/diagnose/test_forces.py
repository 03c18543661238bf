"""Removing a kind of force from MJX's step equals compiling the model without it in C MuJoCo."""

import re

import jax
import mujoco
import numpy as np
import pytest
from mujoco import mjx

from surefoot.diagnose import forces

XML = """<mujoco><option timestep=".002" density="900" viscosity="2"/>
  <default><geom size=".1" condim="1" contype="0" conaffinity="0"/><joint type="slide"/></default>
  <worldbody><geom name="floor" type="plane" size="1 1 1" conaffinity="1"/>
    <body pos="0 0 .09"><joint name="a" stiffness="90" damping="9" springref="1"/>
      <geom contype="1"/></body>
    <body pos="1 0 .09"><joint name="b" range=".02 1" frictionloss="5"/><geom name="b"/></body>
    <body pos="2 0 1"><joint name="c"/><geom/></body></worldbody>
  <contact><pair geom1="floor" geom2="b" condim="1"/></contact>
  <tendon><fixed stiffness="70" damping="7" springlength="1" range=".01 1" frictionloss="3">
    <joint joint="c" coef="1"/></fixed></tendon>
  <equality><joint joint1="c" joint2="a" polycoef=".01 1 0 0 0"/></equality>
  <actuator><position joint="b" kp="500" kv="20"/></actuator></mujoco>"""
IN_XML = {
    "actuators": "<position [^>]*>",
    "contacts": ' contype="1"|<pair [^>]*>',
    "springs and dampers": r' (stiffness|damping)="\d+"',
    "equalities": "<equality>.*</equality>",
    "applied forces": "nothing",
    "limits": ' range="[^"]*"',
    "friction loss": r' frictionloss="\d"',
    "fluid forces": r' (density|viscosity)="\d+"',
    "gravity": "nothing",
}


def started(model, is_pushed=True):
    data = mujoco.MjData(model)
    data.qvel = [-0.3, -0.2, 0.4]
    data.xfrc_applied[3, 2], data.qfrc_applied[0] = 60 * is_pushed, 40 * is_pushed
    return data


@pytest.mark.slow
def test_each_kind_is_removed_and_no_other():
    model = mujoco.MjModel.from_xml_string(XML)
    kinds = forces.by_kind(model)
    assert list(kinds) == list(IN_XML)
    on_device, data = mjx.put_model(model), mjx.put_data(model, started(model))
    step = jax.jit(lambda masks: forces.step_without(masks, mjx.step, on_device, data).qacc)
    whole = step(forces.masks_of(model, []))
    for kind, elements in kinds.items():
        lesser = mujoco.MjModel.from_xml_string(re.sub(IN_XML[kind], "", XML))
        lesser.opt.gravity *= kind != "gravity"
        expected = started(lesser, kind != "applied forces")
        mujoco.mj_forward(lesser, expected)
        actual = step(forces.masks_of(model, elements))
        np.testing.assert_allclose(actual, expected.qacc, atol=2e-3, err_msg=kind)
        assert np.abs(actual - whole).max() > 2e-2, kind
