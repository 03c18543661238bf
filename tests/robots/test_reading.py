"""Files and scenes that are easily read as another robot than they are."""

import copy
import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from commands import ROOT
from legged import JOINTS, LEGS, QUADRUPED, edited, episode, joystick, scene, walker, with_mesh
from mujoco_playground._src.locomotion.g1 import g1_constants
from mujoco_playground._src.locomotion.h1 import h1_constants
from mujoco_playground._src.locomotion.t1 import t1_constants
from toys import keys, physics_skipped

import surefoot
from surefoot import SurefootError
from surefoot.cli import main

STANDING = 0.36 * np.cos(0.8) + 0.02
PLANE = '<geom type="plane" size=".1 .1 1" pos="3 0 0"/>'  # Drawn small, and endless all the same.


@pytest.mark.parametrize("name", ["ROBOT.XML", "robot.mjcf"])
def test_an_mjcf_loads_under_its_other_suffixes_with_its_includes(tmp_path, name):
    shutil.copy(QUADRUPED, tmp_path / "robot.xml")
    (path := tmp_path / name).write_text('<mujoco><include file="robot.xml"/></mujoco>')
    assert joystick(path).action_size == 12


def test_an_archive_loads_with_its_meshes_under_any_name(tmp_path):
    (path := tmp_path / "mine.mjz").write_bytes(joystick(with_mesh(tmp_path)).archive.contents)
    assert joystick(path).mj_model.nmesh == 1


@pytest.mark.parametrize("kinds", [None, "blocks"])
def test_an_env_can_be_copied(kinds):
    env = joystick(terrain={"kinds": kinds})
    assert copy.deepcopy(env).robot.length == env.robot.length


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_an_mjcf_in_another_encoding_is_told_of_utf_8(tmp_path, encoding):
    (path := tmp_path / "robot.xml").write_text(
        QUADRUPED.read_text().replace("trunk", "tórax"), encoding
    )
    with pytest.raises(SurefootError, match="UTF-16 or Latin-1"):
        joystick(path)


@pytest.mark.parametrize("name", ["Home", "STAND", "home_pose"])
def test_the_usual_keyframe_is_taken_however_it_is_spelled(tmp_path, name):
    crouch = f'<key name="crouch" qpos="0 0 .2 1 0 0 0 {"0 1.1 -2.2 " * 4}"/><key name="{name}"'
    assert name in joystick(edited(tmp_path, '<key name="home"', crouch)).summary["pose"]


def test_a_biped_on_the_legs_that_it_is_drawn_with_is_told_how_to_bend_them(tmp_path):
    path = walker(tmp_path, [(0, 0.09), (0, -0.09)])
    assert "Bend them, as in --config.env_overrides.pose=" in joystick(path).summary["pose"]
    assert "Bend" not in joystick(path, pose={"hip*": -0.1, "knee*": 0.1}).summary["pose"]


@pytest.mark.parametrize(
    ("tie", "is_refused"),
    [
        ('<weld body1="trunk"/>', True),
        ('<connect body1="front_left_hip" body2="hook" anchor="0 0 0"/>', True),
        ('<weld body1="trunk" active="false"/>', False),
    ],
)
def test_a_tie_to_the_world_is_refused(tmp_path, tie, is_refused):
    changes = ("<actuator>", f"<equality>{tie}</equality><actuator>")
    path = edited(
        tmp_path, *changes, "</worldbody>", '<body name="hook" mocap="true"/></worldbody>'
    )
    if is_refused:
        with pytest.raises(SurefootError, match="tied to the world"):
            joystick(path)
    else:
        assert joystick(path).action_size == 12


