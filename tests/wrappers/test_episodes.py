import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax.envs.wrappers import training as brax_wrappers
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from toys import BraxCounter, Changing, Counter, RichCounter, assert_same, keys, rollout

import surefoot
from surefoot import SurefootError


def idle(steps, envs):
    return jnp.zeros((steps, envs, 1))


@pytest.mark.parametrize("env", [Counter(), BraxCounter()])
def test_the_totals_of_every_episode_are_exact(env):
    _, states = rollout(surefoot.wrap(env, 5), idle(15, 2))
    info = jax.tree.map(lambda x: x[:, 0], states.info)
    clock, last = [1, 2, 3, 4, 5] * 3, [0, 0, 0, 0, 1] * 3
    assert_same(states.obs[:, 0, 0], np.array([1, 2, 3, 4, 0] * 3))
    for values in (info["final_obs"][:, 0], info["steps"], info["episode_metrics"]["length"]):
        assert values.tolist() == clock
    assert info["episode_metrics"]["sum_reward"].tolist() == clock
    assert info["episode_metrics"]["hits"].tolist() == [0, 1, 1, 1, 1] * 3
    assert states.done[:, 0].tolist() == info["truncation"].tolist() == last
    assert info["episode_done"].tolist() == last
    assert not states.info["fault"].any()


def test_termination_at_the_limit_is_no_truncation():
    _, states = rollout(surefoot.wrap(Counter(), 2), idle(2, 2).at[1, 0].set(1))
    assert states.done[1].tolist() == [1, 1]
    assert states.info["truncation"][1].tolist() == [0, 1]


@pytest.mark.parametrize(("starts", "different"), [("fresh", 40), ("cached", 4)])
def test_starts(starts, different):
    first, states = rollout(surefoot.wrap(Counter(), 1, starts=starts), idle(9, 4))
    assert len(np.unique([first.info["goal"], *states.info["goal"]])) == different


@pytest.mark.parametrize("options", [{}, {"on_incident": print}], ids=["plain", "monitored"])
def test_no_part_of_reset_runs_until_an_episode_ends(options):
    calls = []

    def settle(pose):
        calls.append(pose)
        return pose

    class Settling(Counter):
        def reset(self, rng):
            # This does not depend on the key, so XLA may take it for loop-invariant.
            pose = jax.pure_callback(settle, jax.ShapeDtypeStruct((), jnp.float32), jnp.zeros(()))
            return super().reset(rng).replace(data=pose)

    env = surefoot.wrap(Settling(), episode_length=4, **options)
    state, step = jax.block_until_ready(env.reset(keys(3))), jax.jit(env.step)
    calls.clear()
    counts = []
    for _ in range(6):
        state = jax.block_until_ready(step(state, jnp.zeros((3, 1))))
        counts.append(len(calls))
    assert counts == [0, 0, 0, 1, 1, 1]


def test_info_restarts_with_the_observation_and_keep_survives():
    env = surefoot.wrap(RichCounter(), 3, keep=("level",))
    first, states = rollout(env, idle(4, 2) + 0.25)
    info, obs = states.info, states.obs["state"]
    assert info["phase"][:, 0].tolist() == obs[:, 0, 2].tolist() == [1, 2, 0, 1]
    assert info["last_action"][:, 0, 0].tolist() == obs[:, 0, 3].tolist() == [0.25, 0.25, 0, 0.25]
    assert_same(info["goal"], obs[..., 1])
    assert (info["goal"][2] != first.info["goal"]).all()
    assert info["level"][:, 0].tolist() == [1, 2, 3, 4]
    assert states.obs["pixels/view"].dtype == jnp.uint8
    assert states.obs["pixels/view"][:, 0, 0, 0, 0].tolist() == [1, 2, 0, 1]
    assert info["final_obs"]["pixels/view"][2].min() == 3


def test_action_repeat_stops_at_done_and_counts_every_substep():
    _, states = rollout(surefoot.wrap(Counter(), 6, action_repeat=4), idle(2, 2).at[0, 0].set(1))
    assert states.done.tolist() == [[1, 0], [0, 1]]
    assert states.reward.tolist() == [[1, 4], [4, 2]]
    assert states.metrics["hits"].tolist() == [[0, 1], [1, 0]]
    assert states.info["steps"].tolist() == [[1, 4], [4, 6]]
    assert states.info["final_obs"][..., 0].tolist() == [[1, 4], [4, 6]]
    assert states.info["truncation"].tolist() == [[0, 0], [0, 1]]


class Accumulating(Counter):
    """Reads its own last metrics and `time_out`, and builds its `info` afresh."""

    def reset(self, rng):
        return super().reset(rng).replace(info={"time_out": 0.0})

    def step(self, state, action):
        count = state.data + 1
        time_out = jnp.maximum(state.info["time_out"], count == 4)
        metrics, info = {"hits": state.metrics["hits"] + 1}, {"time_out": time_out}
        return state.replace(data=count, done=time_out, metrics=metrics, info=info)


@pytest.mark.parametrize(("repeat", "hits"), [(1, [1, 2, 3, 4]), (2, [3, 7])])
def test_metrics_and_time_out_survive_the_done_step_and_then_restart(repeat, hits):
    _, states = rollout(surefoot.wrap(Accumulating(), 9, repeat), idle(2 * len(hits), 1))
    assert states.metrics["hits"][:, 0].tolist() == hits * 2
    assert states.info["time_out"][:, 0].tolist() == ([0] * (len(hits) - 1) + [1]) * 2


@functools.cache
def compiled_rollout():
    env = surefoot.wrap(Counter(), 4)
    return jax.jit(lambda actions: rollout(env, actions))


