"""A run's folder: its lock, its config and its log."""

import contextlib
import itertools
import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from surefoot import storage
from surefoot.errors import SurefootError
from surefoot.train.config_sources import FORMAT_VERSION

CONFIG, METRICS, CHECKPOINTS, FAULTS = "config.json", "metrics.jsonl", "checkpoints", "faults"
ENV_CONFIG = "env_config.json"


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CONFIG, METRICS, CHECKPOINTS))


def require_readable(folder: Path) -> None:
    """Refuses a run that a newer Surefoot wrote."""
    with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError):
        stored = json.loads((folder / CONFIG).read_bytes())
        if "format_version" in stored:
            storage.require_format(folder / CONFIG, stored, FORMAT_VERSION)


def require_free(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise SurefootError(f"{folder} is a file. --out takes a folder.")
    if holds_run(folder):
        raise SurefootError(
            f"{folder} already holds a run. Add --resume to go on with it, or choose another --out."
        )


@contextlib.contextmanager
def writing(folder: Path, resume: bool) -> Iterator[None]:
    """Holds the run's lock, which the system releases however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        message = f"Another process is writing {folder}. Stop it, or choose another --out."
        raise SurefootError(message) from error
    try:
        if not resume:
            require_free(folder)
        is_new = not holds_run(folder)
        _remove_partial_files(folder)
        try:
            yield
        except Exception:
            # A run that never began must not make the corrected command fail too.
            if is_new and not any((folder / name).exists() for name in (METRICS, CHECKPOINTS)):
                for name in (CONFIG, ENV_CONFIG):
                    (folder / name).unlink(missing_ok=True)
            raise
    finally:
        lock.release()


def write_config(folder: Path, config: dict[str, Any], env_config: dict[str, Any]) -> None:
    """The env's config has a file of its own, where nobody will take it for something to edit."""
    stored = {"format_version": FORMAT_VERSION, **config, "versions": storage.versions()}
    for name, contents in ((ENV_CONFIG, _strict(env_config)), (CONFIG, stored)):
        text = json.dumps(contents, indent=2, ensure_ascii=False, default=str) + "\n"
        storage.write_atomically(folder / name, text.encode())


def set_aside_metrics(folder: Path, lines: list[dict[str, Any]], keep: int) -> Path:
    """Copies the whole log to a new file, and then cuts it to its first `keep` lines."""
    names = (folder / f"metrics.{number}.jsonl" for number in itertools.count(1))
    copy = next(path for path in names if not path.exists())
    storage.write_atomically(copy, (folder / METRICS).read_bytes())
    kept = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines[:keep])
    storage.write_atomically(folder / METRICS, kept.encode())
    return copy


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Returns the log's lines, without a last one that a crash left unfinished."""
    path = folder / METRICS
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


def append_metrics(folder: Path, line: dict[str, Any]) -> None:
    with (folder / METRICS).open("ab+", buffering=0) as file:
        file.seek(0)
        contents = file.read()
        tail = contents.rpartition(b"\n")[2]
        addition = json.dumps(_strict(line), ensure_ascii=False).encode() + b"\n"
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


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _remove_partial_files(folder: Path) -> None:
    for parent in (folder, folder / CHECKPOINTS, folder / FAULTS):
        for path in parent.glob(".partial-*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
