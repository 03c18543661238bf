"""The settings that Surefoot applies itself, around Brax's epochs."""

import shutil

import numpy as np
import pytest
from commands import LEVELS, log_of, resume, train
from ml_collections import ConfigDict

from surefoot import algorithms
from surefoot.cli import main
from surefoot.runs import checkpoints

pytestmark = pytest.mark.slow
KERNEL = "{}/params/hidden_0/kernel"
ADAPTIVE = {"learning_rate_schedule": "ADAPTIVE_KL", "num_timesteps": 1280}


@pytest.fixture(scope="module")
def ppo_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("ppo")
    train(run, "ppo", **ADAPTIVE)
    return run


def test_a_new_learning_rate_replaces_the_adapted_one(ppo_run, tmp_path, capsys):
    run = shutil.copytree(ppo_run, tmp_path / "run")
    flags = ["learning_rate=1e-9", "learning_rate_schedule_min_lr=1e-9", "num_timesteps=1281"]
    assert main(resume(run, *flags, algorithm="ppo")) == 0
    assert log_of(run)[-1]["training/learning_rate"] < 1e-7 and not capsys.readouterr().err


def test_another_optimizer_starts_afresh_on_the_same_networks(ppo_run, tmp_path, capsys):
    run = shutil.copytree(ppo_run, tmp_path / "run")
    flags = ["learning_rate=1e-9", "learning_rate_schedule=NONE", "num_timesteps=1281"]
    assert main(resume(run, *flags, algorithm="ppo")) == 0
    assert "starting the optimizer afresh: its settings changed" in capsys.readouterr().err
    old, new = (checkpoints.find(x).arrays()[KERNEL.format("value")] for x in (ppo_run, run))
    np.testing.assert_allclose(new, old, atol=1e-6)


@pytest.mark.parametrize("with_critic", [True, False])
def test_init_from_takes_the_critic_if_asked(with_critic, ppo_run, tmp_path):
    options = {"restore_value_fn": with_critic, "target_return": -1e9}
    options |= {} if with_critic else {"network_factory__value_hidden_layer_sizes": (8, 4)}
    train(tmp_path, "ppo", init_from=ppo_run, **options)
    old, new = (checkpoints.find(x).arrays() for x in (ppo_run, tmp_path))
    alike = [(old[KERNEL.format(x)] == new[KERNEL.format(x)]).all() for x in ("policy", "value")]
    assert alike == [True, with_critic]


def test_resets_between_evaluations_leave_the_curriculum_alone(tmp_path):
    train(tmp_path, "ppo", env=LEVELS, num_resets_per_eval=2)
    levels = [line["episode/level_per_step"] for line in log_of(tmp_path, "episodes.jsonl")]
    assert len(levels) > 4 and (np.diff(levels) > 0).all()


def test_apg_warns_of_a_zero_gradient(tmp_path, capsys):
    train(tmp_path, "apg", env_overrides__defect="constant", policy_updates=4)
    assert capsys.readouterr().err.count("gradient is exactly zero") == 1


def test_sac_keeps_its_replay_buffer_or_fills_it_again_with_the_trained_policy(tmp_path, capsys):
    train(tmp_path, "sac", min_replay_size=640, stagger=False)
    assert main(resume(tmp_path, "num_timesteps=6416", "seed=1", algorithm="sac")) == 0
    assert "starting the envs afresh" in capsys.readouterr().err
    assert log_of(tmp_path)[-1]["training/buffer_current_size"] == 1024

    step = log_of(tmp_path)[-1]["step"]
    flags = [f"num_timesteps={step + 1}", "max_replay_size=2048", "seed=2"]
    assert main(resume(tmp_path, *flags, algorithm="sac")) == 0
    assert "starting the envs and the replay buffer afresh" in capsys.readouterr().err
    last = log_of(tmp_path)[-1]
    collected = 640 + last["step"] - step
    assert last["training/buffer_current_size"] == (656 + collected) / 2  # The epoch's mean.
    assert last["episode/count"] == collected // 160 * 16 and last["episode/sum_reward"] > 8


@pytest.mark.parametrize("options", [{"init_noise_std": 0.01}, {"state_dependent_std": True}])
def test_a_learned_std_cannot_pass_below_zero(options, tmp_path):
    options = {f"network_factory__{k}": x for k, x in options.items()}
    options |= {"network_factory__distribution_type": "normal", "entropy_cost": -1.0}
    log = train(tmp_path, "ppo", num_timesteps=3200, **options)
    assert log[-1]["training/policy_dist_min_std"] > 0.99e-3


def test_nor_can_that_of_sac(tmp_path):
    train(tmp_path, "sac", network_factory__distribution_type="normal", num_timesteps=640)
    config = ConfigDict(checkpoints.find(tmp_path).header.config)
    networks = algorithms.named("sac").make_networks(config, (2,), 1)
    mean, negative_std = np.zeros(1), np.full(1, -0.5)
    log_prob = networks.parametric_action_distribution.log_prob((mean, negative_std), mean)
    assert np.isfinite(log_prob)
