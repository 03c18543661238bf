"""The report's measurements, on motions whose answers are known."""

import mujoco
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot.report.conditions import swept_values
from surefoot.report.mechanics import Mechanics
from surefoot.upstream.mjx_fields import STATE_FIELDS

FLOOR = '<geom type="plane" size="0 0 1" friction=".2"/>'


def measured(bodies, actuator="", controls=((),) * 25, qvel=0, substeps=10):
    model = mujoco.MjModel.from_xml_string(
        f'<mujoco><option cone="elliptic"/><worldbody>{bodies}</worldbody>'
        f"<actuator>{actuator}</actuator></mujoco>"
    )
    data, rows = mujoco.MjData(model), []
    data.qvel[:] = qvel
    for ctrl in controls:
        data.ctrl[:] = ctrl
        mujoco.mj_step(model, data, substeps)
        rows.append([np.array(getattr(data, name)) for name in STATE_FIELDS])
    states = dict(zip(STATE_FIELDS, map(np.array, zip(*rows, strict=True)), strict=True))
    return Mechanics(model, 1, [states])


def flywheel(joint=""):
    """With an inertia of 1."""
    return f"""<body><joint name="j" {joint}/><inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/>
    </body>"""


def test_a_torque_that_peaks_between_two_actions_is_seen():
    # Each new target is 0.2 rad away. Within a step, the damping takes nearly all of the torque.
    servo = '<position joint="j" kp="100" kv="200" forcerange="-25 25"/>'
    (joint,) = measured(flywheel(), servo, [[0.1], [-0.1]] * 10, substeps=20).joints()
    assert joint["torque_peak"] == pytest.approx(20, rel=0.03)
    assert joint["torque_limit"] == 25 and joint["at_torque_limit"] == 0
    assert (joint["shake"], joint["shake_torque"]) == pytest.approx((0.1, 10))


def test_a_geared_motor_is_at_its_limit_and_then_at_its_stop():
    motor = '<motor joint="j" gear="-4" ctrlrange="-1 .5"/>'
    (free,) = measured(flywheel(), motor, [[1]] * 26 + [[-0.6]] * 25).joints()
    assert (free["torque_limit"], free["at_torque_limit"]) == (4, 0.5)  # Its lower limit is -2.
    assert free["torque_rms"] == pytest.approx(np.sqrt((2**2 + 2.4**2) / 2))
    assert free["speed_peak"] == pytest.approx(2 * 0.52, rel=0.01) and free["at_stop"] == 0

    (stopped,) = measured(flywheel('range="-14.324 14.324"'), motor, [[1]] * 101).joints()
    assert stopped["at_stop"] == pytest.approx(0.76, abs=0.04)  # A quarter radian takes 0.5 s.


def test_a_sliding_foot_slips_and_a_rolling_one_does_not():
    box = """<body pos="0 0 .02"><freejoint/>
    <geom name="sole" type="box" size=".2 .2 .02" friction=".1"/></body>"""
    sliding = measured(FLOOR + box, qvel=[0, 2, 0, 0, 0, 0])
    (foot,) = sliding.feet()
    assert foot["name"] == "sole" and sliding.friction() == pytest.approx(0.2)
    assert foot["slip"] == pytest.approx(2 - 0.2 * 9.81 * 0.26, rel=0.05)  # Halfway through.

    ball = '<body pos="0 0 .1"><freejoint/><geom size=".1"/></body>'
    (foot,) = measured(FLOOR + ball, qvel=[1, 0, 0, 0, 10, 0]).feet()
    assert foot["slip"] < 0.01 and foot["duty"] == 1 and foot["clearance"] is None


def test_a_hop_has_its_height_its_rate_and_its_impact():
    ball = '<body pos="0 0 .15"><freejoint/><geom size=".1" priority="1" solref="-4e4 0"/></body>'
    (foot,) = measured(FLOOR + ball, controls=[()] * 50).feet()
    speed = np.sqrt(2 * 9.81 * foot["clearance"])
    assert foot["clearance"] == pytest.approx(0.05, rel=0.25)
    assert foot["impact"] == pytest.approx(speed, rel=0.06)
    assert foot["frequency"] == pytest.approx(4, abs=0.2) and foot["duty"] < 0.15


def test_a_wheel_is_no_foot():
    cart = """<body pos="0 0 .1"><joint type="slide" axis="1 0 0"/><joint type="slide"/>
    <inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/>
    <body><joint name="j" axis="0 1 0"/><geom size=".1"/></body></body>"""
    rolling = measured(FLOOR + cart, '<motor joint="j"/>', [[0]] * 50)
    assert rolling.feet() == [] and rolling.friction() == pytest.approx(1)
    assert rolling.joints()[0]["torque_limit"] is None


def ranges(low, high):
    return st.tuples(*[st.integers(low, high).map(lambda x: x / 100)] * 2).map(sorted)


@given(ranges(5, 300), ranges(-50, 300), ranges(0, 500), st.integers(0, 20))
def test_a_sweep_holds_the_range_of_training_and_goes_well_past_it(friction, payload, push, delay):
    trained = {"friction": friction, "payload": payload, "push": push, "latency": (0, delay)}
    swept = swept_values(trained)
    for name, (low, high) in trained.items():
        assert {low, high} <= set(swept[name]) and swept[name] == sorted(set(swept[name]))
        assert sum(x > high for x in swept[name]) >= (1 if name == "friction" else 4)
    assert 0 < swept["friction"][0] < friction[0] / 4
