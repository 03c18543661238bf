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
        path = Path(os.path.normpath(file))
        is_in_project = attribute and _is_in_project(path, run)
        anchor = run if is_in_project or path.is_relative_to(run) else path.parent
        rest = Path(os.path.relpath(path, anchor)).as_posix()
        return f"@{_fingerprint(anchor)}/{rest}{attribute}"

    return _with_texts(stored, document)


def located(document: T, run: Path) -> T:
    """Undoes `portable`. A file that is not where it was is looked for from the run's folder."""
    run = run.resolve()

    def absolute(text: str) -> str:
        if not (match := _STORED.fullmatch(text)):
            return text
        rest, attribute = _split(match[2])
        path = os.path.normpath(run / rest)
        if folder := _folder_with(match[1]):
            original = os.path.normpath(folder / rest)
            if os.path.exists(original) or not os.path.isfile(path):
                path = original
        return path + attribute

    return _with_texts(absolute, document)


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
    return any(
        file.is_relative_to(folder) and run.is_relative_to(folder) and folder not in homes
        for folder in (file.parent, run.parent, Path.cwd())
    )


def _fingerprint(folder: Path) -> str:
    """Also notes the folder, so that `_folder_with` finds it."""
    name = hashlib.sha256(bytes(folder)).hexdigest()[:12]
    note = storage.state_folder("folders") / name
    with contextlib.suppress(OSError):  # Then this machine is like any other.
        if not note.exists():
            note.parent.mkdir(parents=True, exist_ok=True)
            storage.write_atomically(note, bytes(folder))
    return name


def _folder_with(fingerprint: str) -> Path | None:
    try:
        return Path(os.fsdecode((storage.state_folder("folders") / fingerprint).read_bytes()))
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
