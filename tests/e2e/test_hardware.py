"""The `Supervisor` of `examples/deploy.py`: its map of the motors, its ramp and its stop."""

import json

import numpy as np
import pytest
from commands import ROOT
from e2e.test_own_robot import deploy, deployed
from hypothesis import given
from hypothesis import strategies as st
from legged import JOINTS, POSE, QUADRUPED

from surefoot.cli import main

AHEAD = [0.5, 0, 0]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("walking") / "policy.onnx")
    assert main(["export", str(ROOT / "tests/fixtures/run_v2_walking"), "--out", path]) == 0
    return path


def supervisor(policy, names=JOINTS):
    return deploy["Supervisor"](deploy["Controller"](policy), names)


def standing(**changes):
    joints = {"joint_position": np.array(POSE), "joint_velocity": np.zeros(12)}
    return joints | {"gyro": np.zeros(3), "gravity": [0, 0, -1], "time": 0} | changes


@given(st.permutations(range(12)))
def test_the_drivers_order_changes_nothing_but_the_order(policy, order):
    plain, shuffled = supervisor(policy), supervisor(policy, [JOINTS[i] for i in order])
    rng = np.random.default_rng(0)
    for now in 0.02 * np.arange(6):  # Through a short ramp, and into the policy.
        joints = {"joint_position": POSE + rng.uniform(-0.03, 0.03, 12)}
        joints["joint_velocity"] = rng.normal(size=12)
        theirs = shuffled.step(
            standing(**{k: x[order] for k, x in joints.items()}, time=now), AHEAD, now
        )
        ours = np.array(plain.step(standing(**joints, time=now), AHEAD, now))
        np.testing.assert_allclose(theirs, ours[:, order])
    assert plain.controller.steps > 1 and not plain.stopped


@pytest.mark.parametrize("names", [JOINTS[1:], [*JOINTS, "arm"], [JOINTS[1], *JOINTS[1:]]])
def test_every_motor_is_named_once(policy, names):
    with pytest.raises(ValueError, match="Name each of the motors"):
        supervisor(policy, names)


@pytest.mark.parametrize("period", [0.02, 0.002])
def test_the_ramp_is_slow_however_often_it_is_called_and_the_joints_must_follow(policy, period):
    ramping, start = supervisor(policy), POSE + np.linspace(-1, 0.5, 12)
    times = np.arange(0, 1.97, period)
    sent = [ramping.step(standing(joint_position=start, time=x), AHEAD, x).ctrl for x in times]
    np.testing.assert_allclose(sent, start + np.outer(times / 2, POSE - start), atol=1e-9)
    assert ramping.controller.steps == 0 and not ramping.stopped
    ramping.step(standing(joint_position=start, time=2), AHEAD, 2)
    assert "not reached the pose" in ramping.stopped


def test_a_command_is_held_to_the_range_of_training(policy):
    most, more = (supervisor(policy).step(standing(), [x, 0, 0], 0).ctrl for x in (0.99, 50))
    assert (most == more).all()


def test_readings_in_degrees_or_a_stalled_loop_stop_it(policy):
    first, second = supervisor(policy), supervisor(policy)
    first.step(standing(joint_position=np.degrees(POSE)), AHEAD, 0)
    for now in (0, 1):
        second.step(standing(time=now), AHEAD, now)
    assert "radians" in first.stopped and "stalled" in second.stopped


@pytest.mark.parametrize(
    ("amiss", "reason"),
    [
        ({"time": -0.1}, "stale"),
        ({"time": np.nan}, "stale"),
        ({"gravity": [0, 0.9, -0.44]}, "tipped"),
        ({"gravity": [0, 0, -9.81]}, "unit vector"),
        ({"fault": [False] * 11 + [True]}, "driver"),
        ({"joint_position": np.full(12, np.nan)}, "not finite"),
        ({"gyro": np.full(3, np.inf)}, "not finite"),
        ({"gyro": np.zeros(2)}, "No sensor"),
    ],
)
def test_anything_amiss_damps_the_motors_for_good(policy, amiss, reason):
    stopping = supervisor(policy)
    assert stopping.step(standing(), AHEAD, 0.05).kp.min() == 22
    for readings in (standing(**amiss), standing()):
        targets = stopping.step(readings, AHEAD, 0.05)
        assert not targets.kp.any() and targets.kv == pytest.approx(2.2)
        assert np.isfinite(targets).all() and reason in stopping.stopped


def test_a_stopped_robot_sinks_gently(policy):
    def fastest(damping):
        robot, limp = deploy["Simulation"](str(QUADRUPED), meta), stopping.limp()
        speeds = []
        for _ in range(100):
            robot.step(limp.ctrl, limp.kp, damping * limp.kv)
            speeds.append(-robot.data.qvel[2])
        assert robot.centre()[2] < robot.first_z / 2
        return max(speeds)

    meta = (stopping := supervisor(policy)).controller.meta
    assert fastest(1) < fastest(0) / 3


def test_a_robot_that_lies_limp_gets_up_and_walks(policy):
    done = deployed(policy, QUADRUPED, "--lying", "--command", *AHEAD, "--seconds", 8)
    report = json.loads(done.stdout)
    assert not report["fell"] and abs(report["climbed"]) < 0.05 and done.returncode == 0
    assert 0.25 < report["vx"] < 0.44  # The ramp took a part of the time.
