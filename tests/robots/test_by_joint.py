"""Settings by joint name or glob, and the randomizer's ranges, through each way of giving them."""

import json

import numpy as np
import pytest
from commands import error_of, first_lines, resume
from hypothesis import given
from hypothesis import strategies as st
from legged import JOINTS, QUADRUPED, joystick
from ml_collections import ConfigDict
from toys import keys

import surefoot
from surefoot import SurefootError, SurefootWarning
from surefoot.cli import main
from surefoot.robots import by_joint

KNEES = {"*_knee": 60, "*": 40}  # Sorted, "*" would come first.
KP = [40, 40, 60] * 4


@given(st.permutations(["front_*", "*_knee", "rear_left_roll", "*_right_*"]))
@pytest.mark.filterwarnings("ignore:.*does nothing")
def test_the_first_pattern_that_matches_gives_a_joint_its_value(patterns):
    def first(joint):
        found = [i + 1 for i, x in enumerate(patterns) if x.strip("*") in joint]
        return found[0] if found else None

    stated = {pattern: i + 1 for i, pattern in enumerate(patterns)}
    values = by_joint.numbers("kp", ConfigDict(stated), JOINTS)
    assert [values.get(joint) for joint in JOINTS] == [first(joint) for joint in JOINTS]


def test_each_setting_takes_names_and_leaves_the_other_joints_as_they_were():
    usual = joystick()._config
    env = joystick(
        impl="c",
        joints={"rear_*_roll": False, "*": True},
        pose={"*_knee": -1.5, "rear_left_roll": 0.1},
        kp={"*_roll": 30},
        kv={"*_knee": 0},
        torque_limit={"front_*": 12},
        no_load_speed={"*_knee": 20},
        action_scale={"*_pitch": 0.2},
        armature={"*_knee": 0.03},
    )
    config, front = env._config, env.robot.driven[:3]
    assert config.joints == [x for x in JOINTS if x not in ("rear_left_roll", "rear_right_roll")]
    assert config.pose[:3] == [0, 0.8, -1.5] and config.kp[:2] == [
        30,
        pytest.approx(usual.kp[1], abs=1),
    ]
    assert config.kv[1] > config.kv[2] == 0 and config.action_scale[1] == 0.2
    assert [(x.torque_range[1], x.no_load_speed) for x in front] == [(12, 0), (12, 0), (12, 20)]
    assert env.robot.driven[-1].torque_range == (-17, 17)
    assert env.mj_model.dof_armature[6:9].tolist() == [0.01, 0.01, 0.03]
    held = env.onnx_metadata["held_joints"]["rear_left_roll"]
    assert (held["target"], held["kp"]) == (0.1, 30)


def test_a_list_of_globs_gives_the_order_of_the_actions():
    assert joystick(joints="*_knee,*_pitch")._config.joints == JOINTS[2::3] + JOINTS[1::3]


def test_a_name_may_have_dots_and_brackets(tmp_path):
    (path := tmp_path / "robot.xml").write_text(
        QUADRUPED.read_text().replace('front_left_knee"', 'knee.L[0]"')
    )
    assert joystick(path, kp={"knee.L[0]": 60, "*": 40})._config.kp[:4] == [40, 40, 60, 40]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"kp": {"*_nkee": 60}}, r"kp: the robot has no actuated joint '\*_nkee'. Did you mean"),
        ({"kp": {"*": -1}}, r"kp.\* must be a number, above 0"),
        ({"joints": JOINTS[1:], "pose": {JOINTS[0]: 3}}, "roll is at 3, outside its range"),
        ({"feet": ["front_left_foot", "front_left_shin", "rear_right_foot"]}, "one foot twice"),
        ({"kp": "{*: 40}"}, "put it in quotes"),
        ({"joints": {"*": False}}, "no joint to drive"),
        ({"joints": ["*_knee", "*_pitch"], "action_scale": {"*_roll": 1}}, "no actuated joint"),
        ({"randomize": {"mass": (1.2, 0.8)}}, "the least and then the most"),
        ({"randomize": {"friction": 0}}, "both above 0"),
        ({"randomize": {"kp": (1, 2, 3)}}, "a number or a list of 2"),
        ({"randomize": {"fricton": 1}}, "Did you mean 'randomize.friction'"),
    ],
)
def test_what_cannot_be_applied_is_refused(overrides, message):
    with pytest.raises(SurefootError, match=message):
        joystick(**overrides)


