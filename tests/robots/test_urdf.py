"""A URDF loads as its maker ships it."""

import runpy

import mujoco
import numpy as np
import pytest
from commands import ROOT
from legged import joystick

from surefoot import SurefootError
from surefoot.cli import main
from surefoot.faults.env_spec import loaded_spec

LEGS = {"fl": (0.16, 0.09), "fr": (0.16, -0.09), "hl": (-0.16, 0.09), "hr": (-0.16, -0.09)}
POSE = {"*_hip": 0.7, "*_knee": -1.4}
MASS = 4 + 4 * (0.5 + 0.2)
CUBE = "".join(
    f"v {x} {y} {z}\n" for x in (-0.02, 0.02) for y in (-0.02, 0.02) for z in (-0.02, 0.02)
)
CUBE += "f 1 2 4 3\nf 5 7 8 6\nf 1 5 6 2\nf 3 4 8 7\nf 1 3 7 5\nf 2 6 8 4\n"


def link(name, mass=0, inside="", inertia=(2e-3, 2e-3, 2e-3)):
    moments = 'ixx="{}" iyy="{}" izz="{}" ixy="0" ixz="0" iyz="0"'.format(*inertia)
    inertial = f'<inertial><mass value="{mass}"/><inertia {moments}/></inertial>' if mass else ""
    return f'<link name="{name}">{inertial}{inside}</link>'


def joint(name, kind, parent, child, at=(0, 0, 0), inside=""):
    ends = f'<parent link="{parent}"/><child link="{child}"/><axis xyz="0 1 0"/>'
    origin = '<origin xyz="{} {} {}"/>'.format(*at)
    return f'<joint name="{name}" type="{kind}">{ends}{origin}{inside}</joint>'


def shape(tag, geometry):
    return f"<{tag}><geometry>{geometry}</geometry></{tag}>"


def mesh(tag, name):
    return shape(tag, f'<mesh filename="{name}"/>')


def urdf(folder, *changes, trunk="", foot=None, name="robot.urdf", encoding="utf-8"):
    """As ROS has them: an empty root link, and feet on links of their own that weigh nothing."""
    parts = [link("root"), joint("mount", "fixed", "root", "trunk")]
    parts.append(link("trunk", 4, trunk + shape("collision", '<box size=".4 .3 .1"/>')))
    for leg, (x, y) in LEGS.items():
        hip = '<limit lower="-2" upper="2" effort="12" velocity="30"/>'
        knee = '<limit lower="-2.6" upper="-.5" effort="18" velocity="20"/>'
        parts += [
            link(f"{leg}_thigh", 0.5),
            link(f"{leg}_shin", 0.2, shape("collision", '<sphere radius=".03"/>')),
            link(f"{leg}_foot", 0, foot or shape("collision", '<sphere radius=".02"/>')),
            joint(f"{leg}_hip", "revolute", "trunk", f"{leg}_thigh", (x, y, 0), hip),
            joint(f"{leg}_knee", "revolute", f"{leg}_thigh", f"{leg}_shin", (0, 0, -0.16), knee),
            joint(f"{leg}_ankle", "fixed", f"{leg}_shin", f"{leg}_foot", (0, 0, -0.16)),
        ]
    text = f'<?xml version="1.0" encoding="{encoding}"?><robot name="r">{"".join(parts)}</robot>'
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text, encoding)
    return folder / name


def loaded(path, **overrides):
    return joystick(path, "c", **{"pose": POSE} | overrides)


def test_it_has_its_own_masses_efforts_and_speeds_and_says_what_was_assumed(tmp_path):
    env = loaded(urdf(tmp_path))
    assert env.mj_model.body_mass.sum() == pytest.approx(MASS, abs=1e-6)
    assert [(x.torque_range[1], x.no_load_speed) for x in env.robot.driven] == [
        (12, 30),
        (18, 20),
    ] * 4
    assert env.mj_model.dof_armature[6:8].tolist() == pytest.approx([0.004, 0.009])
    assert env.summary["feet"] == "fl_foot, fr_foot, hl_foot, hr_foot"
    assert all(x in env.summary["assumed"] for x in ("armature", "free base", "own links"))

    stated = loaded(urdf(tmp_path), armature={"*_knee": 0.03}, no_load_speed=0)
    assert stated.mj_model.dof_armature[6:8].tolist() == pytest.approx([0.004, 0.03])
    assert joystick(urdf(tmp_path), "jax", pose=POSE, no_load_speed=0).action_size == 8


def test_with_no_pose_that_stands_it_asks_for_one_by_name(tmp_path):
    with pytest.raises(SurefootError, match=r"Set pose by joint names.*fl_hip, fl_knee"):
        loaded(urdf(tmp_path), pose=None)


@pytest.mark.parametrize(
    "changes",
    [
        (
            '<link name="root">',
            f'<link name="world"/>{joint("j", x, "world", "root")}<link name="root">',
        )
        for x in ("floating", "fixed")
    ]
    + [
        ('ixx="0.002"', 'ixx="0.009"'),
        ('<robot name="r">', '<robot name="r" xmlns="a"><gazebo><sensor:camera/></gazebo>'),
    ]
    + [("<?xml", "\n<!-- ---- legs ---- --><?xml"), ("</robot>", "</robot>\0")]
    + [('type="fixed"><parent link="root"', 'type="floating"><parent link="root"')]
    + [('<link name="root">', '<link name="root">' + shape("visual", '<sphere radius="0"/>'))],
)
def test_other_ways_of_writing_it_give_the_same_robot(tmp_path, changes):
    env = loaded(urdf(tmp_path, *changes))
    assert env.mj_model.body_mass.sum() == pytest.approx(MASS, abs=1e-6) and env.mj_model.nv == 14
    assert ("a possible inertia for trunk" in env.summary["assumed"]) == ("ixx" in changes[0])


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_it_loads_in_the_encoding_that_it_declares(tmp_path, encoding):
    path = urdf(tmp_path, "trunk", "tórax", name="ROBOT.URDF", encoding=encoding)
    assert loaded(path).mj_model.body("tórax").mass == 4


