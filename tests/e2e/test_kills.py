"""Runs that are killed without warning."""

import json
import random
import time

import on_disk
import pytest
from commands import LEVELS, Forked, arguments, log_of, without_times
from toys import assert_same

import surefoot
from surefoot.cli import main


def whole_lines(run):
    text = "".join(path.read_text() for path in run.glob("metrics.jsonl"))
    return [json.loads(line) for line in text.split("\n")[:-1]]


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
        child.wait_for(lambda: len(whole_lines(killed)) > 2)
    assert 0 < on_disk.header(killed)["step"] < on_disk.header(unbroken)["step"]
    assert main([*command, "--resume"]) == 0

    assert on_disk.folders(killed)[-1].name == on_disk.folders(unbroken)[-1].name
    assert_same(*((on_disk.arrays(x), on_disk.rollout_arrays(x)) for x in (killed, unbroken)))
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
            child.wait_for(lambda log=log: len(whole_lines(tmp_path)) > len(log) + 1)
            time.sleep(moments.uniform(0, 0.7))
            if kill % 2:
                child.wait_for(partial)
        torn_saves += bool(partial())

        now = whole_lines(tmp_path)
        assert now[: len(log)] == log and "afresh" not in child.output
        assert surefoot.load_policy(tmp_path).step >= max(latest + 1, now[-1]["step"])
        for folder in on_disk.folders(tmp_path):
            assert surefoot.load_policy(folder).step == int(folder.name)
        log, latest = now, on_disk.header(tmp_path)["step"]
    steps = [line["step"] for line in log]
    assert steps == list(range(0, steps[-1] + 1, steps[1]))
    assert torn_saves >= 2
