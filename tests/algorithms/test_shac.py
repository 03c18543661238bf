"""Whole runs of SHAC, on a task whose reward lies beyond its window."""

import collections
import logging
import re
import shutil

import jax
import numpy as np
import pytest
from commands import (
    RETURN,
    ROOT,
    SLIDER,
    arguments,
    error_of,
    log_of,
    resume,
    stop_after,
    train,
    whole_state,
    without_times,
)
from toys import assert_finite, assert_same

import surefoot
from surefoot.cli import main
from surefoot.runs import checkpoints

LATE = {
    "env": f"{ROOT}/tests/toys.py:LateSlider",
    "network_factory__value_obs_key": "critic",
    "num_timesteps": 7680,
    "decay_steps": 7680,
    "horizon_length": 1,
    "num_envs": 64,
}


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shac")
    assert main(arguments(folder, "shac", seed="0,1,2", **LATE)) == 0
    return folder


@pytest.mark.slow
class TestRuns:
    def test_the_privileged_critic_teaches_what_the_window_cannot(self, seeds):
        for seed in range(3):
            first, *_, last = log_of(seeds / f"seed{seed}")
            assert last[RETURN] > max(8.3, first[RETURN] + 0.8)
        assert last["training/env_grad_norm_max"] > last["training/env_grad_norm_median"] > 0
        assert last["training/clipped_env_share"] > 0.4 and last["training/grad_norm"] > 0
        arrays = checkpoints.find(seeds / "seed0").arrays()
        inputs = [arrays[f"{x}/params/hidden_0/kernel"].shape[0] for x in ("policy", "value")]
        assert inputs == [1, 2] and arrays["policy/noise"] == pytest.approx(0.2, abs=0.01)

    def test_a_stopped_run_ends_the_same_and_compiles_nothing_twice(self, seeds, tmp_path, caplog):
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            stop_after(3, arguments(tmp_path, "shac", seed=1, **LATE))
        pattern = r"Compiling (\S+) with global shapes and types (.*)\. Argument"
        sizes = [types.count("[") for _, types in re.findall(pattern, caplog.text)]
        assert collections.Counter(sizes)[max(sizes)] == 1
        assert 0 < checkpoints.find(tmp_path).step < 3840
        assert main(resume(tmp_path, algorithm="shac")) == 0
        assert_same(whole_state(tmp_path), whole_state(seeds / "seed1"))
        assert without_times(log_of(tmp_path)) == without_times(log_of(seeds / "seed1"))

    def test_the_policy_evaluates_samples_and_exports(self, seeds, tmp_path):
        run = shutil.copytree(seeds / "seed0", tmp_path / "run")
        assert surefoot.evaluate(run)["return_mean"] > 8.3
        policy, obs = surefoot.load_policy(run), np.full((4000, 1), 100, np.float32)
        noise = np.arctanh(policy.sample(obs, jax.random.PRNGKey(0))) - np.arctanh(policy(obs))
        assert noise.std() == pytest.approx(0.2, abs=0.02)
        assert main(["export", str(run)]) == 0 and (run / "policy.onnx").exists()

    def test_nan_gradients_and_runaways_are_counted_and_it_learns_all_the_same(self, tmp_path):
        inject = {"rate": 0.05, "source": "obs", "growth": 3, "within": 3}
        options = {f"faults__inject__{key}": value for key, value in inject.items()}
        log = train(
            tmp_path, "shac", env_overrides__defect="nan_gradient", action_repeat=2, **options
        )
        assert log[-1]["training/dropped_gradients"] > 0 < log[-1]["training/left_out"]
        assert log[-1][RETURN] > log[0][RETURN] + 1
        arrays = checkpoints.find(tmp_path).arrays()
        assert_finite(arrays)
        assert arrays["normalizer/std"] < 30

    def test_a_new_run_starts_from_anothers_networks_in_float64(self, seeds, tmp_path):
        options = {"init_from": seeds / "seed0", "precision": "float64", "num_timesteps": 256}
        log = train(tmp_path, "shac", **LATE | options, learning_rate=1e-4)
        assert min(line[RETURN] for line in log) > 8.3
        arrays = checkpoints.find(tmp_path).arrays()
        assert {x.dtype.name for name, x in arrays.items() if "params" in name} == {"float32"}

    def test_a_stored_run_goes_on(self, tmp_path, capsys):
        run = shutil.copytree(ROOT / "tests/fixtures/run_v2_shac", tmp_path / "run")
        assert main(resume(run, f"env={SLIDER}", "num_timesteps=3904", algorithm="shac")) == 0
        assert "afresh" not in capsys.readouterr().err
        assert log_of(run)[-1]["step"] > 3840 and log_of(run)[-1][RETURN] > 8.5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"impl": "warp"}, "SHAC needs gradients"),
        ({"action_repeat": 3}, "must divide horizon_length=4"),
        ({"env_overrides__dict_obs": True, "network_factory__value_obs_key": "x"}, "value_obs_key"),
        ({"network_factory__value_obs_key": "critic"}, "is not a dict"),
        ({"noise": -1}, "noise must be 0 or more"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message, tmp_path, capsys):
    assert message in error_of(arguments(tmp_path / "run", "shac", **overrides), capsys)
    assert not (tmp_path / "run").exists()
