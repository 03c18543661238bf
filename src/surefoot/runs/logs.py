"""A run's logs: their names, and JSON lines that survive a kill or a full disk."""

import itertools
import json
import math
import os
from pathlib import Path

from surefoot.core import storage
from surefoot.core.errors import SurefootError
from surefoot.faults.detection import Fault

Line = dict[str, float]  # One point of a log: its "step", and values by name.

RETURN, TRACKING_ERROR = "eval/episode_reward", "eval/tracking_error"
TRAINING_RETURN, EPISODES = "episode/sum_reward", "episode/count"
SPEED, WALLTIME, COMPILE_TIME = "training/sps", "training/walltime", "training/compile_time"

FAULTS, OVERFLOWS, DROPPED = "training/faults", "training/overflows", "training/dropped_gradients"
RUNAWAYS, LEFT_OUT = "training/runaways", "training/left_out"
TERRAIN_LEVEL = "episode/terrain_level_per_step"
REUSED_STARTS = "training/reused_starts"
FAULT_SOURCES = {f"{FAULTS}/{Fault.names(source)[0]}": source for source in Fault}
# Running totals over the whole run.
COUNTERS = (FAULTS, OVERFLOWS, DROPPED, RUNAWAYS, LEFT_OUT, REUSED_STARTS, *FAULT_SOURCES)


def read(path: Path) -> list[Line]:
    """Returns the lines that have a step, without a last one that a crash left unfinished."""
    return [line for _, line in _entries(path) if line]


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


def cut(path: Path, step: int) -> None:
    """Removes the lines that are past `step`. The others stay as they are written."""
    entries = _entries(path)
    kept = [text for text, line in entries if not line or line["step"] <= step]
    is_shared = path.exists() and path.stat().st_nlink > 1  # As after `cp -al`.
    if len(kept) < len(entries) or is_shared:
        storage.write_atomically(path, b"".join(kept))


def _entries(path: Path) -> list[tuple[bytes, Line | None]]:
    """Each line's text, and its numbers if it is a point of the log."""
    texts = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    entries = []
    for number, text in enumerate(texts, 1):
        try:
            entries.append((text, _point(storage.decode_json(text)) if text.strip() else None))
        except ValueError as error:
            if text.endswith(b"\n"):
                message = f"{path}, line {number}, is not JSON. Correct or remove that line."
                raise SurefootError(message) from error
    return entries


def _point(value: object) -> Line | None:
    if not (isinstance(value, dict) and type(value.get("step")) in (int, float)):
        return None
    return {name: x for name, x in value.items() if isinstance(x, int | float)}


def _encoded(line: Line) -> bytes:
    plain = {name: x if math.isfinite(x) else None for name, x in line.items()}  # JSON has no NaN.
    return json.dumps(plain, ensure_ascii=False).encode() + b"\n"


def _is_json(text: bytes) -> bool:
    try:
        storage.decode_json(text)
    except ValueError:
        return False
    return True
