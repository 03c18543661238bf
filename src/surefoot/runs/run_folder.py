"""A run's folder: its names, its lock and its config."""

import contextlib
import errno
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from surefoot.config.sources import FORMAT_VERSION
from surefoot.core import paths, storage
from surefoot.core.errors import SurefootError, one_line
from surefoot.core.nested import Settings
from surefoot.runs import logs

CONFIG, METRICS, CHECKPOINTS, FAULTS = "config.json", "metrics.jsonl", "checkpoints", "faults"
ENV_CONFIG, EPISODES = "env_config.json", "episodes.jsonl"
LOCK, WANDB_ID, TENSORBOARD = ".lock", ".wandb-id", "tensorboard"
_WANDB = "wandb"
_WANDBS_OWN_LINK = "debug-core.log"  # It leads to its cache, and is never opened.


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CONFIG, METRICS, CHECKPOINTS))


def of_seed(parent: Path, seed: int) -> Path:
    return parent / f"seed{seed}"


def seeds_in(folder: Path) -> list[int]:
    """Those that it has a folder for, unless it is a run itself."""
    names = (path.name for path in folder.glob("seed*") if path.is_dir())
    found = (re.fullmatch(r"seed(0|[1-9][0-9]*)", name) for name in names)
    return [] if holds_run(folder) else sorted(int(x[1]) for x in found if x)


def refuse_seeds(folder: Path) -> None:
    if seeds := seeds_in(folder):
        one = of_seed(folder, seeds[0])
        raise SurefootError(f"{folder} holds a run for each seed. Name one, such as {one}.")


def require_readable(folder: Path) -> None:
    """Refuses a run that a newer Surefoot wrote."""
    try:
        stored = storage.decode_json((folder / CONFIG).read_bytes())
    except ValueError:
        return  # Each checkpoint has its own copy of the config.
    if isinstance(stored, dict) and "format_version" in stored:
        storage.require_format(folder / CONFIG, stored, FORMAT_VERSION)


def require_self_contained(folder: Path) -> None:
    """A run from elsewhere may hold links, through which training would write and delete."""
    files = (CONFIG, ENV_CONFIG, METRICS, EPISODES, LOCK, WANDB_ID)
    folders = [folder / name for name in (CHECKPOINTS, FAULTS, TENSORBOARD, _WANDB)]
    storage.require_inside(folder, [*(folder / name for name in files), *folders])
    for inner in folders:
        storage.require_inside(folder, (x for x in inner.rglob("*") if x.name != _WANDBS_OWN_LINK))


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
    made = list(itertools.takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
    folder.mkdir(parents=True, exist_ok=True)
    require_self_contained(folder)
    lock = filelock.FileLock(folder / LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        message = f"Another process is writing {folder}. Stop it, or choose another --out."
        raise SurefootError(message) from error
    is_cleared = False
    try:
        if not resume:
            require_free(folder)
        is_new = not holds_run(folder)
        _remove_partial_files(folder)
        try:
            yield
        except Exception:
            is_cleared = is_new and _clear_unless_begun(folder)
            raise
    finally:
        lock.release()  # First: Windows cannot remove a file that is open.
        if is_cleared and made:
            _remove_folders(folder, made)


def write_config(folder: Path, config: Settings, env_config: Settings) -> None:
    """The env's config has a file of its own, where nobody will take it for something to edit."""
    stored = {"format_version": FORMAT_VERSION, **config, "versions": storage.versions()}
    for name, contents in ((ENV_CONFIG, env_config), (CONFIG, stored)):
        write(folder / name, storage.encode_json(paths.portable(contents, folder), indent=2))


def write(path: Path, contents: bytes) -> None:
    """A file of the run, whole or with a clear error."""
    try:
        storage.write_atomically(path, contents)
    except OSError as error:
        raise write_failure(str(path), error) from error


def write_failure(what: str, error: Exception) -> SurefootError:
    """Blames the disk only if it is full."""
    # TensorStore buries these words in a page of paths.
    full = [x for x in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)) if x in str(error)]
    cause, fix = (full[0], "make room on the disk") if full else (one_line(error), "fix that")
    return SurefootError(
        f"Could not write {what} ({cause}). Earlier checkpoints are intact: {fix}, then go on "
        "with --resume."
    )


def read_metrics(folder: Path) -> list[logs.Line]:
    return logs.read(folder / METRICS)


def _clear_unless_begun(folder: Path) -> bool:
    """A run that never began must not make the corrected command fail too."""
    with contextlib.suppress(OSError):
        (folder / CHECKPOINTS).rmdir()  # Only if it is empty.
    if (folder / METRICS).exists() or (folder / CHECKPOINTS).exists():
        return False
    with contextlib.suppress(OSError):  # The error that stopped the run is the one to show.
        for name in (CONFIG, ENV_CONFIG):
            (folder / name).unlink(missing_ok=True)
    return not (folder / FAULTS).exists()


def _remove_folders(folder: Path, made: list[Path]) -> None:
    shutil.rmtree(folder / TENSORBOARD, ignore_errors=True)
    with contextlib.suppress(OSError):  # What else is in them by now is not ours.
        for path in (folder / LOCK, folder / WANDB_ID, *folder.glob("robot-*.mjz")):
            path.unlink(missing_ok=True)
        for path in made:
            path.rmdir()


def _remove_partial_files(folder: Path) -> None:
    for parent in (folder, folder / CHECKPOINTS, folder / FAULTS):
        for path in parent.glob(".partial-*"):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
