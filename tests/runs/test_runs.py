"""Run folders, written by the toy algorithm: what they keep, and how they survive damage."""

import errno
import hashlib
import json
import os
import shutil
import sys
import types

import filelock
import numpy as np
import on_disk
import orbax.checkpoint as ocp
import pytest
from commands import RETURN, arguments, error_of, log_of, resume, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import assert_same

import surefoot
from surefoot.cli import main
from surefoot.runs import checkpoints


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
    with filelock.FileLock(run / ".lock"):
        assert "Another process" in error_of(resume(run), capsys)
    wider = "network_factory.hidden_layer_sizes=(9,)"
    assert "was trained with" in error_of(resume(run, wider), capsys)
    assert main(resume(run)) == 0 and "is complete" in capsys.readouterr().out
    assert contents(run) == before


def test_config_json_repeats_the_run(run, tmp_path):
    assert main(["toy", "--config", str(run / "config.json"), "--out", str(tmp_path / "b")]) == 0
    assert_same(on_disk.arrays(tmp_path / "b"), on_disk.arrays(run))


def test_a_new_run_starts_from_anothers_policy_and_stops_at_its_target(run, tmp_path):
    (line,) = train(tmp_path / "next", init_from=run, target_return=8.5)
    assert line["step"] == 0 and line[RETURN] > 8.5


def test_the_latest_and_the_best_are_kept_and_only_the_latest_is_large(run, tmp_path):
    falling = tmp_path / "falling"
    log = train(falling, init_from=run, keep_checkpoints=1, learning_rate=-0.3)
    assert log[0][RETURN] > max(line[RETURN] for line in log[1:])
    best, latest = on_disk.folders(falling)
    assert (int(best.name), int(latest.name)) == (0, 1280)
    assert surefoot.load_policy(falling, "best").step == 0
    assert any(name.startswith("learner/") for name in on_disk.arrays(best))
    assert not (best / "state").exists() and on_disk.rollout_arrays(latest)


def test_a_resumed_run_overwrites_nothing_and_can_be_undone(run):
    before, saved = log_of(run), contents(run / "checkpoints")
    assert main(resume(run, "num_timesteps=2560", "keep_checkpoints=1")) == 0
    assert log_of(run)[:-1] == before and saved.items() <= contents(run / "checkpoints").items()
    assert main(resume(run, "num_timesteps=2688")) == 0
    large = [int(x.name) for x in on_disk.folders(run) if (x / "state").exists()]
    assert large == [2560, 2688]


def test_damaged_envs_stop_a_resume_and_not_the_policy(run, capsys):
    state = on_disk.folders(run)[-1] / "state"
    largest = max(contents(state / "arrays"), key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[:-1])
    assert f"{state} is damaged" in error_of(resume(run, "num_timesteps=2560"), capsys)
    assert surefoot.load_policy(run).step == 1280


def test_a_line_that_a_kill_tore_is_restored(run):
    whole = (run / "metrics.jsonl").read_bytes()
    (run / "metrics.jsonl").write_bytes(whole[:-40])
    assert main(resume(run)) == 0
    assert (run / "metrics.jsonl").read_bytes() == whole


@pytest.mark.parametrize(
    "damage", ["one bit", "arrays", "header", "checkpoint version", "config version"]
)
def test_damage_and_newer_formats_get_a_clear_error_and_change_nothing(run, damage, capsys):
    latest = on_disk.folders(run)[-1]
    path = run / "config.json" if damage == "config version" else latest / "checkpoint.json"
    if damage in ("one bit", "arrays"):
        path = max(contents(latest / "arrays"), key=os.path.getsize)
    if damage.endswith("version"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    elif damage == "one bit":
        path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))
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

    shutil.rmtree(on_disk.folders(run)[-1])
    assert main(resume(run)) == 0
    assert (run / "metrics.1.jsonl").read_bytes() == log
    assert log_of(run)[-1] == on_disk.header(run)["metrics"]


