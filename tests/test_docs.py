"""Runs the manual's snippets, and holds the package to its architecture page."""

import ast
import re
import shlex
import shutil

import pytest
from commands import ROOT

from surefoot.cli import main
from surefoot.diagnose.explanation import find_records

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = ["upstream", "physics", "wrappers", "envs", "diagnose", "train", "cli"]
# These set up the environment and start the tests; `.ci/run` is what runs them.
RUN_BY_CI = ("./dev pytest", "pip install")


def run_command(line):
    words = shlex.split(line.removeprefix("./dev "), comments=True)
    if words[0] == "python":
        words = ["surefoot", re.fullmatch(r"train/(\w+)\.py", words[1])[1], *words[2:]]
    if words[1] in ("ppo", "apg"):  # The same config, for fewer steps.
        words = [re.sub(r"(num_timesteps)=.*", r"\1=1280", word) for word in words] + ["--trial"]
    if words[1] == "explain":  # It would also succeed with nothing to explain.
        assert find_records(words[2]), line
    assert words[0] == "surefoot" and main(words[1:]) == 0, line


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*placeholder meshes")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    names = {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for line in code.splitlines():
            if not line.startswith(RUN_BY_CI):
                run_command(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", x.lower().replace(" ", "-")) for x in headings]


def test_imports_point_one_way():
    package = ROOT / "src/surefoot"
    for path in package.glob("*/*.py"):
        allowed = LAYERS[: LAYERS.index(path.parent.name) + 1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("surefoot."):
                used = node.module.split(".")[1]
                assert used in allowed or used not in LAYERS, f"{path} imports {node.module}"
