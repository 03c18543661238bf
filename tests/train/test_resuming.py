"""What a resumed run gets back, on the toy algorithm and a curriculum."""

import re
import shutil

import jax.numpy as jnp
import numpy as np
import on_disk
import pytest
from commands import (
    C_IN_CI,
    LEVELS,
    PLANTED,
    arguments,
    error_of,
    log_of,
    resume,
    stop_after,
    train,
    whole_state,
    without_times,
)
from toys import Slider, assert_same

from surefoot.cli import main
from surefoot.runs import migrations

pytestmark = pytest.mark.slow  # These train whole runs.


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    train(run, env=LEVELS)
    return run


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def levels(run):
    return on_disk.rollout_arrays(run)["envs/info/level"]


def test_a_run_that_was_stopped_between_evaluations_ends_the_same(unbroken, tmp_path, capsys):
    stop_after(2, arguments(tmp_path, env=LEVELS))
    assert on_disk.header(tmp_path)["step"] == 384
    assert main(resume(tmp_path)) == 0
    assert not capsys.readouterr().err
    assert levels(tmp_path).min() > 0
    assert_same(whole_state(tmp_path), whole_state(unbroken))
    for name in ("metrics.jsonl", "episodes.jsonl"):
        assert without_times(log_of(tmp_path, name)) == without_times(log_of(unbroken, name))


@pytest.mark.parametrize("impl", C_IN_CI)
def test_the_state_of_real_physics_goes_on_exactly(impl, tmp_path, capsys):
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    options = {"env": PLANTED, "impl": impl, "num_timesteps": 1280}
    train(unbroken, "ppo", **options)  # The toy algorithm needs gradients, and Warp has none.
    stop_after(1, arguments(resumed, "ppo", **options))
    assert 0 < on_disk.header(resumed)["step"] < 1280
    assert main(resume(resumed, algorithm="ppo")) == 0
    assert "afresh" not in capsys.readouterr().err
    assert_same(whole_state(resumed), whole_state(unbroken))


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("num_envs=8", "num_envs changed from 16 to 8"),
        ("seed=1", "seed changed from 0 to 1"),
        ("faults.history=2", "the shapes of the envs changed"),
        (None, "only a run's latest checkpoint holds them"),
    ],
)
def test_envs_that_do_not_fit_start_afresh_and_the_learner_goes_on(run, flag, reason, capsys):
    _, before, _ = whole_state(run)
    if flag is None:
        shutil.rmtree(on_disk.folders(run)[-1] / "state")
    assert main(resume(run, "num_timesteps=1281", "learning_rate=0", flag or "seed=0")) == 0
    assert capsys.readouterr().err == (
        "surefoot: warning: Restored the networks and the optimizer, but starting the envs afresh: "
        f"{reason}.\n"
    )
    _, after, _ = whole_state(run)
    assert_same(*({k: v for k, v in x.items() if "/policy/" in k} for x in (before, after)))
    assert levels(run).max() <= 1


def test_a_change_to_the_env_keeps_the_curriculum(run, capsys):
    before = levels(run)
    assert main(resume(run, "num_timesteps=1281", "env_overrides.defect=constant")) == 0
    assert (levels(run) >= before).all() and not capsys.readouterr().err
    np.testing.assert_array_equal(log_of(run)[-1]["training/reward"], 1)


def test_a_change_to_the_env_replaces_cached_starts(tmp_path, capsys):
    train(tmp_path, starts="cached", target_return=-1e9)
    flags = ["target_return=None", "env_overrides.defect=constant"]
    assert main(resume(tmp_path, *flags)) == 0
    assert "starting the envs afresh: env_overrides changed" in capsys.readouterr().err


def test_a_new_episode_length_reaches_training_unless_that_has_its_own(run, tmp_path):
    assert main(resume(run, "num_timesteps=2560", "episode_length=4")) == 0
    assert log_of(run)[-1]["eval/avg_episode_length"] == 4
    assert log_of(run, "episodes.jsonl")[-1]["episode/length"] == 4

    train(own := tmp_path / "own", train_episode_length=5, target_return=-1e9)
    assert main(resume(own, "episode_length=4", "target_return=None")) == 0
    assert on_disk.header(own)["config"]["train_episode_length"] == 5
    # A run's config holds both lengths too, when it is the config of a new run.
    flags = ["--config.episode_length=7", "--config.target_return=-1e9"]
    assert main(["toy", "--config", str(run), "--out", str(tmp_path / "new"), *flags]) == 0
    assert on_disk.header(tmp_path / "new")["config"]["train_episode_length"] == 7


