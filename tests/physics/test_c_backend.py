"""An env's own code on C MuJoCo's physics. The tests that take `any_impl` run on it too."""

import builtins
import collections
import functools
import inspect
import io
import json
import os
import shutil

import jax
import jax.numpy as jnp
import mujoco
import mujoco.batch
import mujoco_playground as playground
import numpy as np
import pytest
from brax.training import acting
from commands import ROOT, error_of
from hypothesis import given
from hypothesis import strategies as st
from mujoco import mjx
from planted import Rig
from rigs import Tethered
from toys import Slider, assert_same, faults_of, keys, rollout

import surefoot
from surefoot.cli import main
from surefoot.diagnose.explanation import locate
from surefoot.physics import c_worlds
from surefoot.upstream import envs, host_calls, patches

STORED = ROOT / "tests/fixtures/run_v1"
STATE = ("qpos", "qvel", "act", "mocap_pos", "qfrc_applied", "qacc_warmstart")
MOTOR = '<actuator><motor joint="j" {}/></actuator>'
SLIDE = (
    '<worldbody><body><joint name="j" type="slide"/><geom size=".1" mass="1"/></body></worldbody>'
)
BOX = """<worldbody><geom type="plane" size="1 1 1"/><body pos="0 0 {height}" {body}>
  <joint name="j" type="free"/><geom type="box" size=".1 .1 .1"/></body></worldbody>"""


def in_c(env, actions, **options):
    return rollout(surefoot.wrap(env, impl="c", starts="cached", **options), actions)


def by_hand(model, starts, world, actions, substeps=2):
    data = mujoco.MjData(model)
    for name in STATE:
        setattr(data, name, getattr(starts, name)[world])
    for data.ctrl in actions:
        mujoco.mj_step(model, data, substeps)
    return data


def setting(**rows):
    def randomize(model):
        axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(rows, 0))
        return model.tree_replace(jax.tree.map(jnp.asarray, rows)), axes

    return randomize


@pytest.fixture
def calls(monkeypatch):
    """The calls of `mujoco.batch`, by method."""
    found = collections.defaultdict(list)

    def noted(name, method, batch, *args, **kwargs):
        found[name].append((*args, *kwargs.values()))
        return method(batch, *args, **kwargs)

    for name in ("step", "set_const", "bind"):
        method = functools.partial(noted, name, getattr(mujoco.batch.Batch, name))
        monkeypatch.setattr(mujoco.batch.Batch, name, lambda *a, f=method, **k: f(*a, **k))
    return found


def test_each_world_moves_as_c_mujoco_does_with_its_own_parameters(impl, calls):
    env, fields = Tethered(impl), ("body_mass", "body_inertia", "actuator_gainprm")
    factors = np.array([1.0, 1.5, 3.0])
    drawn = {name: np.multiply.outer(factors, getattr(env.mj_model, name)) for name in fields}
    actions = jnp.linspace(-1, 1, 24).reshape(8, 3, 1)
    first, states = in_c(env, actions, randomization_fn=setting(**drawn))
    for world in range(3):
        model = Tethered("jax").mj_model
        for name in fields:
            getattr(model, name)[...] = drawn[name][world]
        mujoco.mj_setConst(model, mujoco.MjData(model))
        data = by_hand(model, first.data, world, actions[:, world])
        for name in ("qpos", "site_xpos", "actuator_force"):
            np.testing.assert_allclose(
                getattr(states.data, name)[-1, world], getattr(data, name), atol=1e-4
            )
        np.testing.assert_allclose(states.obs[-1, world], data.sensordata, atol=0.02)
    assert [substeps for _, substeps in calls["step"]] == [2] * 8
    assert len(calls["set_const"]) == 2  # For the reset, and for the first step.


@functools.cache
def stepper():
    env = surefoot.envs.load("BoxDrop", "c", min_height=0.09)

    def step(mass, state):
        with envs.using_model(env, env.mjx_model.replace(body_mass=mass)):
            return env.step(state, jnp.ones(1)).data.qvel

    return jax.jit(jax.vmap(step)), jax.jit(jax.vmap(env.reset))(keys(4))


@given(
    st.permutations(range(4)), st.lists(st.sampled_from([0.5, 9, np.nan]), min_size=4, max_size=4)
)
def test_a_world_depends_neither_on_its_place_nor_on_earlier_calls(order, earlier):
    (step, state), order = stepper(), np.array(order)
    masses = jnp.array([[0, 0.5], [0, 1], [0, 9], [0, 30]])
    expected = step(masses, state)
    step(masses.at[:, 1].set(jnp.array(earlier)), state)
    assert_same(step(*jax.tree.map(lambda x: x[order], (masses, state))), expected[order])
    assert len(np.unique(expected[:, 2])) == 4


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    def final(threads):
        monkeypatch.setenv("SUREFOOT_THREADS", str(threads))
        return in_c(Tethered("jax"), jnp.linspace(-1, 1, 160).reshape(10, 16, 1))[1].data

    assert_same(final(1), final(5))


