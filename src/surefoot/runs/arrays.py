"""A folder of Orbax arrays, with a digest of each file."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from surefoot.upstream import orbax

Digests = dict[str, str]  # SHA-256, by each file's path in the folder.


def write(folder: Path, arrays: Iterable[np.ndarray]) -> Digests:
    # Numbered, because users' observation keys need not be valid Orbax names.
    orbax.save_arrays(folder, {str(i): array for i, array in enumerate(arrays)})
    for path in _files(folder):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    return _digests(folder)


def first_damaged(folder: Path, digests: Digests) -> str | None:
    found = _digests(folder)
    return next((name for name, digest in digests.items() if found.get(name) != digest), None)


def read(folder: Path) -> list[np.ndarray]:
    stored = orbax.load_arrays(folder)
    return [np.asarray(stored[str(i)]) for i in range(len(stored))]


def _files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


def _digests(folder: Path) -> Digests:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return {path.relative_to(folder).as_posix(): digest(path) for path in _files(folder)}
