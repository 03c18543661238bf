"""A robot's MJCF through `ppo`, `eval`, `export` and `examples/deploy.py`."""

import contextlib
import json
import os
import runpy
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from commands import ROOT, log_of, resume
from legged import JOINTS, POSE, QUADRUPED, edited, joystick, light_legged, with_mesh

import surefoot
from surefoot.cli import main

DEPLOY = ROOT / "examples/deploy.py"
XML = "--config.env_overrides.xml"
deploy = runpy.run_path(str(DEPLOY))
STATED = {"no_load_speed": 25, "joints": JOINTS[:0:-1], "noise_level": 0.0}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """With a mesh, a held joint, the others in reverse, a torque-speed curve and a history."""
    project = tmp_path_factory.mktemp("project")
    with_mesh(project)
    flags = [f"--config.env_overrides.{key}={value}" for key, value in STATED.items()]
    flags += ["--config.wrappers.observation_history=2", "--config.episode_length=20"]
    flags += ["--config.network_factory.mean_kernel_init_kwargs.scale=0.1"]
    with contextlib.chdir(project):
        command = ["ppo", "--config", "joystick_ppo", f"{XML}=robot.xml", "--trial", "--out", "run"]
        assert main([*command, *flags]) == 0 and main(["export", "run"]) == 0
    return project


@pytest.fixture
def handed_on(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained / "run", tmp_path / "elsewhere")


def test_a_run_evaluates_and_resumes_on_its_own_robot_whatever_became_of_the_xml(
    trained, handed_on, capsys
):
    def score(**settings):
        return surefoot.evaluate(handed_on, **settings)["return_mean"]

    with contextlib.chdir(trained):
        original = score(env_overrides={"xml": "robot.xml"})
    assert score() == pytest.approx(original, rel=1e-4)

    heavier = edited(handed_on.parent, 'mass="4"', 'mass="9"')
    env = surefoot.load_policy(handed_on).make_env()
    assert env.mj_model.body("trunk").mass == pytest.approx(4.2) and env.mj_model.nmesh == 1
    with pytest.warns(surefoot.SurefootWarning, match="kp was .*Using the recorded"):
        assert score(env_overrides={"xml": heavier.name}) != pytest.approx(original, rel=1e-3)

    assert main(resume(handed_on, "num_timesteps=1280", algorithm="ppo")) == 0
    assert "afresh" not in capsys.readouterr().err and log_of(handed_on)[-1]["step"] == 1280
    assert len(list(handed_on.glob("robot-*.mjz"))) == 1


def test_a_change_to_the_xml_is_told_of(trained):
    path = trained / "robot.xml"
    text = path.read_text()
    try:
        path.write_text(text.replace('mass="4"', 'mass="9"'))
        with pytest.warns(surefoot.SurefootWarning, match="keeps the robot that it was trained on"):
            env = surefoot.load_policy(trained / "run").make_env()
    finally:
        path.write_text(text)
    assert env.mj_model.body("trunk").mass == pytest.approx(4.2)


def test_the_controller_has_the_envs_observations_and_torques_from_the_metadata_alone(trained):
    controller = deploy["Controller"](str(trained / "run/policy.onnx"))
    meta, command = controller.meta, np.array([0.3, -0.2, 0.5], np.float32)
    assert meta["joint_names"] == JOINTS[:0:-1] and meta["default_pose"] == POSE[:0:-1]
    assert meta["observation_terms"][0].items() >= {"unit": "rad/s", "frame": "trunk"}.items()
    robot = deploy["Simulation"](str(trained / "robot.xml"), meta)

    env = joystick(trained / "robot.xml", "c", **STATED, command={"seconds": 1000})
    stacked = surefoot.ObservationHistory(env, 2)
    policy, step = surefoot.load_policy(trained / "run"), jax.jit(stacked.step)
    state = jax.jit(stacked.reset)(jax.random.PRNGKey(0))
    state.info["command"] = jnp.array(command)
    for i in range(25):
        # Its own physics, with the metadata's torques, for one step from the env's state.
        robot.data.qpos[:], robot.data.qvel[:] = state.data.qpos, state.data.qvel
        mujoco.mj_forward(robot.model, robot.data)
        ctrl = controller.step(robot.readings(), command)
        if i > 1:  # Until then, the env's history has the command that it drew.
            np.testing.assert_allclose(controller.action, policy(state.obs), atol=1e-4)
        state = step(state, controller.action)
        np.testing.assert_allclose(ctrl, state.data.ctrl[:0:-1], atol=1e-5)
        robot.step(ctrl)
        np.testing.assert_allclose(robot.data.qpos, state.data.qpos, atol=0.04)
    assert np.abs(controller.action).max() > 0.05

    data, far = mujoco.MjData(env.mj_model), np.linspace(-1, 1, 12)
    data.qpos[:], data.qvel[robot.qvel], data.ctrl[::-1] = (
        env.robot.qpos,
        24 * far,
        3 * far[::-1] ** 2,
    )
    mujoco.mj_forward(env.mj_model, data)
    torques = robot.torque(data.ctrl[::-1], data.qpos[robot.qpos], data.qvel[robot.qvel])
    np.testing.assert_allclose(torques, data.qfrc_actuator[robot.qvel], atol=1e-4)


