"""What `Joystick` finds in a model, what it refuses, and the task that it makes of it."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from hypothesis import strategies as st
from legged import (
    JOINTS,
    LEGS,
    POSE,
    QUADRUPED,
    edited,
    episode,
    joystick,
    light_legged,
    walker,
    with_mesh,
)
from mujoco_playground._src.locomotion.berkeley_humanoid import berkeley_humanoid_constants
from toys import keys, physics_skipped

import surefoot
from surefoot import SurefootError
from surefoot.robots import archives

pytestmark = pytest.mark.filterwarnings("ignore:.*placeholder meshes")
FLOOR = '<worldbody><geom type="box" size="5 5 .1" pos="0 0 -.6"/>'
BALL = '<body pos="2 0 0"><freejoint/><geom size=".1"/></body>'


def torques(env, target, speed=0.0):
    """On the first joint, this far from its target."""
    data, dof = mujoco.MjData(env.mj_model), env.mj_model.joint(JOINTS[0]).dofadr[0]
    data.qpos[:], data.ctrl[:], data.qvel[dof] = env.robot.qpos, env.robot.ctrl, speed
    data.ctrl[0] += target
    mujoco.mj_forward(env.mj_model, data)
    return data.qfrc_actuator[dof]


def test_a_robot_alone_gets_a_floor_a_pd_loop_and_a_trot():
    env = joystick()
    config = env._config
    assert (config.joints, config.pose, config.forward) == (JOINTS, POSE, "x")
    assert env.summary["feet"] == ", ".join(f"{leg}_foot" for leg in LEGS)
    assert config.gait.offsets == [0.5, 0, 0, 0.5] and "an added floor" in env.summary["robot"]
    assert env.robot.qpos[2] == pytest.approx(0.36 * np.cos(0.8) + 0.02)
    assert torques(env, 0.1, speed=1) == pytest.approx(0.1 * config.kp[0] - config.kv[0])
    assert (torques(env, 3), torques(env, -3)) == (17, -17)


def test_a_scene_keeps_its_ground_and_its_loose_objects_are_not_the_robot(tmp_path):
    path = edited(tmp_path, "<worldbody>", FLOOR + BALL, 'qpos="', 'qpos="2 0 0 1 0 0 0 ')
    env = joystick(path)
    assert env.mj_model.ngeom == mujoco.MjModel.from_xml_path(str(path)).ngeom
    assert env.robot.qpos[9] == pytest.approx(0.36 * np.cos(0.8) + 0.02 - 0.5)
    with physics_skipped():
        pushed = surefoot.Pushes(env, 1.0, interval=1)
        first, later = episode(pushed, jnp.zeros((1, 12)))
    assert np.flatnonzero(later.data.qvel[0] - first.data.qvel).tolist() == [6, 7]
    assert env.onnx_metadata["standing_qpos"] == env.robot.qpos[7:].tolist()


@pytest.mark.parametrize(
    ("actuator", "kp", "kv", "limit"),
    [
        ('<position kp="30" kv="1" forcerange="-9 9"/>', 30, 1, 9),
        ('<position kp="8" kv=".25" gear="-2" forcerange="-4 4" timeconst=".01"/>', 32, 1, 8),
        ('<motor gear="3" ctrlrange="-2 2"/>', 12, 0.3, 6),
    ],
)
def test_gains_and_limits_are_those_at_the_joint(tmp_path, actuator, kp, kv, limit):
    kind = actuator.split()[0]
    env = joystick(
        edited(tmp_path, '<motor ctrlrange="-17 17"/>', actuator, "<motor", kind)
        if kind == "<position"
        else edited(tmp_path, '<motor ctrlrange="-17 17"/>', actuator)
    )
    assert (env._config.kp[0], env._config.kv[0]) == (kp, kv)
    assert env.mj_model.actuator_forcerange[0].tolist() == [-limit, limit]
    with physics_skipped():
        act = env.reset(jax.random.PRNGKey(0)).data.act
    assert act.tolist() == pytest.approx(POSE if "timeconst" in actuator else [])


def test_a_torque_speed_curve_takes_torque_away_only_along_the_motion():
    with pytest.raises(SurefootError, match='Use impl="c"'):
        joystick(no_load_speed=20)
    env = joystick(impl="c", no_load_speed=20, torque_limit=10, kp=30, kv=0)
    at = functools.partial(torques, env)
    assert [at(3, 0), at(3, 15), at(3, 20), at(-3, 15), at(0.05, 15)] == pytest.approx(
        [10, 2.5, 0, -10, 1.5]
    )


def test_each_choice_can_be_stated():
    stated = {"joints": JOINTS[:0:-1], "pose": [-1.4, 0.7, 0] * 3 + [-1.4, 0.7], "kp": [40] * 11}
    stated |= {"forward": "-x", "feet": [f"{leg}_foot" for leg in LEGS[::-1]], "base": "trunk"}
    env = joystick(**stated, action_scale=0.5, gait={"frequency": 3, "offsets": [0, 0, 0.5, 0.5]})
    assert env.action_size == 11 and env.summary["held still"] == JOINTS[0]
    assert env.robot.qpos[7:].tolist() == [0, 0.7, -1.4] * 4 and env._config.kp == [40] * 11
    assert env.robot.axes[:, 0].tolist() == [-1, 0, 0] and env._config.gait.frequency == 3
    with physics_skipped():
        ctrl = episode(env, jnp.arange(11.0)[None])[1].data.ctrl[0]
    np.testing.assert_allclose(ctrl, env.robot.ctrl + np.append(0, np.arange(11)[::-1] / 2), 1e-6)


@hypothesis.settings(max_examples=6)
@hypothesis.given(pairs=st.integers(1, 4), size=st.floats(0.4, 3))
def test_any_number_of_legs_take_turns_and_all_scales_with_their_length(
    tmp_path_factory, pairs, size
):
    hips = [(0.2 * (i - (pairs - 1) / 2), y) for i in range(pairs) for y in (0.09, -0.09)]
    folder = tmp_path_factory.mktemp("walker")
    small, env = (joystick(walker(folder, hips, x))._config for x in (1, size))
    assert env.gait.offsets == [(i + side) % 2 / 2 for i in range(pairs)[::-1] for side in (1, 0)]
    assert env.gait.frequency == pytest.approx(small.gait.frequency / size**0.5, rel=0.1)
    assert env.command.limits[0] == pytest.approx(small.command.limits[0] * size**0.5, rel=0.1)
    assert env.kp[0] == pytest.approx(small.kp[0] * size**4, rel=0.1)


@pytest.mark.parametrize("pairs", [(0,), (0.2, -0.2)], ids=["biped", "quadruped"])
def test_a_robot_that_faces_sideways_is_asked_about(tmp_path, pairs):
    path = walker(tmp_path, [(x, y) for x in pairs for y in (0.09, -0.09)], turn=90)
    with pytest.raises(SurefootError, match="Set forward"):
        joystick(path)
    footprint = joystick(path, forward="y").robot.footprint
    np.testing.assert_allclose(footprint[0, :2], [pairs[0], 0.09], atol=1e-3)


def test_light_legs_get_a_shorter_timestep_at_which_the_robot_stands(tmp_path):
    path = light_legged(tmp_path)
    with pytest.raises(SurefootError, match=r"shake or blow up at sim_dt=0\.005.*armature"):
        joystick(path, sim_dt=0.005)
    env = joystick(path, "c")
    assert env.sim_dt == env.mj_model.opt.timestep < 0.005 and "Armature" in env.summary["timestep"]
    steps = episode(env, 0.3 * jax.random.normal(jax.random.PRNGKey(0), (25, 12)))[1]
    assert not steps.done.any() and steps.data.time[-1] == pytest.approx(0.5, rel=1e-4)
    assert joystick().sim_dt == 0.005 and "Armature" not in joystick().summary["timestep"]


def test_a_low_robot_has_fallen_before_its_belly_touches(tmp_path):
    keel = '<freejoint/><geom size=".02" pos="0 0 -.2" mass="0"/>'
    low, plain = joystick(edited(tmp_path, "<freejoint/>", keel)), joystick()
    assert 0.02 < low.robot.drop < low.robot.qpos[2] - 0.22 < plain.robot.drop

    def ends_in_a_crouch(env):
        state = env.reset(jax.random.PRNGKey(0))
        feet = env.robot.footprint + np.array([0, 0, 0.06]) + state.data.xpos[env.robot.base]
        data = state.data.replace(site_xpos=state.data.site_xpos.at[env.robot.feet].set(feet))
        return env.step(state.replace(data=data), jnp.zeros(12)).done

    with physics_skipped():
        ends = jax.jit(lambda: [ends_in_a_crouch(env) for env in (low, plain)])()
    assert ends == [1, 0]


def test_heavy_rotors_get_stiffer_gains_and_a_solver_cut_short_gets_its_iterations(tmp_path):
    option = '<option iterations="1" ls_iterations="4"/><worldbody>'
    env = joystick(edited(tmp_path, 'armature="0.01"', 'armature="0.3"', "<worldbody>", option))
    assert env._config.kp[0] == 34 > joystick()._config.kp[0]  # Twice the torque limit.
    assert (env.mj_model.opt.iterations, env.mj_model.opt.ls_iterations) == (10, 20)


def test_stiffer_joints_pay_less_for_the_same_torque():
    def cost(kp):
        env = joystick(kp=kp)
        state = env.reset(jax.random.PRNGKey(0))
        data = state.data.replace(actuator_force=jnp.ones(12))
        terms = env.reward_terms(data, env.readings(data, state.info), jnp.zeros(12))
        return float(terms["torque"])

    with physics_skipped():
        assert cost(40) == pytest.approx(4 * cost(80), rel=1e-5) and cost(40) > 0


def test_a_slide_moves_by_the_legs_length_where_a_hinge_moves_by_a_radian(tmp_path):
    spec = mujoco.MjSpec.from_file(
        str(walker(tmp_path, [(x, y) for x in (0.2, -0.2) for y in (0.1, -0.1)]))
    )
    for joint in (x for x in spec.joints if x.name.startswith("knee")):
        joint.type, joint.axis = mujoco.mjtJoint.mjJNT_SLIDE, [0, 0, 1]
    spec.compile()
    (path := tmp_path / "slides.xml").write_text(spec.to_xml())
    env = joystick(path)
    hinge, slide = env._config.action_scale[:2]
    assert slide == pytest.approx(hinge * env.robot.length, rel=0.05)
    with physics_skipped():
        first, later = episode(env, jnp.ones((1, 8)))
    assert np.abs(first.data.qpos[8::2]).max() <= 0.1 * env.robot.length
    np.testing.assert_allclose(later.data.ctrl[0], [hinge, slide] * 4)


def test_playgrounds_biped_loads_on_placeholders():
    path = berkeley_humanoid_constants.FEET_ONLY_FLAT_TERRAIN_XML
    env = joystick(path, placeholder_meshes=True)
    assert env.summary["feet"] == "l_foot1, r_foot1" and env._config.kp[:6] == [35] * 5 + [1]


ACTUATORS = QUADRUPED.read_text().partition("<actuator>")[2].partition("</actuator>")[0]
HOME = "0 0.8 -1.6"


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        (("<freejoint/>", "", "0 0 0.27  1 0 0 0", ""), {}, "Add <freejoint/>"),
        ((ACTUATORS, ""), {}, "Add <actuator><motor"),
        (("<key ", "<!--", '-1.6"/>', "-->"), {}, "front_left_knee is at 0, outside.*<keyframe>"),
        ((HOME, "0 1.57 -0.5", "0 1.57 -0.5", "0 2.3 -0.5"), {}, "rests on .*no foot"),
        ((HOME, "0 0 -2"), {}, "rests on .*_thigh, which is no foot"),
        (('"-17 17"', '"-.1 .1"'), {}, "sinks by.*torque_limit"),
        (("<worldbody>", '<worldbody><geom size="1" pos="9 0 0"/>'), {}, "no ground under"),
        (('<motor joint="rear_left_knee"', '<velocity joint="rear_left_knee"'), {}, "neither a"),
        (("<geom rgba", '<geom contype="0" conaffinity="0" rgba'), {}, "No geom of the robot"),
        (("</mujoco>", ""), {}, "cannot read"),
        (
            ('<motor ctrlrange="-17 17"', '<motor kp="30" ctrlrange="-1 1"', "<motor", "<position"),
            {},
            "outside its servo's ctrlrange",
        ),
        ((), {"pose": "hmoe"}, "Did you mean 'home'"),
        ((), {"pose": [0, 1]}, "pose must be .*a list of 12"),
        ((), {"feet": ["front_left_fot"]}, "Did you mean 'front_left_foot'"),
        ((), {"feet": ["front_left_foot", "front_right_foot"]}, "centre of mass is not above"),
        ((), {"joints": ["knee"]}, "no actuated joint 'knee'"),
        ((), {"forward": "z"}, "points up"),
        ((), {"kp": -1}, "kp must be .*above 0"),
        ((), {"kv": "stiff"}, "kv must be a number"),
        ((), {"sim_dt": 0.003}, "a multiple of sim_dt"),
        ((), {"command": {"limits": [1, 1]}}, "a list of 3"),
    ],
)
def test_what_it_cannot_use_is_refused_with_what_to_add(tmp_path, changes, overrides, message):
    with pytest.raises(SurefootError, match=message):
        joystick(edited(tmp_path, *changes), **overrides)


def test_a_robot_that_is_not_named_or_not_there_is_asked_for(tmp_path):
    for xml, message in ((tmp_path / "none.xml", "There is no file"), ("", "env_overrides.xml=")):
        with pytest.raises(SurefootError, match=message):
            joystick(xml)


def test_missing_meshes_are_named_and_get_placeholders_only_if_they_are_for_show(tmp_path):
    with pytest.raises(SurefootError, match=r"meshes/hat\.obj.*placeholder_meshes"):
        joystick(path := with_mesh(tmp_path, exists=False))
    assert joystick(path, placeholder_meshes=True).action_size == 12
    with pytest.raises(SurefootError, match="would change the physics"):
        joystick(with_mesh(tmp_path, geom="", exists=False), placeholder_meshes=True)


@pytest.mark.parametrize("curve", [None, 20])
def test_the_randomizer_varies_what_hardware_does_and_keeps_servos_servos(curve):
    env = joystick(impl="c", no_load_speed=curve)
    own, drawn = env.mjx_model, env.domain_randomize(env.mjx_model, keys(200))[0]
    kp, kv = drawn.actuator_gainprm[..., 4], drawn.actuator_gainprm[..., 6]
    if curve:
        assert (drawn.actuator_gainprm[..., [0, 1, 7]] == own.actuator_gainprm[:, [0, 1, 7]]).all()
    else:
        kp, kv = drawn.actuator_gainprm[..., 0], -drawn.actuator_biasprm[..., 2]
        np.testing.assert_allclose(drawn.actuator_biasprm[..., 1], -kp, 1e-6)
    for values, low, high in (
        (kp / env._config.kp[0], 0.85, 1.15),
        (kv / env._config.kv[0], 0.7, 1.3),
        (drawn.geom_friction[:, 1:, 0], 0.6, 1.8),
        (drawn.body_mass[:, 2] / own.body_mass[2], 0.9, 1.1),
        (drawn.body_ipos[:, 1] - own.body_ipos[1], -0.02, 0.02),
    ):
        assert (values.min(), values.max()) == pytest.approx((low, high), abs=0.05 * (high - low))


def test_the_policy_sees_noisy_sensors_and_the_commands_change():
    env = joystick(command={"seconds": 0.1})
    with physics_skipped():
        steps = episode(env, jnp.zeros((400, 12)))[1]
    terms = env.observation_terms["state"]
    assert [x.name for x in terms] == [
        *("gyro", "gravity", "joint_position", "joint_velocity", "last_action", "command", "clock")
    ]
    noise = (steps.obs["state"] - steps.obs["privileged_state"][:, :47]).std(axis=0)
    expected = np.concatenate([[x.noise * x.scale] * x.size for x in terms])
    np.testing.assert_allclose(noise, expected, rtol=0.2, atol=1e-7)
    commands = np.unique(steps.info["command"], axis=0)
    assert len(commands) > 40 and (np.abs(commands) <= env.command_limits).all()
    assert not commands.any(axis=1).all()


def test_a_subclass_adds_a_reward_term_and_must_weigh_it():
    class Unweighed(surefoot.envs.Joystick):
        def reward_terms(self, data, readings, action):
            return super().reward_terms(data, readings, action) | {"effort": action.sum()}

    class Lazy(Unweighed):
        reward_weights = Unweighed.reward_weights | {"effort": -1.0}

    def step(cls, **overrides):
        with physics_skipped():
            env = surefoot.envs.load(cls, xml=str(QUADRUPED), positive_reward=False, **overrides)
            return episode(env, jnp.ones((1, 12)))[1]

    plain, lazy = step("Joystick"), step(Lazy, reward_weights={"effort": -2})
    assert lazy.metrics["reward/effort"] == -24
    assert lazy.reward - plain.reward == pytest.approx(-24 * 0.02, abs=1e-5)
    with pytest.raises(SurefootError, match="'effort' must be in both"):
        step(Unweighed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("impl", "curve"), [("warp", 20), pytest.param("jax", None, marks=pytest.mark.extended)]
)
def test_each_backend_moves_the_randomized_robot_as_c_does(impl, curve):
    actions = 0.3 * jax.random.normal(jax.random.PRNGKey(0), (10, 2, 12))

    def poses(impl):
        env = joystick(impl=impl, no_load_speed=curve, num_envs=2)
        env = surefoot.wrap(env, randomization_fn=env.domain_randomize, starts="cached")
        run = jax.jit(
            lambda: jax.lax.scan(lambda s, a: (env.step(s, a), 0), env.reset(keys(2)), actions)
        )
        last = run()[0]
        assert not last.done.any()
        return last.data.qpos

    np.testing.assert_allclose(poses(impl), poses("c"), atol=0.01)


class Heir(surefoot.envs.Joystick):
    pass


@pytest.mark.parametrize(
    ("build", "size"),
    [
        (lambda: surefoot.envs.load(Heir, "warp", xml=str(QUADRUPED)), 512 * 48),
        (lambda: Heir(config_overrides={"xml": str(QUADRUPED), "impl": "warp"}), 512 * 48),
        (lambda: surefoot.envs.load(Heir, "warp", xml=str(QUADRUPED), naconmax=256 * 48), 256 * 48),
    ],
)
def test_a_subclasss_contact_buffer_follows_the_batch_unless_it_is_stated(build, size):
    with physics_skipped():
        state = jax.eval_shape(surefoot.wrap(build()).reset, keys(512))
    assert size <= state.data._impl.naconmax < size + 1000


def test_the_archive_has_every_digit_so_that_a_flat_plate_stays_valid(tmp_path):
    inertia = [0.000133333333, 0.000533333333, 0.000666666665]
    plate = f'<inertial pos="0 0 0" mass="1" diaginertia="{" ".join(map(str, inertia))}"/>'
    changes = ("<freejoint/>", f'<freejoint/><body name="plate">{plate}</body>')
    env = joystick(edited(tmp_path, *changes, "0 0.8 -1.6", "0 0.78539816 -1.6"))
    assert env.mj_model.body("plate").inertia.tolist() == inertia
    assert env.default_pose[1] == 0.78539816
    assert (
        "0.785398 " in archives.spec_of(env.archive).to_xml()
    )  # As MuJoCo writes for anyone else.
