"""Stores paths so that a run says nothing of the machine that made it.

A stored path is `@FINGERPRINT/rest`. The fingerprint is of a folder, which only this machine can
look up. For code in the run's project, that is the run's own folder, so elsewhere the rest leads
from wherever the run is now. For any other file it is the file's folder, and the rest is its name.
In memory, paths are absolute.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import TypeVar, cast

from surefoot.core import storage

T = TypeVar("T")
_STORED = re.compile(r"@([0-9a-f]{12})/(.*)", re.DOTALL)
_ATTRIBUTE = re.compile(r":[\w.<>]+$")  # As in `file.py:Class`.


def portable(document: T, run: Path) -> T:
    """JSON data, with each absolute path in its stored form."""
    run = run.resolve()

    def stored(text: str) -> str:
        file, attribute = _split(text)
        if not _is_path(file):
            return text
        if file == str(run) or (attribute and _is_in_project(Path(file), run)):
            return f"@{_fingerprint(f'{run}{os.sep}')}/{_from_run(file, run)}{attribute}"
        # As it is written, since an env may join it to more, or compare it.
        folder = file.rstrip(os.sep).removesuffix(os.path.basename(file.rstrip(os.sep)))
        return f"@{_fingerprint(folder)}/{text.removeprefix(folder)}"

    return _with_texts(stored, document)


def located(document: T, run: Path) -> T:
    """Undoes `portable`. A file that is not where it was is looked for from the run's folder."""
    run = run.resolve()

    def absolute(text: str) -> str:
        if not (match := _STORED.fullmatch(text)):
            return text
        rest, attribute = _split(match[2])
        path = _joined(f"{run}{os.sep}", rest)
        if folder := _folder_with(match[1]):
            original = _joined(folder, rest)
            if os.path.exists(original) or not os.path.isfile(path):
                path = original
        return path + attribute

    return _with_texts(absolute, document)


def _joined(folder: str, rest: str) -> str:
    is_from_run = rest == "." or rest.startswith("../")
    return os.path.normpath(folder + rest) if is_from_run else folder + rest


def _from_run(file: str | Path, run: Path) -> str:
    return Path(os.path.relpath(file, run)).as_posix()


def _split(text: str) -> tuple[str, str]:
    file = _ATTRIBUTE.sub("", text)
    return file, text.removeprefix(file)


def _is_path(text: str) -> bool:
    """A name such as "/robot/cmd_vel" is none, and stays as it is."""
    parent = os.path.dirname(text)
    if not os.path.isabs(text) or parent == text:
        return False
    return os.path.lexists(text) or (os.path.isdir(parent) and os.path.dirname(parent) != parent)


def _is_in_project(file: Path, run: Path) -> bool:
    """A project holds both. It is the folder of either or the working folder, and is not a home."""
    homes = (home := Path(os.path.expanduser("~")), *home.parents)
    for folder in (file.parent, run.parent, Path.cwd()):
        if file.is_relative_to(folder) and run.is_relative_to(folder) and folder not in homes:
            return True
    try:  # A run may be resumed from another working folder.
        return f"/{_from_run(file, run)}:" in (run / "config.json").read_text("utf-8")
    except (OSError, ValueError):
        return False


def _fingerprint(folder: str) -> str:
    """Also notes the folder, so that `_folder_with` finds it."""
    name = hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]
    note = storage.state_folder("folders") / name
    with contextlib.suppress(OSError):  # Then this machine is like any other.
        if not note.exists():
            note.parent.mkdir(parents=True, exist_ok=True)
            storage.write_atomically(note, os.fsencode(folder))
    return name


def _folder_with(fingerprint: str) -> str | None:
    try:
        return os.fsdecode((storage.state_folder("folders") / fingerprint).read_bytes())
    except OSError:
        return None


def _with_texts(change: Callable[[str], str], value: T) -> T:
    """Changes every text in JSON data, the keys too."""
    if isinstance(value, str | PurePath):
        return cast(T, change(str(value)))
    if isinstance(value, dict):
        return cast(T, {_with_texts(change, k): _with_texts(change, x) for k, x in value.items()})
    if isinstance(value, list | tuple):
        return cast(T, [_with_texts(change, x) for x in value])
    return value
