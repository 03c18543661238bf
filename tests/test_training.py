import collections
import json
import logging
import re
import sys

import jax
import numpy as np
import pytest
from commands import ROOT, arguments, error_of, finish, log_of, start, train
from toys import assert_finite

from surefoot.cli import main
from surefoot.runs import checkpoints
from surefoot.train.fault_counter import Ledger
from surefoot.train.progress import Progress
from surefoot.wrappers import Incident

RETURN = "eval/episode_reward"


@pytest.mark.parametrize("algorithm", ["ppo", "apg"])
def test_a_run_learns_logs_and_compiles_nothing_twice(algorithm, tmp_path, capsys, caplog):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        log = train(tmp_path, algorithm, seed=3, env_overrides__dict_obs=True)
    assert [line["step"] for line in log] == (
        [0, 6400, 12800] if algorithm == "ppo" else [0, 3200, 6400]
    )
    assert log[-1][RETURN] > 9 > log[0][RETURN]
    assert log[-1]["training/sps"] > 0 < log[-1]["training/compile_time"]

    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["seed"], config["versions"]["jax"]) == (3, jax.__version__)
    assert checkpoints.find(tmp_path).step == log[-1]["step"]
    out = capsys.readouterr().out
    assert len(re.findall(r"return \S+, faults 0, \S+ steps/s, compile \d+ s\n", out)) == 2
    assert "\r" not in out

    # Programs that hold the env or the policy are the ones with many arguments.
    compiled = re.findall(
        r"Compiling (\S+) with global shapes and types (.*)\. Argument", caplog.text
    )
    large = collections.Counter(x for x in compiled if x[1].count("[") > 8)
    assert len(large) >= 2 and max(large.values()) == 1, large


def test_ppo_learns_as_well_with_faults_in_one_episode_of_a_hundred(tmp_path):
    inject = {"faults__inject__rate": 0.01, "faults__inject__source": "obs"}
    for seed in range(2):
        clean = train(tmp_path / f"clean{seed}", seed=seed)
        faulty = train(tmp_path / str(seed), seed=seed, faults__inject__within=10, **inject)
        assert 4 <= faulty[-1]["training/faults"] == faulty[-1]["training/faults/obs"] <= 26
        assert faulty[-1][RETURN] > 0.93 * clean[-1][RETURN] > 8
        assert_finite(checkpoints.find(tmp_path / str(seed)).arrays())


def test_an_env_that_always_faults_stops_early_and_names_the_field(tmp_path, capsys):
    command = arguments(tmp_path, env_overrides__defect="nan_reward", num_timesteps=10**9)
    line = error_of(command, capsys)
    assert "100% of recent episodes" in line and "in: reward (" in line
    assert log_of(tmp_path)[-1]["step"] < 10_000
    assert len(list((tmp_path / "faults").glob("*.npz"))) == 10


def test_the_share_of_faults_is_of_recent_episodes():
    def excess(*incidents):
        ledger = Ledger(num_envs=100, max_share=0.25)
        for episodes, faults in incidents:
            ledger.on_incident(Incident(np.ones(faults, int), np.zeros(1, int), episodes, None))
        return ledger.excess

    assert excess((1, 1), (2, 2)) == 0  # The first episodes to end are the faulty ones.
    assert excess(*[(10, 2)] * 1000) == 0
    assert excess((10**6, 1), *[(10, 5)] * 10) == 0.5


@pytest.mark.slow
def test_float64_runs_keep_float32_networks(tmp_path):
    finish(start(arguments(tmp_path, precision="float64", num_timesteps=640)))
    arrays = checkpoints.find(tmp_path).arrays()
    assert {x.dtype.name for name, x in arrays.items() if "params" in name} == {"float32"}
    assert arrays["normalizer/mean"].dtype == np.float64


@pytest.mark.slow
def test_a_second_run_compiles_nothing_and_still_counts_its_faults(tmp_path):
    inject = {"faults__inject__rate": 0.1, "faults__inject__source": "obs"}
    cache, entries = tmp_path / "cache", []
    for run in (tmp_path / "first", tmp_path / "second"):
        command = arguments(run, num_timesteps=1280, faults__inject__within=5, **inject)
        finish(start(command, JAX_COMPILATION_CACHE_DIR=str(cache)))
        assert log_of(run)[-1]["training/faults"] > 0
        entries.append(sorted(path.name for path in cache.glob("*-cache")))
    assert entries[0] == entries[1] and any(x.startswith("jit_evaluate") for x in entries[0])


def test_apg_warns_of_a_zero_gradient(tmp_path, capsys):
    train(tmp_path, "apg", env_overrides__defect="constant", policy_updates=4)
    assert capsys.readouterr().err.count("gradient is exactly zero") == 1


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    progress = Progress(0, 1000)
    line = {"step": 500, RETURN: 7, "training/faults": 2, "training/sps": 1234}
    progress.show(line | {"training/compile_time": 9})
    progress.close()
    assert re.search(
        r"\r 50%.*return 7.0, faults 2, 1,234 steps/s, compile 9 s", capsys.readouterr().out
    )


def test_a_run_on_warp_is_quiet_and_reports_an_overflow_once_for_its_largest_batch(tmp_path, capfd):
    command = ["ppo", "--config", "BoxDrop", "--trial", "--out", str(tmp_path)]
    flags = ["impl=warp", "env_overrides.min_height=0", "physics.naconmax=2", "num_eval_envs=2"]
    assert main(command + [f"--config.{flag}" for flag in flags]) == 0
    out, err = capfd.readouterr()
    assert len((out + err).splitlines()) < 10
    assert err.count("naconmax=64 is enough for 8 envs") == 1
    assert log_of(tmp_path)[-1]["training/overflows"] > 0


@pytest.mark.slow
def test_the_cartpole_config_learns(tmp_path):
    command = ["--config", ROOT / "configs/cartpole_ppo.py", "--out", tmp_path]
    finish(
        start(command, [ROOT / "train/ppo.py"], JAX_DISABLE_MOST_OPTIMIZATIONS="0", XLA_FLAGS="")
    )
    assert log_of(tmp_path)[-1][RETURN] >= 950
