"""Endless terrain, its curriculum and its scan, and a scene's own uneven ground."""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from legged import QUADRUPED, episode, joystick, of_pairs, scene, walker
from toys import keys

import surefoot
from surefoot import SurefootError
from surefoot.envs import Joystick

KINDS = ["stairs_up", "stairs_down", "blocks", "slopes", "flat"]
PLANE = '<geom name="floor" type="plane" size="0 0 1"/>'
BUMPS = " ".join(f"{x:.2f}" for x in np.random.default_rng(0).random(81))
FIELD = (
    f'<asset><hfield name="land" nrow="9" ncol="9" size="3 3 .3 .1" elevation="{BUMPS}"/></asset>'
)


def flight(steps=4, rise=0.08):
    """From 1 m ahead."""
    box = '<geom type="box" size=".15 1 {0}" pos="{1} 0 {0}"/>'
    return PLANE + "".join(box.format(rise * (i + 1) / 2, 1.15 + 0.3 * i) for i in range(steps))


def by_rays(model, data, places):
    """The heights of whatever is not the robot, and collides."""
    is_ground = model.body_rootid[model.geom_bodyid] != model.body("trunk").id
    model.geom_group[:] = ~(is_ground & (model.geom_contype > 0))
    group = np.eye(6, dtype=np.uint8)[0]
    ray = functools.partial(mujoco.mj_ray, model, data)
    return np.array([1e3 - ray([*x, 1e3], [0, 0, -1], group, True, -1, None) for x in places])


def ground_of(kind, step, seed=0):
    return {
        "terrain_kind": np.int32(KINDS.index(kind)),
        "terrain_step": np.float32(step),
        "terrain_seed": np.int32(seed),
    }


@pytest.fixture(scope="module")
def rough():
    return joystick(impl="c", terrain={"kinds": "auto"})


@pytest.fixture(scope="module")
def posed(rough):
    """The robot at a place, with the boxes that it then gets, in plain MuJoCo."""
    ground, model = rough.ground, rough.mj_model.__copy__()
    boxes = jax.jit(lambda xpos, info: ground.boxes(xpos, info, ground._window))

    def pose(x, y, yaw, info):
        data = mujoco.MjData(model)
        data.qpos[:] = rough.robot.qpos
        data.qpos[:2], data.qpos[3:7] = (x, y), (np.cos(yaw / 2), 0, 0, np.sin(yaw / 2))
        mujoco.mj_kinematics(model, data)
        data.mocap_pos[:], data.mocap_quat[:] = boxes(data.geom_xpos, info)
        mujoco.mj_kinematics(model, data)
        return model, data

    return pose, jax.jit(ground.heights)


PLACES = st.tuples(st.floats(-30, 30), st.floats(-30, 30), st.floats(-4, 4))
GROUNDS = st.builds(ground_of, st.sampled_from(KINDS), st.floats(0, 0.18), st.integers(0, 2**30))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(PLACES, GROUNDS)
def test_the_heights_are_those_of_the_boxes_all_around_the_robot(posed, place, info):
    pose, heights = posed
    model, data = pose(*place, info)
    points = place[:2] + np.random.default_rng(0).uniform(-0.3, 0.3, (40, 2))
    # Tilted boxes overlap a little where the slope changes.
    np.testing.assert_allclose(heights(points, info), by_rays(model, data, points), atol=4e-3)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(PLACES, st.floats(-4, 4), GROUNDS)
def test_no_box_moves_near_the_robot_as_it_goes_on(posed, place, heading, info):
    (x, y, yaw), pose = place, posed[0]
    model, before = pose(x, y, yaw, info)
    _, after = pose(x + 0.06 * np.cos(heading), y + 0.06 * np.sin(heading), yaw, info)
    moved = (before.mocap_pos != after.mocap_pos).any(axis=1)
    parts = after.geom_xpos[model.body_rootid[model.geom_bodyid] == model.body("trunk").id]
    for boxes in (before.mocap_pos[moved], after.mocap_pos[moved]):
        gaps = np.abs(boxes[:, None, :2] - parts[:, :2]) - (0.15, 0.3)
        assert (gaps.max(axis=2) > 0.1).all()