def test_the_threads_follow_a_containers_quota_unless_they_are_stated(monkeypatch):
    read, quota = builtins.open, "/sys/fs/cgroup/cpu.max"
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "exists", lambda path: path == quota)
        patch.setattr(
            builtins,
            "open",
            lambda path, *x, **y: (
                io.StringIO("300000 100000") if path == quota else read(path, *x, **y)
            ),
        )
        assert c_worlds.thread_count() == 3
    monkeypatch.setenv("SUREFOOT_THREADS", " 7 ")
    assert c_worlds.thread_count() == 7
    for wrong in ("0", "two", "1.5"):
        monkeypatch.setenv("SUREFOOT_THREADS", wrong)
        with pytest.raises(surefoot.SurefootError, match="SUREFOOT_THREADS must be"):
            c_worlds.thread_count()


def test_what_a_batch_cannot_run_is_refused_by_name():
    body = '<worldbody><body><joint name="a"/><geom size="1"/></body></worldbody>'
    body += '<actuator><motor joint="a"/></actuator>'
    name = f"{inspect.getfile(Rig)}:Rig"
    with pytest.raises(surefoot.SurefootError, match="IPC contacts"):
        ipc = '<option integrator="discrete" solver="CG"><flag ipc="enable"/></option>'
        surefoot.envs.load(name, "c", xml=ipc + body)
    env = surefoot.wrap(surefoot.envs.load(name, "c", xml=body))
    mujoco.set_mjcb_passive(lambda *_: None)
    try:
        with pytest.raises(surefoot.SurefootError, match="mjcb_passive is a Python function"):
            rollout(env, jnp.zeros((1, 2, 1)))
    finally:
        mujoco.set_mjcb_passive(None)


def test_controls_that_change_between_substeps():
    class Feedback(Rig):
        def step(self, state, action):
            def substep(data, _):
                return mjx.step(self.mjx_model, data.replace(ctrl=action - 50 * data.qvel)), None

            return state.replace(data=jax.lax.scan(substep, state.data, length=4)[0])

    env = Feedback(SLIDE + MOTOR.format(""))
    first, states = in_c(env, jnp.ones((2, 1, 1)))
    data = by_hand(env.mj_model, first.data, 0, [])
    for _ in range(8):
        data.ctrl = 1 - 50 * data.qvel
        mujoco.mj_step(env.mj_model, data)
    np.testing.assert_allclose(states.data.qvel[-1, 0], data.qvel, atol=1e-6)


def test_a_delay_in_the_xml_keeps_its_length_although_the_clock_is_float32():
    env = Rig(SLIDE + MOTOR.format('delay=".01" nsample="8"'))
    actions = jnp.linspace(0, 1, 3000).reshape(-1, 1, 1)
    assert_same(in_c(env, actions, episode_length=9999)[1].data.actuator_force[5:], actions[:-5])


def test_the_physics_keys_reach_c():
    env, actions = Tethered("jax"), jnp.ones((5, 1, 1))
    first, states = in_c(surefoot.TunePhysics(env, substeps=3, integrator="rk4"), actions)
    env.mj_model.opt.timestep /= 3
    env.mj_model.opt.integrator = mujoco.mjtIntegrator.mjINT_RK4
    data = by_hand(env.mj_model, first.data, 0, actions[:, 0], substeps=6)
    np.testing.assert_allclose(states.data.qvel[-1, 0], data.qvel, atol=1e-4)


def test_fields_that_a_program_never_uses_are_not_fetched(calls):
    env = surefoot.wrap(surefoot.envs.load("BoxDrop", "c"), 3, starts="cached")
    first = jax.block_until_ready(jax.jit(env.reset)(keys(4)))
    calls.clear()

    def unroll(state):
        return acting.generate_unroll(env, state, lambda x, _: (x[:, :1], {}), keys(1)[0], 5)

    lean = jax.block_until_ready(jax.jit(lambda state: unroll(state)[1])(first))
    assert ("qpos",) in calls["bind"] and ("geom_xmat",) not in calls["bind"]
    assert_same(lean[:5], jax.jit(unroll)(first)[1][:5])


