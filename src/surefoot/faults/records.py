"""The stored form of a fault: one `.npz` file of plain arrays, with a JSON header."""

import dataclasses
import gzip
import json
import os
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from surefoot.core import paths
from surefoot.core.errors import SurefootError, one_line, require_choice, require_count
from surefoot.core.nested import Settings
from surefoot.core.storage import from_json, require_format
from surefoot.faults.detection import Bounds
from surefoot.faults.env_spec import EnvSpec, from_format_1
from surefoot.physics.buffers import Demand
from surefoot.physics.c_models import without_warnings
from surefoot.physics.precision import POLICIES

FORMAT_VERSION = 2
PATTERN = "fault-*.npz"
MAX_BYTES = 2**30  # Of a record, and of its model, unpacked.
MAX_REPEATS = 100_000  # Of the physics in a step, and of steps in an action.
_ADDED_TO_NUMPY = 2  # A value of `dtype.isbuiltin`.


@dataclasses.dataclass(frozen=True)
class RecordHeader:
    """What a record says about its arrays."""

    fault: int  # A `Fault` mask.
    overflow: int  # Warp's mask.
    env_index: int
    num_envs: int
    demand: Demand | None  # Only if the batch overflowed.
    recipe: EnvSpec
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
        header: the fault, the env spec, the wrapper settings and the library versions.
        arrays: by name, such as "physics/qpos", "action", "info/command" or "history/qvel".
    """

    path: Path
    header: RecordHeader
    arrays: dict[str, np.ndarray]

    @property
    def action(self) -> np.ndarray:
        return self.arrays.get("action", np.zeros(0, np.float32))  # Empty arrays are not stored.

    @property
    def action_repeat(self) -> int:
        return self.header.settings.get("action_repeat", 1)

    @property
    def bounds(self) -> Bounds:
        return Bounds(**self.header.settings.get("bounds", {}))

    @property
    def precision(self) -> str:
        return self.header.settings.get("precision", "float32")

    @property
    def tuned_physics(self) -> Settings:
        """The settings of `TunePhysics` that were in force."""
        return self.header.recipe.get("physics", {})

    @property
    def randomized(self) -> dict[str, np.ndarray]:
        """The fields of the model that were drawn for this env."""
        return self.group("info/randomized")

    @property
    def age(self) -> int:
        """How many actions the episode had taken before this one."""
        return int(self.arrays.get("steps", 0)) // self.action_repeat

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The earlier steps that are kept, oldest first, less the rows from before the episode."""
        return {k: x[max(len(x) - self.age, 0) :] for k, x in self.group("history").items()}

    def group(self, name: str) -> dict[str, np.ndarray]:
        prefix = f"{name}/"
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}

    def saved_model(self) -> mujoco.MjModel:
        """The compiled model that lies beside the record."""
        if self.header.model is None:
            raise SurefootError(f"{self.path} comes from an env with no MuJoCo model.")
        path = self.path.with_name(self.header.model)
        try:
            with gzip.open(path) as file:
                contents = file.read(MAX_BYTES + 1)
            _require_within_limit(len(contents))
            with without_warnings():
                return mujoco.MjModel.from_binary_path("model.mjb", {"model.mjb": contents})
        except (EOFError, OSError, ValueError, zlib.error) as error:
            raise SurefootError(
                f"Cannot load {path} ({one_line(error)}). It must lie beside its record, and needs "
                f"MuJoCo {self.header.versions['mujoco']}."
            ) from error


def write_record(folder: Path, header: RecordHeader, arrays: dict[str, np.ndarray]) -> Path:
    """Writes under the next free number. The file appears whole or not at all."""
    text = json.dumps(paths.portable(dataclasses.asdict(header), folder.parent), default=str)
    contents: dict[str, Any] = {name: _widened(np.asarray(x)) for name, x in arrays.items()}
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".partial-", delete=False) as file:
        try:
            # No checksum covers a zip's list of members. If that is cut short, the header is lost.
            np.savez_compressed(file, **contents, header=np.array(text))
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
        with zipfile.ZipFile(path) as archive:
            _require_within_limit(sum(member.file_size for member in archive.infolist()))
            if name := archive.testzip():
                raise SurefootError(f"{name} fails its checksum")
        with np.load(path, allow_pickle=False) as file:
            arrays = {name: np.asarray(file[name]) for name in file.files}
        stored = json.loads(str(arrays.pop("header")))
    except Exception as error:  # Damage makes zipfile, zlib and NumPy raise a dozen types.
        raise _damaged(path, one_line(error)) from error
    require_format(path, stored, FORMAT_VERSION)
    try:
        if stored["format_version"] == 1:
            stored |= {"recipe": from_format_1(stored["recipe"]), "format_version": FORMAT_VERSION}
        stored["recipe"] = paths.located(stored["recipe"], path.absolute().parent.parent)
        demand = stored.get("demand") and from_json(Demand, stored["demand"], path)
        record = FaultRecord(
            path, from_json(RecordHeader, stored | {"demand": demand}, path), arrays
        )
        _require_sense(record)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path, one_line(error)) from error
    return record


def _damaged(path: Path, how: str) -> SurefootError:
    how = how.removeprefix("SurefootError: ").removeprefix(f"{path} is damaged: ").rstrip(".")
    return SurefootError(f"{path} is not a whole fault record ({how}). Try another one.")


def _widened(array: np.ndarray) -> np.ndarray:
    """NumPy's files cannot name JAX's narrow types, such as bfloat16. Float32 holds them all."""
    return array.astype(np.float32) if array.dtype.isbuiltin == _ADDED_TO_NUMPY else array


def _require_within_limit(size: int) -> None:
    if size > MAX_BYTES:
        raise SurefootError(f"it is too large unpacked: the limit is {MAX_BYTES:,} bytes")


def _require_sense(record: FaultRecord) -> None:
    """Refuses what would crash a replay, or keep it running for ever."""
    header, arrays = record.header, record.arrays
    for name in ("fault", "overflow", "env_index"):
        require_count(name, getattr(header, name), minimum=0)
    require_count("num_envs", header.num_envs)
    require_count("steps", arrays.get("steps", np.zeros(())).astype(int).item(), minimum=0)
    for name, count in (("substeps", header.substeps), ("action_repeat", record.action_repeat)):
        require_count(name, count, minimum=int(name == "action_repeat"))
        if count > MAX_REPEATS:
            raise SurefootError(f"{name} is {count:,}, and the limit is {MAX_REPEATS:,}")
    Bounds(**header.settings.get("bounds", {}))
    require_choice("precision", record.precision, POLICIES)
    if header.model is not None and Path(header.model).name != header.model:
        raise SurefootError(f"its model must be a file beside it; got {header.model!r}")
    needs = {"env", "unknown_wrappers"} - header.recipe.keys()
    needs |= {"jax", "mujoco"} - header.versions.keys()
    if needs := needs | ({"info/start_key"} - arrays.keys()):
        raise SurefootError(f"it lacks {', '.join(sorted(needs))}")
    history = record.group("history")
    for name, past in history.items():
        now = arrays[name if name == "action" else f"physics/{name}"]
        if past.shape != (*max(x.shape[:1] for x in history.values()), *now.shape):
            raise SurefootError(f"history/{name} has the shape {past.shape}")