def test_each_kind_has_its_shape_and_is_new_for_each_seed(posed):
    def along(kind, seed):
        cells = np.stack([0.3 * np.arange(40), np.full(40, 0.6)], axis=1)
        return np.diff(posed[1](cells, ground_of(kind, 0.1, seed))).round(4)

    up, down, blocks, slopes, flat = (along(kind, 1 << 29) for kind in KINDS)
    assert set(up) == {0, np.float32(0.1)} and (up[1:7] > 0).all() and (up == -down).all()
    assert 0.05 < np.abs(blocks).max() <= 0.1 and len(set(blocks)) > 30
    assert 0.05 <= np.abs(slopes).max() < 0.056 and not flat.any()
    for kind in KINDS[:4]:
        assert len({along(kind, seed << 27).tobytes() for seed in range(12)}) > 1


def test_starts_face_the_stairs_more_or_less_on_fixed_levels_of_every_kind(rough):
    first = jax.jit(jax.vmap(rough.reset))(keys(200))
    assert set(first.info["terrain_kind"].tolist()) == set(range(5))
    assert np.unique(first.info["terrain_step"] / 0.18) == pytest.approx([0.25, 0.5, 0.75, 1])
    assert len(set(first.info["terrain_seed"].tolist())) == 200
    assert first.data.xmat[:, 1, 0, 0].mean() > 0.6 and first.data.xmat[:, 1, 0, 0].min() < 0.2
    readings = jax.vmap(rough.readings)(first.data, first.info)
    assert not np.abs(readings["ground"]).max() and np.abs(readings["height"]).max() < 0.03


