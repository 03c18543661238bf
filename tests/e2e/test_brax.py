"""Brax's own trainers, with nothing but `wrap`."""

import functools
import warnings

import jax
import numpy as np
import pytest
from brax.training.agents.apg import train as apg
from brax.training.agents.apg.networks import make_apg_networks
from brax.training.agents.ppo import networks as ppo_networks
from brax.training.agents.ppo import train as ppo
from brax.training.agents.sac import networks as sac_networks
from brax.training.agents.sac import train as sac
from commands import ROOT, Fresh
from toys import Counter, Drifter, Slider, assert_finite

import surefoot

PPO = {
    "num_timesteps": 12_800,
    "num_envs": 32,
    "batch_size": 16,
    "num_minibatches": 2,
    "learning_rate": 0.01,
    "discounting": 0.8,
    "normalize_observations": True,
    "deterministic_eval": True,
    "network_factory": functools.partial(
        ppo_networks.make_ppo_networks,
        policy_hidden_layer_sizes=(8,),
        value_hidden_layer_sizes=(8,),
    ),
}

FRESH_PROCESS = f"""
import sys; sys.path.insert(0, {str(ROOT / "tests")!r})
import surefoot
assert "jax" not in sys.modules
import jax, os
from mujoco import mjx
before = dict(vars(jax)), dict(vars(mjx)), dict(jax.config.values), dict(os.environ)
from surefoot import step, wrap
assert before == (vars(jax), vars(mjx), jax.config.values, dict(os.environ))
assert not {{"brax.training", "matplotlib", "onnx", "orbax"}} & set(sys.modules)
from brax.training.agents.ppo import train as ppo
from toys import Slider
print(ppo.train(Slider(), 100, episode_length=5, num_envs=4, wrap_env_fn=surefoot.wrap)[2])
"""


def test_importing_patches_nothing_and_ppo_needs_no_other_call():
    assert "eval/episode_fault" in Fresh([FRESH_PROCESS], ["-c"]).finish()


def test_fault_rates_show_in_braxs_metrics_and_evaluation_is_not_staggered():
    reports = []
    env = surefoot.InjectFaults(Slider(), 0.2, "obs", within=1)
    _, params, metrics = ppo.train(
        **surefoot.staggered(env, 10),
        **PPO,
        num_eval_envs=256,
        log_training_metrics=True,
        progress_fn=lambda _, metrics: reports.append(metrics),
    )
    assert_finite(params)
    rate = metrics["eval/episode_fault"]
    assert 0.1 < rate < 0.3
    np.testing.assert_allclose(metrics["eval/avg_episode_length"], 10 - 9 * rate, rtol=1e-5)
    assert 0.1 < np.mean([x["episode/fault"] for x in reports[5:] if "episode/fault" in x]) < 0.3


def test_plain_ppo_learns_through_blow_ups_that_would_ruin_its_normalizer():
    def train(**options):
        reports = []
        _, (normalizer, *_), metrics = ppo.train(
            Drifter(growth=1.5, share=0.03),
            **PPO | {"num_timesteps": 40_000},
            episode_length=20,
            eval_env=Drifter(),
            wrap_env_fn=functools.partial(surefoot.wrap, **options),
            log_training_metrics=True,
            training_metrics_steps=2000,
            progress_fn=lambda _, metrics: reports.append(metrics),
        )
        left_out = [x["episode/left_out"] for x in reports if "episode/left_out" in x]
        return metrics["eval/episode_reward"], normalizer.std[0], left_out

    score, spread, left_out = train()
    assert score > 17 and spread < 0.6 and 0 < np.mean(left_out) < 1
    _, spread, left_out = train(runaways=False)
    assert spread > 10 and not left_out


def test_staggered_passes_braxs_settings_on(monkeypatch):
    monkeypatch.setattr(ppo.running_statistics, "init_state", lambda *_, **__: 1 / 0)

    def start(**arguments):
        with pytest.raises(ZeroDivisionError):  # Just after the first reset.
            ppo.train(**arguments)

    tuned = {"episode_length": 8, "action_repeat": 2, "num_timesteps": 9, "num_resets_per_eval": 10}
    arguments = surefoot.staggered(Counter(), **tuned, keep="level")
    assert tuned.items() <= arguments.items() and arguments["environment"].action_repeat == 2
    with warnings.catch_warnings(action="error", category=surefoot.SurefootWarning):
        start(**arguments)
    with pytest.raises(TypeError, match="num_timestep"):
        surefoot.staggered(Counter(), num_timestep=9)


def test_apg():
    _, params, metrics = apg.train(
        Slider("nan_gradient"),
        episode_length=10,
        policy_updates=40,
        num_envs=16,
        horizon_length=10,
        learning_rate=0.02,
        normalize_observations=True,
        network_factory=functools.partial(make_apg_networks, hidden_layer_sizes=(8,)),
        wrap_env_fn=functools.partial(
            surefoot.wrap, differentiable=True, on_dropped=lambda _: None
        ),
    )
    assert_finite(params)
    assert metrics["training/grad_norm"] > 0 and metrics["eval/avg_episode_length"] == 10


def test_sac():
    _, params, metrics = sac.train(
        surefoot.InjectFaults(Slider(), 0.3, "reward", within=5),
        num_timesteps=400,
        episode_length=5,
        num_envs=8,
        batch_size=16,
        min_replay_size=32,
        max_replay_size=512,
        normalize_observations=True,
        network_factory=functools.partial(sac_networks.make_sac_networks, hidden_layer_sizes=(8,)),
        wrap_env_fn=surefoot.wrap,
    )
    assert_finite(jax.device_get(params))
    assert metrics["eval/episode_fault"] > 0
    assert np.isfinite(metrics["training/critic_loss"])
