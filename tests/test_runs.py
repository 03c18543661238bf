"""Run folders: resuming, stopping, and surviving kills and damage."""

import errno
import json
import os
import random
import shutil
import signal
import time

import numpy as np
import pytest
from commands import arguments, error_of, finish, log_of, start, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import assert_same

import surefoot
from surefoot.cli import main
from surefoot.runs import checkpoints
from surefoot.runs import run_folder

RETURN = "eval/episode_reward"
ENDLESS = {"num_timesteps": 1280 * 10**6, "num_evals": 10**6 + 1}  # Evenly spaced evaluations.


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "ppo"
    train(run)
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def resume(run, *flags, algorithm="ppo"):
    return [algorithm, "--out", str(run), "--resume", *flags]


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize("algorithm", ["ppo", "apg"])
def test_a_resumed_run_counts_on_and_overwrites_nothing(algorithm, tmp_path):
    before = train(tmp_path, algorithm)
    saved, old = contents(tmp_path / "checkpoints"), checkpoints.find(tmp_path).arrays()
    longer = "num_timesteps=25600" if algorithm == "ppo" else "policy_updates=80"
    flags = [f"--config.{longer}", "--config.learning_rate=1e-9", "--config.keep_checkpoints=1"]
    assert main(resume(tmp_path, *flags, algorithm=algorithm)) == 0

    log, new = log_of(tmp_path), checkpoints.find(tmp_path).arrays()
    assert log[:-1] == before and log[-1]["step"] == 2 * before[-1]["step"]
    assert saved.items() <= contents(tmp_path / "checkpoints").items()
    kernel = "policy/params/hidden_0/kernel"
    np.testing.assert_allclose(new[kernel], old[kernel], atol=1e-5)
    assert new["normalizer/count/lo"] == 2 * old["normalizer/count/lo"]


def test_a_run_is_never_overwritten_or_shared(run, capsys):
    before = contents(run)
    assert "--resume" in error_of(arguments(run), capsys)
    with run_folder.writing(run, resume=True):
        assert "Another process" in error_of(resume(run), capsys)
    wider = "--config.network_factory.policy_hidden_layer_sizes=(9,)"
    assert "was trained with" in error_of(resume(run, wider), capsys)
    assert main(resume(run)) == 0 and "is complete" in capsys.readouterr().out
    assert contents(run) == before


def test_config_json_repeats_the_run(run, tmp_path):
    assert main(["ppo", "--config", str(run / "config.json"), "--out", str(tmp_path / "b")]) == 0
    assert_same(checkpoints.find(tmp_path / "b").arrays(), checkpoints.find(run).arrays())


def test_a_new_run_starts_from_anothers_policy_and_stops_at_its_target(run, tmp_path):
    (line,) = train(tmp_path / "next", init_from=run, target_return=8.5)
    assert line["step"] == 0 and line[RETURN] > 8.5


def test_the_latest_and_the_best_are_kept(tmp_path):
    log = train(tmp_path, num_evals=9, keep_checkpoints=1, learning_rate=0.3)
    best = max(log, key=lambda line: line[RETURN])["step"]
    assert best != log[-1]["step"]
    assert [int(path.name) for path in checkpoints.folders_in(tmp_path)] == [best, log[-1]["step"]]
    assert surefoot.load_policy(tmp_path, "best").step == best


def test_a_line_that_a_kill_tore_is_restored(run):
    whole = (run / "metrics.jsonl").read_bytes()
    (run / "metrics.jsonl").write_bytes(whole[:-40])
    assert main(resume(run)) == 0
    assert (run / "metrics.jsonl").read_bytes() == whole


