"""Checkpoints: `checkpoints/STEP/` holds Orbax's arrays, and a `checkpoint.json` about them.

Format 1 has the networks and the normalizer. Format 2 adds the whole learner to those arrays, and
in `state/` the rollout state, which is large and is removed once a later checkpoint has its own.
"""

import contextlib
import dataclasses
import functools
import os
import shutil
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Self

import jax
import numpy as np

from surefoot.config.stored_code import Move
from surefoot.core import nested, storage, strict_json
from surefoot.core.env import Shapes
from surefoot.core.errors import SurefootError, SurefootWarning, one_line, require_choice
from surefoot.core.nested import Settings
from surefoot.core.recipe import Snapshot
from surefoot.core.trees import PyTree, named_leaves
from surefoot.runs import arrays as array_folder
from surefoot.runs import (
    brax_checkpoints,
    rollout_state,
    rsl_checkpoints,
    run_folder,
    scores,
    validity,
)
from surefoot.runs.log_keys import RETURN, Line
from surefoot.runs.rollout_state import RolloutState
from surefoot.upstream import rsl

FORMAT_VERSION = 2
LEARNER = "learner"  # Its arrays' names begin with this.
Which = Literal["latest", "best"]
_HEADER, _ARRAYS, _STATE = "checkpoint.json", "arrays", "state"


@dataclasses.dataclass(frozen=True)
class Header:
    """What `checkpoint.json` holds."""

    step: int
    config: Settings  # Nested, as in `config.json`.
    obs_shapes: Shapes
    action_size: int
    matmul_precision: str | None  # Of the networks.
    metrics: Line | None = None  # The log line of its evaluation, if it had one.
    totals: dict[str, float] = dataclasses.field(default_factory=dict)  # Counts and times so far.
    # A sum and its weight for each mean of the next log line. Since format 2.
    since_evaluation: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    versions: dict[str, str | None] = dataclasses.field(default_factory=dict)
    arrays: list[str] = dataclasses.field(default_factory=list)  # Their names, in Orbax's order.
    files: array_folder.Digests = dataclasses.field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    # Of "env" and any "eval_env", as they were built. Older checkpoints have none.
    snapshots: dict[str, Snapshot] = dataclasses.field(default_factory=dict)
    # What an exported policy says of its env. Older checkpoints have none.
    deployment: Settings | None = None
    xla_threads: int | None = None  # Of a run in C MuJoCo whose learner is on a CPU.
    # Older checkpoints have none of these.
    folder: str | None = None  # Of the run, as it was being trained.
    from_source: Settings | None = None  # What `--config` said, by dotted key.
    has_integer_obs: bool | None = None  # Of the policy.

    def __getitem__(self, name: str) -> object:
        """In release 0.1.0, `policy.checkpoint.header` was a dict."""
        return vars(self)[name]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk, in the folder `path`."""

    path: Path
    header: Header

    @property
    def step(self) -> int:
        return self.header.step

    @property
    def run(self) -> Path:
        """The run's folder, or the checkpoint's own if it was copied out of the run."""
        in_run = self.path.parent.name == run_folder.CHECKPOINTS
        return self.path.parents[1] if in_run else self.path

    @property
    def score(self) -> float:
        score = (self.header.metrics or {}).get(RETURN)
        return -np.inf if score is None else score

    @property
    def move(self) -> Move | None:
        return Move(Path(self.header.folder), self.run.resolve()) if self.header.folder else None

    def has_integer_obs(self, key: str | None) -> bool | None:
        """Whether the policy was trained on integers. None if nothing in the run says."""
        if self.header.has_integer_obs is not None:
            return self.header.has_integer_obs
        names = (f"envs/obs/{key}", "envs/obs")
        folders = (self.path, *folders_in(self.run))
        dtype = next(
            filter(None, (rollout_state.dtype_of(x / _STATE, *names) for x in folders)), None
        )
        return None if dtype is None else "float" not in dtype

    def records(self, key: str) -> bool:
        """Whether its config's value for this key is known to be the one of training."""
        return True

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the normalizer's and the networks' parameters, by name."""
        return {k: v for k, v in self._arrays.items() if not k.startswith(f"{LEARNER}/")}

    def learner(self) -> dict[str, np.ndarray]:
        """Returns the trainer's whole state, optimizer and all, by name. Format 1 has none."""
        prefix = f"{LEARNER}/"
        return {k.removeprefix(prefix): v for k, v in self._arrays.items() if k.startswith(prefix)}

    def rollout_state(self) -> RolloutState | None:
        if not (folder := self.path / _STATE).exists():
            return None
        try:
            state = rollout_state.read(folder)
            validity.require_whole(state)
        except SurefootError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise SurefootError(
                f"{folder} is damaged: its list of leaves does not fit its arrays. Remove that "
                "folder to resume with new envs."
            ) from error
        return state

    @functools.cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        """Checks first that every file is as it was written."""
        if name := array_folder.first_damaged(self.path / _ARRAYS, self.header.files):
            raise _damaged(self.path, f"{_ARRAYS}/{name} is missing or changed")
        try:
            stored = array_folder.read(self.path / _ARRAYS)
        except (ValueError, OSError) as error:
            raise _damaged(self.path, f"Orbax cannot read it ({one_line(error)})") from error
        if len(stored) != len(self.header.arrays):
            raise _damaged(self.path, f"{_HEADER} does not list the arrays that are there")
        return dict(zip(self.header.arrays, stored, strict=True))

    def fill(self, template: dict[str, PyTree]) -> dict[str, PyTree]:
        """Returns `template`, a dict of parameter trees, with the stored values in it."""
        arrays = self.arrays()

        def stored(name: str, leaf: jax.Array) -> np.ndarray:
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
        leaves = [stored(name, leaf) for name, leaf in named_leaves(template).items()]
        return jax.tree.unflatten(jax.tree.structure(template), leaves)


