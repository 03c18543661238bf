"""The loop, on the toy algorithm."""

import json
import re
import signal
import sys
import threading

import jax
import numpy as np
import pytest
from commands import LEVELS, RETURN, Forked, arguments, error_of, log_of, train

import surefoot
from surefoot.algorithms.base import Budget
from surefoot.train.fault_counter import FaultCounter
from surefoot.train.progress import CompileClock, Progress
from surefoot.train.schedule import Schedule
from surefoot.wrappers import Incident


def test_a_run_logs_its_evaluations_and_its_training_episodes(tmp_path, capsys):
    log = train(tmp_path, env=LEVELS, seed=3, stagger=False, train_episode_length=4)
    assert [line["step"] for line in log] == [0, 640, 1280]
    assert log[-1][RETURN] > 9 > log[0][RETURN]
    assert log[-1]["training/sps"] > 0 < log[-1]["training/compile_time"]
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["seed"], config["versions"]["jax"]) == (3, jax.__version__)
    out = capsys.readouterr().out
    assert len(re.findall(r"return \S+, faults 0, \S+ steps/s, compile \d+ s\n", out)) == 2
    assert "\r" not in out

    episodes = log_of(tmp_path, "episodes.jsonl")
    assert [line["step"] for line in episodes] == list(range(128, 1281, 128))
    assert {(x["episode/count"], x["episode/length"]) for x in episodes} == {(32, 4)}
    assert (log[-1]["episode/count"], log[-1]["episode/length"]) == (160, 4)
    # The algorithm's own mean reward is counted apart from the episodes' totals.
    assert log[-1]["episode/sum_reward"] == pytest.approx(4 * log[-1]["training/reward"])
    for key in ("episode/sum_reward", "episode/reward/effort", "episode/level_per_step"):
        assert log[-1][key] == pytest.approx(np.mean([line[key] for line in episodes[5:]]))
    assert log[-1]["episode/reward/effort"] < 0 < log[-1]["episode/level_per_step"] < 20


def test_an_env_that_always_faults_stops_early_and_names_the_field(tmp_path, capsys):
    command = arguments(tmp_path, env_overrides__defect="nan_reward", num_timesteps=10**9)
    line = error_of(command, capsys)
    assert "100% of recent episodes" in line and "in: reward (" in line
    assert log_of(tmp_path)[-1]["step"] == 128
    assert len(list((tmp_path / "faults").glob("*.npz"))) == 10


def test_the_share_of_faults_is_of_recent_episodes():
    def excess(*incidents):
        counter = FaultCounter(num_envs=100, max_share=0.25)
        for episodes, faults in incidents:
            counter.on_incident(Incident(np.ones(faults, int), np.zeros(1, int), episodes, None))
        return counter.excess

    assert excess((1, 1), (2, 2)) == 0  # The first episodes to end are the faulty ones.
    assert excess(*[(10, 2)] * 1000) == 0
    assert excess((10**6, 1), *[(10, 5)] * 10) == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_cleanly_with_the_latest_policy(number, tmp_path):
    with Forked(arguments(tmp_path, num_timesteps=10**9)) as child:
        child.wait_for((tmp_path / "metrics.jsonl").exists)
        child.send_signal(number)
        output = child.finish()
    assert "Traceback" not in output
    assert f"Stopped at step {surefoot.load_policy(tmp_path).step:,}" in output


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    progress = Progress(Schedule(Budget(1000, 10), num_evals=2))
    line = {"step": 500, "training/faults": 2, "training/sps": 1234, "training/compile_time": 9}
    progress.show(line | {RETURN: 7})
    progress.show(line | {"episode/sum_reward": 5})
    progress.close()
    shown = "return 7.0, training return 5.0, faults 2, 1,234 steps/s, compile 9 s"
    assert re.search(rf"\r 50%.*{shown}", capsys.readouterr().out)


def test_compiles_that_overlap_are_timed_once():
    clock = CompileClock()
    for start, end in [(1, 2), (0, 3), (5, 6), (4, 8), (7, 9)]:
        clock._on_span("/jax/core/compile/backend_compile_duration", start, end)
    assert clock.seconds == 8


def test_the_epoch_compiles_once_and_beside_the_first_evaluation(tmp_path):
    def note(event, _seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            threads.append(threading.current_thread() is threading.main_thread())
            names.append(fun_name)

    threads, names = [], []
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        train(tmp_path, "ppo", num_timesteps=640)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert threads.count(False) == 1
    assert names[threads.index(False) :].count(names[threads.index(False)]) == 1


def test_refill_between_unrolls_counts_every_fault_and_every_reused_start(tmp_path):
    flags = {"faults__inject__rate": 1.0, "faults__inject__within": 1, "faults__max_share": 1.0}
    flags |= {"faults__inject__source": "obs", "num_timesteps": 640}
    line = train(tmp_path, "ppo", refill="unroll", **flags)[-1]
    assert line["training/faults"] == line["step"] == 640
    assert line["training/reused_starts"] == 640 - 2 * 32
    assert len(list((tmp_path / "faults").glob("*.npz"))) == 10
