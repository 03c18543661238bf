"""Run folders, written by the toy algorithm: what they keep, and how they survive damage."""

import errno
import json
import os
import shutil

import pytest
from commands import RETURN, arguments, error_of, log_of, resume, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import assert_same

import surefoot
from surefoot.cli import main
from surefoot.runs import checkpoints, run_folder


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "toy"
    train(run)
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_is_never_overwritten_or_shared(run, capsys):
    before = contents(run)
    assert "--resume" in error_of(arguments(run), capsys)
    with run_folder.writing(run, resume=True):
        assert "Another process" in error_of(resume(run), capsys)
    wider = "network_factory.hidden_layer_sizes=(9,)"
    assert "was trained with" in error_of(resume(run, wider), capsys)
    assert main(resume(run)) == 0 and "is complete" in capsys.readouterr().out
    assert contents(run) == before


def test_config_json_repeats_the_run(run, tmp_path):
    assert main(["toy", "--config", str(run / "config.json"), "--out", str(tmp_path / "b")]) == 0
    assert_same(checkpoints.find(tmp_path / "b").arrays(), checkpoints.find(run).arrays())


def test_a_new_run_starts_from_anothers_policy_and_stops_at_its_target(run, tmp_path):
    (line,) = train(tmp_path / "next", init_from=run, target_return=8.5)
    assert line["step"] == 0 and line[RETURN] > 8.5


def test_the_latest_and_the_best_are_kept_and_only_the_latest_is_large(run, tmp_path):
    falling = tmp_path / "falling"
    log = train(falling, init_from=run, keep_checkpoints=1, learning_rate=-0.3)
    assert log[0][RETURN] > max(line[RETURN] for line in log[1:])
    best, latest = map(checkpoints.read, checkpoints.folders_in(falling))
    assert (
        (best.step, latest.step) == (surefoot.load_policy(falling, "best").step, 1280) == (0, 1280)
    )
    assert best.learner() and not best.rollout_state() and latest.rollout_state()


def test_a_resumed_run_overwrites_nothing_and_can_be_undone(run):
    before, saved = log_of(run), contents(run / "checkpoints")
    assert main(resume(run, "num_timesteps=2560", "keep_checkpoints=1")) == 0
    assert log_of(run)[:-1] == before and saved.items() <= contents(run / "checkpoints").items()
    assert main(resume(run, "num_timesteps=2688")) == 0
    large = [
        x.step for x in map(checkpoints.read, checkpoints.folders_in(run)) if x.rollout_state()
    ]
    assert large == [2560, 2688]


def test_damaged_envs_stop_a_resume_and_not_the_policy(run, capsys):
    state = checkpoints.folders_in(run)[-1] / "state"
    largest = max(contents(state / "arrays"), key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[:-1])
    assert f"{state} is damaged" in error_of(resume(run, "num_timesteps=2560"), capsys)
    assert surefoot.load_policy(run).step == 1280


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
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    else:
        path.write_bytes(path.read_bytes()[:50])
    before = contents(run)
    expected = "Upgrade Surefoot" if damage.endswith("version") else "is damaged"
    assert expected in error_of(resume(run, "num_timesteps=2560"), capsys)
    with pytest.raises(surefoot.SurefootError, match=expected):
        surefoot.load_policy(run)
    assert contents(run) == before


def test_failed_and_rolled_back_resumes_lose_nothing(run, capsys):
    config, log = (run / "config.json").read_bytes(), (run / "metrics.jsonl").read_bytes()
    assert "keep names" in error_of(resume(run, "num_timesteps=1e5", "keep=x"), capsys)
    assert (run / "config.json").read_bytes() == config

    shutil.rmtree(checkpoints.folders_in(run)[-1])
    assert main(resume(run)) == 0
    assert (run / "metrics.1.jsonl").read_bytes() == log
    assert log_of(run)[-1] == checkpoints.find(run).header.metrics


@pytest.mark.parametrize("name", ["checkpoints", "checkpoints/7"])
def test_a_run_may_lie_in_a_folder_named_checkpoints(name, finished, tmp_path):
    assert checkpoints.find(shutil.copytree(finished, tmp_path / name)).step == 1280


def test_a_full_disk_damages_nothing(run, monkeypatch, capsys):
    sync = os.fsync

    def full(descriptor):
        if "checkpoints" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    before, log = contents(run / "checkpoints"), log_of(run)
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in error_of(resume(run, "num_timesteps=2560"), capsys)
    assert (contents(run / "checkpoints"), log_of(run)) == (before, log)


def test_a_full_disk_is_named_however_long_the_stores_message(run, monkeypatch, capsys):
    def full(*_):
        raise ValueError("Error writing a path: " * 40 + os.strerror(errno.ENOSPC))

    monkeypatch.setattr("surefoot.upstream.orbax.save_arrays", full)
    assert "No space left" in error_of(resume(run, "num_timesteps=2560"), capsys)


@pytest.mark.slow
def test_curves_and_sinks(run, tmp_path):
    other = tmp_path / "_costs $5^$"
    log = train(other, log__tensorboard=True, log__wandb_project="test")
    board = EventAccumulator(str(other / "tensorboard")).Reload()
    for key, lines in ((RETURN, log), ("episode/count", log_of(other, "episodes.jsonl"))):
        assert [(x.step, x.value) for x in board.Scalars(key)] == [
            (x["step"], x[key]) for x in lines
        ]
    (offline,) = other.glob("wandb/offline-run-*/*.wandb")
    assert RETURN.encode() in offline.read_bytes()

    assert main(["plot", str(run), str(other), "--out", str(tmp_path / "both.png")]) == 0
    pictures = [path.read_bytes() for path in (other / "curves.png", tmp_path / "both.png")]
    assert all(x.startswith(b"\x89PNG") for x in pictures) and pictures[0] != pictures[1]
