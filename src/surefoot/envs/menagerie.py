"""Playground's own clone of MuJoCo Menagerie, which any number of processes may ask for at once."""

import contextlib
import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import filelock

from surefoot.upstream import playground


def is_unfinished(folder: Path) -> bool:
    """Git writes a clone's index once all its files are out, and holds a lock until then."""
    git = folder / ".git"
    if git.is_dir():
        return not (git / "index").exists() or (git / "index.lock").exists()
    return not (folder.is_dir() and any(folder.iterdir()))


def commit_of(folder: Path) -> str | None:
    """None if it is no clone, or if git cannot tell."""
    command = ["git", f"--git-dir={folder / '.git'}", "rev-parse", "--verify", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except playground.DOWNLOAD_ERRORS:
        return None


def download(folder: Path, needed_by: str) -> None:
    """Clones beside `folder` and then renames, so that a clone under its name is whole."""
    seen = _identity(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        _say(f"Waiting for another process, which is downloading MuJoCo Menagerie into {folder}.")
        lock.acquire()
    partial = folder.with_name(f".partial-{folder.name}")
    try:
        if not is_unfinished(folder) and (_identity(folder) != seen or is_pinned(folder)):
            return  # Another process was first.
        _say(f"{needed_by} needs MuJoCo Menagerie: downloading it into {folder}.")
        shutil.rmtree(partial, ignore_errors=True)
        playground.clone_menagerie(partial)
        _set_aside(folder)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.release()


def is_pinned(folder: Path) -> bool:
    return commit_of(folder) == playground.menagerie_commit()


def _identity(folder: Path) -> int | None:
    return folder.stat().st_ino if folder.exists() else None


def _set_aside(folder: Path) -> None:
    """It may hold the user's own files."""
    with contextlib.suppress(OSError):
        folder.rmdir()
    if folder.exists() or folder.is_symlink():
        names = (folder.with_name(f"{folder.name}.incomplete-{n}") for n in itertools.count(1))
        aside = folder.rename(next(name for name in names if not name.exists()))
        _say(f"The incomplete copy that was there is now {aside}, and can be deleted.")


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
