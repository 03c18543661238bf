"""Saves, finds and reads checkpoints.

`checkpoints/STEP/` holds the networks and the learner in Orbax's `arrays/`, and a `checkpoint.json`
about them. `state/` holds the envs, keys and replay buffers in the same way. Each JSON file has the
digests of its arrays' files, because Orbax reads a changed byte without complaint.
"""

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.config.stored_code import Move
from surefoot.core import paths, storage
from surefoot.core.env import Shapes
from surefoot.core.errors import SurefootError, SurefootWarning, one_line, require_choice
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree, map_named, named_leaves
from surefoot.faults.env_spec import EnvSpec
from surefoot.runs import imported, logs, migrations, run_folder, scores
from surefoot.upstream import orbax, rsl

FORMAT_VERSION = 2
LEARNER = "learner"  # Its arrays' names begin with this.
Which = Literal["latest", "best"]
Arrays = dict[str, np.ndarray]
_HEADER, _ARRAYS, _STATE, _STATE_HEADER = "checkpoint.json", "arrays", "state", "state.json"
_NEEDED = {"algorithm": str, "env": str, "precision": str, "network_factory": dict}  # Of a config.
_MOVE_IT = "Move it out of the run to use the one before."


@dataclasses.dataclass(frozen=True)
class Header:
    """What `checkpoint.json` holds. Other trainers' and older checkpoints leave some unsaid."""

    step: int
    config: Settings  # Nested, as in `config.json`.
    obs_shapes: Shapes
    action_size: int
    matmul_precision: str | None = None  # Of the networks.
    has_integer_obs: bool | None = None  # Of the policy.
    metrics: logs.Line | None = None  # The log line of its evaluation, if it had one.
    totals: dict[str, float] = dataclasses.field(default_factory=dict)  # Counts and times so far.
    # A sum and its weight for each mean of the next log line.
    since_evaluation: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    snapshots: dict[str, EnvSpec] = dataclasses.field(default_factory=dict)  # "env", "eval_env".
    deployment: Settings | None = None  # What an exported policy says of its env.
    observation_terms: dict[str, list[Settings]] = dataclasses.field(default_factory=dict)
    mirror: Settings | None = None  # A `Mirror`, if the networks are averaged with their image.
    xla_threads: int | None = None  # Of a run in C MuJoCo whose learner is on a CPU.
    folder: str | None = None  # Of the run, as it was being trained.
    from_source: Settings | None = None  # What `--config` said, by dotted key.
    versions: dict[str, str | None] = dataclasses.field(default_factory=storage.versions)
    arrays: list[str] = dataclasses.field(default_factory=list)  # Their names, in Orbax's order.
    files: dict[str, str] = dataclasses.field(default_factory=dict)  # SHA-256, by path.
    format_version: int = FORMAT_VERSION


class Leaf(NamedTuple):
    shape: list[int]
    dtype: str


class RolloutState(NamedTuple):
    """The large part of a checkpoint: every device's envs, random keys and replay buffer.

    Each process's leaves are joined into one array of bytes. That travels between processes in a
    few calls whatever its dtypes, and spares Orbax the many tiny or empty leaves of `mjx.Data`.
    """

    leaves: dict[str, Leaf]  # In the order of their bytes. Every process has the same.
    by_process: list[np.ndarray]

    @classmethod
    def pack(cls, named: Mapping[str, np.ndarray]) -> Self:
        """Of this process alone."""
        leaves = {name: Leaf(list(x.shape), x.dtype.name) for name, x in named.items()}
        return cls(leaves, [np.concatenate([np.ravel(x).view(np.uint8) for x in named.values()])])

    def arrays_of(self, process: int) -> Arrays:
        found, rest = {}, self.by_process[process]
        for name, (shape, dtype) in self.leaves.items():
            own, rest = np.split(rest, [math.prod(shape) * jnp.dtype(dtype).itemsize])
            found[name] = own.view(jnp.dtype(dtype)).reshape(shape)
        if rest.size:
            raise ValueError("its list of leaves does not fit its arrays")
        return found


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint at `path`. Its arrays are read when they are first needed."""

    path: Path
    header: Header
    read_arrays: Callable[[], Arrays]
    saved_by: Literal["surefoot", "brax", "rsl"] = "surefoot"

    @property
    def step(self) -> int:
        return self.header.step

    @property
    def run(self) -> Path:
        """The run's folder, or the checkpoint's own if it was copied out of the run."""
        is_braxs_step = self.saved_by == "brax" and self.path.name.isdecimal()
        run = _run_of(self.path)
        return self.path.parent if is_braxs_step and run == self.path else run

    @property
    def move(self) -> Move | None:
        return Move(Path(self.header.folder), self.run.resolve()) if self.header.folder else None

    def arrays(self) -> Arrays:
        """Returns the normalizer's and the networks' parameters, by name."""
        return {k: v for k, v in self._arrays.items() if not k.startswith(f"{LEARNER}/")}

    def learner(self) -> Arrays:
        """Returns the trainer's whole state, optimizer and all, by name. Format 1 has none."""
        prefix = f"{LEARNER}/"
        return {k.removeprefix(prefix): v for k, v in self._arrays.items() if k.startswith(prefix)}

    def rollout_state(self) -> RolloutState | None:
        if not (folder := self.path / _STATE).exists():
            return None
        with _damage_explained(folder, "Remove that folder to resume with new envs."):
            return _read_state(folder)

    def fill(self, template: dict[str, PyTree]) -> dict[str, PyTree]:
        """Returns `template`, a dict of parameter trees, with the stored values in it."""
        arrays = self.arrays()
        parts = tuple(f"{part}/" for part in template if part != "normalizer")
        if extra := {x for x in arrays if x.startswith(parts)} - set(named_leaves(template)):
            raise SurefootError(
                f"{self.path} does not fit this run, whose networks have no {min(extra)}. "
                "network_factory must match."
            )

        def stored(name: str, leaf: jax.Array) -> np.ndarray:
            shape = arrays[name].shape if name in arrays else None
            if shape != np.shape(leaf):
                raise SurefootError(
                    f"{self.path} does not fit this run: {name} has shape {shape} there and "
                    f"{np.shape(leaf)} here. The observations and network_factory must match."
                )
            return arrays[name].astype(jax.typeof(leaf).dtype)

        return map_named(stored, template)

    @functools.cached_property
    def _arrays(self) -> Arrays:
        with _damage_explained(self.path, _MOVE_IT):
            return self.read_arrays()