@given(hnp.arrays(bool, (12, 5)))
def test_any_pattern_of_ends_matches_a_plain_loop(ends):
    first, states = compiled_rollout()(ends[..., None].astype(np.float32))
    clock, goals = np.zeros(5), np.asarray(first.info["goal"])
    seen = list(goals)
    for t, ended in enumerate(ends):
        clock += 1
        done = ended | (clock == 4)
        assert_same(states.done[t], done)
        assert_same(states.info["truncation"][t], done & ~ended)
        assert_same(states.info["episode_metrics"]["sum_reward"][t], clock)
        new_goals = np.asarray(states.info["goal"][t])
        assert_same(new_goals[~done], goals[~done])
        seen += list(new_goals[done])
        clock, goals = np.where(done, 0, clock), new_goals
    assert len(set(seen)) == len(seen)


@given(st.integers(1, 3), st.integers(0, 100))
def test_select_picks_whole_rows(rank, seed):
    done = np.random.default_rng(seed).integers(0, 2, (3,) * (rank - 1))
    picked = surefoot.select(done, {"x": np.ones((3,) * rank)}, {"x": np.zeros((3,) * rank)})
    assert_same(picked["x"], np.broadcast_to(done[..., None], (3,) * rank))


def test_stagger_spreads_the_first_ends_and_logs_only_whole_episodes():
    _, states = rollout(surefoot.wrap(Counter(), 10, stagger=True), idle(30, 200))
    per_step = states.done.sum(1)
    assert per_step.min() >= 8
    assert_same(per_step[:10], per_step[10:20])
    logged = states.info["episode_done"] > 0
    assert (states.info["episode_metrics"]["length"][logged] == 10).all()
    assert logged.sum() >= 400
    assert_same(states.info["truncation"], states.done)


def test_a_staggered_evaluation_is_refused():
    env = brax_wrappers.EvalWrapper(surefoot.wrap(Counter(), 10, stagger=True))
    with pytest.raises(SurefootError, match=r"surefoot\.staggered"):
        jax.eval_shape(env.reset, keys(2))


def test_the_clock_can_be_overwritten_as_apg_does():
    env = surefoot.wrap(Counter(), 10)
    state = jax.jit(jax.vmap(env.reset))(keys(4).reshape(2, 2, 2))
    state.info["steps"] = jnp.array([[9.0, 3.0], [10.0, 0.0]])
    state = jax.jit(jax.vmap(env.step))(state, jnp.zeros((2, 2, 1)))
    assert state.done.tolist() == [[1, 0], [1, 0]]


def test_typed_keys_and_donation():
    env = surefoot.wrap(Counter(), 1)
    state = env.reset(jax.random.split(jax.random.key(0), 3))
    goals = np.array(state.info["goal"])
    state = jax.jit(env.step, donate_argnums=0)(state, jnp.zeros((3, 1)))
    assert not np.isin(state.info["goal"], goals).any()


def test_stepping_leaves_the_given_state_alone():
    env = surefoot.Episode(Counter(), 5)
    state = env.reset(keys(1)[0])
    assert env.step(state, jnp.zeros(1)).info["phase"] == 1
    assert state.info["phase"] == 0


def test_autoreset_alone_and_over_braxs_wrappers():
    _, states = rollout(surefoot.AutoReset(Counter()), idle(3, 2).at[1, 0].set(1))
    assert states.obs[..., 0].tolist() == [[1, 1], [0, 2], [1, 3]]
    inner = brax_wrappers.VmapWrapper(surefoot.Sanitize(BraxCounter()))
    _, states = rollout(surefoot.AutoReset(brax_wrappers.EpisodeWrapper(inner, 2, 1)), idle(4, 1))
    assert states.done[:, 0].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: surefoot.wrap(Counter(), 0), "episode_length must be"),
        (lambda: surefoot.wrap(Counter(), 5, 1.5), "action_repeat must be"),
        (lambda: surefoot.wrap(Counter(), keep=("levle",)), "Did you mean 'level'"),
        (lambda: surefoot.wrap(Counter(), starts="cache"), "Did you mean 'cached'"),
        (lambda: surefoot.wrap(Counter(), bounds={"obs": 1}), r"surefoot\.Bounds"),
        (lambda: surefoot.wrap(Counter(), remat=True), "need differentiable=True"),
        (lambda: surefoot.wrap(surefoot.wrap(Counter())), "already batched"),
        (lambda: surefoot.wrap(brax_wrappers.AutoResetWrapper(Counter())), "get_environment"),
        (lambda: surefoot.wrap("CartpoleBalance"), "needs an env"),
        (lambda: surefoot.wrap(Changing(extra=1.0)), "structure of .*extra"),
        (lambda: surefoot.wrap(Changing(phase=0.5)), "phase.* is int32"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(SurefootError, match=message):
        rollout(make(), idle(1, 2))


def test_repr_shows_the_stack():
    assert repr(surefoot.wrap(Counter())) == (
        "AutoReset(Batch(Episode(Sanitize(TerminateOnFault(ReportOverflow(Precision(Counter)))))))"
    )


def test_a_users_wrapper_may_reshape_the_observation_around_ours():
    class Doubled(surefoot.Wrapper):
        def reset(self, rng):
            return self.doubled(self.env.reset(rng))

        def step(self, state, action):
            return self.doubled(self.env.step(state, action))

        def doubled(self, state):
            return state.replace(obs=jnp.tile(state.obs, 2))

    _, states = rollout(surefoot.wrap(Doubled(surefoot.Sanitize(Counter())), 2), idle(2, 1))
    assert states.obs[:, 0].tolist() == [[1, 1], [0, 0]]