class BraxCheckpoint(Checkpoint):
    """One that Brax's own PPO or SAC wrote. It knows its networks, and nothing of its env."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        step, settings, obs_shapes, action_size = brax_checkpoints.describe(folder)
        config = nested.unflatten(settings) | {"env": "", "impl": "auto", "precision": "float32"}
        if config.get("use_distributional_critic"):  # A config needs it, though no policy does.
            config["clipping_epsilon_value"] = 1.0
        return cls(folder, Header(step, config, obs_shapes, action_size, matmul_precision=None))

    @property
    def run(self) -> Path:
        run = super().run
        return run.parent if run.name.isdecimal() and run == self.path else run

    def records(self, key: str) -> bool:
        return key in nested.flatten(self.header.config)

    @functools.cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return brax_checkpoints.read_arrays(self.path)


@dataclasses.dataclass(frozen=True)
class RslCheckpoint(Checkpoint):
    """A file that RSL-RL's runner wrote. It knows too little of its policy to run it."""

    models: Mapping[str, PyTree]

    @classmethod
    def open(cls, path: Path) -> Self:
        models, settings = rsl_checkpoints.read(path)
        return cls(path, Header(0, nested.unflatten(settings), (), 0, None), models)

    def records(self, key: str) -> bool:
        return key in nested.flatten(self.header.config) and key != rsl_checkpoints.INIT_NOISE

    def with_noise(self, spread: float) -> Self:
        """The mean of what it learned is the default, and leaves each action its own."""
        if spread == nested.flatten(self.header.config)[rsl_checkpoints.INIT_NOISE]:
            return self
        actor = rsl.with_noise(self.models["actor"], spread)
        return dataclasses.replace(self, models={**self.models, "actor": actor})

    def fill(self, template: dict[str, PyTree]) -> dict[str, PyTree]:
        return super().fill({name: template[name] for name in self.models})

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(x) for name, x in named_leaves(self.models).items()}


def save(
    run: Path,
    header: Header,
    arrays: Mapping[str, np.ndarray],
    state: RolloutState,
    own_files: Mapping[str, bytes] | None = None,
) -> Checkpoint:
    """Writes beside the final name, reads that back and renames it: it is whole or absent."""
    final = run / run_folder.CHECKPOINTS / f"{header.step:012d}"
    partial = final.with_name(f".partial-{final.name}")
    try:
        partial.mkdir(parents=True)
        files = array_folder.write(partial / _ARRAYS, arrays.values())
        rollout_state.write(partial / _STATE, state)
        for name, own in (own_files or {}).items():
            storage.write_atomically(partial / name, own)
        versions = storage.versions()
        header = dataclasses.replace(header, versions=versions, arrays=list(arrays), files=files)
        contents = strict_json.encoded(dataclasses.asdict(header), indent=1)
        storage.write_atomically(partial / _HEADER, contents)
        _require_same(read(partial), arrays, state)
        partial.rename(final)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        shutil.rmtree(partial, ignore_errors=True)
        raise run_folder.write_failure(f"the checkpoint {final}", error) from error
    return Checkpoint(final, header)


def _require_same(
    written: Checkpoint, arrays: Mapping[str, np.ndarray], state: RolloutState
) -> None:
    try:
        stored = written.rollout_state()
        found = [*written._arrays.values(), *(stored.by_process if stored else ())]
    except SurefootError as error:  # Its advice is for a checkpoint that stays.
        raise ValueError(
            f"it cannot be read back: {error.__cause__ or 'a file changed'}"
        ) from error
    pairs = zip(found, (*arrays.values(), *state.by_process), strict=True)
    if not all(np.array_equal(x, y, equal_nan=x.dtype.kind not in "biu") for x, y in pairs):
        raise ValueError("what was read back differs from what was written")


