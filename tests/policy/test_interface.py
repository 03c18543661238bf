"""Every use of a stored policy gives it the env that it had, or refuses."""

import contextlib
import json
import shutil
import zipfile

import mujoco
import on_disk
import onnx
import pytest
from commands import arguments, error_of, first_lines, resume, train, whole_state
from legged import JOINTS, QUADRUPED, edited, with_mesh
from toys import assert_same

import surefoot
from surefoot.cli import main
from surefoot.faults.recorder import model_file
from surefoot.policy.evaluation import prepared
from surefoot.robots import archives
from surefoot.runs import checkpoints

pytestmark = pytest.mark.slow
XML = "--config.env_overrides.xml"
SWAPPED = ",".join(JOINTS[3:6] + JOINTS[:3] + JOINTS[6:])
SMALL = ["episode_length=20", "train_episode_length=20", "num_evals=1", "num_timesteps=320"]
SMALL += [f"network_factory.{x}_hidden_layer_sizes=4" for x in ("policy", "value")]


def training(out, *flags):
    command = ["ppo", "--config", "joystick_ppo", "--trial", f"{XML}=scene.xml", "--out", str(out)]
    return command + [f"--config.{flag}" for flag in (*SMALL, *flags)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """With an include, an absolute meshdir, and numbers that need more than six digits."""
    project, meshes = (tmp_path_factory.mktemp(x) for x in ("project", "confidential"))
    text = with_mesh(meshes).read_text().replace('"meshes"', f'"{meshes}/meshes"')
    text = text.replace('<motor ctrlrange="-17 17"/>', '<position kp="30" dampratio="0.7"/>')
    text = text.replace("<motor", "<position").replace("0 0.8 -1.6", "0 0.78539816 -1.57079633")
    (project / "body.xml").write_text(text)
    (project / "scene.xml").write_text('<mujoco><include file="body.xml"/></mujoco>')
    with contextlib.chdir(project):
        assert main(training("run")) == 0
    return project, meshes / "meshes/hat.obj"


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """In a folder that has another robot under the same name."""
    monkeypatch.chdir(tmp_path)
    edited(tmp_path, 'mass="4"', 'mass="9"', name="scene.xml")
    return shutil.copytree(trained[0] / "run", tmp_path / "run")


def commands(run):
    """The five that use a stored policy, by name."""
    return {
        "eval": ["eval", run],
        "play": ["play", run],
        "export": ["export", run, "--config.placeholder_meshes=false"],
        "resume": resume(run, "num_timesteps=9999", algorithm="ppo"),
        "init_from": [
            "ppo",
            "--config",
            run,
            f"--config.init_from={run}",
            "--out",
            run.parent / "b",
        ],
    }


def test_a_resume_is_exact_and_nothing_is_said_to_have_changed(trained, run, tmp_path, capsys):
    with contextlib.chdir(trained[0]):
        assert main(training(tmp_path / "unbroken", "num_timesteps=480")) == 0
    assert main(resume(run, "num_timesteps=480", algorithm="ppo")) == 0
    assert main(["eval", str(run)]) == 0 and not capsys.readouterr().err
    assert_same(whole_state(run), whole_state(tmp_path / "unbroken"))


def test_the_kept_robot_and_a_faults_model_tell_of_no_folder(trained, run):
    (kept,) = run.glob("robot-*.mjz")
    with zipfile.ZipFile(kept) as archive:
        assert "confidential" not in str([(x, archive.read(x)) for x in archive.namelist()])
    model = mujoco.MjModel.from_xml_path(str(trained[0] / "scene.xml"))
    assert b"confidential" in model.paths and b"confidential" not in model_file(model)[1]


@pytest.mark.parametrize(
    ("use", "key", "value"),
    [
        *((use, "joints", SWAPPED) for use in ("eval", "play", "export", "resume", "init_from")),
        ("init_from", "pose", "0,0.7,-1.4," * 4),
        ("init_from", "gait.frequency", 2),
        ("init_from", "action_scale", 0.25),
        ("resume", "ctrl_dt", 0.04),
        ("eval", "forward", "-x"),
    ],
)
def test_what_changes_the_meaning_of_a_policys_numbers_is_refused(use, key, value, run, capsys):
    line = error_of([*commands(run)[use], f"--config.env_overrides.{key}={value}"], capsys)
    assert f"{key} was " in line and f"Set env_overrides.{key}=" in line


def rearranged(folder, *changes):
    """The plain quadruped with its actuators in reverse, and another pose."""
    motors = [f'    <motor joint="{name}"/>\n' for name in JOINTS]
    reverse = ("".join(motors), "".join(motors[::-1]))
    return edited(folder, *reverse, "0 0.8 -1.6", "0 0.7 -1.4", *changes, name="other.xml")


def test_another_file_is_driven_as_the_runs_own_robot_was(run, tmp_path):
    before = on_disk.header(run)["deployment"]
    assert main(["export", str(run), f"{XML}={rearranged(tmp_path)}"]) == 0
    meta = {x.key: x.value for x in onnx.load(run / "policy.onnx").metadata_props}
    for key in ("joint_names", "default_pose", "action_scale", "kp", "kv", "clock_frequency"):
        assert json.loads(meta[key]) == before[key]


@pytest.mark.parametrize("use", ["eval", "resume", "init_from"])
def test_reversed_actuators_with_a_renamed_joint_are_refused(use, run, tmp_path, capsys):
    other = rearranged(tmp_path, "rear_right_knee", "last_knee")
    assert "joints was " in error_of([*commands(run)[use], f"{XML}={other}"], capsys)


def test_the_user_may_say_which_joint_takes_a_renamed_ones_place(run, tmp_path, capsys):
    other = rearranged(tmp_path, "rear_right_knee", "last_knee")
    joints = f"--config.env_overrides.joints={','.join(JOINTS[:-1])},last_knee"
    assert main(["export", str(run), f"{XML}={other}", joints]) == 0
    assert "was ['rear_right_knee'] and is now ['last_knee']" in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["missing", "truncated", "another"])