def test_a_blow_up_is_a_fault_although_c_mujoco_resets_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The action is within its bound, and the acceleration beyond MuJoCo's.
    env = Rig(SLIDE + MOTOR.format('gear="1e6"'))
    _, states = in_c(env, jnp.array([[[0.0], [1e5], [0.0]], [[0.0]] * 3]))
    assert (states.info["fault"] != 0).tolist() == [[False, True, False], [False] * 3]
    assert not list(tmp_path.iterdir())


def test_a_full_arena_is_a_fault_of_that_env_and_is_explained(tmp_path):
    env = Rig('<size memory="3K"/>' + BOX.format(height=0.3, body="") + MOTOR.format(""))
    sizes = np.tile(env.mj_model.geom_size, (4, 1, 1))
    sizes[2, 1] = 0.31  # Only this box reaches the floor.
    env = surefoot.wrap(
        env, impl="c", randomization_fn=setting(geom_size=sizes), record_faults=tmp_path
    )
    with pytest.warns(surefoot.SurefootWarning, match="arena is full"):
        _, states = jax.block_until_ready(rollout(env, jnp.zeros((2, 4, 1))))
        jax.effects_barrier()
        report = locate(tmp_path, envs.innermost(env))
    assert (states.info["fault"] != 0).tolist() == [[False, False, True, False]] * 2
    assert report.cause == "physics" and "<size memory" in report.where


def test_an_error_in_c_is_a_fault_of_that_env(monkeypatch):
    def failing(batch, *args, **kwargs):
        step(batch, *args, **kwargs)
        raise mujoco.batch.SimulationError(np.array([1]), "")

    step = mujoco.batch.Batch.step
    monkeypatch.setattr(mujoco.batch.Batch, "step", failing)
    monkeypatch.setattr(mujoco.batch.Batch, "error", lambda *_: "no\nluck")
    with pytest.warns(surefoot.SurefootWarning, match="gave up .* no luck"):
        _, states = jax.block_until_ready(in_c(Tethered("jax"), jnp.zeros((1, 3, 1))))
    assert (states.info["fault"] != 0).tolist() == [[False, True, False]]


def test_a_simple_bodys_centre_of_mass_can_be_moved():
    env, shifts = Rig(BOX.format(height=1, body="") + MOTOR.format("")), np.zeros((2, 2, 3))
    shifts[1, 1] = 0.02
    options = {"actions": jnp.zeros((1, 2, 1)), "randomization_fn": setting(body_ipos=shifts)}
    data = in_c(env, **options)[1].data
    np.testing.assert_allclose(data.xipos[0, :, 1, 0], [0, 0.02], atol=1e-6)
    assert np.abs(data.qacc[0, :, 3:]).max() < 1e-4  # It does not spin up in free fall.


def test_randomized_frames_move_and_a_moved_anchor_stays():
    body = BOX.format(height=1, body='name="b"').replace("</body>", "<site/></body>")
    env = Rig(body + '<equality><connect body1="b" anchor="0 0 0"/></equality>' + MOTOR.format(""))
    env.mjx_model = env.mjx_model.replace(eq_data=env.mjx_model.eq_data.at[0, 5].add(0.5))
    moved = {name: getattr(env.mj_model, name)[None] + 0.25 for name in ("geom_pos", "site_pos")}
    data = in_c(env, jnp.zeros((200, 1, 1)), randomization_fn=setting(**moved))[1].data
    for position in (data.geom_xpos[0, 0, 1], data.site_xpos[0, 0, 0]):
        np.testing.assert_allclose(position, [0.25, 0.25, 1.25], atol=1e-6)
    assert data.qpos[-1, 0, 2] == pytest.approx(1.5, abs=0.01)


def test_an_env_may_read_the_episodes_clock():
    class Timed(Rig):
        def step(self, state, action):
            return super().step(state, action).replace(reward=state.info["steps"])

    _, states = in_c(Timed(SLIDE + MOTOR.format("")), jnp.zeros((2, 1, 1)))
    assert states.reward[:, 0].tolist() == [0, 1]


class Stiff(Rig):
    """MJX has neither this solver nor this pair of shapes."""

    def __init__(self, impl):
        shapes = BOX.replace('"plane" size="1 1 1"', '"cylinder" size="1 .1"')
        xml = '<option solver="PGS" integrator="implicit"/>' + shapes.format(height=0.21, body="")
        super().__init__(xml + MOTOR.format('delay=".01" nsample="6"'), impl)