@pytest.mark.parametrize("damage", ["arrays", "header", "checkpoint version", "config version"])
def test_damage_and_newer_formats_get_a_clear_error_and_change_nothing(run, damage, capsys):
    latest = checkpoints.folders_in(run)[-1]
    path = run / "config.json" if damage == "config version" else latest / "checkpoint.json"
    if damage == "arrays":
        path = max(contents(latest / "arrays"), key=os.path.getsize)
    if damage.endswith("version"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    else:
        path.write_bytes(path.read_bytes()[:50])
    before = contents(run)
    expected = "Upgrade Surefoot" if damage.endswith("version") else "is damaged"
    assert expected in error_of(resume(run, "--config.num_timesteps=25600"), capsys)
    with pytest.raises(surefoot.SurefootError, match=expected):
        surefoot.load_policy(run)
    assert contents(run) == before


def test_failed_and_rolled_back_resumes_lose_nothing(run, capsys):
    config, log = (run / "config.json").read_bytes(), (run / "metrics.jsonl").read_bytes()
    assert "keep names" in error_of(
        resume(run, "--config.num_timesteps=1e5", "--config.keep=x"), capsys
    )
    assert (run / "config.json").read_bytes() == config

    shutil.rmtree(checkpoints.folders_in(run)[-1])
    assert main(resume(run)) == 0
    assert (run / "metrics.1.jsonl").read_bytes() == log
    assert log_of(run)[-1] == checkpoints.find(run).header["metrics"]


@pytest.mark.parametrize("name", ["checkpoints", "checkpoints/7"])
def test_a_run_may_lie_in_a_folder_named_checkpoints(name, finished, tmp_path):
    assert checkpoints.find(shutil.copytree(finished, tmp_path / name)).step == 12_800


def test_a_full_disk_damages_nothing(run, monkeypatch, capsys):
    sync = os.fsync

    def full(descriptor):
        if "checkpoints" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    before, log = contents(run / "checkpoints"), log_of(run)
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in error_of(resume(run, "--config.num_timesteps=25600"), capsys)
    assert (contents(run / "checkpoints"), log_of(run)) == (before, log)


def test_a_full_disk_is_named_however_long_the_stores_message(tmp_path, monkeypatch):
    def full(*_):
        raise ValueError("Error writing a path: " * 40 + os.strerror(errno.ENOSPC))

    monkeypatch.setattr("surefoot.upstream.orbax.save_arrays", full)
    with pytest.raises(surefoot.SurefootError, match="No space left"):
        checkpoints.save(tmp_path, {"policy": np.zeros(1)}, {"step": 0})


@pytest.mark.parametrize(("algorithm", "number"), [("ppo", signal.SIGINT), ("apg", signal.SIGTERM)])
def test_a_signal_stops_cleanly_with_the_latest_policy(algorithm, number, tmp_path):
    endless = {"num_timesteps": 10**9} if algorithm == "ppo" else {"policy_updates": 10**7}
    process = start(arguments(tmp_path, algorithm, **endless))
    wait_for((tmp_path / "metrics.jsonl").exists, process)
    time.sleep(1)
    process.send_signal(number)
    output = finish(process)
    assert "Traceback" not in output
    assert f"Stopped at step {surefoot.load_policy(tmp_path).step:,}" in output


@pytest.mark.slow
def test_ten_kills_lose_nothing(tmp_path):
    moments, log, latest, torn_saves = random.Random(0), [], -1, 0
    partial = lambda: list(tmp_path.glob("checkpoints/.partial-0*"))  # noqa: E731
    for kill in range(10):
        process = start([*arguments(tmp_path, **ENDLESS), "--resume"])
        wait_for(lambda log=log: len(run_folder.read_metrics(tmp_path)) > len(log) + 1, process)
        time.sleep(moments.uniform(0, 0.7))
        if kill % 2:
            wait_for(partial, process)
        process.kill()
        process.communicate()
        torn_saves += bool(partial())

        now = run_folder.read_metrics(tmp_path)
        assert now[: len(log)] == log
        assert surefoot.load_policy(tmp_path).step >= max(latest + 1, now[-1]["step"])
        for folder in checkpoints.folders_in(tmp_path):
            assert checkpoints.read(folder).arrays()
        log, latest = now, checkpoints.find(tmp_path).step
    steps = [line["step"] for line in log]
    assert steps == list(range(0, steps[-1] + 1, steps[1]))
    assert torn_saves >= 3


def test_curves_and_sinks(run, tmp_path):
    other = tmp_path / "_costs $5^$"
    log = train(other, log__tensorboard=True, log__wandb_project="test")
    events = EventAccumulator(str(other / "tensorboard")).Reload().Scalars(RETURN)
    assert [(x.step, x.value) for x in events] == [(x["step"], x[RETURN]) for x in log]
    (offline,) = other.glob("wandb/offline-run-*/*.wandb")
    assert RETURN.encode() in offline.read_bytes()

    assert main(["plot", str(run), str(other), "--out", str(tmp_path / "both.png")]) == 0
    pictures = [path.read_bytes() for path in (other / "curves.png", tmp_path / "both.png")]
    assert all(x.startswith(b"\x89PNG") for x in pictures) and pictures[0] != pictures[1]