def test_a_kept_robot_is_checked_against_its_digest(damage, run, capsys):
    (kept,) = run.glob("robot-*.mjz")
    contents = {
        "truncated": kept.read_bytes()[:-99],
        "another": archives.archived(QUADRUPED).contents,
    }
    kept.unlink()
    if damage in contents:
        kept.write_bytes(contents[damage])
    for command in commands(run).values():
        line = error_of(command, capsys)
        assert kept.name in line and "set env_overrides.xml" in line


def test_a_subclass_gets_the_runs_robot_too(run, tmp_path):
    (tmp_path / "heir.py").write_text(
        "from surefoot.envs import Joystick\nclass Heir(Joystick): ..."
    )
    with prepared(checkpoints.find(run), {"env": "heir.py:Heir"}) as (_, env):
        assert env.mj_model.body("trunk").mass == pytest.approx(4.2)


def test_a_runs_config_means_the_runs_robot_in_any_folder(run, tmp_path, capsys):
    command = ["ppo", "--config", run / "config.json", "--out", tmp_path / "new"]
    assert " 9.16 kg" in first_lines(command, capsys)
    command[-1] = tmp_path / "heavy"
    assert " 14.2 kg" in first_lines([*command, f"{XML}=scene.xml"], capsys)


@pytest.mark.parametrize("which", ["include", "mesh"])
def test_an_edit_to_any_of_the_robots_files_is_named(which, trained, run, monkeypatch, capsys):
    project, mesh = trained
    path = mesh if which == "mesh" else project / "body.xml"
    text, kept = path.read_text(), f"{path.name} has changed, and the run keeps"
    monkeypatch.chdir(project)
    try:
        path.write_text(text.replace('mass="4"', 'mass="5"').replace("0.05 0.0", "0.06 0.0"))
        with pytest.warns(surefoot.SurefootWarning, match=kept):
            surefoot.load_policy(run).make_env()
        assert main([*training(run), "--resume"]) == 0
    finally:
        path.write_text(text)
    said = capsys.readouterr().err
    assert f"recorded: {path}" in said and "robot was 'robot-" in said


