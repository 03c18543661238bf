"""The large part of a checkpoint: every device's envs, random keys and replay buffer.

Each process's leaves are joined into one array of bytes. That travels between processes in a few
calls whatever its dtypes, and spares Orbax the hundreds of tiny or empty leaves of `mjx.Data`.
"""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from surefoot.core import storage
from surefoot.core.errors import SurefootError
from surefoot.runs import arrays

FORMAT_VERSION = 2
_HEADER, _ARRAYS = "state.json", "arrays"


class Leaf(NamedTuple):
    shape: list[int]
    dtype: str


class RolloutState(NamedTuple):
    leaves: dict[str, Leaf]  # In the order of their bytes. Every process has the same.
    by_process: list[np.ndarray]

    def arrays_of(self, process: int) -> dict[str, np.ndarray]:
        found, start = {}, 0
        for name, (shape, dtype) in self.leaves.items():
            end = start + math.prod(shape) * jnp.dtype(dtype).itemsize
            found[name] = self.by_process[process][start:end].view(jnp.dtype(dtype)).reshape(shape)
            start = end
        return found


@dataclasses.dataclass(frozen=True)
class Header:
    leaves: dict[str, Leaf]
    files: arrays.Digests
    format_version: int = FORMAT_VERSION


def packed(named: Mapping[str, np.ndarray]) -> RolloutState:
    """Of this process alone."""
    leaves = {name: Leaf(list(x.shape), x.dtype.name) for name, x in named.items()}
    contents = np.concatenate([np.ravel(x).view(np.uint8) for x in named.values()])
    return RolloutState(leaves, [contents])


def write(folder: Path, state: RolloutState) -> None:
    folder.mkdir()
    header = Header(state.leaves, arrays.write(folder / _ARRAYS, state.by_process))
    storage.write_atomically(folder / _HEADER, json.dumps(dataclasses.asdict(header)).encode())


def dtype_of(folder: Path, *names: str) -> str | None:
    """Of the first of these leaves that it has. None if that cannot be read."""
    try:
        leaves = json.loads((folder / _HEADER).read_bytes())["leaves"]
        return next((str(leaves[name][1]) for name in names if name in leaves), None)
    except (OSError, ValueError, LookupError, TypeError):  # Only a resume needs this file.
        return None


def read(folder: Path) -> RolloutState:
    try:
        stored = json.loads((folder / _HEADER).read_bytes())
    except (OSError, ValueError) as error:
        raise _damaged(folder, f"{_HEADER} is unreadable") from error
    storage.require_format(folder, stored, FORMAT_VERSION)
    header = storage.from_json(Header, stored, folder)
    if name := arrays.first_damaged(folder / _ARRAYS, header.files):
        raise _damaged(folder, f"{_ARRAYS}/{name} is missing or changed")
    leaves = {name: Leaf(*leaf) for name, leaf in header.leaves.items()}
    return RolloutState(leaves, arrays.read(folder / _ARRAYS))


def _damaged(folder: Path, how: str) -> SurefootError:
    return SurefootError(f"{folder} is damaged: {how}. Remove that folder to resume with new envs.")
