"""A run is evaluated and resumed on the env that it had, changed only as is asked."""

import json
import re
import shutil
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import ROOT, error_of, log_of, resume, train
from toys import keys, rollout

import surefoot
from surefoot import SurefootError, SurefootWarning
from surefoot.cli import main
from surefoot.runs import checkpoints

pytestmark = pytest.mark.slow  # These train whole runs.

SOURCE = """
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from toys import Slider

from {neighbour} import NAMES


def default_config():
    reward = dict(pay=1.0, weights=np.array([1.0, 1.0]))
    return ConfigDict(dict(episode_length=10, reward=reward, cap=np.inf, half_pay=None))


class Paid(Slider):
    def __init__(self, config=default_config(), bonus=0.0):
        super().__init__()
        self._config, self.bonus = config, bonus
        if config.half_pay is None:
            config.half_pay = config.reward.pay / 2

    def reset(self, rng):
        zero = jnp.zeros(())
        return super().reset(rng).replace(metrics=dict.fromkeys(NAMES, zero) | dict(effort=zero))

    def step(self, state, action):
        reward = self._config.half_pay * self._config.reward.weights.sum() + self.bonus
        metrics = state.metrics | dict(NAMES, effort=action[0] ** 2)
        return super().step(state, action).replace(reward=reward, metrics=metrics)


class Fixed(Slider):
    def __init__(self):
        super().__init__()
        self._config = default_config()
"""
NAMES = {"x_per_step": 3.0, "fault_tolerance": 2.0, "fault/mine": 0.0, "x": 4.0, "x_std": 5.0}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "paid_names.py").write_text(f"NAMES = {NAMES}")
    (folder / "paid.py").write_text(SOURCE.format(neighbour="paid_names"))
    env = f"{folder}/paid.py:Paid"
    train(folder / "run", env=env, episode_length=None, starts="cached", num_evals=1)
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained / "run", tmp_path / "run")


@pytest.fixture
def edit(trained):
    def replace(old, new, name="paid.py"):
        text = (trained / name).read_text()
        assert old in text
        (trained / name).write_text(text.replace(old, new))

    sources = {path: path.read_text() for path in trained.glob("*.py")}
    yield replace
    for path, text in sources.items():
        path.write_text(text)


def reward_of(env):
    return env.step(env.reset(keys(1)[0]), jnp.zeros(1)).reward


def record_of(env, folder):
    env = surefoot.InjectFaults(env, rate=1.0, source="obs", within=1)
    with pytest.warns(SurefootWarning):
        rollout(surefoot.wrap(env, 5, record_faults=folder), jnp.zeros((2, 1, 1)))
        jax.effects_barrier()
    return min(folder.glob("*.npz"))