ARM = """
import jax.numpy as jnp
import mujoco_playground as playground
from planted import Rig

XML = '''<worldbody><body><joint name="hip"/><geom size="1" contype="0"/><body pos="0 0 3">
  <joint name="knee"/><geom size="1" contype="0"/></body></body></worldbody>
  <actuator><position joint="hip"/><position joint="knee"/></actuator>'''

class Arm(Rig):
    default_pose = (0.1, 0.2)

    def __init__(self, action_scale=0.5, cubed=False):
        super().__init__(XML)
        self._config = {"gain": 1}
        self.action_scale, self.cubed = action_scale, cubed

    def step(self, state, action):
        ctrl = jnp.array(self.default_pose) + self.action_scale * action ** (3 if self.cubed else 1)
        data = state.data.replace(ctrl=ctrl)
        return state.replace(data=data, reward=-(ctrl**2).sum())
"""


@pytest.fixture
def arm(tmp_path):
    """A run of an env that states nothing but its constants, and that env's file."""
    (file := tmp_path / "arm.py").write_text(ARM)
    train(tmp_path / "run", env=f"{file}:Arm", impl="jax", num_timesteps=32, num_evals=1)
    return tmp_path / "run", file


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (
            'joint="hip"/><position joint="knee"',
            'joint="knee"/><position joint="hip"',
            "joints was",
        ),
        ("(0.1, 0.2)", "(0.1, 0.3)", "pose was [0.1, 0.2] and is now [0.1, 0.3]"),
        ('"gain": 1', '"gain": 2', "gain was 1 and is now 2. Surefoot cannot set that back"),
    ],
)
def test_an_edit_to_any_env_that_cannot_be_set_back_is_refused(old, new, named, arm, capsys):
    run, file = arm
    file.write_text(ARM.replace(old, new))
    unrelated = "--config.env_overrides.cubed=false"
    for command in (["eval", run], ["eval", run, unrelated], resume(run, "num_timesteps=999")):
        assert named in error_of(command, capsys)


def test_a_change_that_is_asked_of_such_an_env_is_named_but_carries_no_policy_over(arm, capsys):
    (run, file), flag = arm, "--config.env_overrides.action_scale=0.3"
    assert main(["eval", str(run), flag]) == 0
    assert "action_scale was 0.5 and is now 0.3" in capsys.readouterr().err
    command = arguments(run.parent / "next", env=f"{file}:Arm", impl="jax", init_from=run)
    assert "action_scale was 0.5" in error_of([*command, flag], capsys)
    assert "action_repeat was 1" in error_of([*command, "--config.action_repeat=2"], capsys)


def test_an_export_without_the_metadata_that_its_env_declares_fails(arm, capsys):
    line = error_of(["export", arm[0], "--config.env_overrides.cubed=true"], capsys)
    assert "do not reproduce its controls" in line and not (arm[0] / "policy.onnx").exists()


def test_so_does_one_whose_env_cannot_be_stepped_without_its_physics(arm, capsys):
    run, file = arm
    on_disk.edit_header(run, deployment=None)
    step = "    def step(self, state, action):\n"
    file.write_text(ARM.replace(step, f"{step}        raise TypeError('no contacts')\n"))
    line = error_of(["export", run], capsys)
    assert "TypeError: no contacts" in line and not (run / "policy.onnx").exists()


def test_so_does_one_whose_robot_cannot_be_built(run, capsys):
    on_disk.edit_header(run, deployment=None)
    next(run.glob("robot-*.mjz")).unlink()
    assert "is missing" in error_of(["export", run], capsys) and not (run / "policy.onnx").exists()