def test_a_setting_that_a_resume_cannot_apply_is_not_ignored(run, unbroken, capsys):
    command = resume(run, "num_timesteps=2560", f"init_from={unbroken}")
    assert "init_from is for a new run" in error_of(command, capsys)
    assert main(resume(run, "learning_rate=0.1")) == 0
    assert "learning_rate will stay as before" in capsys.readouterr().out


def test_a_run_goes_on_with_a_number_that_a_new_one_may_not_have(run, capsys):
    for path in (run / "config.json", on_disk.folders(run)[-1] / "checkpoint.json"):
        path.write_text(path.read_text().replace('"within": 100', f'"within": {2**31}'))
    assert main(resume(run)) == 0
    assert "at most" in error_of(resume(run, f"faults.inject.within={2**32}"), capsys)
    assert "at most" in error_of(["toy", "--config", run, "--out", run / "new"], capsys)


class Awkward(Slider):
    def reset(self, rng):
        info = {"small": jnp.zeros(3, jnp.bfloat16), "a/b": jnp.zeros(()), "a": {"b": jnp.zeros(2)}}
        return super().reset(rng).replace(info=info)

    def step(self, state, action):
        own = {"small": state.info["small"] + 1, "a/b": state.info["a/b"] + action[0]}
        own["a"] = {"b": state.info["a"]["b"] - 1}
        return super().step(state, action).replace(info=state.info | own)


def test_bfloat16_and_names_that_read_alike_are_restored(tmp_path, capsys):
    options = {"env": f"{__file__}:Awkward", "seed": 2**64 - 1}
    train(tmp_path / "unbroken", **options)
    stop_after(2, arguments(tmp_path / "resumed", **options))
    assert main(resume(tmp_path / "resumed")) == 0 and not capsys.readouterr().err
    state = whole_state(tmp_path / "resumed")
    assert_same(state, whole_state(tmp_path / "unbroken"))
    assert state[2]["envs/info/small"].dtype == jnp.bfloat16
    assert sum(name.startswith("envs/info/a/b") for name in state[2]) == 2


def test_processes_that_find_different_checkpoints_are_stopped(run, monkeypatch, capsys):
    def with_a_blind_peer(step):
        return np.array([step, [-1]])

    monkeypatch.setattr("surefoot.train.devices.from_all_processes", with_a_blind_peer)
    assert "Process 1 does not find the checkpoint" in error_of(resume(run), capsys)


def test_another_env_or_algorithm_is_refused(run, capsys):
    assert "--config.init_from=" in error_of([*arguments(run), "--resume"], capsys)
    assert "This config is for toy" in error_of(resume(run, algorithm="ppo"), capsys)
    command = arguments(run.parent / "next", "ppo", init_from=run)
    assert "trained with algorithm=toy" in error_of(command, capsys)


@pytest.mark.parametrize(
    ("old", "new", "keeps_envs"),
    [
        ("^envs/info/(autoreset|runaway_filter|speed_growth)", r"envs/info/earlier_\1", True),
        ("^envs/info/distance", "envs/info/earlier_distance", False),  # The env's own.
    ],
)
def test_only_the_wrappers_entries_may_come_and_go(run, old, new, keeps_envs, capsys):
    before = levels(run)
    on_disk.rename_leaves(run, lambda name: re.sub(old, new, name))
    assert main(resume(run, "num_timesteps=1281")) == 0
    assert ("the shapes of the envs changed" not in capsys.readouterr().err) == keeps_envs
    assert before.min() > 1 and (levels(run) >= before).all() == keeps_envs


def test_a_delay_that_was_saved_without_its_twins_takes_them_from_the_envs_info():
    older = {"envs/info/delayed_actions/queue": np.zeros(2), "envs/info/level": np.full(2, 7)}
    twin = "envs/info/delayed_actions/twins/info/level"
    assert migrations.rollout_arrays(older)[twin].tolist() == [7, 7]
    assert migrations.rollout_arrays(older | {twin: np.ones(2)})[twin].tolist() == [1, 1]
