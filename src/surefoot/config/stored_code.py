"""Decides whether the Python files that a run's config names are the ones to run."""

import filecmp
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from surefoot.config.keys import SHARED
from surefoot.core import trusted
from surefoot.core.errors import SurefootError, shown
from surefoot.core.nested import Settings
from surefoot.core.python_files import source_file

CODE_KEYS = ("env", "eval_env", "randomization_fn", "wrappers.own")
_FILES_OF_AN_ENV = (
    *(".py", ".xml", ".mjcf", ".urdf", ".stl", ".obj", ".msh", ".png"),
    *(".npy", ".npz", ".csv", ".json", ".yaml", ".yml", ".toml"),
)


class Move(NamedTuple):
    """Of a run's folder."""

    trained_in: Path
    now_in: Path


def require_known(settings: Settings, given: Settings, move: Move | None = None) -> None:
    """Checks the names in `settings` that come from a run, and not from the user's `given`."""
    named_now = {
        source_file(name.rpartition(":")[0]).resolve()
        for key in given.keys() & CODE_KEYS
        for name in _names(key, settings.get(key))
    }
    for key in (x for x in CODE_KEYS if x not in given):
        for name in _names(key, settings.get(key)):
            path, _, attribute = name.rpartition(":")
            try:
                file = source_file(path).resolve()
            except SurefootError as error:
                raise SurefootError(
                    f"This run's {key} is {shown(name)}, and there is no such file. If it "
                    f"has moved, name it: --config.{key}=path/to/file.py:{shown(attribute)}"
                ) from error
            if move and (twin := _changed_twin(file, move)):
                ours, theirs = (shown(f"{x}:{attribute}") for x in (twin, file))
                raise SurefootError(
                    f"This run was copied with its project, and the two now differ. Choose "
                    f"--config.{key}={ours} for the copy, or --config.{key}={theirs}."
                )
            is_one_of_several = len(_names(key, settings[key])) > 1
            trusted.require(name, None if is_one_of_several else f"--config.{key}", named_now)


def note_as_trained_with(given: Settings, of_a_run: Settings) -> None:
    """Code that the user gives a training is their own, unless they only repeat a run's name."""
    for key in given.keys() & CODE_KEYS:
        stored = [name.rpartition(":")[2] for name in _names(key, of_a_run.get(key))]
        for name in _names(key, given[key]):
            if name.rpartition(":")[2] in stored:
                trusted.note_as_named(name)
            else:
                trusted.note_as_own(name)


def _names(key: str, value: object) -> list[str]:
    checked = None if value is None else SHARED[key].checked(key, value)
    names = [checked] if isinstance(checked, str) else checked or ()
    return [name for name in names if ":" in name]


def _changed_twin(file: Path, move: Move) -> Path | None:
    """The file that is to the run now what `file` was, unless its project is just the same."""
    project = Path(os.path.commonpath([file, move.trained_in.absolute()]))
    copy = Path(os.path.normpath(move.now_in / os.path.relpath(project, move.trained_in)))
    twin = copy / file.relative_to(project)
    if not twin.is_file() or twin.samefile(file):
        return None
    originals = ((path, project / path.relative_to(copy)) for path in _files_of_envs(copy))
    is_same = all(filecmp.cmp(*pair, shallow=False) for pair in originals if pair[1].is_file())
    return None if is_same else twin


def _files_of_envs(project: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(project):
        if "pyvenv.cfg" in names or "metrics.jsonl" in names:  # Packages, or a run.
            inner[:], names = [], []
        inner[:] = [x for x in inner if not x.startswith(".")]
        paths = (Path(folder, name) for name in names if name.lower().endswith(_FILES_OF_AN_ENV))
        yield from filter(Path.is_file, paths)