def test_a_model_that_mjx_refuses_runs_and_its_faults_replay(tmp_path):
    with pytest.raises(surefoot.SurefootError, match="NotImplementedError"):
        surefoot.envs.load(Stiff, "jax")
    env, actions = surefoot.envs.load(Stiff, "c"), jnp.linspace(0, 90, 40).reshape(40, 1, 1)
    first, states = rollout(surefoot.wrap(env), actions)
    data = by_hand(env.mj_model, first.data, 0, actions[:, 0], substeps=1)
    assert data.ncon
    np.testing.assert_allclose(states.data.qpos[-1, 0], data.qpos, atol=1e-5)

    assert faults_of(env, tmp_path, bounds=surefoot.Bounds(qvel=0.6), action=900.0)
    assert locate(tmp_path, None).reproduced


def test_a_loaded_env_stays_in_c_under_playgrounds_wrapper_and_by_itself(calls):
    patches.restore_device_put_replicated()
    env = surefoot.envs.load("BoxDrop", "c")
    masses = setting(body_mass=np.array([[0.0, 1], [0, 2]]))
    wrapped = playground.wrapper.wrap_for_brax_training(env, randomization_fn=masses)
    _, states = rollout(wrapped, jnp.zeros((3, 2, 1)))
    np.testing.assert_allclose(states.data.qfrc_bias[-1, :, 2], [9.81, 19.62], 1e-5)
    assert len(calls["step"]) == 3
    assert env.step(env.reset(keys(1)[0]), jnp.zeros(1)).data.time == pytest.approx(env.dt)
    assert len(calls["step"]) == 4


def test_an_accelerator_gets_the_same_results_through_copies(monkeypatch):
    actions = jnp.ones((2, 2, 1))
    expected = in_c(Tethered("jax"), actions)[1].obs
    lowering = jax.interpreters.mlir.lower_fun
    register = functools.partial(
        jax.interpreters.mlir.register_lowering,
        host_calls._primitive,
        platform="cpu",
        cacheable=False,
    )
    register(lowering(host_calls._with_copies))
    try:
        assert_same(in_c(Tethered("jax"), actions)[1].obs, expected)
    finally:
        register(lowering(host_calls._in_place))


def test_private_fields_come_from_c_where_it_has_them():
    env = Tethered("jax", peek=lambda data: data._impl.cinert[:, 9])
    assert in_c(env, jnp.zeros((1, 1, 1)))[1].reward == pytest.approx(env.mj_model.body_mass.sum())


@pytest.mark.slow
def test_what_c_lays_out_otherwise_comes_from_mjx():
    env = Tethered("jax", peek=lambda data: data._impl.contact.dist)
    with pytest.warns(surefoot.SurefootWarning, match="such as contacts"):
        _, states = in_c(env, jnp.zeros((2, 1, 1)))
    assert -0.05 < states.reward[0, 0] < states.reward[1, 0] < -0.02


def test_what_c_cannot_do_is_refused_by_name():
    class Stored(Tethered):
        physics = staticmethod(mjx.step)

        def step(self, state, action):
            return state.replace(data=self.physics(self.mjx_model, state.data))

    box = surefoot.envs.load("BoxDrop", "c")
    for attempt, message in (
        (lambda: surefoot.wrap(Slider(), impl="c"), "needs an env with an `mj_model`"),
        (lambda: surefoot.wrap(Stored("jax"), impl="c"), "store it"),
        (lambda: surefoot.wrap(box, impl="jax"), "already built for c"),
        (lambda: surefoot.wrap(box, differentiable=True), "no gradients"),
        (
            lambda: jax.grad(lambda a: box.step(box.reset(keys(1)[0]), a).reward)(jnp.ones(1)),
            "no gr",
        ),
        (lambda: surefoot.envs.load("CartpoleBalance", "c", vision=True), "no vision"),
    ):
        with pytest.raises(surefoot.SurefootError, match=message):
            attempt()


def test_a_stored_policy_balances_in_c(tmp_path, capsys, calls):
    run = shutil.copytree(STORED, tmp_path / "run")
    flags = ["--episodes=3", "--config.episode_length=200", "--config.faults.inject.rate=0"]
    assert main(["eval", str(run), "--impl", "c", "--json", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["impl"], len(calls["step"])) == ("c", 200) and report["return_min"] > 190
    assert "eval/tracking_error" not in report
    assert "for Warp" in error_of(["eval", run, "--impl=c", "--config.physics.njmax=9"], capsys)


@pytest.mark.slow
@pytest.mark.extended
def test_a_brax_env_runs_in_c():
    env, actions = surefoot.envs.load("inverted_pendulum"), jnp.full((4, 2, 1), 0.05)
    expected = rollout(surefoot.wrap(env, starts="cached"), actions)[1].obs
    np.testing.assert_allclose(in_c(env, actions)[1].obs, expected, atol=1e-4)
