"""Checkpoints: `checkpoints/STEP/` holds Orbax's arrays, and a `checkpoint.json` about them."""

import dataclasses
import errno
import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from surefoot import storage
from surefoot.errors import SurefootError, one_line, require_choice
from surefoot.leaves import named_leaves, path_name
from surefoot.train import run_folder
from surefoot.upstream import orbax

FORMAT_VERSION = 1
RETURN = "eval/episode_reward"
Which = Literal["latest", "best"]
_HEADER, _ARRAYS = "checkpoint.json", "arrays"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk.

    Attributes:
        path: its folder.
        header: the step, the config, the observation shapes, and the log line of its evaluation.
    """

    path: Path
    header: dict[str, Any]

    @property
    def step(self) -> int:
        return self.header["step"]

    @property
    def run(self) -> Path:
        """The run's folder, or the checkpoint's own if it was copied out of the run."""
        in_run = self.path.parent.name == run_folder.CHECKPOINTS
        return self.path.parents[1] if in_run else self.path

    @property
    def score(self) -> float:
        score = (self.header["metrics"] or {}).get(RETURN)
        return -np.inf if score is None else score

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the parameters by name, after checking that every file is as it was written."""
        found = _digests(self.path / _ARRAYS)
        for name, digest in self.header["files"].items():
            if found.get(name) != digest:
                raise _damaged(self.path, f"{_ARRAYS}/{name} is missing or changed")
        stored = orbax.load_arrays(self.path / _ARRAYS)
        return {name: np.asarray(stored[str(i)]) for i, name in enumerate(self.header["arrays"])}

    def fill(self, template: Any) -> Any:
        """Returns `template`, a dict of parameter trees, with the stored values in it."""
        arrays = self.arrays()

        def stored(path: jax.tree_util.KeyPath, leaf: Any) -> np.ndarray:
            name = path_name(path)
            shape = arrays[name].shape if name in arrays else None
            if shape != np.shape(leaf):
                raise SurefootError(
                    f"{self.path} does not fit this run: {name} has shape {shape} there and "
                    f"{np.shape(leaf)} here. The observations and network_factory must match."
                )
            return arrays[name].astype(jax.typeof(leaf).dtype)

        parts = tuple(f"{part}/" for part in template if part != "normalizer")
        extra = {name for name in arrays if name.startswith(parts)} - set(named_leaves(template))
        if extra:
            raise SurefootError(
                f"{self.path} does not fit this run, whose networks have no {min(extra)}. "
                "network_factory must match."
            )
        return jax.tree.map_with_path(stored, template)


def save(run: Path, params: dict[str, Any], header: dict[str, Any]) -> Checkpoint:
    """Writes beside the final name and then renames, so a checkpoint is whole or absent."""
    final = run / run_folder.CHECKPOINTS / f"{header['step']:012d}"
    partial = final.with_name(f".partial-{final.name}")
    arrays = {name: np.asarray(leaf) for name, leaf in named_leaves(params).items()}
    try:
        partial.mkdir(parents=True)
        # Numbered, because users' observation keys need not be valid Orbax names.
        orbax.save_arrays(partial / _ARRAYS, {str(i): x for i, x in enumerate(arrays.values())})
        for path in (partial / _ARRAYS).rglob("*"):
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        header = {"format_version": FORMAT_VERSION, **header, "versions": storage.versions()}
        header |= {"arrays": list(arrays), "files": _digests(partial / _ARRAYS)}
        storage.write_atomically(partial / _HEADER, json.dumps(header, indent=1).encode())
        partial.rename(final)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        shutil.rmtree(partial, ignore_errors=True)
        full = os.strerror(errno.ENOSPC)  # TensorStore buries it in a page of paths.
        cause = full if full in str(error) else one_line(error)
        raise SurefootError(
            f"Could not write the checkpoint {final} ({cause}). Earlier ones are intact: "
            "make room on the disk, then go on with --resume."
        ) from error
    return Checkpoint(final, header)


def remove(checkpoint: Checkpoint) -> None:
    doomed = checkpoint.path.with_name(f".partial-old-{checkpoint.path.name}")
    checkpoint.path.rename(doomed)  # So that a kill cannot leave half of it under its own name.
    shutil.rmtree(doomed, ignore_errors=True)


def folders_in(run: Path) -> list[Path]:
    """A run's checkpoint folders, oldest first."""
    is_inner = run.name == run_folder.CHECKPOINTS and not run_folder.holds_run(run)
    parent = run if is_inner else run / run_folder.CHECKPOINTS
    folders = [path for path in parent.glob("*") if _is_checkpoint(path)]
    return sorted(folders, key=lambda path: int(path.name))


def find(path: str | os.PathLike[str], which: Which = "latest") -> Checkpoint:
    """Opens a run's latest or best checkpoint, or the one that `path` names."""
    require_choice("checkpoint", which, ("latest", "best"))
    path = Path(path).expanduser().absolute()
    if path.is_file():
        path = path.parent
    if not path.is_dir():
        raise SurefootError(f"There is no run or checkpoint at {path}.")
    if (path / _HEADER).exists() or _is_checkpoint(path):
        return read(path)
    if (path / run_folder.CONFIG).exists():
        run_folder.require_readable(path)
    folders = folders_in(path)
    if not folders:
        raise SurefootError(f"{path} holds no checkpoint. Name a run's folder, as given to --out.")
    if which == "latest":
        return read(folders[-1])
    return max(map(read, folders), key=lambda checkpoint: (checkpoint.score, checkpoint.step))


def read(folder: Path) -> Checkpoint:
    try:
        header = json.loads((folder / _HEADER).read_bytes())
    except (OSError, ValueError) as error:
        raise _damaged(folder, f"{_HEADER} is unreadable") from error
    storage.require_format(folder, header, FORMAT_VERSION)
    return Checkpoint(folder, header)


def _is_checkpoint(path: Path) -> bool:
    """By its place and name alone, so that a damaged one is still recognized."""
    is_placed = path.name.isdigit() and path.parent.name == run_folder.CHECKPOINTS
    return is_placed and not run_folder.holds_run(path)


def _damaged(folder: Path, how: str) -> SurefootError:
    return SurefootError(
        f"The checkpoint {folder} is damaged: {how}. Move it out of the run to use the one before."
    )


def _digests(folder: Path) -> dict[str, str]:
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