@pytest.mark.parametrize("actuator", ["motor", "velocity"])
def test_wheels_are_refused_by_name_unless_they_are_left_out(tmp_path, actuator):
    changes = ["0 0.8 -1.6", "0 0.8 -1.6 0"]
    for leg in LEGS:
        wheel = '<geom type="cylinder" size=".05 .01" zaxis="0 1 0" mass=".1"/>'
        changes += [f'<geom name="{leg}_foot" class="foot"/>']
        changes += [f'<body pos="0 0 -.18"><joint name="{leg}_wheel"/>{wheel}</body>']
        changes += ["</actuator>", f'<{actuator} joint="{leg}_wheel"/></actuator>']
    path = edited(tmp_path, *changes)
    with pytest.raises(
        SurefootError, match=r"wheels.*front_left_wheel, front_right_wheel.*tutorial"
    ):
        joystick(path, "c")
    env = joystick(path, "c", joints={"*_wheel": False, "*": True})
    assert env._config.joints == JOINTS
    if actuator == "motor":  # A stored run that drove them still opens.
        (kept := tmp_path / env.archive.name).write_bytes(env.archive.contents)
        assert joystick(kept, "c").action_size == 16


@pytest.mark.parametrize(
    ("geoms", "ground"),
    [
        (PLANE + '<geom type="box" size="1 1 .02" pos="0 0 .42"/>', 0),  # A table over it.
        (PLANE + '<geom type="box" size="1 1 .3" pos="0 0 .3"/>', 0.6),  # It is drawn inside this.
        ('<geom type="plane" size="0 0 1" pos="0 0 2"/>', 2),
        (f'<body mocap="true" pos="0 0 -1">{PLANE}</body>', -1),
    ],
)
def test_it_starts_on_the_nearest_ground_that_has_room_for_it(tmp_path, geoms, ground):
    assert joystick(scene(tmp_path, geoms), "c").robot.qpos[2] == pytest.approx(STANDING + ground)


@pytest.mark.parametrize(
    ("geom", "place"),
    [
        ('type="box" size="1 1 5" pos="0 0 -5"', (0.9, 0)),
        ('type="cylinder" size="1 .02"', (0.9, 0.9)),
    ],
)
def test_an_episode_is_cut_short_at_the_edge_of_the_ground(tmp_path, geom, place):
    single = joystick(scene(tmp_path, f"<geom {geom}/>"), "c")
    env = surefoot.wrap(surefoot.ActionDelay(single, 1))

    @jax.jit
    def run():
        state = env.reset(keys(2))
        state = state.replace(data=state.data.replace(qpos=state.data.qpos.at[0, :2].set(place)))

        def step(state, _):
            state = env.step(state, jnp.zeros((2, 12)))
            return state, jnp.stack([state.done, state.info["truncation"]])

        return jax.lax.scan(step, state, length=20)[1].sum(axis=0)

    assert run().tolist() == [[1, 0], [1, 0]]


def test_feet_with_a_condim_of_1_get_the_floors_3(tmp_path):
    env = joystick(
        edited(
            tmp_path,
            "<geom rgba",
            '<geom condim="1" friction=".7" rgba',
            'mass="4"',
            'mass="4" condim="3"',
        )
    )
    data = mujoco.MjData(env.mj_model)
    data.qpos[:] = env.robot.qpos - 0.001 * np.eye(19)[2]
    mujoco.mj_forward(env.mj_model, data)
    assert data.contact.dim.tolist() == [3] * 4 and data.contact.friction[0, 0] == 0.7