def test_a_pattern_that_comes_too_late_is_told_of():
    with pytest.warns(SurefootWarning, match=r"'\*_knee' does nothing after '\*'"):
        assert joystick(kp={"*": 40, "*_knee": 60})._config.kp == [40] * 12


@pytest.mark.parametrize(
    ("in_file", "flag"),
    [
        (KNEES, "kv=1"),
        (None, f"kp={KNEES}"),
        (25, f"kp={KNEES}"),
        (40, 'kp={"*_knee": 60}'),
        (KNEES, 'joints={"*_roll": false, "*": true}'),
        ({"*": 25}, f"kp={KNEES}"),
        ({"*": 40}, "kp.*_knee=60"),
        ({"*_roll": 5}, f"kp={KP}"),
    ],
)
@pytest.mark.parametrize("kind", ["py", "json"])
def test_patterns_keep_their_order_from_a_file_and_from_flags(
    tmp_path, capsys, kind, in_file, flag
):
    config = {"env": "Joystick", "env_overrides": {"xml": str(QUADRUPED), "kp": in_file}}
    code = f"from ml_collections import ConfigDict\nget_config = lambda: ConfigDict({config})"
    (path := tmp_path / f"CONFIG.{kind.upper()}").write_text(
        code if kind == "py" else json.dumps(config)
    )
    command = ["ppo", "--config", path, "--trial", f"--config.env_overrides.{flag}"]
    assert "kp 40 to 60," in first_lines([*command, "--out", tmp_path / "run"], capsys)


@pytest.mark.slow
def test_a_run_keeps_its_patterns_and_its_ranges(tmp_path, capsys):
    run, stated = tmp_path / "run", {"xml": QUADRUPED, "kp": KNEES, "randomize.friction": "0.2,0.4"}
    command = ["ppo", "--config", "joystick_ppo", "--trial", "--out", str(run)]
    command += [f"--config.env_overrides.{key}={x}" for key, x in stated.items()]
    assert "does nothing with randomization=off" in error_of(
        [*command, "--config.randomization=off"], capsys
    )
    assert main(command) == 0 and main(resume(run, "num_timesteps=1280", algorithm="ppo")) == 0
    assert "warning" not in capsys.readouterr().err
    config = surefoot.load_policy(run).make_env()._config
    assert config.kp == KP and config.randomize.friction == (0.2, 0.4)
    assert json.loads((run / "env_config.json").read_text())["kp"] == KP
    again = ["ppo", "--config", run / "config.json", "--out", tmp_path / "again"]
    assert "kp 40 to 60," in first_lines(again, capsys)

    assert main(["eval", str(run), "--config.randomization=off"]) == 0
    both = ["--config.randomization=off", "--config.env_overrides.randomize.mass=2"]
    assert "does nothing" in error_of(["eval", run, *both], capsys)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The env has changed")
def test_a_resume_takes_an_edited_pattern_in_its_place(tmp_path, capsys):
    def command(kp):
        config = {"env": "Joystick", "env_overrides": {"xml": str(QUADRUPED), "kp": kp}}
        config["network_factory"] = {"policy_obs_key": "state", "value_obs_key": "state"}
        (path := tmp_path / "config.json").write_text(json.dumps(config))
        return ["ppo", "--config", str(path), "--trial", "--resume", "--out", f"{tmp_path}/run"]

    assert main(command(KNEES)) == 0
    capsys.readouterr()
    edited = [*command({"*_knee": 60, "*": 45}), "--config.num_timesteps=1280"]
    assert "kp 45 to 60," in first_lines(edited, capsys)


def test_one_number_fixes_a_range_at_that_much_of_the_files_own():
    stated = {"friction": 0.5, "mass": 2, "payload": 0.25, "kp": 3, "kv": 1, "centre": 0}
    env = joystick(randomize=stated)
    own, drawn = env.mjx_model, surefoot.envs.randomizer("Joystick")(env.mjx_model, keys(2))[0]
    surefoot.wrap(env, randomization_fn=env.domain_randomize)  # Equal frictions still count.
    close = np.testing.assert_allclose
    close(drawn.geom_friction[1, :, 0], own.geom_friction[:, 0] / 2)
    close(drawn.body_mass[1, 1:3], own.body_mass[1:3] * np.array([2.5, 2]), 1e-6)
    close(drawn.actuator_biasprm[1, 0, :3], own.actuator_biasprm[0, :3] * np.array([0, 3, 1]), 1e-6)
    close(drawn.body_ipos[1], own.body_ipos)
