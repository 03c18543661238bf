"""`rough_ppo` from a flat run, through resuming, evaluating, drawing and `examples/deploy.py`."""

import ctypes.util
import io
import json
import re
import shutil
import subprocess
import sys

import imageio_ffmpeg
import jax
import mujoco
import numpy as np
import pytest
from commands import log_of, resume
from e2e.test_own_robot import DEPLOY, deploy, deployed
from e2e.test_play import field, playing
from legged import QUADRUPED, of_pairs, scene
from PIL import Image
from playwright.sync_api import expect

import surefoot
from surefoot.cli import main
from surefoot.policy import evaluation
from surefoot.policy.session import Session
from surefoot.runs import checkpoints

pytestmark = pytest.mark.slow
XML = f"--config.env_overrides.xml={QUADRUPED}"
SHORT = ["--trial", "--config.episode_length=20", "--config.train_episode_length=10"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    flat, rough = (tmp_path_factory.mktemp("runs") / name for name in ("flat", "rough"))
    assert main(["ppo", "--config", "joystick_ppo", XML, *SHORT, "--out", str(flat)]) == 0
    command = ["ppo", "--config", "rough_ppo", XML, *SHORT, f"--config.init_from={flat}"]
    command += ["--config.env_overrides.noise_level=0", "--out", str(rough)]
    assert main(command) == 0 and main(["export", str(rough)]) == 0
    return flat, rough


def test_the_curriculum_is_logged_and_goes_on_after_a_resume(runs, tmp_path, capsys):
    def levels():
        arrays = checkpoints.find(run).rollout_state().arrays_of(0)
        return arrays["envs/info/terrain_levels"]

    run = shutil.copytree(runs[1], tmp_path / "run")
    before, last = levels(), log_of(run)[-1]
    assert 0.1 <= last["episode/terrain_level_per_step"] < 0.2 and before.min() < 0.11
    assert not any("terrain_level" in name for name in last if name.startswith("eval/"))
    assert main(resume(run, f"num_timesteps={last['step'] + 1}", algorithm="ppo")) == 0
    assert "terrain level 0.1" in capsys.readouterr().out
    assert (levels() <= before).all() and levels().sum() < before.sum()  # None gets anywhere yet.


def test_a_policy_keeps_its_senses_on_other_ground(runs):
    for run, kinds in zip(runs, ("stairs_up", []), strict=True):
        with pytest.warns(surefoot.SurefootWarning, match="Using the recorded"):
            found = surefoot.evaluate(run, env_overrides={"terrain": {"kinds": kinds}})
        assert found["length_mean"] == 20


def test_a_flat_policy_stays_blind_on_the_ground_of_a_subclass(runs, tmp_path):
    (path := tmp_path / "own.py").write_text(
        "from surefoot.envs import Joystick\nclass Own(Joystick): ..."
    )
    with pytest.warns(surefoot.SurefootWarning, match="Using the recorded"):
        found = surefoot.evaluate(
            runs[0], f"{path}:Own", env_overrides={"terrain": {"kinds": "stairs_up"}}
        )
    assert found["length_mean"] == 20


def test_a_scans_weights_are_not_carried_to_other_points(runs, tmp_path, capsys):
    command = ["ppo", "--config", "rough_ppo", XML, *SHORT, f"--config.init_from={runs[1]}"]
    command += ["--config.env_overrides.terrain.scan_size=5,11", "--out", str(tmp_path / "run")]
    assert main(command) != 0
    assert "Set env_overrides.terrain.scan_size=" in capsys.readouterr().err


def test_deploys_rays_on_fixed_stairs_give_the_scan_of_the_same_stairs_in_training(runs):
    meta = deploy["Controller"](str(runs[1] / "policy.onnx")).meta
    robot = deploy["Simulation"](str(QUADRUPED), meta, 0.12)
    env = surefoot.load_policy(runs[1]).make_env()
    state = jax.jit(env.reset)(jax.random.PRNGKey(0))
    info = state.info | {"terrain_kind": 0, "terrain_step": 0.12}
    readings = jax.jit(env.unwrapped.readings)
    data = mujoco.MjData(env.mj_model)
    for x, z, yaw in ((0.1, 0, 0), (0.9, 0.2, 0.6), (1.2, 0.4, -2.5)):
        data.qpos[:] = env.unwrapped.robot.qpos
        data.qpos[:3] += (x, 0, z)
        mujoco.mju_euler2Quat(data.qpos[3:7], [0.1, -0.2, yaw], "XYZ")
        mujoco.mj_kinematics(env.mj_model, data)
        posed = state.data.replace(xpos=data.xpos, xmat=data.xmat.reshape(-1, 3, 3))
        robot.data.qpos[:] = data.qpos
        robot.data.qpos[0] += 1 - 0.45  # From one first step to the other.
        mujoco.mj_forward(robot.model, robot.data)
        scan = robot.readings()["scan"]
        np.testing.assert_allclose(scan, readings(posed, info)["scan"], atol=1e-4)
        assert np.ptp(scan) > 0.11


def test_deploys_stairs_bear_a_robot_of_pairs_and_it_reports_the_rise(runs, tmp_path):
    policy, path = runs[1] / "policy.onnx", of_pairs(tmp_path)
    meta = deploy["Controller"](str(policy)).meta
    robot = deploy["Simulation"](str(path), meta | {"standing_qpos": None}, 0.1)
    robot.data.qpos[:] = meta["standing_qpos"]
    robot.data.qpos[:3] += (4, 0, 0.6 - 0.5)
    for _ in range(25):
        robot.step(np.array(meta["default_pose"]))
    assert robot.centre()[2] == pytest.approx(0.1 + 0.27, abs=0.04)

    # It is put on the top step and holds its pose: an untrained policy falls on some CPUs.
    source = DEPLOY.read_text().replace(
        "*supervisor.step(readings, options.command, robot.data.time)", "pose"
    )
    put = "= 0, []; pose = controller.ctrl; robot.data.qpos[:3] += (4, 0, 0.6)"
    (carried := tmp_path / "carried.py").write_text(source.replace("= robot.data.time, []", put))
    command = [sys.executable, carried, policy, QUADRUPED, "--seconds=1", "--stairs=0.1"]
    report = json.loads(subprocess.check_output(command))
    assert report["climbed"] == pytest.approx(0.6, abs=0.04) and not report["fell"]
    assert "in metres" in deployed(policy, QUADRUPED, "--stairs", 12).stderr


def test_deploys_rays_meet_a_meshs_hull_as_feet_do(runs, tmp_path):
    ring = (
        '<asset><mesh name="ring" builtin="supertorus" params="16 .3 1 1" scale="1 .6 .2"/></asset>'
    )
    geoms = '<geom type="plane" size="0 0 1"/><geom type="mesh" mesh="ring" pos="2 0 0"/>'
    meta = deploy["Controller"](str(runs[1] / "policy.onnx")).meta
    robot = deploy["Simulation"](str(scene(tmp_path, geoms, ring)), meta)
    assert robot.ground_at([2, 0]) == pytest.approx(0.06, abs=2e-3)


def test_play_draws_the_chosen_ground_well_beyond_the_robot(runs):
    with evaluation.prepared(checkpoints.find(runs[1]), {}) as (policy, env):
        session = Session(env, policy.config, policy)
        for kind, sign in (("stairs_up", 1), ("stairs_down", -1)):
            session.ground = kind, 0.05
            session.reset()
            for _ in range(3):
                session.step(np.zeros(3))
            boxes = session.data.mocap_pos
            assert np.abs(boxes[:, :2]).max(axis=0).min() > 2
            assert 0.299 < (sign * boxes[:, 2]).max() < 0.41 and (sign * boxes[:, 2]).min() == 0
        model = session.model
        is_box = model.body_mocapid[model.geom_bodyid] >= 0
        assert (model.geom_rgba[is_box, 3] == (model.geom_contype[is_box] == 0)).all()  # Not twice.


@pytest.mark.extended
def test_the_ground_is_chosen_in_a_real_browser(runs):
    def shades():
        return np.array(Image.open(io.BytesIO(page.screenshot())), int)[:, :150]

    with playing(runs[1]) as (page, _):
        expect(field(page, "Ground")).to_have_value("stairs_up")
        expect(field(page, "Time")).to_have_value(re.compile(r"^[1-9]"))
        page.get_by_role("checkbox").first.dispatch_event("click")  # Pause, so nothing else moves.
        before = shades()
        while np.abs(before - (before := shades())).mean() > 0.3:
            pass
        field(page, "Step (m)").fill("0")
        assert any(np.abs(shades() - before).mean() > 3 for _ in range(30))


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="It needs libosmesa6.")
def test_a_video_has_the_ground_all_around(runs, tmp_path):
    overrides = {"terrain": {"kinds": "flat"}}
    surefoot.evaluate(runs[1], video=tmp_path / "a.mp4", env_overrides=overrides, episode_length=2)
    frames = imageio_ffmpeg.read_frames(tmp_path / "a.mp4")
    width, height = next(frames)["size"]
    pixels = np.frombuffer(next(frames), np.uint8).reshape(height, width, 3)
    assert (pixels[height // 2 :].max(axis=2) > 20).mean() > 0.97  # The sky is black.