def test_limits_that_were_never_filled_in_are_no_limits(tmp_path):
    zeros = 'effort="0" velocity="0"'
    env = loaded(
        urdf(tmp_path, 'effort="12" velocity="30"', zeros, 'effort="18" velocity="20"', zeros)
    )
    assert env.action_size == 8 and "none (set torque_limit)" in env.summary["motors"]


def test_a_placeholder_for_a_limit_gives_no_absurd_armature(tmp_path):
    env = loaded(urdf(tmp_path, 'effort="12" velocity="30"', 'effort="1000" velocity="10"'))
    assert env.mj_model.dof_armature[6] == pytest.approx(0.003 * MASS)


def test_a_joint_that_mimics_another_follows_it_and_has_no_motor(tmp_path):
    mimic = '<limit effort="5" velocity="9"/><mimic joint="fl_knee" multiplier="-1"/>'
    tail = link("flag", 0.1) + joint("wag", "continuous", "trunk", "flag", inside=mimic)
    env = loaded(urdf(tmp_path, "</robot>", f"{tail}</robot>"))
    assert env.action_size == 8 and "no motor on wag" in env.summary["assumed"]
    assert env.robot.qpos[env.mj_model.joint("wag").qposadr[0]] == pytest.approx(1.4, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("package://dog/meshes/cube.obj", "ws/dog-main/meshes"),
        ("package://parts/meshes/cube.obj", "ws/parts/meshes"),
        ("../meshes/cube.obj", "ws/dog-main/meshes"),
        ("..\\meshes\\cube.obj", "ws/dog-main/meshes"),
        ("file://{}/elsewhere/cube.obj", "elsewhere"),
    ],
)
def test_meshes_are_found_and_visual_ones_that_cannot_be_had_are_left_out(tmp_path, name, place):
    folder, name = tmp_path / "ws/dog-main/urdf", name.format(tmp_path)
    (tmp_path / place).mkdir(parents=True)
    (tmp_path / place / "cube.obj").write_text(CUBE)
    shown = "".join(mesh("visual", x) for x in (name, "gone.stl", "hull.dae", "torn.stl"))
    path = urdf(folder, trunk=shown, foot=mesh("collision", name))
    (folder / "hull.dae").write_text("<COLLADA/>")
    (folder / "torn.stl").write_bytes(b"torn")
    env = loaded(path)
    assert (env.mj_model.geom_type == int(mujoco.mjtGeom.mjGEOM_MESH)).sum() == 5
    assert "3 visual meshes left out" in env.summary["assumed"]
    assert env.mj_model.body_mass.sum() == pytest.approx(MASS, abs=1e-6)
    assert str(tmp_path / place / "cube.obj") in loaded_spec(env)["sources"]
    assert str(tmp_path).encode() not in env.mj_model.paths


def test_what_it_cannot_do_without_is_refused(tmp_path):
    with pytest.raises(
        SurefootError, match=r"fl_foot collides by the mesh gone\.stl, which is missing"
    ):
        loaded(urdf(tmp_path, foot=mesh("collision", "gone.stl")))
    with pytest.raises(SurefootError, match="has an <inertial>"):
        loaded(urdf(tmp_path, "inertial>", "gazebo>"))
    with pytest.raises(SurefootError, match="not valid XML"):
        loaded(urdf(tmp_path, "</robot>", ""))
    with pytest.raises(SurefootError, match="Run xacro"):
        loaded(urdf(tmp_path, name="robot.urdf.xacro"))


@pytest.mark.slow
def test_it_trains_and_deploy_makes_the_same_robot_of_it(tmp_path):
    (tmp_path / "cube.obj").write_text(CUBE)
    shown, foot = mesh("visual", "gone.dae"), mesh("collision", "package://dog/cube.obj")
    path, run = urdf(tmp_path / "urdf", trunk=shown, foot=foot), tmp_path / "run"
    flags = [f"--config.env_overrides.{k}={x}" for k, x in {"xml": path, "pose": POSE}.items()]
    assert main(["ppo", "--config", "joystick_ppo", "--trial", "--out", str(run), *flags]) == 0
    assert main(["export", str(run)]) == 0
    deploy = runpy.run_path(str(ROOT / "examples/deploy.py"))
    meta, trained = deploy["Controller"](str(run / "policy.onnx")).meta, loaded(path).mj_model
    assert meta["no_load_speed"] == [30, 20] * 4
    for file in (path, *run.glob("robot-*.mjz")):
        robot = deploy["Simulation"](str(file), meta)
        for _ in range(25):
            robot.step(np.array(meta["default_pose"]))
        assert not robot.has_fallen() and np.abs(robot.data.qvel).max() < 0.5
        for name in ("body_mass", "body_inertia", "dof_armature", "geom_conaffinity"):
            np.testing.assert_allclose(getattr(robot.model, name), getattr(trained, name), 1e-5)
