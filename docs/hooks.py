"""Fills the reference pages from the source, while MkDocs builds the site."""

import contextlib
import importlib
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mkdocs.structure.files import File

from surefoot import algorithms
from surefoot.cli import main
from surefoot.upstream import patches

PUBLIC = ("surefoot", "surefoot.envs", "surefoot.adapters", "surefoot.cli")
# Public functions return these.
RETURNED = ("surefoot.policy.loading.Policy",)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(x.replace('|', '&#124;') for x in line)} |" for line in lines)


def api() -> Iterator[str]:
    for module in PUBLIC:
        yield f"## `{module}`"
        for name in sorted(importlib.import_module(module).__all__, key=lambda x: x[0].isupper()):
            if name not in ("adapters", "envs", "wrappers"):
                yield f"::: {module}.{name}"
    yield "## Results"
    yield from (f"::: {path}" for path in RETURNED)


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
    if "<!-- generated -->" not in markdown:
        return markdown
    return markdown.replace("<!-- generated -->", "\n\n".join(PAGES[page.file.name]()))


def on_files(files, config, **_) -> None:
    text = (Path(config.docs_dir).parent / "CHANGELOG.md").read_text()
    files.append(File.generated(config, "changelog.md", content=text.replace("](docs/", "](")))
