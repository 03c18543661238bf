"""Which Python files a stored run or record may run.

A file that the user has trained with is their own, and stays trusted as they edit it. Any other is
trusted for the contents that it had when they allowed it, with those of the files that it imports.
Each trust is an empty marker in the user's state folder: a run could hold anything.
"""

import contextlib
import hashlib
import os
from collections.abc import Collection
from pathlib import Path

from surefoot.core import python_files, storage
from surefoot.core.errors import SurefootError, shown
from surefoot.core.python_files import source_file

_markers_of_this_process: set[Path] = set()  # Their folder may be read-only.


def trust(file: str | os.PathLike[str]) -> None:
    """Lets runs and fault records from elsewhere import this Python file, and call into it.

    That holds until the file changes, or one in its project that it imports.
    """
    name = os.fspath(file)
    path = source_file(name if name.lower().endswith(".py") else name.rpartition(":")[0] or name)
    _add(_marker(path, "", _contents(path)))


def note_as_named(name: str) -> None:
    """The user has named this `file.py:attribute` to a command, but it may be another's."""
    file, attribute = _parts(name)
    _add(_marker(file, attribute, _contents(file)))


def note_as_own(name: str) -> None:
    """The user trains with this `file.py:attribute`, or their program has loaded it."""
    file, attribute = _parts(name)
    _add(_marker(file, attribute))
    with contextlib.suppress(OSError):
        _marker(file, "").unlink()


def require(name: str, flag: str | None = None, named_now: Collection[Path] = ()) -> None:
    """Refuses a stored `file.py:attribute`, unless it is the user's own or they have allowed it."""
    file, attribute = _parts(name)
    # Earlier releases marked a received file by its path alone, and then took it for the user's.
    is_own = _has(_marker(file, attribute)) and not _has(_marker(file, ""))
    if is_own or file in named_now:
        return
    contents = _contents(file)
    if _has(_marker(file, attribute, contents)) or _has(_marker(file, "", contents)):
        return
    naming = f"{flag}={shown(f'{file}:{attribute}')} or " if flag else ""
    raise SurefootError(
        f"This would run {shown(f'{file}:{attribute}')}, which you have not named on this machine, "
        f"or which has changed since. If you trust that file, add {naming}--trust {shown(file)}, "
        "or from Python call surefoot.trust with it."
    )


def _parts(name: str) -> tuple[Path, str]:
    file, _, attribute = name.rpartition(":")
    return source_file(file).resolve(), attribute


def _contents(file: Path) -> str:
    return ascii(python_files.digests(python_files.files_run_by(file)))


def _marker(file: Path, attribute: str, contents: str = "") -> Path:
    text = bytes(file.resolve()) + b"\0" + (ascii(attribute) + contents).encode()
    return storage.state_folder("trusted") / hashlib.sha256(text).hexdigest()


def _add(marker: Path) -> None:
    _markers_of_this_process.add(marker)
    with contextlib.suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _has(marker: Path) -> bool:
    return marker in _markers_of_this_process or os.path.exists(marker)
