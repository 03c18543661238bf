"""The loop, on the toy algorithm."""

import json
import re
import signal
import sys
import threading
import time
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from commands import LEVELS, RETURN, Forked, arguments, error_of, log_of, settings, train
from toys import Slider

import surefoot
from surefoot import Incident
from surefoot.train import reporter, runtime
from surefoot.train.reporter import FaultCounter


def test_a_run_logs_its_evaluations_and_its_training_episodes(tmp_path, capsys):
    log = train(tmp_path, env=LEVELS, seed=3, stagger=False, train_episode_length=4)
    assert [line["step"] for line in log] == [0, 640, 1280]
    assert log[-1][RETURN] > 9 > log[0][RETURN]
    assert log[-1]["training/sps"] > 0 < log[-1]["training/compile_time"]
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["seed"], config["versions"]["jax"]) == (3, jax.__version__)
    out = capsys.readouterr().out
    assert len(re.findall(r"return \S+, faults 0, \S+ steps/s, compile \d+ s\n", out)) == 2
    assert re.search(r"step 0/1,280: return \S+\n", out)
    assert re.search(r"step 640/1,280: [\d:]+ so far, [\d:]+ left, return", out)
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


def test_the_fraction_of_faults_is_of_recent_episodes():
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


def test_one_full_buffer_does_not_stop_a_run_and_several_do():
    counter, full = FaultCounter(256, 0.25), np.full(256, int(surefoot.Fault.OVERFLOW))
    counter.on_incident(Incident(full, full, 256, None))
    assert not counter.excess
    for _ in range(2):
        counter.on_incident(Incident(full, full, 256, None))
    assert counter.excess


def test_a_terminal_gets_a_bar(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    train(tmp_path, train_episode_length=4)
    shown = r"left, return \S+, training return \S+, faults 0, \S+ steps/s, compile \d+ s"
    assert re.search(rf"\r 60%[^\r]*{shown}", capsys.readouterr().out)


def test_the_time_left_leaves_compiling_out_of_its_pace(monkeypatch, capsys):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(reporter, "time", clock)
    progress = reporter.Progress(0, 1000)
    line = {RETURN: 1.0, "training/faults": 0, "training/compile_time": 60}
    for clock.now, step in ((20, 0), (70, 100), (90, 200)):
        progress.show(line | {"step": step})
    ends = [re.search(": (.*), return", x)[1] for x in capsys.readouterr().out.splitlines()]
    assert ends == ["compiling, 00:20 so far", "01:10 so far", "01:30 so far, 02:40 left"]


def test_the_speed_leaves_out_the_epoch_that_compiles(tmp_path):
    line = train(tmp_path, num_evals=1)[-1]
    assert line["training/sps"] * line["training/walltime"] == pytest.approx(1280 - 128)


def test_a_long_compile_says_so_in_training_and_in_evaluation(tmp_path, monkeypatch, capsys):
    class Slow(Slider):
        def step(self, state, action):
            deadline = time.monotonic() + 30
            while not re.search(r"surefoot: compiling.*, [\d:]+ so far", capsys.readouterr().err):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            return super().step(state, action)

    monkeypatch.setattr(runtime, "TICK_SECONDS", 0.01)
    run = surefoot.fit(Slow(), "toy", out=tmp_path, **settings())
    capsys.readouterr()
    assert surefoot.evaluate(run, Slow(), episodes=2)["episodes"] == 2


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
