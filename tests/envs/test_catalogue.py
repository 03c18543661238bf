import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from legged import QUADRUPED
from toys import Counter, keys, physics_skipped, rollout, types_of

import surefoot
from surefoot import SurefootError
from surefoot.cli import main
from surefoot.envs import catalogue, load

pytestmark = pytest.mark.filterwarnings("ignore:.*placeholder meshes")

ENTRIES = [entry for entry in catalogue().values() if entry.tested]
PLAYGROUND = [entry.name for entry in ENTRIES if entry.suite not in ("brax", "surefoot")]
ROBOTS = ("Aero", "Aloha", "Apollo", "Berkeley", "G1", "Go1", "H1", "Leap", "Op3", "Spot", "T1")
# The JAX backend takes up to a minute to trace, so it gets one robot and a model with equalities.
REAL_PHYSICS = [("Linkage", "jax"), ("Linkage", "warp"), ("Go1JoystickFlatTerrain", "jax")]
REAL_PHYSICS += [(max(x for x in PLAYGROUND if x.startswith(robot)), "warp") for robot in ROBOTS]


def test_the_list(capsys):
    assert len(PLAYGROUND) == 48
    assert all(x.name.startswith(ROBOTS) for x in ENTRIES if x.needs_assets)
    assert ("G1JoystickRoughTerrain", "warp") in REAL_PHYSICS  # Its sensor mask overflows an int32.
    assert main(["envs"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert set(lines) == set(catalogue())
    assert "untested" in lines["PandaPickCube"] and "untested" not in lines["Go1Getup"]


@pytest.mark.slow
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_every_envs_own_code_traces_under_wrap(entry):
    with physics_skipped():
        assert_reset_and_step_agree(entry.name, "jax")
    if entry.suite != "brax":  # Warp refuses what it cannot simulate when the model is loaded.
        assert loaded(entry.name, "warp").mjx_model.impl.value == "warp"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "impl"), REAL_PHYSICS)
def test_physics_traces_under_wrap(name, impl):
    assert_reset_and_step_agree(name, impl)


def loaded(name, impl, **options):
    options |= {"xml": str(QUADRUPED)} if name == "Joystick" else {}
    return load(name, impl, placeholder_meshes=True, **options)


def assert_reset_and_step_agree(name, impl):
    env = loaded(name, impl, num_envs=2)
    randomizer = surefoot.envs.randomizer(name)
    env = surefoot.wrap(env, 10, randomization_fn=randomizer, randomize="episode")
    state = jax.eval_shape(env.reset, keys(2))
    stepped = jax.eval_shape(env.step, state, jnp.zeros((2, env.action_size)))
    assert types_of(stepped) == types_of(state)


@pytest.mark.slow
def test_a_hand_whose_randomizer_moves_its_cubes_centre_of_mass_traces_in_c():
    assert_reset_and_step_agree("LeapCubeReorient", "c")


@pytest.mark.slow
def test_a_brax_env_steps_and_resets():
    env = surefoot.wrap(load("inverted_pendulum"), 50)
    _, states = rollout(env, jnp.ones((20, 4, 1)))
    assert states.done.any(axis=0).all() and not states.info["fault"].any()
    restarted = np.asarray(states.done) > 0
    assert (np.abs(states.info["final_obs"][restarted, 1]) > 0.2).all()
    assert (np.abs(states.pipeline_state.q[restarted]) <= 0.01).all()


def test_overrides_reach_the_config_nested_or_dotted():
    scales = {"reward_config": {"scales": {"pose": 2}}, "reward_config.scales.energy": -1}
    with pytest.warns(surefoot.SurefootWarning, match="placeholder meshes"):
        env = load("Go1JoystickRoughTerrain", "warp", True, njmax=99, Kp=20, **scales)
    config = env._config
    assert (config.reward_config.scales.pose, config.reward_config.scales.energy) == (2, -1)
    assert (config.njmax, env.mj_model.actuator_gainprm[0, 0]) == (99, 20)
    assert env.mj_model.body_mass.sum() == pytest.approx(12.74, abs=0.01)


def test_a_users_class_gets_only_what_it_takes(tmp_path):
    (tmp_path / "neighbour.py").write_text("from surefoot.envs.box_drop import BoxDrop\n")
    (tmp_path / "mine.py").write_text(
        "from neighbour import BoxDrop\n"
        "class Plain(BoxDrop):\n"
        "    def __init__(self): super().__init__()\n"
        "class Styled(BoxDrop):\n"
        "    def __init__(self, config=BoxDrop.default_config(), config_overrides=None):\n"
        "        super().__init__(config, config_overrides)\n"
    )
    assert load(f"{tmp_path}/mine.py:Plain", "jax", placeholder_meshes=True).action_size == 1
    styled = load(f"{tmp_path}/mine.py:Styled", "warp", min_height=0.3)
    assert (styled.mjx_model.impl.value, styled._config.min_height) == ("warp", 0.3)
    assert load(f"{tmp_path}/mine.py:Styled", "jax")._config.min_height == 0.12
    (tmp_path / "mine.py").write_text("\nimport no_such_module\n")
    with pytest.raises(SurefootError, match="line 2: ModuleNotFoundError"):
        load(f"{tmp_path}/mine.py:Plain")


def test_the_manipulation_envs_that_call_clip_by_old_names_are_repaired():
    from mujoco_playground._src.manipulation.franka_emika_panda_robotiq import push_cube

    env = object.__new__(push_cube.PandaRobotiqPushCube)  # Building it needs the real assets.
    env._mjx_model = None
    surefoot.Sanitize(env)
    quat = jnp.array([1.0, 0, 0, 0])
    assert env._orientation_error(quat, jnp.roll(quat, 1)) == pytest.approx(np.pi)


def test_playgrounds_own_curriculum_is_kept_however_the_env_was_made():
    from mujoco_playground._src.manipulation.franka_emika_panda_robotiq import push_cube

    class Mine(Counter, push_cube.PandaRobotiqPushCube):  # Its physics needs the real assets.
        def __init__(self):
            self._mjx_model = None

        def reset(self, rng):
            state = super().reset(rng)
            return state.replace(info=state.info | {"curriculum_id": 0})

        def step(self, state, action):
            state.info["curriculum_id"] += 1
            return super().step(state, action)

    _, states = rollout(surefoot.wrap(Mine(), 2), jnp.zeros((5, 1, 1)))
    assert states.info["curriculum_id"].ravel().tolist() == [1, 2, 3, 4, 5]


def test_the_linkage_is_a_stable_closed_loop_at_one_iteration():
    model = load("Linkage", "jax").mj_model
    data, random = mujoco.MjData(model), np.random.default_rng(0)
    assert (model.neq, model.opt.iterations) == (2, 1)
    contacts = []
    for _ in range(100):
        data.ctrl = random.uniform(-1, 1, 2)
        mujoco.mj_step(model, data, 10)
        contacts.append(data.ncon)
        assert np.abs(data.efc_pos[: data.ne]).max() < 0.02
    assert max(contacts) >= 6