def remove(checkpoint: Checkpoint) -> None:
    _remove(checkpoint.path, checkpoint.path.parent)


def remove_rollout_state(folder: Path) -> None:
    if (folder / _STATE).exists():
        _remove(folder / _STATE, folder.parent)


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
    if _is_rsls(path):
        raise SurefootError(
            f"RSL-RL's {path.name} does not say which activation or observation its policy takes. "
            f"A run can start from it: surefoot rsl --config ENV --config.init_from={path}"
        )
    if path.is_file():
        path = path.parent
    if not path.is_dir():
        raise SurefootError(f"There is no run or checkpoint at {path}.")
    if of_brax := brax_checkpoints.folders_in(path):
        if which == "best":
            raise SurefootError(
                f"Brax saves no scores, so {path} has no best checkpoint. Name the one to use."
            )
        return read(of_brax[-1])
    if (path / _HEADER).exists() or _is_checkpoint(path) or brax_checkpoints.is_one(path):
        if which == "best":
            message = f"{path} is one checkpoint, so it is used. For the best, name the run."
            warnings.warn(message, SurefootWarning, stacklevel=1)
        return read(path)
    if (path / run_folder.CONFIG).exists():
        run_folder.require_readable(path)
    folders = folders_in(path)
    if not folders:
        brax_checkpoints.refuse_bare_arrays(path)
        run_folder.refuse_seeds(path)
        raise SurefootError(f"{path} holds no checkpoint. Name a run's folder, as given to --out.")
    if which == "latest":
        return read(folders[-1])
    return best_of(list(map(read, folders)))


def best_of(saved: Sequence[Checkpoint]) -> Checkpoint:
    """Of those, oldest first, that were scored on the same task as the last."""
    rivals = [x for x in saved if scores.is_same_task(x.header.config, saved[-1].header.config)]
    ranks = scores.ranks([(x.header.metrics, x.header.config) for x in rivals])
    return max(zip(ranks, rivals, strict=True), key=lambda pair: (pair[0], pair[1].step))[1]


def loaded(path: str | os.PathLike[str], which: Which = "latest") -> Checkpoint:
    """`find`, with the arrays read at once: a run that is training may remove them at any time."""
    run = Path(path).expanduser()
    while True:
        present = folders_in(run)
        try:
            (found := find(path, which)).arrays()
            return found
        except Exception:
            if folders_in(run) == present:
                raise


def to_start_from(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens what `init_from` names."""
    path = Path(path).expanduser().absolute()
    return RslCheckpoint.open(path) if _is_rsls(path) else loaded(path)


def read(folder: Path) -> Checkpoint:
    if not (folder / _HEADER).exists():
        if brax_checkpoints.is_one(folder):
            return BraxCheckpoint.open(folder)
        brax_checkpoints.refuse_bare_arrays(folder)
    try:
        header = strict_json.decoded((folder / _HEADER).read_bytes())
    except (OSError, ValueError) as error:
        raise _damaged(folder, f"{_HEADER} is unreadable") from error
    if not isinstance(header, dict):
        raise _damaged(folder, f"{_HEADER} is unreadable")
    storage.require_format(folder, header, FORMAT_VERSION)
    if field := validity.first_wrong_field(header):
        raise _damaged(folder, f"{_HEADER} has no valid {field}")
    return Checkpoint(folder, storage.from_json(Header, header, folder))


def _is_rsls(path: Path) -> bool:
    is_our_copy = path.name == rsl.FILE and (path.parent / _HEADER).exists()
    return rsl_checkpoints.is_one(path) and not is_our_copy


def _is_checkpoint(path: Path) -> bool:
    """By its place and name alone, so that a damaged one is still recognized."""
    is_placed = path.name.isdecimal() and path.parent.name == run_folder.CHECKPOINTS
    return is_placed and not run_folder.holds_run(path)


def _damaged(folder: Path, how: str) -> SurefootError:
    return SurefootError(
        f"The checkpoint {folder} is damaged: {how}. Move it out of the run to use the one before."
    )


def _remove(folder: Path, checkpoints: Path) -> None:
    doomed = checkpoints / f".partial-old-{folder.name}"
    with contextlib.suppress(FileNotFoundError):  # The user may move it out at any moment.
        folder.rename(doomed)  # So that a kill cannot leave half of it under its own name.
    shutil.rmtree(doomed, ignore_errors=True)
