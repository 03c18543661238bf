"""A fault that the policy may have caused is never better for it than going on."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax.training import acting
from brax.training.agents.ppo import networks
from brax.training.agents.ppo import train as ppo
from brax.training.agents.sac import train as sac
from brax.training.types import Transition
from commands import log_of
from hypothesis import given
from hypothesis import strategies as st
from toys import Slider, keys

import surefoot
from surefoot import Fault
from surefoot.faults import penalties

STEPS, ENVS, VICTIM = 6, 40, 3


class Cliff(Slider):
    """An action above 0.5 gives a NaN. The reward is `offset` at 0.2, and less elsewhere."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def step(self, state, action):
        obs = jnp.where(action > 0.5, jnp.nan, state.data)
        return state.replace(obs=obs, reward=self.offset - jnp.abs(action[0] - 0.2))


@functools.partial(jax.jit, static_argnames=("discounting", "on_fault"))
def learned(rewards, fault=Fault.OBS, ends=False, discounting=0.9, on_fault="auto"):
    """The victim's last step is a fault that truncates. `ends` marks the env's own terminations."""
    state = surefoot.wrap(Slider(), on_fault=on_fault).reset(keys(ENVS))
    faults = jnp.zeros((STEPS, ENVS), jnp.int32).at[-1, VICTIM].set(fault)
    obs, done = jnp.zeros((STEPS, ENVS, 1)), (faults != 0) | ends
    reported = {"fault": faults, "truncation": 1.0 * (faults != 0), "final_obs": obs}
    rewards = jnp.where(faults != 0, 0.0, rewards)
    rows = Transition(obs, obs, rewards, 1.0 - done, obs, {"state_extras": reported})
    rows = surefoot.leave_out_runaways(state, rows, discounting)[1]
    return rows.reward, rows.extras["state_extras"]["truncation"]


def test_the_penalty_is_twice_the_worst_return_and_nothing_else_changes():
    rewards, truncation = learned(-0.5)
    assert rewards[-1, VICTIM] == pytest.approx(2 * -0.5 / (1 - 0.9)) and not truncation.any()
    assert (rewards == -0.5).sum() == STEPS * ENVS - 1
    assert learned(0.5)[0][-1, VICTIM] == 0
    assert learned(-0.5, discounting=1.0)[0][-1, VICTIM] == pytest.approx(-1e4)


def test_a_reward_that_ends_an_episode_counts_once_and_one_envs_spike_not_at_all():
    rewards, ends = np.full((STEPS, ENVS), -0.1), np.zeros((STEPS, ENVS), bool)
    rewards[2], ends[2] = -3, True
    assert learned(rewards, ends=ends)[0][-1, VICTIM] == pytest.approx(-6)
    rewards[0, 0] = -3.9
    assert learned(rewards, ends=ends)[0][-1, VICTIM] == pytest.approx(-6)


@pytest.mark.parametrize(
    "case",
    [{"fault": Fault.OVERFLOW}, {"fault": Fault.RESET | Fault.QPOS}, {"on_fault": "truncate"}],
)
def test_what_is_not_the_policys_doing_stays_a_truncation(case):
    rewards, truncation = learned(-0.5, **case)
    assert (rewards[-1, VICTIM], truncation[-1, VICTIM]) == (0, 1)


@given(st.floats(-9, 9), st.floats(0.01, 9), st.sampled_from([0.9, 0.999]), st.integers(0, 9))
def test_going_on_is_worth_more_at_any_sign_scale_and_discounting(mean, spread, discounting, seed):
    script = mean + spread * np.random.default_rng(seed).uniform(-1, 1, (STEPS, 1))
    fault = learned(script + np.zeros(ENVS), discounting=discounting)[0][-1, VICTIM]
    assert fault <= min(script.min() / (1 - discounting), 0)


def test_it_does_not_need_the_runaway_filter():
    env = surefoot.wrap(Cliff(-1.0), runaways=False)
    actions = jnp.array([[0.2], [0.2], [0.9]])
    state, rows = jax.jit(
        lambda k: acting.generate_unroll(
            env, env.reset(k), lambda *_: (actions, {}), k[0], 1, ("truncation",)
        )
    )(keys(3))
    np.testing.assert_allclose(rows.reward[0], [-1, -1, -200], rtol=1e-5)
    assert state.reward[2] == 0


@pytest.mark.parametrize("train", [ppo.train, sac.train])
def test_it_follows_the_discounting_of_braxs_trainer(train, monkeypatch):
    def seen(state, transitions, masked, discounting):
        raise KeyboardInterrupt(discounting)

    monkeypatch.setattr(penalties, "penalized", seen)
    sizes = {"num_timesteps": 64, "episode_length": 4, "num_envs": 2, "num_eval_envs": 2}
    with pytest.raises(KeyboardInterrupt, match=r"0\.75"):
        train(Cliff(0.0), wrap_env_fn=surefoot.wrap, discounting=0.75, **sizes)


LEARNING = {"num_timesteps": 64_000, "episode_length": 20, "num_envs": 64, "num_eval_envs": 256}
LEARNING |= {"batch_size": 16, "num_minibatches": 4, "unroll_length": 10, "num_evals": 1}
LEARNING |= {"num_updates_per_batch": 4, "learning_rate": 1e-3, "discounting": 0.97}
LAYERS = {"policy_hidden_layer_sizes": (16,), "value_hidden_layer_sizes": (32,)}


@pytest.mark.slow
def test_braxs_ppo_learns_to_avoid_a_nan_when_every_reward_is_negative():
    factory = functools.partial(networks.make_ppo_networks, **LAYERS)
    options = {"network_factory": factory, "normalize_observations": True}
    *_, scores = ppo.train(Cliff(-1.0), wrap_env_fn=surefoot.wrap, **options, **LEARNING)
    assert scores["eval/episode_fault"] < 0.05


@pytest.mark.slow
def test_so_does_fit_with_rewards_of_both_signs_on_three_seeds(tmp_path):
    options = {"network_factory": LAYERS, "faults": {"max_share": 1}, "deterministic_eval": False}
    surefoot.fit(Cliff(0.1), out=tmp_path, seed=[0, 1, 2], **options, **LEARNING)
    for seed in range(3):
        assert log_of(tmp_path / f"seed{seed}")[-1]["eval/episode_fault"] < 0.05
