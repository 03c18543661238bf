"""Brax's own trainers, with nothing but `wrap`."""

import functools

import jax
import numpy as np
from brax.training.agents.apg import train as apg
from brax.training.agents.apg.networks import make_apg_networks
from brax.training.agents.ppo import networks as ppo_networks
from brax.training.agents.ppo import train as ppo
from brax.training.agents.sac import networks as sac_networks
from brax.training.agents.sac import train as sac
from commands import ROOT, Fresh
from toys import Slider, assert_finite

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
