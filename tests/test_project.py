"""Holds the package to its architecture page, and the manual to its links."""

import ast
import re

import pytest
from commands import ROOT

PACKAGE = ROOT / "src/surefoot"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
LAYERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)


def imported(source, package):
    """The full name of everything that a module in `package` imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = (
                package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            )
            module = [*parents, *filter(None, [node.module])]
            yield from (".".join([*module, alias.name]) for alias in node.names)


def upward_imports(source, package):
    allowed = LAYERS[: LAYERS.index(package.split(".")[1]) + 1]
    names = [name.split(".") for name in imported(source, package)]
    return [x for x in names if x[0] == "surefoot" and (x[1:2] or [None])[0] not in allowed]


def modules():
    for path in PACKAGE.glob("*/**/*.py"):
        yield path, ".".join(path.parent.relative_to(PACKAGE.parent).parts)


def test_imports_point_one_way():
    assert {package.split(".")[1] for _, package in modules()} == set(LAYERS)
    for path, package in modules():
        assert not upward_imports(path.read_text(), package), path


@pytest.mark.parametrize(
    "line",
    [
        "from surefoot import train",
        "from surefoot import envs, fit",
        "import surefoot",
        "import surefoot.train.loop as loop",
        "from surefoot.train.loop import Loop",
        "from .. import train",
        "def f():\n    from ..train import loop",
    ],
)
def test_every_way_of_importing_upward_is_seen(line):
    assert upward_imports(line, "surefoot.envs")
    assert not upward_imports("from . import assets; from ..core import env", "surefoot.envs")


def test_no_module_imports_another_librarys_private_part():
    for path, package in modules():
        names = imported(path.read_text(), package)
        assert not [x for x in names if re.search(r"\._(?!_)", x) and "_typeshed" not in x], path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", x.lower().replace(" ", "-")) for x in headings]