@pytest.mark.parametrize("name", ["checkpoints", "checkpoints/7"])
def test_a_run_may_lie_in_a_folder_named_checkpoints(name, finished, tmp_path):
    assert surefoot.load_policy(shutil.copytree(finished, tmp_path / name)).step == 1280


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
    def full(*_, **__):
        raise ValueError("Error writing a path: " * 40 + os.strerror(errno.ENOSPC))

    monkeypatch.setattr(ocp.Checkpointer, "save", full)
    assert "No space left" in error_of(resume(run, "num_timesteps=2560"), capsys)


def test_a_failure_to_save_is_not_blamed_on_a_disk_that_has_room(run, monkeypatch, capsys):
    def broken(*_, **__):
        raise ValueError("Unsupported dtype")

    monkeypatch.setattr(ocp.Checkpointer, "save", broken)
    line = error_of(resume(run, "num_timesteps=1281"), capsys).replace(str(run), "")
    assert "Unsupported dtype" in line and "disk" not in line
    assert "Unsupported" in error_of(arguments(run / "new/run", num_evals=1), capsys)
    assert not (run / "new").exists()


@pytest.mark.parametrize("fails", [True, False])
def test_a_checkpoint_that_does_not_read_back_replaces_none(fails, tmp_path, monkeypatch, capsys):
    def load(self, folder, *args):
        if ".partial-000000000640" not in str(folder):
            return plain(self, folder, *args)
        if fails:
            raise ValueError("NOT_FOUND")
        return {name: np.zeros_like(array) for name, array in plain(self, folder, *args).items()}

    plain = ocp.Checkpointer.restore
    monkeypatch.setattr(ocp.Checkpointer, "restore", load)
    assert "read back" in error_of(arguments(tmp_path, keep_checkpoints=1), capsys)
    assert os.listdir(tmp_path / "checkpoints") == ["000000000000"]
    assert on_disk.rollout_arrays(tmp_path)


@pytest.mark.parametrize(
    "name", ["net[64,64]", "a*", "**", "why?", "a\\b", "gs:", "x.__lock", os.fsdecode(b"caf\xe9")]
)
def test_a_folders_name_is_only_a_name(name, finished, tmp_path):
    source = checkpoints.find(finished)
    arrays, state = source.arrays(), source.rollout_state()
    checkpoints.save(tmp_path / name / "run", source.header, arrays, state)
    saved = checkpoints.find(tmp_path / name / "run")
    assert_same((saved.arrays(), saved.rollout_state().by_process), (arrays, state.by_process))
    assert os.listdir(tmp_path) == [name]


def test_a_run_in_a_folder_that_a_glob_would_read_resumes(run):
    moved = run.rename(run.with_name("net[64,64]"))
    assert main(resume(moved, "num_timesteps=2560")) == 0
    assert surefoot.load_policy(moved).step == 2560


def test_a_checkpoint_that_orbax_left_unmerged_in_such_a_folder_opens(run):
    """As release 0.1.0 saved it."""
    expected, stored = surefoot.load_policy(run).params, on_disk.arrays(run)
    run = run.rename(run.with_name("net[64,64]"))
    shutil.rmtree(folder := on_disk.folders(run)[-1] / "arrays")
    ocp.PyTreeCheckpointer().save(folder, {str(i): x for i, x in enumerate(stored.values())})
    assert not (folder / "manifest.ocdbt").exists()
    files = {str(x.relative_to(folder)): data for x, data in contents(folder).items()}
    on_disk.edit_header(run, files={k: hashlib.sha256(x).hexdigest() for k, x in files.items()})
    assert_same(surefoot.load_policy(run).params, expected)


def test_checkpoints_may_be_moved_out_while_the_run_goes_on(tmp_path, monkeypatch):
    def save(self, path, **options):
        if "1280" in path.parent.name:
            for folder in on_disk.folders(tmp_path / "run"):
                folder.rename(tmp_path / folder.name)
        plain(self, path, **options)

    plain = ocp.Checkpointer.save
    monkeypatch.setattr(ocp.Checkpointer, "save", save)
    assert train(tmp_path / "run", keep_checkpoints=1)[-1]["step"] == 1280
    assert surefoot.load_policy(tmp_path / "000000000640").step == 640


