"""The ways into training: `fit` and the commands. They settle the config of each seed's run."""

import collections
import contextlib
import math
import os
import re
import signal
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from secrets import token_hex
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from ml_collections import ConfigDict

from surefoot import algorithms
from surefoot.algorithms.base import Algorithm
from surefoot.config import keys, layering, limits, sources, stored_code
from surefoot.config.resolution import settle_from_env
from surefoot.core import nested
from surefoot.core.env import Env, RandomizationFn, without
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.core.garbage import rare_full_collections
from surefoot.core.nested import Settings
from surefoot.core.python_files import found_path
from surefoot.diagnose import checks
from surefoot.diagnose.findings import Report
from surefoot.envs import snapshots
from surefoot.envs.objects import NO_OBJECTS, Objects
from surefoot.runs import brax_checkpoints, checkpoints, run_folder
from surefoot.train import backend, environments, loop, resuming, runtime
from surefoot.upstream import xla

MAX_SEEDS = 1000


def fit(
    env: Env | str | os.PathLike[str],
    algorithm: str = "ppo",
    *,
    out: str | os.PathLike[str],
    eval_env: Env | str | None = None,
    randomization_fn: RandomizationFn | None = None,
    resume: bool = False,
    **settings: Any,
) -> Path:
    """Trains as the commands do, and returns the run's folder.

    On Ctrl-C or SIGTERM it saves everything after the epoch, and then lets the signal take its
    usual course.

    Args:
        env: a single env with any wrappers of your own, or whatever `--config` takes: an env's
            name, `path/to/file.py:Class` or a config file.
        algorithm: "ppo", "apg", "sac", "shac" or "rsl".
        out: the run's folder.
        eval_env: another env to evaluate on, or its name.
        randomization_fn: `(model, rng) -> (batched model, in_axes)`, in place of the env's own.
        resume: go on with the run in `out`, if there is one. Its settings stay unless given again.
        **settings: config keys. A section is a dict, as in `faults={"records": 0}`. With a list
            for `seed`, `out` gets a run for each: `seed0`, `seed1` and so on.
    """
    if not os.fspath(out):
        raise SurefootError("out is empty. Name the run's folder.")
    chosen, folder = algorithms.named(algorithm), Path(out).expanduser()
    source, env_object = (
        (os.fspath(env), None) if isinstance(env, str | os.PathLike) else (None, env)
    )
    given, own = layering.from_python(env_object, eval_env, randomization_fn, settings)
    plan = _Plan.of(source, given, folder, resume, own)
    with rare_full_collections(), runtime.configured(plan.first, trains=True):
        plan.keep_rounding()
        runtime.join(runtime.Cluster())
        _, stopped_by = plan.train(chosen)
    if stopped_by:
        signal.raise_signal(stopped_by)
    return folder


def launch(
    algorithm: str,
    source: str | None,
    overrides: Settings,
    out: Path | None = None,
    *,
    resume: bool = False,
    trial: bool = False,
    cluster: runtime.Cluster | None = None,
) -> Path:
    """Trains, and returns the run's folder. Later layers win: a resumed run's own config, then
    `source`, then the trial sizes, then `overrides`.
    """
    if resume and out is None:
        raise SurefootError("--resume needs --out, to say which run.")
    chosen = algorithms.named(algorithm)
    plan = _Plan.of(source, (chosen.schema.trial if trial else {}) | overrides, out, resume)
    if source is None and not plan.has_stored:
        missing = f"{out} holds no run to resume. " if resume else ""
        raise SurefootError(f"{missing}Give --config a config file or an env's name.")
    if chosen.is_short(plan.first):  # Not in `fit`, whose caller has other programs to compile.
        xla.prefer_older_cpu_emitters()

    with runtime.configured(plan.first, trains=True):
        plan.keep_rounding()
        runtime.join(cluster or runtime.Cluster())
        return plan.train(chosen)[0]


def check_config(settings: Settings, num_envs: int, **options: Any) -> Report:
    """Runs `check` on the env of a config, as training would wrap it."""
    limits.require_within("num_envs", num_envs, "--num-envs")
    limits.require_within("episode_length", options.get("steps", 0), "--steps")
    if seeds := _listed_seeds(settings.get("seed")):
        settings = settings | {"seed": seeds[0]}
    config = algorithms.named(settings.get("algorithm", "ppo")).resolve(settings, trains=False)
    (env,), _ = backend.on_fastest(lambda: [_built(config, num_envs)], config, NO_OBJECTS)
    settle_from_env(config, env)
    return checks.check(env, num_envs=num_envs, **options, **environments.task_options(config))


