"""What an exported policy says that its actions drive."""

import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
import numpy as np
import pytest
from ml_collections import ConfigDict
from mujoco import mjx
from toys import Slider

import surefoot
from surefoot.train import deployment

pytestmark = pytest.mark.filterwarnings("ignore:.*placeholder meshes")
XML = """<mujoco><option timestep="0.004"/><worldbody>
  <body><joint name="hip" damping=".5"/><geom size="1"/>
    <body pos="0 0 3"><joint name="knee"/><geom size="1"/></body></body></worldbody>
  <actuator><position name="first" joint="knee" kp="30" kv="2" ctrlrange="-1 .5"/>
    <motor joint="hip" gear="3"/></actuator></mujoco>"""


class Leg:
    action_size = 2

    def __init__(self, law, **stated):
        vars(self).update(stated)
        self.law, self.mj_model = law, mujoco.MjModel.from_xml_string(XML)
        self.mjx_model = mjx.put_model(self.mj_model, impl="jax")

    def reset(self, rng):
        data = mjx.make_data(self.mj_model, impl="jax")
        return playground.State(data, jnp.zeros(1), 0.0, 0.0, {}, {})

    def step(self, state, action):
        ctrl = self.law(state.data, action)
        return state.replace(data=playground.step(self.mjx_model, state.data, ctrl, 5))


def described(env):
    return deployment.describe(env, ConfigDict({"action_repeat": 1}), None, (1,))


def test_the_lists_follow_the_actions_and_say_only_what_applies():
    assert described(Leg(lambda _, action: action[::-1])) == {
        "control_period": 0.02,
        "actuator_names": [None, "first"],
        "joint_names": ["hip", "knee"],
        "kp": [None, 30],
        "kv": [None, 2],
        "joint_damping": [0.5, 0],
        "gear": [3, 1],
        "control_range": [None, [-1, 0.5]],
        "ctrl": "action",
    }


@pytest.mark.parametrize(
    ("law", "scale", "base"),
    [
        (lambda d, a: jnp.clip(0.5 + 0.3 * a, -1, jnp.array([0.5, 9])), 0.3, "default_pose"),
        (lambda d, a: d.qpos[::-1] + a * jnp.array([2, 3]), [2, 3], "joint_position"),
        (lambda d, a: d.ctrl + 0.1 * a, 0.1, "previous_ctrl"),
        (lambda d, a: a, 0.5, None),
        (lambda d, a: 0.4 + 0.3 * a, 0.3, None),
        (lambda d, a: a**3, 1, None),
        (lambda d, a: (d.ctrl + a) / 2, 0.5, None),
        (lambda d, a: d.ctrl + jnp.clip(a - d.ctrl, -0.2, 0.2), 1, None),
        (lambda d, a: 10 * (a - d.qpos[::-1]), 10, None),
    ],
)
def test_stated_constants_are_given_only_if_they_reproduce_the_envs_controls(law, scale, base):
    facts = described(Leg(law, action_scale=scale, default_pose=[0.5, 0.5]))
    assert facts["joint_names"] == ["knee", "hip"]
    if base is None:
        assert not facts.keys() & {"ctrl", "action_scale", "default_pose"}
    else:
        assert (facts["ctrl"], facts["action_scale"]) == (f"{base} + action_scale * action", scale)
        assert facts.get("default_pose") == ([0.5, 0.5] if base == "default_pose" else None)


def test_a_delay_around_the_env_is_listed_and_leaves_the_rule():
    leg = Leg(lambda _, action: 0.2 + 0.3 * action, action_scale=0.3, default_pose=[0.2, 0.2])
    facts = described(surefoot.ActionDelay(leg, (0, 4)))
    assert facts["ctrl"] == "default_pose + action_scale * action"
    assert facts["action_delay"] == [0, 4]


def test_nothing_is_guessed_of_mixed_actions_or_of_an_env_without_a_model():
    assert described(Leg(lambda _, a: a + a[::-1] / 2)) == {"control_period": 0.02}
    assert described(Slider()) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "impl", "base"),
    [("Go1JoystickFlatTerrain", "warp", "default_pose"), ("Go1Getup", "jax", "joint_position")],
)
def test_go1(name, impl, base):
    facts = described(surefoot.envs.load(name, impl, True, num_envs=2, Kp=20))
    assert facts["ctrl"] == f"{base} + action_scale * action"
    assert (facts["control_period"], facts["action_scale"]) == (0.02, 0.5)
    assert (facts["kp"], facts["joint_damping"]) == ([20] * 12, [0.5] * 12)
    assert facts["joint_names"][:4] == [
        f"{x}_joint" for x in ("FR_hip", "FR_thigh", "FR_calf", "FL_hip")
    ]
    np.testing.assert_array_equal(facts["default_pose"][:4], [0.1, 0.9, -1.8, -0.1])