def test_a_parallelogram_follows_a_stated_pose_without_folding(tmp_path):
    changes = ['<key name="home"', "<!--", '-1.6"/>', "-->", "<actuator>", "<equality/><actuator>"]
    for leg in LEGS:
        rod = '<geom type="capsule" fromto="0 0 0 0 0 -.18" size=".004" mass=".02" contype="0" conaffinity="0"/>'  # noqa: E501
        crank = f"""<body><joint name="{leg}_crank"/><geom size=".01" mass=".05" contype="0"
          conaffinity="0"/><body name="{leg}_rod" pos="-.04 0 .04"><joint/>{rod}</body></body>"""
        loop = f'<connect body1="{leg}_rod" body2="{leg}_shin" anchor="0 0 -.18"/>'
        changes += [f'<body name="{leg}_shin"', f'{crank}<body name="{leg}_shin"']
        changes += [f'<motor joint="{leg}_knee"', f'<motor joint="{leg}_crank"']
        changes += ["<equality/>", f"<equality>{loop}</equality><equality/>"]
    env = joystick(edited(tmp_path, *changes), "c", pose={"*pitch": 0.8, "*crank": -1.6})
    knee, crank = (env.mj_model.joint(f"rear_left_{x}").qposadr[0] for x in ("knee", "crank"))
    starts = jax.vmap(env.start_pose)(keys(50))
    assert env.robot.qpos[knee] == pytest.approx(-1.6, abs=1e-3) and starts[:, crank].std() > 0.03
    np.testing.assert_allclose(starts[:, knee], starts[:, crank], atol=1e-3)


def test_a_delay_lasts_as_long_at_a_shorter_timestep(tmp_path):
    path = edited(tmp_path, "<motor ctrlrange", '<motor delay=".03" nsample="8" ctrlrange')
    env = joystick(path, "c", sim_dt=0.001)
    still, moved = (episode(env, jnp.full((2, 12), x))[1].data.qpos for x in (0.0, 1.0))
    assert (still[0] == moved[0]).all() and np.abs(still[1] - moved[1]).max() > 0.01
    assert "0.03 s" in env.summary["delay"]


@pytest.mark.slow
def test_warp_delays_and_filters_as_c_does(tmp_path):
    motor = '<general delay=".02" nsample="8" dyntype="filter" dynprm=".004" ctrlrange'
    path = edited(tmp_path, "<motor ctrlrange", motor, "<motor", "<general")
    actions = 0.5 * jax.random.normal(jax.random.PRNGKey(0), (6, 12))
    warp, c = (episode(joystick(path, x, naconmax=48), actions)[1].data.qpos for x in ("warp", "c"))
    np.testing.assert_allclose(warp, c, atol=0.01)


def test_a_task_needs_only_its_rewards_and_may_choose_its_starts_and_its_end():
    class Upside(surefoot.envs.Legged):
        reward_weights = {"upright": 2}  # noqa: RUF012

        def start_pose(self, rng):
            return super().start_pose(rng).at[self.robot.base_qpos[3:]].set([0, 1, 0, 0])

        def has_failed(self, data, readings):
            return False

        def reward_terms(self, data, readings, action):
            return {"upright": -readings["gravity"][2]}

    with physics_skipped():
        env = surefoot.envs.load(Upside, xml=str(QUADRUPED), reward_weights={"upright": 0.5})
        step = episode(env, jnp.zeros((1, 12)))[1]
    assert (step.reward, step.done) == (pytest.approx(-0.01), 0) and step.obs["state"].size == 42


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*placeholder meshes")
@pytest.mark.parametrize(
    "xml",
    [
        g1_constants.FEET_ONLY_FLAT_TERRAIN_XML,
        pytest.param(t1_constants.FEET_ONLY_FLAT_TERRAIN_XML, marks=pytest.mark.extended),
        pytest.param(h1_constants.FEET_ONLY_XML, marks=pytest.mark.extended),
    ],
    ids=["G1", "T1", "H1"],
)
def test_playgrounds_humanoids_train_export_and_deploy(tmp_path, xml):
    flags = [f"--config.env_overrides.xml={xml}", "--config.placeholder_meshes"]
    assert main(["ppo", "--config", "joystick_ppo", "--trial", "--out", str(tmp_path), *flags]) == 0
    assert main(["export", str(tmp_path)]) == 0
    (robot,) = tmp_path.glob("robot-*.mjz")  # The scene itself lacks its meshes.
    command = [sys.executable, ROOT / "examples/deploy.py", tmp_path / "policy.onnx", robot]
    assert json.loads(subprocess.check_output([*command, "--seconds=0.2"]))["seconds"] == 0.2