def deployed(*arguments):
    """In a process that cannot import Surefoot or JAX."""
    blocked = "import runpy, sys; sys.modules.update(jax=None, surefoot=None); sys.argv.pop(0); "
    command = [sys.executable, "-c", f"{blocked}runpy.run_path(sys.argv[0], run_name='__main__')"]
    return subprocess.run([*command, DEPLOY, *map(str, arguments)], capture_output=True, text=True)


def test_deploy_reports_standing_and_falling_and_refuses_another_robot(handed_on):
    def report(robot):
        done = deployed(handed_on / "policy.onnx", robot, "--seconds", 1)
        return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else done.stderr

    stood = report(*handed_on.glob("robot-*.mjz"))
    assert not stood["fell"] and max(abs(stood[x]) for x in ("vx", "vy", "yaw_rate")) < 0.2
    assert report(edited(handed_on, 'mass="4"', 'mass="80"'))["fell"]
    floor = '<worldbody><geom type="plane" size="0 0 1" pos="0 0 .5"/>'
    assert report(edited(handed_on, "<worldbody>", floor)) == pytest.approx(stood, abs=0.01)
    assert "no joint 'rear_right_knee'" in report(edited(handed_on, "rear_right_knee", "other"))
    assert "robot-*.mjz can take the place" in report(with_mesh(handed_on, exists=False))


def test_deploys_robot_stands_with_light_legs_and_a_contact_pair_of_its_own(trained, tmp_path):
    meta = deploy["Controller"](str(trained / "run/policy.onnx")).meta | {"kv": [60] * 11}
    pair = '<contact><pair geom1="front_left_foot" geom2="rear_left_foot"/></contact><actuator>'
    (path := light_legged(tmp_path)).write_text(path.read_text().replace("<actuator>", pair))
    robot = deploy["Simulation"](str(path), meta)
    for _ in range(25):
        robot.step(np.array(meta["default_pose"]))
    assert np.abs(robot.data.qvel).max() < 0.5


def test_a_policy_is_not_carried_over_to_its_joints_in_another_order(trained, tmp_path, capsys):
    command = ["ppo", "--config", trained / "run/config.json", f"{XML}={trained}/robot.xml"]
    command += [f"--config.env_overrides.joints={JOINTS[1:]}", f"--config.init_from={trained}/run"]
    assert main([*map(str, command), "--out", str(tmp_path / "run")]) == 2
    assert f"env_overrides.joints={','.join(JOINTS[:0:-1])}" in capsys.readouterr().err


@pytest.mark.extended
def test_the_tutorials_quadruped_learns_to_walk_and_does_so_when_deployed(tmp_path):
    command = ["ppo", "--config", "joystick_ppo", f"{XML}={QUADRUPED}", "--out", tmp_path]
    environment = {k: x for k, x in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    subprocess.run([sys.executable, "-m", "surefoot", *command], check=True, env=environment)
    last = log_of(tmp_path)[-1]
    assert last["eval/tracking_error"] < 0.35 and last["eval/avg_episode_length"] > 950
    assert main(["export", str(tmp_path)]) == 0
    report = json.loads(
        deployed(tmp_path / "policy.onnx", QUADRUPED, "--command", 0.5, 0, 0).stdout
    )
    assert report["vx"] == pytest.approx(0.5, rel=0.25) and not report["fell"]
