"""Runs that are killed without warning."""

import random
import time

import pytest
from commands import LEVELS, Forked, arguments, log_of, without_times
from toys import assert_same

import surefoot
from surefoot.cli import main
from surefoot.runs import checkpoints, run_folder


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("ppo", {"env": LEVELS, "learning_rate_schedule": "ADAPTIVE_KL"}),
        ("apg", {"env": LEVELS, "faults__inject__rate": 0.3, "faults__inject__source": "obs"}),
        ("sac", {"env": LEVELS}),
    ],
)
def test_a_killed_run_ends_bit_for_bit_like_an_unbroken_one(algorithm, overrides, tmp_path):
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    command = arguments(killed, algorithm, num_evals=6, **overrides)
    assert main(arguments(unbroken, algorithm, num_evals=6, **overrides)) == 0
    with Forked(command) as child:
        child.wait_for(lambda: len(run_folder.read_metrics(killed)) > 2)
    assert 0 < checkpoints.find(killed).step < checkpoints.find(unbroken).step
    assert main([*command, "--resume"]) == 0

    ends = [checkpoints.find(run) for run in (killed, unbroken)]
    assert_same(*((x.step, x.learner(), x.rollout_state().arrays_of(0)) for x in ends))
    for name in ("metrics.jsonl", "episodes.jsonl"):
        assert without_times(log_of(killed, name)) == without_times(log_of(unbroken, name))
    last = log_of(killed)[-1]
    assert last["training/faults" if algorithm == "apg" else "episode/level_per_step"] > 1


def test_kills_at_any_moment_lose_nothing(tmp_path):
    moments, log, latest, torn_saves = random.Random(0), [], -1, 0
    partial = lambda: list(tmp_path.glob("checkpoints/.partial-0*"))  # noqa: E731
    endless = arguments(tmp_path, num_timesteps=256 * 10**6, num_evals=10**6 + 1)
    for kill in range(6):
        with Forked([*endless, "--resume"]) as child:
            child.wait_for(lambda log=log: len(run_folder.read_metrics(tmp_path)) > len(log) + 1)
            time.sleep(moments.uniform(0, 0.7))
            if kill % 2:
                child.wait_for(partial)
        torn_saves += bool(partial())

        now = run_folder.read_metrics(tmp_path)
        assert now[: len(log)] == log and "afresh" not in child.output
        assert surefoot.load_policy(tmp_path).step >= max(latest + 1, now[-1]["step"])
        for folder in checkpoints.folders_in(tmp_path):
            assert checkpoints.read(folder).arrays()
        log, latest = now, checkpoints.find(tmp_path).step
    steps = [line["step"] for line in log]
    assert steps == list(range(0, steps[-1] + 1, steps[1]))
    assert torn_saves >= 2
