"""What the env, or a wrapper further in, keeps for itself: entries, a clock and faults."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Changing, Counter, keys, rollout

import surefoot
from surefoot import Fault, SurefootError


def column(values):
    return np.ravel(values).tolist()


def actions(*values):
    return jnp.array(values, float).reshape(-1, 1, 1)


class Having(Counter):
    def __init__(self, info=None, metrics=None):
        self.info, self.metrics = info or {}, metrics or {}

    def reset(self, rng):
        state = super().reset(rng)
        return state.replace(info=state.info | self.info, metrics=state.metrics | self.metrics)


@pytest.mark.parametrize(
    "key",
    [
        *("fault", "overflow", "start_fault", "stagger_limit", "final_obs", "episode_metrics"),
        *("episode_done", "substep_metrics", "episodes_ended", "autoreset", "speed_growth"),
    ],
)
def test_an_entry_of_the_envs_own_is_not_overwritten(key):
    env = surefoot.wrap(Having({key: jnp.ones(3)}), 9, 2, stagger=True, on_incident=print)
    with pytest.raises(SurefootError, match=f"own info.'{key}'"):
        jax.eval_shape(env.reset, keys(2))


def test_a_metric_of_the_envs_own_is_not_overwritten_but_an_unused_name_is_free():
    with pytest.raises(SurefootError, match=r"own metrics\['fault'\]"):
        jax.eval_shape(surefoot.wrap(Having(metrics={"fault": 0.0})).reset, keys(2))
    _, states = rollout(surefoot.wrap(Having({"stagger_limit": 7}), 2), actions(0, 0, 0))
    assert column(states.info["stagger_limit"]) == [7, 7, 7]


@pytest.mark.parametrize("env", [Having({"phase": "stance"}), Changing(phase="stance")])
def test_text_in_info_is_refused(env):
    with pytest.raises(SurefootError, match=r"state.info\['phase'\] is a str"):
        rollout(surefoot.wrap(env), actions(0))


@pytest.mark.parametrize("options", [{}, {"differentiable": True, "remat": True}])
@pytest.mark.parametrize(("stride", "seen"), [(10, [5, 15, 25, 5]), (None, [0, 1, 2, 0])])
def test_an_env_sees_its_own_steps_if_it_counts_them_and_else_the_clock(stride, seen, options):
    class Walking(Having):
        def step(self, state, action):
            steps = state.info["steps"]
            if stride:
                state.info["steps"] = steps + stride
            return super().step(state, action).replace(reward=steps)

    env = surefoot.wrap(Walking({"steps": 5.0}), 3, **options)
    _, states = rollout(env, actions(0, 0, 0, 0))
    assert column(states.reward) == seen
    assert column(states.info["steps"]) == [1, 2, 3, 1]


def test_passing_steps_on_through_jit_and_where_is_not_counting_them():
    class Reading(Having):
        def step(self, state, action):
            new = super().step(state, action).replace(reward=state.info["steps"])
            return jax.tree.map(lambda x, y: jnp.where(action[0] > 5, x, y), state, new)

    env = Reading({"steps": 5.0})
    env.step = jax.jit(env.step)
    assert column(rollout(surefoot.wrap(env, 3), actions(0, 0, 0, 0))[1].reward) == [0, 1, 2, 0]


@pytest.mark.parametrize("repeat", [1, 3])
def test_an_episode_inside_wrap_keeps_its_own_time(repeat):
    env = surefoot.wrap(surefoot.Episode(Counter(), 6, 2), action_repeat=repeat)
    _, states = rollout(env, actions(*[0] * 6))
    ends = np.flatnonzero(states.done)
    assert column(states.info["final_obs"][ends]) == [6] * 2 * repeat
    assert states.info["truncation"][ends].all()
    assert column(states.info["episode_metrics"]["hits"][ends]) == [1] * 2 * repeat


def test_a_time_limit_beyond_float32_fires():
    limit = 2**24 + 2
    env = surefoot.wrap(Counter(), limit)
    state, step, ends = jax.jit(env.reset)(keys(1)), jax.jit(env.step), []
    state = state.replace(info=state.info | {"steps": state.info["steps"] + 2**24 - 1})
    for _ in range(4):
        state = step(state, jnp.zeros((1, 1)))
        ends.append(int(state.done[0]))
    assert ends == [0, 0, 1, 0]
    with pytest.raises(SurefootError, match="at most 2,147,483,647"):
        surefoot.wrap(Counter(), 10**10)


class Learning(Counter):
    """Its action is a sample for a running mean, and is its reward. Each step is a promotion."""

    keep = ("mean", "rank", "rng")

    def reset(self, rng):
        return super().reset(rng).replace(info={"mean": 1.0, "rank": 0, "rng": rng})

    def step(self, state, action):
        info = state.info | {"rank": state.info["rank"] + 1}
        info["mean"] = 0.9 * info["mean"] + 0.1 * jnp.exp(action[0])
        info["rng"] = jax.random.split(info["rng"])[0]
        return state.replace(obs=state.info["mean"][None], reward=jnp.sqrt(action[0]), info=info)


@pytest.mark.parametrize(("sample", "faults"), [(1000, 1), (60, 2)])
def test_an_infinite_or_huge_value_does_not_live_on_in_a_kept_mean(sample, faults):
    _, states = rollout(surefoot.wrap(Learning(), 9), actions(0, sample, 0, 0, 0, 0))
    assert np.count_nonzero(states.info["fault"]) == faults
    assert states.info["mean"][-1] == pytest.approx(1)


def test_an_env_that_is_stuck_on_its_kept_state_starts_over_but_bad_actions_cost_it_nothing():
    class Fragile(Having):
        def step(self, state, action):
            clip = state.info["clip"]
            reward = jnp.where(clip == 5, jnp.nan, 0)
            return state.replace(reward=reward, info={"clip": clip + action[0].astype(int)})

    env = surefoot.wrap(Fragile({"clip": 0}), keep="clip")
    _, states = rollout(env, actions(4, *[np.nan] * 9, 1, *[0] * 10))
    assert column(states.info["clip"]) == [4] * 10 + [5] * 8 + [0] * 3
    assert column(states.done[-3:]) == [1, 0, 0]


def test_a_fault_takes_back_a_promotion_but_not_a_random_key():
    _, states = rollout(surefoot.wrap(Learning(), 9), actions(0, -1, 0))
    assert column(states.info["rank"]) == [1, 1, 2]
    assert len(np.unique(states.info["rng"], axis=0)) == 3


@pytest.mark.parametrize("inner", [surefoot.TerminateOnFault, "as a policy makes it"])
def test_a_guard_further_in_does_not_hide_its_fault(inner):
    if isinstance(inner, str):
        env = surefoot.TerminateOnFault(surefoot.ReportOverflow(Learning()))
        env = surefoot.Episode(surefoot.Sanitize(env), 9)
    else:
        env = inner(Learning())
    _, states = rollout(surefoot.wrap(env, 9), actions(0, -1, 0))
    assert column(states.info["fault"]) == [0, Fault.REWARD, 0]
    assert column(states.metrics["fault"]) == column(states.done) == [0, 1, 0]


def test_two_injectors_each_plant_their_own():
    env = surefoot.InjectFaults(Counter(), 0.0, "obs", within=1)
    env = surefoot.InjectFaults(env, 1.0, "reward", within=1)
    _, states = rollout(surefoot.wrap(env, 9), actions(0, 0))
    assert column(states.info["fault"]) == [Fault.REWARD] * 2