def _built(config: ConfigDict, num_envs: int) -> Env:
    recipe = environments.recipe(config, num_envs)
    for section in (recipe["physics"], recipe["overrides"]):
        if isinstance(section.get("naconmax"), int):  # The smaller batch gets only its share.
            share = section["naconmax"] * num_envs / (recipe["largest_batch"] or num_envs)
            section["naconmax"] = math.ceil(share)
    return environments.single(recipe, None)


class _Plan(NamedTuple):
    """The runs to train: one, or one for each seed."""

    settings: dict[int | None, Settings]  # By seed, which is None for a single run.
    out: Path | None
    resume: bool
    own: Objects
    has_stored: bool
    from_source: dict[int | None, Settings]

    @classmethod
    def of(
        cls,
        source: str | None,
        given: Settings,
        out: Path | None,
        resume: bool,
        own: Objects = NO_OBJECTS,
    ) -> Self:
        read = {} if source is None else sources.read_source(source)
        seeds = _chosen_seeds((read | given).get("seed"), out, resume)
        stored: dict[int | None, Settings] = {seed: {} for seed in seeds} if seeds else {None: {}}
        if resume and out:
            stored = {seed: _stored(_folder_of(out, seed)) for seed in stored}
            if seeds and not all(stored.values()):  # One that has not begun is like the others.
                begun = (_stored(_folder_of(out, seed)) for seed in run_folder.seeds_in(out))
                usual = next(filter(None, begun), {})
                stored = {seed: settings or usual for seed, settings in stored.items()}
        is_a_runs = bool(source and sources.is_a_runs(source))
        settings, from_source = {}, {}
        for seed, before in stored.items():
            last = _latest(_folder_of(out, seed)) if resume and out else None
            earlier = (last.header.from_source if last else None) or {}
            asked = _changed_since(earlier, read, before)
            of_a_run, others = (asked, {}) if is_a_runs else ({}, asked)
            new = others | given | ({} if seed is None else {"seed": seed})
            settings[seed] = layering.layered(before | of_a_run, new, own)
            move = _move_of(source) if source and is_a_runs else last.move if last else None
            stored_code.require_known(settings[seed], new | layering.keys_of(own), move)
            from_source[seed] = earlier | snapshots.plain(read)
        return cls(settings, out, resume, own, any(stored.values()), from_source)

    @property
    def first(self) -> Settings:
        return next(iter(self.settings.values()))

    def keep_rounding(self) -> None:
        """Before JAX starts. A run in C then resumes bit for bit on any number of cores."""
        if not (self.resume and self.out and self.first.get("impl") == "c"):
            return
        begun = filter(checkpoints.folders_in, (_folder_of(self.out, x) for x in self.settings))
        if (run := next(begun, None)) and (threads := checkpoints.find(run).header.xla_threads):
            xla.prefer_cpu_threads(threads)

    def train(self, algorithm: Algorithm) -> tuple[Path, int]:
        """Returns the folder, and the signal that stopped the training or 0."""
        configs = {seed: self._resolved(algorithm, seed) for seed in self.settings}
        out = self.out or _new_folder(next(iter(configs.values())).env, algorithm.schema.algorithm)
        seeds = [seed for seed in configs if seed is not None]
        stopped_by, setup = 0, None
        with _reserved(out, seeds, self.resume):
            for seed, config in configs.items():
                folder = _folder_of(out, seed)
                stopped_by, setup = loop.train(
                    algorithm, config, folder, self.resume, self.own, setup, self.from_source[seed]
                )
                if stopped_by:
                    break
        return out, stopped_by

    def _resolved(self, algorithm: Algorithm, seed: int | None) -> ConfigDict:
        settings, folder = self.settings[seed], self.out and _folder_of(self.out, seed)
        if self.resume and folder and checkpoints.folders_in(folder):
            return algorithm.resolve(settings, self.own, as_trained=_unchanged(folder, settings))
        inherited = resuming.networks_of_init_from(algorithm, settings)
        return algorithm.resolve(inherited | settings, self.own)


def _folder_of(out: Path, seed: int | None) -> Path:
    return out if seed is None else run_folder.of_seed(out, seed)


def _latest(run: Path) -> checkpoints.Checkpoint | None:
    return checkpoints.find(run) if checkpoints.folders_in(run) else None


def _move_of(source: str) -> stored_code.Move | None:
    path = found_path(source)
    try:
        return checkpoints.find(path if path.is_dir() else path.parent).move
    except SurefootError:  # A config is whole without its run's checkpoints.
        return None


