"""Fills the reference pages from the source, while MkDocs builds the site."""

import contextlib
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import get_type_hints

from mkdocs.structure.files import File

import surefoot
from surefoot import algorithms
from surefoot.cli import main
from surefoot.upstream import patches

MARK = "<!-- The site replaces the rest. -->"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(x.replace('|', '&#124;') for x in line)} |" for line in lines)


def api() -> Iterator[str]:
    def entry(found: type) -> str:
        return f"::: {found.__module__}.{found.__name__}"

    for module in (surefoot, surefoot.envs, surefoot.cli):
        yield f"## `{module.__name__}`"
        names = sorted(module.__all__, key=lambda x: (x != "wrap", x[0].isupper()))
        yield from (entry(x) for name in names if callable(x := getattr(module, name)))
    yield "## `surefoot.adapters`"  # By name, since one needs torch to import.
    yield from (f"::: surefoot.adapters.{name}" for name in surefoot.adapters.__all__)
    yield from ("## The `robot` of a `Legged` env", "::: surefoot.robots.robot.Robot")
    yield "## What `load_policy` returns"
    yield entry(get_type_hints(surefoot.load_policy)["return"])


def config() -> Iterator[str]:
    rows = {
        name: [
            (f"`{x.key}`", x.type, f"`{x.default!r}`", x.help.replace("*", r"\*"))
            for x in algorithms.reference(name)
        ]
        for name in algorithms.ALGORITHMS
    }
    shared = [row for row in rows["ppo"] if all(row in own for own in rows.values())]
    header = ("Key", "Type", "Default", "Meaning")
    yield from ("## Every trainer", _table(header, shared))
    for name, own in rows.items():
        yield from (f"## `{name}`", _table(header, (row for row in own if row not in shared)))


def _help(*command: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def commands() -> Iterator[str]:
    for name in re.findall(r"^    (\w+)", _help(), re.MULTILINE):
        flags = _help(name).partition("\nconfig keys:")[0]
        yield from (f"## `surefoot {name}`", f"```text\n{flags.strip()}\n```")


def patched() -> Iterator[str]:
    rows = ((f"`{x.target}`", x.lasts, x.reason) for x in patches.PATCHES)
    yield _table(("What", "Lasts", "Why"), rows)


PAGES = {"api": api, "config": config, "commands": commands, "patches": patched}


def on_page_markdown(markdown: str, page, **_) -> str:
    kept, mark, _ = markdown.partition(MARK)
    return kept + "\n\n".join(PAGES[page.file.name]() if mark else ())


def on_files(files, config, **_) -> None:
    text = (Path(config.docs_dir).parent / "CHANGELOG.md").read_text()
    files.append(File.generated(config, "changelog.md", content=text.replace("](docs/", "](")))
