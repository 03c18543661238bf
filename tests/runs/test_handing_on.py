"""A run from elsewhere touches nothing outside itself, and one that is sent tells of no path."""

import gzip
import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import filelock
import pytest
from commands import Forked, arguments, error_of, log_of, resume, train
from hypothesis import given
from hypothesis import strategies as st

import surefoot
from surefoot.cli import main
from surefoot.core import paths

ENV = """
from toys import Slider
import far_library

class Bot(Slider):
    def __init__(self, table=None, topic=None):
        super().__init__()
        self.table, self.onnx_metadata = table, {"port": "/dev/ttyUSB0"}
"""


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    """A project with a run, which uses a library and a table from outside it."""
    root = tmp_path_factory.mktemp("confidential")
    (project := root / "project").mkdir()
    (private := root / "private").mkdir()
    (project / "bot.py").write_text(ENV)
    for name in ("far_library.py", "table.csv"):
        (private / name).touch()
    options = {
        "env_overrides__table": private / "table.csv",
        "env_overrides__topic": "/bot/cmd_vel",
    }
    options |= {"faults__inject__rate": 0.1, "faults__inject__source": "obs"}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(private)
        run = project / "runs/a"
        train(run, env=f"{project}/bot.py:Bot", faults__inject__within=5, **options)
        assert main(["export", str(run)]) == 0
        yield project


@pytest.fixture
def run(sent, tmp_path):
    return shutil.copytree(sent / "runs/a", tmp_path / "run")


def texts_in(contents):
    if contents.startswith(b"\x1f\x8b"):
        yield gzip.decompress(contents)
    elif contents.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(contents)) as archive:
            for name in archive.namelist():
                yield name.encode() + archive.read(name).replace(b"\0", b"")  # NumPy's is UTF-32.
    else:
        yield contents


def files_with(run, *words):
    files = (path for path in run.rglob("*") if path.is_file())
    texts = ((path.name, text) for path in files for text in texts_in(path.read_bytes()))
    return {name for name, text in texts if any(word.encode() in text for word in words)}


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_no_file_of_a_run_names_a_folder_outside_its_project(sent):
    run = sent / "runs/a"
    assert not files_with(run, "confidential", "private", str(Path(__file__).parents[1]))
    assert files_with(run, "/bot/cmd_vel") >= {"config.json", "fault-0000.npz"}
    assert "policy.onnx" in files_with(run, "/dev/ttyUSB0")


def test_on_its_own_machine_a_copy_of_the_run_alone_finds_every_file(sent, run):
    env = surefoot.load_policy(run).make_env()
    assert env.table == str(sent.parent / "private/table.csv")
    assert surefoot.explain(run).reproduced


def test_elsewhere_the_project_finds_its_own_code(sent, tmp_path, monkeypatch, capsys):
    copy = shutil.copytree(sent, tmp_path / "theirs")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    assert f"--trust {copy}/bot.py" in error_of(["eval", copy / "runs/a"], capsys)
    command = resume(copy / "runs/a", "num_timesteps=2560")
    assert main([*command, "--trust", str(copy / "bot.py")]) == 0
    assert not capsys.readouterr().err and not files_with(copy / "runs", str(tmp_path))


def test_a_resume_from_another_folder_leaves_the_code_in_its_project(tmp_path, monkeypatch):
    (tmp_path / "robots").mkdir()
    (tmp_path / "robots/env.py").write_text("from toys import Slider")
    monkeypatch.chdir(tmp_path)
    train("runs/a", env="robots/env.py:Slider")
    monkeypatch.chdir("runs")
    assert main(resume("a", "num_timesteps=1281")) == 0
    assert json.loads(Path("a/config.json").read_text())["env"].endswith("/robots/env.py:Slider")


ENDINGS = ["env.py", "env.py:Env", "data/", "data//a.csv", "data/../a.csv", "data/./a.csv"]
NAMES = st.text("ab .:@é", min_size=1, max_size=4).filter(lambda name: name.strip("."))


