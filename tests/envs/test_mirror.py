"""The mirror that is derived from a model, and the check that holds it to the env."""

import hypothesis
import mujoco
import numpy as np
import pytest
from hypothesis import strategies as st
from legged import JOINTS, QUADRUPED, edited, joystick, walker
from mujoco_playground._src.locomotion.g1 import g1_constants

import surefoot
from surefoot import ObservationTerm, SurefootError
from surefoot.core.mirror import Mirror, NoMirror, Reflection
from surefoot.envs import Joystick

pytestmark = pytest.mark.filterwarnings("ignore:.*placeholder meshes")
ORDER = [3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8]


def test_the_quadrupeds_legs_swap_and_its_rolls_change_sign():
    mirror, holds, finding = joystick(impl="c").find_mirror()
    assert mirror.action == (ORDER, [-1, 1, 1] * 4) and holds and "6 pairs" in finding
    signs = {k: mirror.terms[k].signs for k in ("gyro", "gravity", "command", "clock")}
    assert list(signs.values()) == [[-1, 1, -1], [1, -1, 1], [1, -1, -1], [-1, -1]]
    assert mirror.terms["load"].order == [1, 0, 3, 2]


def test_a_humanoids_waist_is_its_own_image():
    env = joystick(g1_constants.FEET_ONLY_FLAT_TERRAIN_XML, "c", placeholder_meshes=True)
    (order, signs), names = env.reflections["joints"], env._config.joints
    for name, other, sign in zip(names, order, signs, strict=True):
        sides = {"left": "right", "right": "left", "waist": "waist"}
        side, _, rest = name.partition("_")
        assert names[other] == f"{sides[side]}_{rest}"
        assert sign == (-1 if "roll" in name or "yaw" in name else 1)
    scales = dict(zip(names, env._config.action_scale, strict=True))
    assert scales["left_ankle_roll_joint"] == pytest.approx(4 * scales["left_elbow_joint"], 0.05)


@hypothesis.settings(max_examples=4)
@hypothesis.given(pairs=st.integers(1, 3), is_turned=st.booleans(), seed=st.integers(0, 99))
def test_mirrored_actions_give_mirrored_motions_however_the_joints_are_drawn(
    tmp_path_factory, pairs, is_turned, seed
):
    hips = [(0.2 * (i - (pairs - 1) / 2), y) for i in range(pairs) for y in (0.09, -0.09)]
    path = walker(tmp_path_factory.mktemp("walker"), hips, turn=90 * is_turned)
    spec, random = mujoco.MjSpec.from_file(str(path)), np.random.default_rng(seed)
    for joint in spec.joints[1:]:
        joint.axis *= random.choice([-1, 1])
    path.write_text(spec.to_xml())
    names = random.permutation([x.name for x in spec.joints[1:]]).tolist()
    env = joystick(path, "c", joints=names, forward="y" if is_turned else "x")
    joints, action = env.reflections["joints"], random.uniform(-0.5, 0.5, len(names))

    def motion(action):
        data = mujoco.MjData(env.mj_model)
        data.qpos[:] = env.robot.qpos
        data.qpos[2] += 1  # In the air, where nothing is chaotic.
        data.ctrl[[x.actuator for x in env.robot.driven]] = env.targets(action)
        mujoco.mj_step(env.mj_model, data, 10)
        return np.array([data.joint(name).qpos[0] for name in names]), data.qvel[3:6]

    (angles, spin), (their_angles, their_spin) = motion(action), motion(joints.of(action))
    np.testing.assert_allclose(joints.of(angles), their_angles, atol=1e-4)
    np.testing.assert_allclose(env.reflections["base_rotation"].of(spin), their_spin, atol=1e-3)
    assert np.abs(angles).max() > 0.01


@pytest.mark.parametrize(
    ("changes", "overrides"),
    [
        (('"front_left_hip" pos="0.18 0.06 0"', '"front_left_hip" pos="0.1 0.06 0"'), {}),
        ((), {"joints": JOINTS[1:]}),
    ],
)
def test_a_lopsided_robot_has_no_mirror(tmp_path, changes, overrides):
    with pytest.raises(NoMirror, match=r"front_\w+ has no counterpart"):
        joystick(edited(tmp_path, *changes), "c", **overrides).find_mirror()


JAMMED = ('"rear_left_knee" class="knee"', '"rear_left_knee" class="knee" frictionloss="50"')


@pytest.mark.parametrize(
    ("changes", "overrides", "finding"),
    [
        (
            (),
            {"kp": {"rear_left_knee": 40}},
            "rear_left_knee and rear_right_knee differ in their kp",
        ),
        ((), {"action_scale": {"front_left_roll": 0}}, "differ in their action_scale"),
        (JAMMED, {}, "mirrored motions differ in"),
        ((), {"gait": {"offsets": [0, 0.5, 0, 0]}}, "differ in the reward"),
        ((), {"gait": {"offsets": [0, 0, 0.5, 0.5]}}, None),  # A bound.
        ((), {"gait": {"offsets": [0, 0.5, 0.75, 0.25]}}, None),  # A walk.
    ],
)
def test_the_check_finds_what_the_geometry_does_not_show(tmp_path, changes, overrides, finding):
    found = joystick(edited(tmp_path, *changes), "c", **overrides).find_mirror()
    assert found.holds == (finding is None) and (finding or "6 pairs") in found.finding


def with_torques(mirror, reward=lambda readings: readings["gyro"][2] ** 2):
    class Own(Joystick):
        reward_weights = Joystick.reward_weights | {"own": 1.0}

        def reward_terms(self, data, readings, action):
            return super().reward_terms(data, readings, action) | {"own": reward(readings)}

    env = surefoot.envs.load(Own, "c", xml=str(QUADRUPED))
    env.observation_terms["state"].append(ObservationTerm("joint_torque", 12, mirror=mirror))
    return env.find_mirror()


def test_a_users_term_joins_and_one_wrong_sign_in_it_is_found():
    right = [-1, 1, 1] * 4
    assert with_torques("joints").mirror.terms["joint_torque"] == (ORDER, right)
    assert with_torques((ORDER, right)).holds
    assert "differ in joint_torque" in with_torques((ORDER, [1, 1, 1] * 2 + right[6:])).finding


def test_a_reward_for_one_side_is_found():
    found = with_torques("joints", reward=lambda readings: readings["gyro"][2])
    assert not found.holds and "the reward own" in found.finding


@pytest.mark.parametrize(
    ("mirror", "message"),
    [
        ("jionts", "Did you mean 'joints'"),
        ("feet", "must fit its 12 values"),
        ([2] * 12, "applied twice"),
        ([1.5] * 12, "applied twice"),
        (([*range(1, 12), 0], [1] * 12), "applied twice"),
        ((ORDER, [1]), "must fit"),
        (1, "must fit"),
    ],
)
def test_a_terms_mirror_must_be_one(mirror, message):
    with pytest.raises(SurefootError, match=message):
        with_torques(mirror)


def test_a_history_repeats_the_terms_and_an_undeclared_one_is_left_out():
    mirror = Mirror(Reflection([0], [1]), {"pair": Reflection([1, 0], [-1, -1])})
    terms = [{"name": "other", "size": 1}, {"name": "pair", "size": 2}]
    image = mirror.of_observation(terms, 6).of(np.arange(1.0, 7))
    assert image.tolist() == [0, -3, -2, 0, -6, -5]
