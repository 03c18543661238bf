"""The stored form of a fault: one `.npz` file of plain arrays, with a JSON header."""

import dataclasses
import json
import os
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.core.errors import SurefootError, one_line
from surefoot.core.nested import Settings
from surefoot.core.recipe import Recipe
from surefoot.core.storage import from_json, require_format
from surefoot.physics.buffers import Demand

FORMAT_VERSION = 1
PATTERN = "fault-*.npz"


@dataclasses.dataclass(frozen=True)
class RecordHeader:
    """What a record says about its arrays."""

    fault: int  # A `Fault` mask.
    overflow: int  # Warp's mask.
    env_index: int
    num_envs: int
    demand: Demand | None  # Only if the batch overflowed.
    recipe: Recipe
    settings: Settings  # Of `wrap`: its precision, action repeat and bounds.
    device: str
    tf32: bool  # Whether that device has it.
    substeps: int
    versions: dict[str, str | None]
    model: str | None  # The name of its file, beside the record.
    format_version: int = FORMAT_VERSION


@dataclasses.dataclass(frozen=True)
class FaultRecord:
    """One env's step that ended in a fault or an overflow.

    Attributes:
        path: the file.
        header: the fault, the env's recipe, the wrapper settings and the library versions.
        arrays: by name, such as "physics/qpos", "action", "info/command" or "history/qvel".
    """

    path: Path
    header: RecordHeader
    arrays: dict[str, np.ndarray]

    def group(self, name: str) -> dict[str, np.ndarray]:
        prefix = f"{name}/"
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}


def write_record(folder: Path, header: RecordHeader, arrays: dict[str, np.ndarray]) -> Path:
    """Writes under the next free number. The file appears whole or not at all."""
    text = json.dumps(dataclasses.asdict(header), default=str)
    contents: dict[str, Any] = {"header": np.array(text), **arrays}
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".partial-", delete=False) as file:
        try:
            np.savez_compressed(file, **contents)
            file.close()
            number = len(list(folder.glob(PATTERN)))
            while (path := folder / f"fault-{number:04d}.npz").exists():
                number += 1
            os.chmod(file.name, 0o644)
            os.replace(file.name, path)
        finally:
            Path(file.name).unlink(missing_ok=True)
    return path


def read_record(path: str | os.PathLike[str]) -> FaultRecord:
    path = Path(path)
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        header = json.loads(str(arrays.pop("header")))
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise SurefootError(
            f"{path} is not a whole fault record ({one_line(error)}). Try another one."
        ) from error
    require_format(path, header, FORMAT_VERSION)
    demand = header.get("demand") and from_json(Demand, header["demand"], path)
    return FaultRecord(path, from_json(RecordHeader, header | {"demand": demand}, path), arrays)