@pytest.mark.parametrize("impl", ["c", pytest.param("warp", marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_pairs", [False, True])
def test_it_stands_on_a_landing_far_up_the_stairs(tmp_path, impl, has_pairs):
    class Upstairs(Joystick):
        terrain_kinds: ClassVar = {"mesa": lambda x, y, random: 20 * (x > 3)}

        def reset(self, rng):
            state = super().reset(rng)
            qpos = state.data.qpos.at[:3].add(np.array([50, -7, 2]))
            there = state.data.replace(qpos=qpos, geom_xpos=state.data.geom_xpos + qpos[:3])
            return state.replace(data=self.ground.follow(there, state.info))

    terrain = {"kinds": "mesa", "step_height": 0.1, "levels": 1}
    xml = of_pairs(tmp_path) if has_pairs else QUADRUPED
    overrides = {f"terrain.{key}": x for key, x in terrain.items()}
    overrides |= {"xml": str(xml), "impl": "jax" if impl == "c" else impl, "naconmax": 64}
    env = Upstairs(config_overrides=overrides)
    env = surefoot.wrappers.in_c.InC(env) if impl == "c" else env
    _, states = episode(env, jnp.zeros((30, 12)))
    assert not states.done.any() and states.data.qpos[-1, 2] == pytest.approx(2.27, abs=0.04)
    if has_pairs:
        model = env.mj_model
        assert (model.pair_friction[:, 0] == 0.7).all() and model.npair == 4 * model.nmocap
        assert states.data.sensordata[-1, model.sensor("down").adr[0]] > 0


@pytest.mark.slow
def test_wrapped_envs_stand_on_it_on_warp_where_the_file_has_no_floor():
    env = surefoot.wrap(joystick(impl="warp", terrain={"kinds": "auto"}, terrain_curriculum=True))

    def step(state, _):
        state = env.step(state, jnp.zeros((2, 12)))
        return state, state.done

    last, done = jax.jit(lambda: jax.lax.scan(step, env.reset(keys(2)), length=20))()
    assert not done.any() and (np.abs(last.data.qpos[:, 2] - 0.26) < 0.04).all()


def test_the_critic_always_has_the_scan_and_only_the_policys_is_noisy(rough):
    blind, flat = joystick(impl="c", terrain={"kinds": "auto", "scan": False}), joystick(impl="c")
    names = [
        ["scan" in [term.name for term in terms] for terms in env.observation_terms.values()]
        for env in (rough, blind, flat)
    ]
    assert names == [[True, True], [False, True], [False, False]]
    assert "scan_points" in rough.onnx_metadata and "scan_points" not in blind.onnx_metadata
    assert blind.ground.step_height < rough.ground.step_height
    obs, term = jax.jit(rough.reset)(keys(1)[0]).obs, rough.observation_terms["state"][-1]
    noise = (obs["state"][-55:] - obs["privileged_state"][-55:]) / term.scale
    assert noise.std() == pytest.approx(term.noise, rel=0.3)


def test_the_scans_mirror_swaps_its_left_and_right(rough):
    found, points = rough.find_mirror(), np.array(rough.onnx_metadata["scan_points"])
    assert found.holds and (points * (1, -1) == found.mirror.terms["scan"].of(points.T).T).all()


def test_sizes_follow_the_leg(tmp_path):
    def sizes(hips, size):
        ground = joystick(walker(tmp_path, hips, size), "c", terrain={"kinds": "blocks"}).ground
        return np.array([ground.step_height, ground.cell[0]])

    four = [(x, y) for x in (0.2, -0.2) for y in (0.1, -0.1)]
    assert sizes(four, 0.4) == pytest.approx(sizes(four, 0.8) / 2, rel=0.1)
    assert sizes(four, 2).tolist() == [0.18, 0.3]
    assert sizes([(0, 0.1), (0, -0.1)], 0.8)[0] < sizes(four, 0.8)[0] / 2


def test_a_level_rises_with_a_crossing_and_sinks_with_a_fall_and_outlives_the_episode():
    single = joystick(impl="c", terrain={"kinds": "flat"}, terrain_curriculum=True)
    single.keep = "steps_until_next_cmd"  # A subclass's own does not take its place.
    env = surefoot.wrap(single, episode_length=4)

    @jax.jit
    def run():
        def step(state, i):
            # In the first episode one is carried off the platform, and one is turned over.
            qpos = state.data.qpos.at[0, 0].add(0.7 * (i < 3))
            qpos = qpos.at[1, 3:7].set(jnp.where(i == 3, jnp.array([0, 1, 0, 0]), qpos[1, 3:7]))
            state = state.replace(data=state.data.replace(qpos=qpos))
            state = env.step(state, jnp.zeros((3, 12)))
            return state, (state.info["terrain_levels"][:, 0], state.info["terrain_step"])

        return jax.lax.scan(step, env.reset(keys(3)), jnp.arange(7))[1]

    levels, steps = run()
    assert levels[3] == pytest.approx([0.4, 0.1, 0.15])
    assert steps[1].tolist() == steps[2].tolist() and steps[5].tolist() == steps[6].tolist()
    shares = steps[5] / single.ground.step_height / levels[3]
    assert ((shares >= 0.5) & (shares <= 1.001)).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"terrain": {"kinds": "stair_up"}}, "stairs_up"),
        ({"terrain": {"kinds": 3}}, '"auto" or names'),
        ({"terrain": {"kinds": "auto", "step_height": 15}}, "in metres"),
        ({"terrain": {"kinds": "auto", "step_height": -1}}, "above 0"),
        ({"terrain": {"kinds": "auto", "tread": 1e-4}}, "Raise terrain.tread"),
        ({"terrain": {"kinds": "auto", "levels": []}}, "terrain.levels"),
        ({"terrain": {"step_height": 0.1}}, "is for endless terrain"),
        ({"terrain_curriculum": True}, "is for endless terrain"),
        ({"terrain": {"scan": "perhaps"}}, "true or false"),
        ({"terrain": {"scan": True, "scan_size": 0}}, "scan_size"),
        ({"terrain": {"scan_size": [1000, 2.5]}}, "from 1 to 64"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_applied_is_refused(overrides, message):
    with pytest.raises(SurefootError, match=message):
        joystick(impl="c", **overrides)


@pytest.mark.parametrize("typed", ["blocks,flat", " blocks, flat ", "['blocks', 'flat']"])
def test_kinds_may_be_typed_in_any_usual_way(typed):
    assert joystick(impl="c", terrain={"kinds": typed}).ground.kinds == ["blocks", "flat"]


def test_a_loose_body_is_refused_only_where_it_would_fall(tmp_path):
    ball = '<body name="ball" pos="0 2 1"><freejoint/><geom size=".1"/></body></worldbody>'
    path = scene(tmp_path, flight())
    path.write_text(path.read_text().replace("</worldbody>", ball))
    assert joystick(path, "c", terrain={"kinds": "auto"}).find_mirror().holds
    with pytest.raises(SurefootError, match="ball would fall"):
        joystick(path, "c", terrain={"kinds": "blocks"})


@pytest.mark.parametrize(
    ("geoms", "assets"),
    [
        (flight(), ""),
        ('<geom type="hfield" hfield="land" pos="0 0 -.3"/>', FIELD),
        (flight().replace(PLANE, '<geom type="box" size="500 500 1" pos="0 0 -1"/>'), ""),
        (flight() + '<geom type="box" size="9 9 .1" pos="0 0 3" name="roof"/>', ""),
    ],
    ids=["stairs", "height field", "on a wide box", "under a roof"],
)
def test_a_scene_has_its_own_heights_and_starts_all_over_it(tmp_path, geoms, assets):
    env = joystick(scene(tmp_path, geoms, assets), "c", terrain={"kinds": "auto"})
    assert "its own uneven ground" in env.summary["robot"] and env.find_mirror().holds
    first = jax.jit(jax.vmap(env.reset))(keys(64))
    assert np.ptp(first.data.qpos[:, :2], axis=0).min() > 2
    assert np.ptp(first.data.qpos[:, 2]) > 0.1 and first.data.xmat[:, 1, 0, 0].min() < -0.5

    model, points = env.mj_model.__copy__(), np.array(env.onnx_metadata["scan_points"])
    model.geom_contype[[x for x in range(model.ngeom) if model.geom(x).name == "roof"]] = 0
    data, gaps = mujoco.MjData(model), []
    readings = jax.jit(jax.vmap(env.readings))(first.data, first.info)
    for qpos, scan in zip(first.data.qpos, readings["scan"], strict=True):
        data.qpos[:] = qpos
        mujoco.mj_forward(model, data)
        assert data.contact.dist.min(initial=0) >= -1e-3
        turn = data.xmat[1].reshape(3, 3)
        centre = data.xpos[1] + turn @ env.robot.centre
        depths = centre[2] - by_rays(model, data, centre[:2] + points @ turn[:2, :2].T)
        gaps.append(np.abs(depths - scan)[depths < 10])
    assert np.mean(np.concatenate(gaps) < 0.01) > 0.97  # The rest are within a cell of an edge.
    assert readings["clearance"].min(axis=1).max() < 0.1


def test_front_feet_on_a_step_cost_no_more_than_standing_on_the_floor(tmp_path):
    class Standing(Joystick):
        def start_pose(self, rng):
            return jnp.array(self.robot.qpos)

        def first_info(self, rng):
            return {"command": jnp.zeros(3), "steps_until_next_cmd": jnp.array(1000)}

    def last_step(geoms):
        env = Standing(config_overrides={"xml": str(scene(tmp_path, geoms))})
        states = episode(surefoot.wrappers.in_c.InC(env), jnp.zeros((100, 12)))[1]
        return jax.tree.map(lambda x: x[-1], states)

    floor = last_step(PLANE)
    step = last_step(PLANE + '<geom type="box" size=".5 1 .04" pos=".55 0 .04"/>')
    assert step.data.xmat[1, 2, 0] > 0.15  # Its nose is up.
    assert abs(step.metrics["reward/lift"]) < 1e-3 and abs(step.metrics["reward/tilt"]) < 0.1
    assert float(step.reward) == pytest.approx(float(floor.reward), rel=0.02)


@pytest.fixture(scope="module")
def terms_on(rough):
    """The reward's terms with the front feet `rise` above the rear ones."""
    state = jax.jit(rough.reset)(keys(1)[0])
    ahead = np.sign(rough.robot.footprint[:, 0])

    @jax.jit
    def terms(rise, command=0.0, speed=0.0, lean=0.0):
        readings = rough.readings(state.data, state.info) | {
            "ground": ahead * rise / 2,
            "ground_near": ahead * rise / 2,
            "command": jnp.array([command, 0, 0]),
            "velocity": jnp.array([speed, 0, 0]),
            "gravity": -jnp.array([lean, 0, jnp.sqrt(1 - lean**2)]),
        }
        return rough.reward_terms(state.data, readings, jnp.zeros(12))

    return terms


def test_a_step_pays_more_than_a_floor_only_for_headway_as_commanded(terms_on):
    def bonus(command, speed):
        return terms_on(0.1, command, speed)["speed"] - terms_on(0.0, command, speed)["speed"]

    for way in (1, -1):
        assert bonus(0.5 * way, 0.5 * way) > bonus(0.5 * way, 0.2 * way) > 0.1
        assert bonus(0.5 * way, 0.5 * way) > bonus(0.5 * way, 0.8 * way)
    for command, speed in [(0.5, 0.0), (0.5, -0.3), (0.0, 0.0), (0.0, 0.3)]:
        assert bonus(command, speed) == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("rise", [0.1, -0.1])
def test_a_quadruped_is_to_lean_with_the_ground(rough, terms_on, rise):
    slope = rise / np.ptp(rough.robot.footprint[:, 0])
    against, level, along, far = (terms_on(rise, lean=x * slope)["tilt"] for x in (-1, 0, 1, 3))
    assert along < 1e-9 and against > level > 1e-3 and far > 1e-3


@pytest.mark.parametrize(
    ("legs", "curriculum", "forwards"), [(4, False, 0.5), (4, True, 0.75), (2, True, 0.5)]
)
def test_the_curriculum_sends_a_quadruped_forwards_more_often(tmp_path, legs, curriculum, forwards):
    xml = QUADRUPED if legs == 4 else walker(tmp_path, [(0, 0.1), (0, -0.1)])
    env = joystick(xml, "c", terrain={"kinds": "auto"}, terrain_curriculum=curriculum).unwrapped
    shares = np.array(jax.vmap(env.first_info)(keys(4000))["command"]) / env.command_limits
    positive = (shares > 0).sum(axis=0) / (shares != 0).sum(axis=0)
    assert positive == pytest.approx([forwards, 0.5, 0.5], abs=0.04)
    assert [*shares.max(axis=0), *-shares.min(axis=0)] == pytest.approx([1] * 6, abs=0.02)


def test_a_wall_beside_a_foot_is_no_step(tmp_path):
    def rise_near(height):
        box = f'<geom type="box" size="1 .3 {height / 2}" pos="0 .5 {height / 2}"/>'
        env = joystick(scene(tmp_path, flight() + box), "c").unwrapped
        data = mujoco.MjData(env.mj_model)
        data.qpos[:] = env.robot.qpos
        mujoco.mj_forward(env.mj_model, data)
        state = jax.jit(env.reset)(keys(1)[0])
        poses = {"xpos": data.xpos, "xmat": data.xmat.reshape(-1, 3, 3)}
        posed = state.data.replace(site_xpos=data.site_xpos, **poses)
        return jax.jit(env.readings)(posed, state.info)["ground_near"].max()

    assert [rise_near(0.1), rise_near(1.0)] == pytest.approx([0.1, 0], abs=5e-3)


def test_a_fall_is_measured_from_the_ground_and_a_table_overhead_is_none(tmp_path):
    table = (
        '<geom type="box" size="1 1 .02" pos="5 0 .6"/><geom type="box" size="1 1 1" pos="-5 0 1"/>'
    )
    env = joystick(scene(tmp_path, PLANE + table), "c")
    first = jax.jit(env.reset)(keys(1)[0])

    @jax.jit
    def falls(offset, knees):
        qpos = (
            jnp.array(env.robot.qpos)
            .at[:3]
            .add(offset)
            .at[9::3]
            .add(-knees)
            .at[8::3]
            .add(knees / 2)
        )
        return env.step(first.replace(data=first.data.replace(qpos=qpos)), jnp.zeros(12)).done

    assert not falls(np.array([5.0, 0, 0]), 0.0) and not falls(np.array([-5.0, 0, 2]), 0.0)
    assert falls(np.array([-5, 0, 2 - 0.15]), 1.0)


def test_ground_that_goes_on_too_far_is_cut(tmp_path):
    env = joystick(scene(tmp_path, flight() + '<geom size="1" pos="900 0 0"/>'), "c")
    assert "up to 22 m from the start" in env.summary["robot"]
    assert env.ground.has_left(np.full((4, 3), 30.0)) and not env.ground.has_left(np.ones((4, 3)))


WALLS = "".join(
    f'<geom type="box" size="{size} .5" pos="{place} .5"/>'
    for size, place in ((".1 3", "3 0"), (".1 3", "-3 0"), ("3 .1", "0 3"), ("3 .1", "0 -3"))
)
TILES = "".join(f'<geom type="box" size="2 2 .1" pos="{x} 0 -.1"/>' for x in (0, 4))


@pytest.mark.parametrize(
    "geoms",
    [PLANE + WALLS, TILES, PLANE + '<geom size=".1" pos="2 0 -1"/>'],
    ids=["walls", "tiles", "buried"],
)
def test_a_scene_with_nothing_to_step_on_is_a_level_floor(tmp_path, geoms):
    path = scene(tmp_path, geoms)
    assert "scan_points" not in joystick(path, "c").onnx_metadata
    assert "endless" in joystick(path, "c", terrain={"kinds": "auto"}).summary["robot"]


def test_starts_are_within_the_walls_and_clear_of_loose_things(tmp_path):
    crate = '<body pos="-1.5 0 .5"><freejoint/><geom type="box" size=".5 2 .5"/></body>'
    path = scene(tmp_path, flight() + WALLS)
    path.write_text(path.read_text().replace("</worldbody>", crate + "</worldbody>"))
    x, y, z = jax.vmap(joystick(path, "c").start_pose)(keys(200)).T[:3]
    assert max(np.abs(x).max(), np.abs(y).max()) < 3 and z.max() < 0.7 and np.ptp(x) > 4
    assert not ((np.abs(x + 1.5) < 0.5) & (np.abs(y) < 2)).any()


def test_a_step_that_the_robot_cannot_touch_is_no_ground(tmp_path):
    path = of_pairs(tmp_path)
    step = '<geom name="step" type="box" size=".2 1 .1" pos="1 0 -.5"/></worldbody>'
    path.write_text(path.read_text().replace("</worldbody>", step))
    with pytest.warns(surefoot.SurefootWarning, match="passes through geom step"):
        assert joystick(path, "c").ground.is_level


def test_a_mesh_has_the_heights_at_which_things_rest_on_it(tmp_path):
    valley = '<mesh name="valley" builtin="supertorus" params="16 .3 1 1" scale="1 .6 .2"/>'
    geoms = PLANE + '<geom type="mesh" mesh="valley" pos="2 0 .03" euler="0 .03 .5"/>'
    path = scene(tmp_path, geoms, f"<asset>{valley}</asset>")
    env = joystick(path, "c")
    height = float(env.ground.heights(jnp.array([[2.0, 0]]), {})[0])
    data = mujoco.MjData(env.mj_model)
    foot, mesh = env.mj_model.geom("front_left_foot").id, 1
    mujoco.mj_kinematics(env.mj_model, data)
    data.geom_xpos[foot] = 2, 0, 0.2
    gap = mujoco.mj_geomDistance(env.mj_model, data, foot, mesh, 1, None)
    assert height == pytest.approx(0.2 - 0.02 - gap, abs=2e-3) and height > 0.05


def test_a_kind_may_give_booleans_and_needs_a_finite_slope():
    class Own(Joystick):
        terrain_kinds: ClassVar = {
            "kerb": lambda x, y, random: x > 2,
            "cone": lambda x, y, random: jnp.sqrt(x**2 + y**2),
        }

    def built(kind):
        return Own(config_overrides={"xml": str(QUADRUPED), "terrain.kinds": kind})

    heights = built("kerb").ground.heights(jnp.array([[0.0, 0], [5, 0]]), ground_of(KINDS[0], 0.1))
    assert heights == pytest.approx([0, 0.1])
    with pytest.raises(SurefootError, match="'cone' has a slope that is not finite"):
        built("cone")