@given(st.lists(NAMES, max_size=2), st.lists(NAMES, max_size=2), st.sampled_from(ENDINGS))
def test_any_path_comes_back_as_it_was(tmp_path_factory, to_run, to_file, ending):
    root = tmp_path_factory.mktemp("confidential")
    folder = root.joinpath(*to_file)
    (folder / "data").mkdir(parents=True, exist_ok=True)
    name, run = f"{folder}/{ending}", root.joinpath(*to_run, "run")
    document = {"env": [name], name: 1, "text": "env.py"}
    stored = paths.portable(document, run)
    assert "confidential" not in json.dumps(stored) and paths.located(stored, run) == document


WRITTEN = ["metrics.jsonl", "episodes.jsonl", ".lock", ".wandb-id", "config.json", "faults"]
WRITTEN += ["tensorboard", "wandb", "checkpoints", "checkpoints/000000000001"]
WRITTEN += ["checkpoints/000000001280/state", "tensorboard/events.out.tfevents.1"]


@pytest.mark.parametrize("name", WRITTEN)
def test_a_link_out_of_the_run_is_refused_before_anything_is_touched(name, run, tmp_path, capsys):
    link, target = run / name, tmp_path / "mine/thing"
    (target.parent / "state").mkdir(parents=True)
    link.parent.mkdir(exist_ok=True)
    if link.exists():
        link.rename(target)
    link.symlink_to(target.parent if name.endswith("0001") else target)
    before = tree(target.parent)
    command = resume(run, "num_timesteps=2560", "log.tensorboard=true")
    assert f"{link} is a link to" in error_of(command, capsys)
    assert tree(target.parent) == before


def test_the_run_itself_may_be_a_link_and_files_that_it_shares_stay_as_they_are(run, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "notes").write_text("Mine.")
    os.link(run / "metrics.jsonl", mine / "log")
    (run / ".partial-1").symlink_to(mine)
    for name in ("curves.png", "policy.onnx", f".partial-{os.getpid()}-policy.onnx"):
        (run / name).unlink(missing_ok=True)
        (run / name).symlink_to(mine / "notes")
    (link := tmp_path / "link").symlink_to(run)
    before = tree(mine)
    assert main(["export", str(link)]) == main(resume(link, "num_timesteps=2560")) == 0
    assert tree(mine) == before and log_of(run)[-1]["step"] == 2560


def test_so_is_a_linked_seed_and_a_linked_folder_of_faults(run, tmp_path, capsys):
    (seeds := tmp_path / "seeds").mkdir()
    (seeds / "seed0").symlink_to(run)
    assert "seed0 is a link to" in error_of(resume(seeds), capsys)
    (run / "faults").rename(tmp_path / "mine")
    (run / "faults").symlink_to(tmp_path / "mine")
    assert "faults is a link to" in error_of(["explain", run], capsys)


def test_an_early_error_is_shown_where_an_open_file_cannot_be_removed(
    tmp_path, monkeypatch, capsys
):
    def unlink(path, missing_ok=False, plain=Path.unlink):
        if path.name == ".lock" and path.exists():
            try:
                with filelock.FileLock(path, blocking=False):
                    pass
            except filelock.Timeout:
                raise PermissionError("[WinError 32] It is being used.") from None
        plain(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", unlink)
    line = error_of(arguments(tmp_path / "new/run", init_from=tmp_path / "nowhere"), capsys)
    assert "nowhere" in line and not (tmp_path / "new").exists()


@pytest.mark.slow
def test_a_write_that_fails_inside_orbax_is_one_line(tmp_path):
    command = arguments(tmp_path / "run", num_envs=20_000)
    (script := tmp_path / "limited.py").write_text(
        "import resource, signal, sys, surefoot.cli\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
        f"sys.exit(surefoot.cli.main({[*command, '--config.xla.cache=false']}))"
    )
    output = Forked(script=script).finish(2)
    assert "Traceback" not in output and "Could not write the checkpoint" in output


def test_a_run_that_ends_far_below_its_best_says_so_and_so_does_its_export(run, tmp_path, capsys):
    assert main(["export", str(run)]) == 0 and not capsys.readouterr().err
    train(falling := tmp_path / "falling", init_from=run, learning_rate=-0.3)
    best = f"name {falling}/checkpoints/000000000000"
    assert best in capsys.readouterr().out
    assert main(["export", str(falling)]) == 0 and best in capsys.readouterr().err
    assert main(["export", str(falling), "--checkpoint=best"]) == 0 and not capsys.readouterr().err
