"""A run or a record runs only code that this user has named, and the right copy of it."""

import hashlib
import json
import shutil
import sys

import pytest
from commands import arguments, error_of, resume

import surefoot
from surefoot.cli import main
from surefoot.core import trusted
from surefoot.diagnose import rebuilding
from surefoot.faults import records

pytestmark = pytest.mark.slow  # These train whole runs.

BOT = """
from pathlib import Path
import jax.numpy as jnp
from toys import Slider
from .tuning import GAIN

Path(__file__).with_name("ran").touch()

class Bot(Slider):
    def __init__(self, flip: "Optional[bool]" = False):
        super().__init__()
        self.sign = -1 if flip else 1
        self.pay = float(Path(__file__).with_name("bot.xml").read_text())

    def step(self, state, action):
        return super().step(state, action).replace(reward=jnp.float32(GAIN * self.sign * self.pay))
"""


def write_project(folder):
    (folder / "robots").mkdir(parents=True)
    for name, text in {"bot.py": BOT, "tuning.py": "GAIN = 1", "bot.xml": "1"}.items():
        (folder / "robots" / name).write_text(text)
    return folder / "robots/bot.py"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "project"
    faults = {"faults__inject__rate": 0.1, "faults__inject__source": "obs"}
    env = f"{write_project(folder)}:Bot"
    assert main(arguments(folder / "run", env=env, faults__inject__within=5, **faults)) == 0
    return folder


def clean_return(run, *flags, capsys):
    capsys.readouterr()
    assert main(["eval", str(run), "--json", "--config.faults.inject.rate=0", *flags]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out)["return_mean"], printed.err


