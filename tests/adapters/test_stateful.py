"""The core under the adapters, whose loop is in Python."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from piles import Pile
from planted import Planted
from toys import BraxCounter, Counter, RichCounter, assert_same, equations, physics_skipped

import surefoot
from surefoot.adapters import StatefulEnv
from surefoot.faults import records

LIMIT, ENVS = 5, 4
CALM, END, BAD = 0.25, 1.0, np.nan
schedules = hnp.arrays(float, (13, ENVS), elements=st.sampled_from([CALM, CALM, CALM, END, BAD]))


def calm(env):
    return np.full((env.num_envs, env.action_size), CALM)


@functools.cache
def listening(refill):
    heard = []
    options = {"episode_length": LIMIT, "refill": refill, "refill_every": 3}
    return heard, StatefulEnv(RichCounter(), ENVS, on_incident=heard.append, **options)


@pytest.mark.parametrize("refill", ["step", "unroll"])
@given(actions=schedules)
def test_each_step_is_what_counting_by_hand_gives_and_stays_so(refill, actions):
    heard, env = listening(refill)
    env.reset(0)
    heard.clear()
    steps = [env.step(action[:, None]) for action in actions]  # Read only after all are taken.
    env.close()
    count = np.zeros(ENVS)
    for action, step in zip(actions, steps, strict=True):
        is_bad = np.isnan(action)
        count += ~is_bad
        terminated = is_bad | (action == END)
        truncated = ~terminated & (count == LIMIT)
        assert_same((step.terminated, step.truncated), (terminated, truncated))
        assert_same((step.reward, step.fault != 0), (~is_bad, is_bad))
        assert_same(step.final_obs["state"][:, 0], count)
        assert_same(step.episode_metrics["sum_reward"], count)
        count *= ~(terminated | truncated)
        assert_same(step.obs["state"][:, 0], count)
    assert_same(env.elapsed, count)
    assert sum(np.count_nonzero(x.fault) for y in heard for x in y.steps) == np.isnan(actions).sum()


@pytest.mark.parametrize("refill", ["step", "unroll"])
def test_every_episode_has_a_new_start_and_a_seed_repeats_them(refill):
    _, env = listening(refill)

    def goals(seed):
        first = env.reset(seed)
        later = [env.step(calm(env)).obs for _ in range(6 * LIMIT)]
        return np.array([obs["state"][:, 1] for obs in (first, *later[LIMIT - 1 :: LIMIT])])

    first, following, other = goals(7), goals(None), goals(7 + 2**32)
    assert len(np.unique([first, following, other])) == 3 * 7 * ENVS
    assert_same(goals(7), first)


@pytest.mark.parametrize(("refill", "branches"), [("unroll", False), ("step", True)])
def test_between_refills_the_step_neither_branches_nor_calls_the_host(refill, branches):
    _, env = listening(refill)
    env.reset(0)
    env.step(calm(env))
    names = {x.primitive.name for x in equations(env._step.trace(env._state, calm(env)).jaxpr)}
    assert bool(names & {"cond", "while", "debug_callback"}) == branches


def test_no_kind_of_action_compiles_the_step_again():
    env = StatefulEnv(BraxCounter(), 2, episode_length=3)
    for action in (
        [[0], [0]],
        np.zeros((2, 1)),
        jnp.zeros((2, 1), "float16"),
        jnp.ones((2, 1)),
    ) * 3:
        env.step(action)
        env.state, env.elapsed = env.state, [0, 1]
    env.reset(3)
    env.step(calm(env))
    assert env._step._cache_size() == 1


@given(hnp.arrays(int, ENVS, elements=st.integers(0, LIMIT - 1)), st.integers(0, LIMIT + 1))
def test_elapsed_moves_the_time_limit_of_this_episode_alone(elapsed, before):
    _, env = listening("step")
    env.reset(0)
    for _ in range(before):
        env.step(calm(env))
    env.elapsed = elapsed
    assert_same(env.elapsed, elapsed)
    truncated = [env.step(calm(env)).truncated for _ in range(2 * LIMIT)]
    assert_same(np.array(truncated), (elapsed + 1 + np.arange(2 * LIMIT)[:, None]) % LIMIT == 0)


@pytest.mark.parametrize("refill", ["step", "unroll"])
def test_a_saved_state_goes_on_as_the_env_did(refill):
    _, env = listening(refill)
    env.reset(1)
    env.step(calm(env))
    env.flush()
    saved = env.state
    expected = [env.step(calm(env)) for _ in range(2 * LIMIT)]
    for _ in range(2):
        env.state = saved
        assert_same([env.step(calm(env)) for _ in range(2 * LIMIT)], expected)


def test_clipping_hides_no_bad_action_and_a_fault_can_truncate():
    env = StatefulEnv(RichCounter(), 3, clip_actions=0.5, on_fault="truncate")
    step = env.step([[40.0], [-40.0], [np.inf]])
    assert step.obs["state"][:2, 3].tolist() == [0.5, -0.5]
    assert step.truncated.tolist() == [False, False, True] and not step.terminated.any()


def test_the_envs_own_time_limit_and_repeat_are_the_defaults():
    env = surefoot.envs.load("CartpoleBalance", "jax", episode_length=60, action_repeat=3)
    assert StatefulEnv(env, 2).max_episode_length == 20
    assert StatefulEnv(env, 2, action_repeat=1).max_episode_length == 60
    assert StatefulEnv(env, 2).control_period == pytest.approx(3 * env.dt)


@pytest.mark.filterwarnings("error:Some donated buffers")
def test_models_are_drawn_for_each_episode_and_a_fault_is_on_disk_after_close(tmp_path):
    def randomizer(model, rng):
        masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, minval=0.5))(rng)
        axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
        return model.tree_replace({"body_mass": masses}), axes

    options = {"randomization_fn": randomizer, "randomize": "episode", "refill": "unroll"}
    with physics_skipped():
        env = StatefulEnv(Planted(), 2, episode_length=50, record_faults=tmp_path, **options)
        before = env.state.info["randomized"]["body_mass"][:, 1]
        env.step([[0.0], [np.nan]])
        env.close()
    assert (env.state.info["randomized"]["body_mass"][:, 1] != before).tolist() == [False, True]
    (path,) = tmp_path.glob("*.npz")
    assert np.isnan(records.read_record(path).action).all()


@pytest.mark.slow
def test_warps_overflow_is_reported():
    env = StatefulEnv(Pile(naconmax=1), 2)
    with pytest.warns(surefoot.SurefootWarning, match="naconmax"):
        steps = [env.step(0 * calm(env)) for _ in range(10)]
        env.close()
    assert any(x.overflow.any() for x in steps)
    assert all((x.truncated == (x.overflow != 0)).all() for x in steps)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_envs": 0}, "num_envs"),
        ({"num_envs": 2**24 + 1}, "at most 16,777,216"),
        ({"seed": -1}, "seed"),
        ({"refill_every": 0}, "refill_every"),
        ({"clip_actions": 0}, "clip_actions"),
        ({"episode_lenght": 3}, "episode_length"),
        ({"differentiable": True}, "no gradient"),
        ({"impl": "warp"}, "envs.load"),
        ({"record_faults": True}, "a folder"),
        ({"device": "cpu"}, "jax.devices"),
        ({"env": surefoot.wrap(Counter()), "episode_length": 3}, "already wrapped"),
        ({"env": surefoot.wrappers.Batch(Counter())}, "already batched"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(surefoot.SurefootError, match=message):
        StatefulEnv(**{"env": Counter(), "num_envs": 2} | options)


def test_a_refused_action_costs_nothing():
    _, env = listening("step")
    env.reset(0)
    with pytest.raises(surefoot.SurefootError, match=r"shape \(4, 1\); got \(4,\)"):
        env.step(np.zeros(ENVS))
    assert env.step(calm(env)).obs["state"][:, 0].tolist() == [1] * ENVS