def save(
    run: Path,
    header: Header,
    arrays: Mapping[str, np.ndarray],
    state: RolloutState,
    own_files: Mapping[str, bytes] | None = None,
) -> Checkpoint:
    """Writes beside the final name, and then renames: the checkpoint is whole or absent."""
    final = run / run_folder.CHECKPOINTS / f"{header.step:012d}"
    partial = final.with_name(f".partial-{final.name}")
    try:
        (partial / _STATE).mkdir(parents=True)
        digests = _write_arrays(partial, arrays.values())
        header = dataclasses.replace(header, arrays=list(arrays), files=digests)
        digests = _write_arrays(partial / _STATE, state.by_process)
        of_state = {"leaves": state.leaves, "files": digests, "format_version": FORMAT_VERSION}
        # The env's own metadata is for the robot's machine, and stays as it is written.
        stored = paths.portable(dataclasses.asdict(header), run) | {"deployment": header.deployment}
        headers = {
            _HEADER: storage.encode_json(stored, indent=1),
            f"{_STATE}/{_STATE_HEADER}": storage.encode_json(of_state, indent=None),
        }
        for name, contents in {**headers, **(own_files or {})}.items():
            storage.write_atomically(partial / name, contents)
        partial.rename(final)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        shutil.rmtree(partial, ignore_errors=True)
        raise run_folder.write_failure(f"the checkpoint {final}", error) from error
    return _own(final, header)


def remove(folder: Path, *, only_state: bool = False) -> None:
    """Renames first, so that a kill cannot leave half of it under its own name."""
    doomed = folder.with_name(f".partial-old-{folder.name}")
    with contextlib.suppress(FileNotFoundError):  # The user may move it out at any moment.
        (folder / _STATE if only_state else folder).rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)


def folders_in(run: Path) -> list[Path]:
    """A run's checkpoint folders, oldest first."""
    is_inner = run.name == run_folder.CHECKPOINTS and not run_folder.holds_run(run)
    parent = run if is_inner else run / run_folder.CHECKPOINTS
    return sorted(filter(_is_checkpoint, parent.glob("*")), key=lambda path: int(path.name))


def latest(run: Path) -> Checkpoint | None:
    return find(run) if folders_in(run) else None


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
    if of_brax := imported.brax_folders(path):
        if which == "best":
            raise SurefootError(
                f"Brax saves no scores, so {path} has no best checkpoint. Name the one to use."
            )
        return read(of_brax[-1])
    if (path / _HEADER).exists() or _is_checkpoint(path) or imported.is_braxs(path):
        if which == "best":
            message = f"{path} is one checkpoint, so it is used. For the best, name the run."
            warnings.warn(message, SurefootWarning, stacklevel=1)
        return read(path)
    if (path / run_folder.CONFIG).exists():
        run_folder.require_readable(path)
    if not (folders := folders_in(path)):
        imported.refuse_bare_arrays(path)
        run_folder.refuse_seeds(path)
        raise SurefootError(f"{path} holds no checkpoint. Name a run's folder, as given to --out.")
    return read(folders[-1]) if which == "latest" else best_of(list(map(read, folders)))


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
    """Opens what `init_from` names, which may also be a file of RSL-RL's."""
    if not _is_rsls(path := Path(path).expanduser().absolute()):
        return loaded(path)
    config, arrays = imported.read_rsl(path)
    return Checkpoint(path, Header(0, config, (), 0), arrays.copy, "rsl")


