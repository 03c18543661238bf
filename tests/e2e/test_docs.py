"""Runs the manual's snippets, and the examples.

To run a release's snippets on this code, set MANUAL to a checkout of it and pass `-m ""`.
"""

import contextlib
import ctypes.util
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from commands import ROOT
from toys import physics_skipped

from surefoot.cli import main

MANUAL = Path(os.environ.get("MANUAL", ROOT)).resolve()
PAGES = [MANUAL / "README.md", *sorted((MANUAL / "docs").glob("*.md"))]
MARKS = dict.fromkeys(("robots", "joystick", "terrain"), pytest.mark.extended)
MARKS |= {"pytorch": pytest.mark.torch}
TRAINERS = ("ppo", "apg", "sac", "fastsac", "shac", "rsl")
# These set up the environment and start the tests; `.ci/run` is what runs them.
RUN_BY_CI = ("./dev pytest", "./dev mkdocs", "pip install")


def run_command(line):
    words = shlex.split(line.removeprefix("./dev "), comments=True)
    if words[1] == "examples/deploy.py":
        subprocess.run([sys.executable, *words[1:], "--seconds=0.1"], check=True)
        return
    if words[0] == "python":
        words = ["surefoot", re.fullmatch(r"train/(\w+)\.py", words[1])[1], *words[2:]]
    if words[1] in TRAINERS:  # The same config, for fewer steps.
        words = [re.sub(r"(num_timesteps)=.*", r"\1=1280", word) for word in words] + ["--trial"]
    if words[1] == "report":
        words += ["--episodes=1", "--config.episode_length=8"]
    if words[1] == "eval" and not ctypes.util.find_library("OSMesa"):
        words = [word for word in words if word != "--video"]
    if words[1] == "explain":  # It would also succeed with nothing to explain.
        assert list(Path(words[2]).glob("faults/*.npz")), line
    # `play` gets Ctrl-C at its first pause. `test_play.py` has it in a browser.
    with mock.patch("surefoot.policy.play.sleep", lambda _: signal.raise_signal(signal.SIGINT)):
        assert words[0] == "surefoot" and main(words[1:]) == 0, line


@pytest.mark.filterwarnings("ignore:.*placeholder meshes")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(x, id=x.stem, marks=MARKS.get(x.stem, ()))
        for x in PAGES
        if "```" in x.read_text()
    ],
)
def test_snippets_run(page, tmp_path, monkeypatch):
    if page.stem == "pytorch":
        pytest.importorskip("rsl_rl")
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "examples"):
        shutil.copytree(MANUAL / folder, tmp_path / folder)
    names = {}
    for language, code in re.findall(r"```(python|sh|xml)\n(.*?)```", page.read_text(), re.DOTALL):
        if file := re.match(r"(?:#|<!--) (\w+\.(?:py|xml))(?: -->)?\n", code):
            (tmp_path / file[1]).write_text(code)
            continue
        if language == "python":
            # What they show is how to call things. Only a gradient needs the physics itself.
            with contextlib.nullcontext() if "surefoot.step" in code else physics_skipped():
                exec(compile(code, page.name, "exec"), names)
            continue
        for line in code.splitlines():
            if not line.startswith(RUN_BY_CI):
                with contextlib.nullcontext() if " report " in line else physics_skipped():
                    run_command(line)


@pytest.mark.parametrize("example", ["recover_state", "identify_parameters"])
def test_the_examples_reach_their_answers(example, capsys):
    runpy.run_path(str(MANUAL / f"examples/{example}.py"), run_name="__main__")
    assert float(capsys.readouterr().out.rpartition("error: ")[2]) < 1e-3
