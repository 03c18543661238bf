"""A run's folder: its names, its lock and its config."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from surefoot.config.sources import FORMAT_VERSION
from surefoot.core import storage
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.runs import logs
from surefoot.runs.log_keys import Line

CONFIG, METRICS, CHECKPOINTS, FAULTS = "config.json", "metrics.jsonl", "checkpoints", "faults"
ENV_CONFIG, EPISODES = "env_config.json", "episodes.jsonl"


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


def write_config(folder: Path, config: Settings, env_config: Settings) -> None:
    """The env's config has a file of its own, where nobody will take it for something to edit."""
    stored = {"format_version": FORMAT_VERSION, **config, "versions": storage.versions()}
    for name, contents in ((ENV_CONFIG, storage.without_non_finite(env_config)), (CONFIG, stored)):
        text = json.dumps(contents, indent=2, ensure_ascii=False, default=str) + "\n"
        storage.write_atomically(folder / name, text.encode())


def read_metrics(folder: Path) -> list[Line]:
    return logs.read(folder / METRICS)


def _remove_partial_files(folder: Path) -> None:
    for parent in (folder, folder / CHECKPOINTS, folder / FAULTS):
        for path in parent.glob(".partial-*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
