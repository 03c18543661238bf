"""Whole runs of Brax's trainers, through the commands."""

import collections
import logging
import re

import jax
import numpy as np
import pytest
from commands import RETURN, ROOT, Forked, Fresh, arguments, log_of, train
from toys import assert_finite

from surefoot.cli import main
from surefoot.runs import checkpoints


@pytest.mark.parametrize("algorithm", ["ppo", "apg", "sac"])
def test_a_run_learns_and_compiles_nothing_twice(algorithm, tmp_path, caplog):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        log = train(tmp_path, algorithm, seed=3, env_overrides__dict_obs=True)
    assert log[-1][RETURN] > 8.5 > log[0][RETURN] and log[-1]["episode/length"] == 10
    # Programs that hold the env or the policy are the ones with many arguments.
    pattern = r"Compiling (\S+) with global shapes and types (.*)\. Argument"
    large = collections.Counter(x for x in re.findall(pattern, caplog.text) if x[1].count("[") > 6)
    # The log cannot tell SAC's epoch from the filling of its buffer, which has the same arguments.
    assert len(large) >= 2 and large.total() - len(large) == (algorithm == "sac"), large


def test_ppo_learns_as_well_with_faults_in_one_episode_of_a_hundred(tmp_path):
    inject = {"faults__inject__rate": 0.01, "faults__inject__source": "obs"}
    for seed in range(2):
        clean = train(tmp_path / f"clean{seed}", "ppo", seed=seed)
        faulty = train(tmp_path / str(seed), "ppo", seed=seed, faults__inject__within=10, **inject)
        assert 4 <= faulty[-1]["training/faults"] == faulty[-1]["training/faults/obs"] <= 26
        assert faulty[-1][RETURN] > 0.93 * clean[-1][RETURN] > 8
        assert_finite(checkpoints.find(tmp_path / str(seed)).arrays())


def test_float64_runs_keep_float32_networks(tmp_path):
    train(tmp_path, "ppo", precision="float64", num_timesteps=640)
    arrays = checkpoints.find(tmp_path).arrays()
    assert {x.dtype.name for name, x in arrays.items() if "params" in name} == {"float32"}
    assert arrays["normalizer/mean"].dtype == np.float64


def test_a_second_run_compiles_nothing_and_still_counts_its_faults(tmp_path):
    inject = {"faults__inject__rate": 0.1, "faults__inject__source": "obs"}
    cache, entries = tmp_path / "cache", []
    for run in (tmp_path / "first", tmp_path / "second"):
        command = arguments(run, "ppo", num_timesteps=1280, faults__inject__within=5, **inject)
        Forked(command, compilation_cache_dir=str(cache)).finish()
        assert log_of(run)[-1]["training/faults"] > 0
        entries.append(sorted(path.name for path in cache.glob("*-cache")))
    assert entries[0] == entries[1] and any(x.startswith("jit_evaluate") for x in entries[0])


def test_a_run_that_overflows_stops_and_is_told_the_size_for_its_largest_batch(tmp_path, capfd):
    command = ["ppo", "--config", "BoxDrop", "--trial", "--out", str(tmp_path)]
    flags = ["impl=warp", "env_overrides.min_height=0", "physics.naconmax=2", "num_eval_envs=2"]
    assert main(command + [f"--config.{flag}" for flag in flags]) == 2
    out, err = capfd.readouterr()
    # Warp says once in a process that there is no driver.
    assert len([x for x in (out + err).splitlines() if "CUDA driver" not in x]) < 10
    assert err.count("naconmax=64 is enough for 8 envs") == 1
    assert log_of(tmp_path)[-1]["training/overflows"] > 0
    assert "Bad values were in: overflow" in err


@pytest.mark.filterwarnings("ignore:.*placeholder meshes")
@pytest.mark.extended
def test_a_robot_takes_updates_on_warp(tmp_path):
    command = ["ppo", "--config", "go1_flat_ppo", "--trial", "--out", str(tmp_path)]
    assert main([*command, "--config.placeholder_meshes", "--config.impl=warp"]) == 0
    last = log_of(tmp_path)[-1]
    assert_finite(last)
    assert last["training/v_loss"] > 0 == last["training/faults"]
    assert last["episode/reward/tracking_lin_vel"] > 0
    assert '"randomization": "episode"' in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("algorithm", ["ppo", "fastsac"])
def test_the_cartpole_config_learns(algorithm, tmp_path):
    """As a user runs it: the other tests turn XLA's optimizations off."""
    command = ["--config", ROOT / f"configs/cartpole_{algorithm}.py", "--out", tmp_path]
    optimized = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}
    Fresh(command, [ROOT / f"train/{algorithm}.py"], **optimized).finish()
    first, *_, last = log_of(tmp_path)
    assert last[RETURN] >= 950 > 800 > first[RETURN]
    assert last["training/faults"] == 0
