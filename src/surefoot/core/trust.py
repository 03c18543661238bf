"""The Python files that this user has named. A stored run or record may run no others.

Each has an empty marker in `$XDG_STATE_HOME/surefoot/trusted`. Nothing in a run could serve, since
whoever made the run could have written it.
"""

import contextlib
import hashlib
import os
import shlex
from collections.abc import Collection
from pathlib import Path

from surefoot.core.errors import SurefootError
from surefoot.core.python_files import source_file

_in_this_process: set[Path] = set()  # The folder may be read-only.


def trust(file: str | os.PathLike[str]) -> None:
    """Lets runs and fault records from elsewhere import this Python file, and call into it."""
    name = os.fspath(file)
    note(source_file(name if name.endswith(".py") else name.rpartition(":")[0] or name))


def note(file: Path, attribute: str = "") -> None:
    marker = _marker(file, attribute)
    _in_this_process.add(marker)
    with contextlib.suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def require(name: str, flag: str | None = None, named_now: Collection[Path] = ()) -> None:
    """Refuses a stored `file.py:attribute`, unless the user has loaded it or trusted its file."""
    stored, _, attribute = name.rpartition(":")
    file = source_file(stored).resolve()
    markers = (_marker(file, attribute), _marker(file, ""))
    if file in named_now or any(x in _in_this_process or os.path.exists(x) for x in markers):
        return
    naming = f"{flag}={shown(f'{file}:{attribute}')} or " if flag else ""
    raise SurefootError(
        f"This would run {shown(f'{file}:{attribute}')}, which you have not named on this machine. "
        f"If you trust that file, add {naming}--trust {shown(file)}, or from Python call "
        "surefoot.trust with it."
    )


def shown(name: object) -> str:
    """Safe to print on one line, and to paste into a shell."""
    return shlex.quote("".join(x if x.isprintable() else ascii(x)[1:-1] for x in str(name)))


def _marker(file: Path, attribute: str) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    digest = hashlib.sha256(bytes(file.resolve()) + b"\0" + ascii(attribute).encode()).hexdigest()
    return home / "surefoot" / "trusted" / digest
