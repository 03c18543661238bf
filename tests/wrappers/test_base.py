"""The seams between wrappers: declared `info` keys, and users' layers among ours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Counter, keys, rollout

import surefoot
from surefoot import InfoKey, Lifetime
from surefoot.core.env import with_info
from surefoot.wrappers.episode_statistics import EpisodeStatistics, pop_episode_sums


class Tally(surefoot.Wrapper):
    def __init__(self, env, key):
        super().__init__(env)
        self.declare_info(key)

    def reset(self, rng):
        return with_info(super().reset(rng), tally=jnp.zeros(()))

    def step(self, state, action):
        return with_info(super().step(state, action), tally=state.info["tally"] + 1)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (InfoKey("tally", Lifetime.EPISODE), [1, 0, 1, 0]),
        (InfoKey("tally", Lifetime.ENV), [1, 2, 3, 4]),
        (InfoKey("tally", Lifetime.STEP, restarts_at_zero=True), [1, 2, 1, 2]),
    ],
)
def test_a_reset_treats_an_entry_as_its_lifetime_says(key, expected):
    _, states = rollout(surefoot.wrap(Tally(Counter(), key), 2), jnp.zeros((4, 1, 1)))
    assert states.info["tally"][:, 0].tolist() == expected


def test_a_subclass_of_monitor_has_its_own_step_run():
    class Doubling(surefoot.Monitor):
        def step(self, state, action):
            state = super().step(state, action)
            return state.replace(reward=2 * state.reward)

    incidents = []
    env = surefoot.AutoReset(Doubling(surefoot.TerminateOnFault(Counter()), incidents.append))
    _, states = rollout(env, jnp.array([0.0, jnp.nan]).reshape(2, 1, 1))
    jax.effects_barrier()
    assert states.reward[:, 0].tolist() == [2, 0] and len(incidents) == 1


class Ladder(Counter):
    keep = ("level",)

    def reset_from(self, rng, kept):
        return self.reset(rng).replace(obs=kept["level"][None])


def test_a_curriculum_reaches_a_users_batch_through_their_wrapper():
    class Negating(surefoot.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.inner_reset = env.reset

        def reset(self, rng):
            state = self.inner_reset(rng)
            return state.replace(obs=-state.obs)

    class Tripling(surefoot.Batch):
        def reset(self, rng):
            state = super().reset(rng)
            return state.replace(obs=3 * state.obs)

    env = surefoot.AutoReset(Negating(Tripling(Ladder())))
    _, states = rollout(env, jnp.array([0.0, 1.0]).reshape(2, 1, 1))
    assert states.obs[:, 0, 0].tolist() == [1, -6]


def test_batch_continues_from_what_it_is_given():
    batch, carried = surefoot.Batch(Ladder()), {"level": jnp.array([3.0, 4.0])}
    with batch.carrying(carried):
        in_block = batch.reset(keys(2))
    assert (
        in_block.obs.tolist()
        == batch.continuing_from(carried).reset(keys(2)).obs.tolist()
        == [[3], [4]]
    )
    assert not batch.reset(keys(2)).obs.any()


def test_whole_episodes_are_summed_with_no_host_call():
    class Measuring(Counter):
        def reset(self, rng):
            return super().reset(rng).replace(metrics={"hits": 0, "age_per_step": jnp.zeros(2)})

        def step(self, state, action):
            state = super().step(state, action)
            return state.replace(metrics=state.metrics | {"age_per_step": jnp.full(2, state.data)})

    env = EpisodeStatistics(surefoot.wrap(Measuring(), 3))
    state = jax.jit(env.reset)(keys(3))
    state.info["steps"] = jnp.array([0.0, 0.0, 1.0])  # As APG does: that episode is not whole.
    step, actions = jax.jit(env.step), np.zeros((4, 3, 1))
    actions[0, 0] = 1
    for action in actions:
        state = step(state, action)
    traced = step.trace(state, actions[0])
    assert not traced.jaxpr.effects
    assert str(traced.jaxpr).count("callback[") == 1  # The warning that all envs fault.
    state, count, sums = pop_episode_sums(state)
    assert count == 3
    assert sums == {"age_per_step": 5, "fault": 0, "hits": 2, "length": 7, "sum_reward": 7}
    assert pop_episode_sums(state)[1] == 0