def best_of(saved: Sequence[Checkpoint]) -> Checkpoint:
    """Of those, oldest first, that were scored on the same task as the last."""
    rivals = [x for x in saved if scores.is_same_task(x.header.config, saved[-1].header.config)]
    return rivals[scores.best([(x.header.metrics, x.header.config) for x in rivals])]


def better_than_latest(run: Path) -> str | None:
    """Says so, if the run's last evaluation is clearly worse than its best."""
    saved = []
    for folder in folders_in(run):
        with contextlib.suppress(SurefootError):  # It is damaged, or has just been removed.
            saved.append(read(folder))
    if not (scored := [x for x in saved if logs.RETURN in (x.header.metrics or {})]):
        return None
    best, last = best_of(scored), scored[-1]
    high, low = (x.header.metrics or {} for x in (best, last))
    if not scores.is_clearly_better(high, low, last.header.config):
        return None
    return (
        f"The last evaluation, at step {last.step:,}, has a return of {low[logs.RETURN]:.4g}, "
        f"after {high[logs.RETURN]:.4g} at step {best.step:,}. For that better policy, give "
        f"--checkpoint best or name {best.path}"
    )


def read(folder: Path) -> Checkpoint:
    if not (folder / _HEADER).exists():
        if imported.is_braxs(folder):
            step = int(folder.name) if folder.name.isdecimal() else 0
            header = Header(step, *imported.describe_brax(folder))
            return Checkpoint(folder, header, lambda: imported.brax_arrays(folder), "brax")
        imported.refuse_bare_arrays(folder)
    with _damage_explained(folder, _MOVE_IT):
        stored = paths.located(_read_json(folder / _HEADER), _run_of(folder))
        stored = migrations.header(stored, folder)
        storage.require_types(stored, Header.__annotations__)
        storage.require_types({name: stored["config"][name] for name in _NEEDED}, _NEEDED)
        return _own(folder, storage.from_json(Header, stored, folder))


def _run_of(folder: Path) -> Path:
    return folder.parents[1] if folder.parent.name == run_folder.CHECKPOINTS else folder


def _own(folder: Path, header: Header) -> Checkpoint:
    def read_arrays() -> Arrays:
        return dict(zip(header.arrays, _read_arrays(folder, header.files), strict=True))

    return Checkpoint(folder, header, read_arrays)


def _read_state(folder: Path) -> RolloutState:
    stored = _read_json(folder / _STATE_HEADER)
    leaves = {name: Leaf(*leaf) for name, leaf in stored["leaves"].items()}
    state = RolloutState(leaves, _read_arrays(folder, stored["files"]))
    if "keys" not in state.arrays_of(0):
        raise ValueError("it has no random keys")
    return state


def _read_json(path: Path) -> Settings:
    if not isinstance(stored := storage.decode_json(path.read_bytes()), dict):
        raise ValueError(f"{path.name} is unreadable")
    storage.require_format(path.parent, stored, FORMAT_VERSION)
    return stored


def _write_arrays(parent: Path, arrays: Iterable[np.ndarray]) -> dict[str, str]:
    """Reads them back, since an older checkpoint is about to go. Returns the files' digests."""
    # Numbered, because users' observation keys need not be valid Orbax names.
    numbered, folder = {str(i): x for i, x in enumerate(arrays)}, parent / _ARRAYS
    orbax.save(folder, numbered)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    try:
        same = jax.tree.map(_is_same, orbax.load(folder), numbered)
    except ValueError as error:
        raise ValueError(f"it cannot be read back: {error}") from error
    if not all(same.values()):
        raise ValueError("what was read back differs from what was written")
    return _digests(folder)


def _is_same(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype.kind not in "biu")


def _read_arrays(parent: Path, digests: Mapping[str, str]) -> list[np.ndarray]:
    found = _digests(parent / _ARRAYS)
    if changed := [name for name, digest in digests.items() if found.get(name) != digest]:
        raise ValueError(f"{_ARRAYS}/{changed[0]} is missing or changed")
    with migrations.orbax_folder(parent / _ARRAYS) as folder:
        numbered = orbax.load(folder)
    return [np.asarray(numbered[str(i)]) for i in range(len(numbered))]


def _digests(folder: Path) -> dict[str, str]:
    digests = {}
    for path in filter(Path.is_file, sorted(folder.rglob("*"))):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digests[path.relative_to(folder).as_posix()] = digest.hexdigest()
    return digests


@contextlib.contextmanager
def _damage_explained(folder: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except SurefootError:
        raise
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        message = f"The checkpoint {folder} is damaged ({one_line(error)}). {advice}"
        raise SurefootError(message) from error


def _is_rsls(path: Path) -> bool:
    is_our_copy = path.name == rsl.FILE and (path.parent / _HEADER).exists()
    return path.suffix.lower() in (".pt", ".pth") and path.is_file() and not is_our_copy


def _is_checkpoint(path: Path) -> bool:
    """By its place and name alone, so that a damaged one is still recognized."""
    is_placed = path.name.isdecimal() and path.parent.name == run_folder.CHECKPOINTS
    return is_placed and not run_folder.holds_run(path)
