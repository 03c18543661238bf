"""A run's logs: JSON lines that survive a kill or a full disk."""

import itertools
import json
import os
from pathlib import Path

from surefoot.core import storage
from surefoot.core.errors import SurefootError
from surefoot.runs.log_keys import Line


def read(path: Path) -> list[Line]:
    """Returns the lines, without a last one that a crash left unfinished."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    parsed = []
    for number, line in enumerate(lines, 1):
        try:
            parsed += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            if line.endswith(b"\n"):
                message = f"{path}, line {number}, is not JSON. Mend or remove that line."
                raise SurefootError(message) from error
    return parsed


def append(path: Path, line: Line) -> None:
    with path.open("ab+", buffering=0) as file:
        file.seek(0)
        contents = file.read()
        tail = contents.rpartition(b"\n")[2]
        addition = _encoded(line)
        if tail and _is_json(tail):
            addition = b"\n" + addition
        elif tail:
            file.truncate(len(contents) - len(tail))
        size = os.fstat(file.fileno()).st_size
        try:
            while addition:
                addition = addition[file.write(addition) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise


def set_aside(path: Path) -> Path:
    """Copies a log to the next free name beside it, such as `metrics.1.jsonl`."""
    names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    copy = next(name for name in names if not name.exists())
    storage.write_atomically(copy, path.read_bytes())
    return copy


def rewrite(path: Path, lines: list[Line]) -> None:
    storage.write_atomically(path, b"".join(map(_encoded, lines)))


def _encoded(line: Line) -> bytes:
    return json.dumps(storage.without_non_finite(line), ensure_ascii=False).encode() + b"\n"


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