def _changed_since(earlier: Settings, source: Settings, stored: Settings) -> Settings:
    """A config file that is given again asks only for what was changed in it.

    The rest would undo the flags that the run was started with. But naming the run's own code again
    says where that is now.
    """

    def names_it_again(key: str) -> bool:
        own, now = (re.findall(r":(\w+)", str(x.get(key))) for x in (stored, source))
        return key in stored_code.KEYS and own == now != []

    same = [
        key for key, x in snapshots.plain(source).items() if key in earlier and earlier[key] == x
    ]
    return without(source, [key for key in same if not names_it_again(key)])


def _stored(folder: Path) -> Settings:
    if brax_checkpoints.folders_in(folder):
        raise SurefootError(
            f"Brax wrote the checkpoints in {folder}, and they hold too little to resume. Start a "
            f"new run with --config.init_from={folder}"
        )
    path, has_checkpoints = folder / run_folder.CONFIG, bool(checkpoints.folders_in(folder))
    if not path.exists():
        return nested.flatten(checkpoints.find(folder).header.config) if has_checkpoints else {}
    run_folder.require_readable(folder)
    try:
        stored = sources.read_json(path)
        if has_checkpoints and not stored.get("env"):
            raise SurefootError(f"{path} is damaged: it names no env.")
    except SurefootError as error:
        if has_checkpoints:
            advice = "Or remove that file, to go on with the latest checkpoint's config."
            raise SurefootError(f"{error} {advice}") from error
        raise
    return stored


def _unchanged(folder: Path, settings: Settings) -> list[str]:
    """The keys that have the values of the run's latest checkpoint."""
    trained = nested.flatten(checkpoints.find(folder).header.config)
    return [key for key, value in trained.items() if sources.parsed(settings.get(key)) == value]


def _new_folder(env: str, algorithm: str) -> Path:
    name = re.sub(r"\W", "_", env.rpartition(":")[2])
    # The random part keeps runs that are launched together apart.
    return Path("runs", f"{name}-{algorithm}-{time.strftime('%Y%m%d-%H%M%S')}-{token_hex(2)}")


def _listed_seeds(given: object) -> list[int] | None:
    """The seeds in a value of the key `seed`, or None if that is no list."""
    value = sources.parsed(given)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple | range):
        return None
    if not 1 <= len(value) <= MAX_SEEDS:
        raise SurefootError(f"seed takes from 1 to {MAX_SEEDS:,} seeds; got {len(value):,}.")
    seeds = [keys.SHARED["seed"].checked("seed", seed) for seed in value]
    if repeated := [seed for seed, count in collections.Counter(seeds).items() if count > 1]:
        raise SurefootError(f"seed lists {repeated[0]} twice. Remove one.")
    return seeds


def _chosen_seeds(given: object, parent: Path | None, resume: bool) -> list[int] | None:
    """The seeds to train, or None for a single run. `given` is None if no seed was set."""
    seeds = _listed_seeds(given)
    found = run_folder.seeds_in(parent) if parent else []
    if seeds is None and resume and found:
        seeds = found if given is None else _listed_seeds([sources.parsed(given)])
    if seeds and parent and run_folder.holds_run(parent):
        raise SurefootError(
            f"{parent} holds a single run. For several seeds, choose another --out."
        )
    begun = [x for x in found if parent and run_folder.holds_run(run_folder.of_seed(parent, x))]
    if begun and seeds is None:
        raise SurefootError(
            f"{parent} holds a run for each seed. Add --resume to go on with them, or choose "
            "another --out."
        )
    if resume and (left := [str(seed) for seed in begun if seed not in (seeds or ())]):
        message = f"The key `seed` leaves out {', '.join(left)}, which will not be resumed."
        warnings.warn(message, SurefootWarning, stacklevel=1)
    return seeds


@contextlib.contextmanager
def _reserved(parent: Path, seeds: list[int], resume: bool) -> Iterator[None]:
    """Makes every seed's folder at once, so that a resume finds those that have not begun."""
    folders = [run_folder.of_seed(parent, seed) for seed in seeds] * (jax.process_index() == 0)
    for folder in (parent, *folders) if folders and not resume else ():
        run_folder.require_free(folder)
    made = [path for path in (*folders, parent, *parent.parents) if folders and not path.exists()]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except Exception:
        if not any(map(run_folder.holds_run, folders)):  # As for one run that never began.
            with contextlib.suppress(OSError):
                for path in made:
                    (path / run_folder.LOCK).unlink(missing_ok=True)
                    path.rmdir()
        raise