def test_changed_defaults_are_named_and_the_recorded_ones_used(run, edit, capsys):
    edit("pay=1.0", "pay=3.0")
    edit("bonus=0.0", "bonus=0.5")
    edit("[1.0, 1.0]", "[1.0, 2.0]")
    assert main(["eval", str(run), "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["return_mean"] == 10
    assert "reward.pay was 1.0 and is now 3.0" in err and "bonus was 0.0 and is now 0.5" in err
    assert re.search(r"source of Paid has changed.*paid\.py", err) and "cannot" not in err

    for steps in (1281, 1400):
        assert main(resume(run, f"num_timesteps={steps}")) == 0
        err = capsys.readouterr().err
        assert "reward.pay was 1.0" in err and "afresh" not in err
        assert log_of(run)[-1]["training/reward"] == 1
    with pytest.warns(SurefootWarning, match="Using the recorded values"):
        assert reward_of(surefoot.load_policy(run).make_env()) == 1


def test_a_new_default_is_taken_when_it_is_set_and_so_is_what_follows_from_it(run, edit):
    edit("pay=1.0", "pay=3.0")
    edit("bonus=0.0", "bonus=0.5")
    with pytest.warns(SurefootWarning):
        assert surefoot.evaluate(run, env_overrides={"bonus": 0.5})["return_mean"] == 15
    edit("pay=3.0", "pay=1.0")
    with pytest.warns(SurefootWarning):
        assert surefoot.evaluate(run, env_overrides={"reward": {"pay": 4.0}})["return_mean"] == 40


def test_only_a_change_gets_a_warning_also_in_a_file_that_the_env_imports(run, edit):
    policy = surefoot.load_policy(run)
    with warnings.catch_warnings(action="error", category=SurefootWarning):
        policy.make_env()
    edit("3.0", "3.5", "paid_names.py")
    with pytest.warns(SurefootWarning, match=r"recorded: \S*paid_names\.py\. "):
        policy.make_env()


def test_an_older_run_is_held_to_its_env_config_json(run, edit):
    header = checkpoints.folders_in(run)[-1] / "checkpoint.json"
    stored = json.loads(header.read_text())
    header.write_text(json.dumps({k: v for k, v in stored.items() if k != "snapshots"}))
    (run / "env_config.json").write_text(
        '{"cap": null, "reward": {"pay": 1, "weights": "[1. 1.]"}}'
    )
    edit("pay=1.0", "pay=3.0")
    with pytest.warns(
        SurefootWarning, match="changed: reward.pay was 1 and is now 3.0. "
    ) as caught:
        assert reward_of(surefoot.load_policy(run).make_env()) == 1
    assert len(caught) == 1


def test_what_cannot_be_set_back_is_named(run, trained, edit, tmp_path):
    record = record_of(surefoot.envs.load(f"{trained}/paid.py:Fixed"), tmp_path / "faults")
    edit("pay=1.0", "pay=3.0")
    given = surefoot.envs.load(f"{trained}/paid.py:Paid")
    for build in (
        lambda: surefoot.explain(record),
        lambda: surefoot.load_policy(run).make_env(given),
    ):
        with pytest.warns(SurefootWarning) as caught:
            build()
        assert re.search(
            "pay was 1.0 and is now 3.0.* cannot set that back", str(caught[0].message)
        )


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_fault_record_replays_on_the_defaults_that_it_had(version, tmp_path):
    name = f"{tmp_path}/drift.py:Drift"
    (tmp_path / "drift.py").write_text(
        "from toys import Slider\n"
        "class Drift(Slider):\n"
        "    def __init__(self, gain=2.0): super().__init__()\n"
    )
    folder = shutil.copytree(ROOT / f"tests/fixtures/env_spec_v{version}", tmp_path / "faults")
    with pytest.warns(SurefootWarning) as caught:
        report = surefoot.explain(folder / "fault-0000.npz", env=name)
    assert "gain was 1.0 and is now 2.0. Using the recorded" in str(caught[0].message)
    assert "source of Drift has changed" in str(caught[1].message) and report.reproduced


def test_evaluation_applies_the_envs_own_length_and_exploration_noise(run, capsys):
    flags = ["--config.env_overrides.episode_length=4", "--config.deterministic_eval=false"]
    assert main(["eval", str(run), *flags, f"--config.seed={2**64 - 1}", "--json"]) == 0
    out, err = capsys.readouterr()
    noisy, calm = json.loads(out), surefoot.evaluate(run, episode_length=4, seed=2**64 - 1)
    assert noisy["length_mean"] == calm["length_mean"] == 4 and not err
    # One seed gives both the same starts, so only noise can tell them apart.
    assert noisy["metrics"]["effort"] != pytest.approx(calm["metrics"]["effort"], rel=1e-3)


def test_the_reports_metrics_are_those_of_trainings_log(run):
    report, line = surefoot.evaluate(run), log_of(run)[-1]
    expected = {"x_per_step": 3, "fault_tolerance": 20, "fault/mine": 0, "x": 40, "x_std": 50}
    for name, value in expected.items():
        assert report["metrics"][name] == line[f"eval/episode_{name}"] == value
    assert set(report["metrics"]) == {*NAMES, "effort", "reward"}


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--config.learning_rate=1", "learning_rate is only for training"),
        ("--config.train_episode_length=5", "Set episode_length instead"),
        ("--config.num_envs=4", "Set num_eval_envs instead"),
        ("--config.faults.records=1", "only for training"),
        ("--episodes=1000000000", "at most 16,777,216"),
    ],
)
def test_evaluation_refuses_what_it_cannot_apply(flag, expected, run, capsys):
    assert expected in error_of(["eval", run, flag], capsys)


def test_evaluation_needs_no_gradients_nor_trainings_numbers_to_be_in_range(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run_v1_apg", tmp_path / "run")
    header = checkpoints.folders_in(run)[-1] / "checkpoint.json"
    header.write_text(header.read_text().replace('"schedule_decay": 0.9', '"schedule_decay": 1.9'))
    env = f"{ROOT}/tests/toys.py:Slider"
    report = surefoot.evaluate(run, env, impl="warp", episodes=4, schedule_decay=1.9)
    assert np.isfinite(report["return_mean"]) and report["episodes"] == 4
    with pytest.raises(SurefootError, match="float32 only"):
        surefoot.evaluate(run, env, impl="warp", precision="float64")