@pytest.fixture
def stranger(project, tmp_path, monkeypatch):
    """The project, on a machine that has never seen it."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    bot = project / "robots/bot.py"
    bot.write_text(f"{BOT}# {tmp_path}")  # So that an import runs it again.
    (marker := bot.with_name("ran")).unlink(missing_ok=True)
    yield marker
    bot.write_text(BOT)


@pytest.mark.parametrize("way", ["eval", "export", "explain", "resume", "config", "check", "copy"])
def test_no_command_runs_a_strangers_code(project, stranger, way, tmp_path, capsys):
    run = project / "run"
    copy = shutil.copy(run / "config.json", tmp_path / "theirs.json")
    command = {
        "export": ["export", run, "--config.action_repeat=1"],
        "resume": resume(run),
        "config": ["toy", "--config", run / "config.json", "--out", tmp_path / "new"],
        "copy": ["toy", "--config", copy, "--out", tmp_path / "new"],
    }.get(way, [way, run])
    # A config on its own does not say where its project is.
    expected = "no such file" if way == "copy" else f"--trust {project}/robots/bot.py"
    assert expected in error_of(command, capsys)
    assert not stranger.exists()


def test_python_runs_it_only_once_it_is_trusted_and_that_lasts(project, stranger, monkeypatch):
    policy = surefoot.load_policy(project / "run")
    for call in (policy.make_env, lambda: surefoot.evaluate(project / "run")):
        with pytest.raises(surefoot.SurefootError, match="have not named"):
            call()
    assert not stranger.exists()
    surefoot.trust(project / "robots/bot.py")
    monkeypatch.setattr("surefoot.core.trusted._markers_of_this_process", set())
    with pytest.warns(surefoot.SurefootWarning, match="has changed"):
        assert policy.make_env().action_size == 1 and stranger.exists()


@pytest.mark.parametrize("way", ["--trust={}", "--config.env={}:Bot"])
@pytest.mark.parametrize("edited", ["bot.py", "tuning.py", "__init__.py"])
def test_trust_in_a_received_file_ends_when_it_or_what_it_imports_changes(
    project, way, edited, tmp_path, monkeypatch, capsys
):
    theirs = shutil.copytree(project, tmp_path / "theirs")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    flag, run = way.format(theirs / "robots/bot.py"), str(theirs / "run")
    assert main(["eval", run, flag]) == 0
    assert main([*resume(run, "num_timesteps=1281"), flag]) == 0
    with (theirs / "robots" / edited).open("a") as file:
        file.write("\nraise SystemExit")
    for command in (["eval", run], ["explain", run], resume(run)):
        assert "has changed since" in error_of(command, capsys)


def test_an_earlier_releases_trust_in_a_path_no_longer_holds(project, stranger, tmp_path, capsys):
    """It marked a file that `--trust` named, and then marked its class as it ran."""
    (markers := tmp_path / "state/surefoot/trusted").mkdir(parents=True)

    def mark(attribute):
        text = f"{project}/robots/bot.py\0{attribute!r}"
        (markers / hashlib.sha256(text.encode()).hexdigest()).touch()

    mark("Bot")
    trusted.require(f"{project}/robots/bot.py:Bot")  # That alone is of the user's own file.
    mark("")
    assert "--trust" in error_of(["eval", project / "run"], capsys) and not stranger.exists()


def test_a_file_that_you_trained_with_stays_trusted_as_you_edit_it(project, capsys):
    bot = project / "robots/bot.py"
    try:
        bot.write_text(BOT + "# Edited.")
        assert clean_return(project / "run", capsys=capsys)[0] == 10
    finally:
        bot.write_text(BOT)


@pytest.mark.parametrize("key", ["wrappers.own", "randomization_fn", "eval_env"])
def test_naming_the_env_does_not_allow_another_file(project, key, tmp_path, capsys):
    (evil := tmp_path / "evil\n.py").write_text("raise SystemExit")
    config = json.loads((project / "run/config.json").read_text())
    section, _, name = key.rpartition(".")
    config.get(section, config)[name] = [f"{evil}:f"] if section else f"{evil}:f"
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    command = ["toy", "--config", path, f"--config.env={config['env']}", "--out", tmp_path / "new"]
    assert "evil\\n.py:f" in error_of(command, capsys)


def test_a_record_cannot_reach_a_file_that_only_its_env_puts_on_the_path(project, tmp_path):
    (helper := project / "robots/helper.py").write_text("raise SystemExit")
    record = records.read_record(next((project / "run/faults").glob("*.npz")))
    record.header.recipe["wrappers"] = [{"name": "helper:wrap", "arguments": {}}]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [x for x in sys.path if x != str(helper.parent)])
        (project / "robots/bot.py").write_text(f"{BOT}# {tmp_path}")
        with pytest.raises(surefoot.SurefootError, match="no file"):
            rebuilding.env_of(record, None, [])
    (project / "robots/bot.py").write_text(BOT)


def test_a_copied_project_is_never_scored_on_the_originals_files(project, tmp_path, capsys):
    copy = shutil.copytree(project, tmp_path / "copy")
    assert clean_return(copy / "run", capsys=capsys)[0] == 10
    assert main(resume(copy / "run", "num_timesteps=2560")) == 0
    (copy / "robots/bot.xml").write_text("2")
    flag = f"--config.env={copy}/robots/bot.py:Bot"
    assert flag in error_of(["eval", copy / "run"], capsys)
    assert flag in error_of(resume(copy / "run"), capsys)
    (copy / "robots/bot.py").write_text(BOT + "# Edited.")
    score, said = clean_return(copy / "run", flag, capsys=capsys)
    assert score == 20 and f"has changed since it was recorded: {copy}/robots/bot.py" in said


def test_a_moved_project_is_told_how_to_name_its_env(project, tmp_path, capsys):
    moved = project.rename(tmp_path / "moved")
    try:
        assert "--config.env=" in error_of(["eval", moved / "run"], capsys)
    finally:
        moved.rename(project)


def test_a_switch_of_a_constructor_is_read_as_people_write_it(project, capsys):
    for word, sign in {"no": 1, "Off": 1, "yes": -1}.items():
        assert surefoot.envs.load(f"{project}/robots/bot.py:Bot", flip=word).sign == sign
    flag = "--config.env_overrides.flip=nope"
    assert "flip must be true or false" in error_of(["eval", project / "run", flag], capsys)


def test_an_env_loads_by_its_modules_name(tmp_path, monkeypatch):
    write_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert surefoot.envs.load("robots.bot:Bot").pay == 1
    assert surefoot.envs.load("surefoot.envs.box_drop:BoxDrop").action_size == 1
    with pytest.raises(surefoot.SurefootError, match=r"no file or module robots\.bat"):
        surefoot.envs.load("robots.bat:Bot")