def paths_in(value, path=()):
    yield path
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield from paths_in(inner, (*path, key))


@pytest.mark.parametrize("name", ["checkpoint.json", "state/state.json"])
def test_a_wrong_value_anywhere_in_a_header_is_harmless_or_refused(name, run):
    file = on_disk.folders(run)[-1] / name
    text, random, refused = file.read_text(), np.random.default_rng(0), 0
    skipped = {("files",), ("metrics",), ("totals",), ("versions",), ("config", "faults")}
    for path in paths_in(json.loads(text)):
        if any(path[:n] in skipped for n in range(1, len(path))):
            continue
        parent = root = {"": json.loads(text)}
        *outer, last = ("", *path)
        for key in outer:
            parent = parent[key]
        parent[last] = [None, "?", -1, [[10**12], "float32"], {"?": "?"}][random.integers(5)]
        file.write_text(json.dumps(root[""]))
        try:
            checkpoint = surefoot.load_policy(run).checkpoint
            assert checkpoint.rollout_state().arrays_of(0)["keys"].shape == (1, 2)
        except surefoot.SurefootError:
            refused += 1
    assert refused > 10


@pytest.mark.parametrize("text", ['{"env": "Box', "5", "{}", "[" * 2000])
def test_a_damaged_config_is_refused_and_the_checkpoints_copy_takes_its_place(text, run, capsys):
    (run / "config.json").write_text(text)
    assert "remove that file" in error_of(resume(run), capsys)
    assert surefoot.load_policy(run).step == 1280
    (run / "config.json").unlink()
    assert main(resume(run)) == 0 and "complete at step 1,280" in capsys.readouterr().out


def test_lines_that_are_no_points_are_skipped_and_stay(run):
    notes = '{"note": "new seed"}\n[1]\n{"step": null}\n{"step": "x"}\n'
    for name in ("metrics.jsonl", "episodes.jsonl"):
        (run / name).write_text(notes + (run / name).read_text())
    assert main(resume(run)) == 0
    assert [line["step"] for line in log_of(run)[4:]] == [0, 640, 1280]
    shutil.rmtree(on_disk.folders(run)[-1])
    assert main(resume(run, "num_timesteps=640")) == 0
    assert (run / "metrics.jsonl").read_text().startswith(notes)
    assert [line["step"] for line in log_of(run)[4:]] == [0, 640]


def test_a_plot_needs_the_name_of_a_picture(run, capsys):
    assert "no picture format" in error_of(["plot", run, "--out", run / "lr0.001"], capsys)
    for command in ("plot", "export"):
        assert "is a folder" in error_of([command, run, "--out", run], capsys)
    assert main(["plot", str(run), "--out", str(run / "new/lr0.001.SVG")]) == 0
    assert b"<svg" in (run / "new/lr0.001.SVG").read_bytes()


def test_weights_and_biases_gets_each_step_at_once_and_hears_of_a_failure(
    tmp_path, monkeypatch, capsys
):
    points, codes = {}, []

    def log(values, step, commit=False):
        assert commit and step > max(points, default=-1)  # It drops a step that comes twice.
        assert not (tmp_path / f"checkpoints/{step + 640:012d}").exists()
        points[step] = values

    started = types.SimpleNamespace(log=log, finish=lambda exit_code: codes.append(exit_code))
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=lambda **_: started))
    last = train(tmp_path, log__wandb_project="test")[-1]
    assert list(points) == [0, *(line["step"] for line in log_of(tmp_path, "episodes.jsonl"))]
    assert points[1280][RETURN] == last[RETURN] and "episode/count" in points[1280]
    error_of(resume(tmp_path, "num_timesteps=2560", "keep=x"), capsys)
    assert codes == [0, 1]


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
