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
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from surefoot import algorithms
from surefoot.algorithms.base import Algorithm
from surefoot.config import keys, layering, sizing, sources, stored_code
from surefoot.config.resolution import settle_from_env
from surefoot.config.schema import AUTO
from surefoot.core import nested, storage
from surefoot.core.env import Env, RandomizationFn, without
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.core.garbage import rare_full_collections
from surefoot.core.nested import Settings
from surefoot.diagnose import checks
from surefoot.diagnose.findings import Report
from surefoot.envs.objects import NO_OBJECTS, Objects
from surefoot.faults.env_spec import plain
from surefoot.runs import checkpoints, imported, run_folder
from surefoot.train import environments, loop, resuming, runtime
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
        algorithm: "ppo", "apg", "sac", "fastsac", "shac" or "rsl".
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
    runs = _plan(source, given, folder, resume, own)
    with rare_full_collections():
        _, stopped_by = _train(chosen, runs, folder, resume, own, runtime.Cluster())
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
    runs = _plan(source, (chosen.trial if trial else {}) | overrides, out, resume, NO_OBJECTS)
    if source is None and not runs[0].is_stored:
        missing = f"{out} holds no run to resume. " if resume else ""
        raise SurefootError(f"{missing}Give --config a config file or an env's name.")
    if chosen.is_short(runs[0].settings):  # Not in `fit`, whose caller compiles other programs.
        xla.prefer_quick_cpu_compiler()
    return _train(chosen, runs, out, resume, NO_OBJECTS, cluster or runtime.Cluster())[0]


def check_config(settings: Settings, num_envs: int, **options: Any) -> Report:
    """Runs `check` on the env of a config, as training would wrap it."""
    config, env = env_of_config(settings, num_envs)
    return checks.check(env, num_envs=num_envs, **options, **environments.task_options(config))


def env_of_config(settings: Settings, num_envs: int) -> tuple[ConfigDict, Env]:
    """The resolved config, and its single env for a batch of another size than in training."""
    if seeds := _listed_seeds(settings.get("seed")):
        settings = settings | {"seed": seeds[0]}
    config = algorithms.named(settings.get("algorithm", "ppo")).resolve(settings, trains=False)

    def build() -> list[Env]:
        spec = environments.spec(config, num_envs)
        for section in (spec["physics"], spec["overrides"]):
            if isinstance(section.get("naconmax"), int):  # The smaller batch gets only its part.
                part = section["naconmax"] * num_envs / (spec["largest_batch"] or num_envs)
                section["naconmax"] = math.ceil(part)
        return [environments.single(spec, None)]

    (env,), _ = environments.on_fastest(build, config, NO_OBJECTS)
    settle_from_env(config, env)
    return config, env


class _Run(NamedTuple):
    seed: int | None  # None unless it is one of several.
    settings: Settings
    is_stored: bool  # Whether they lie over those of a run to resume.
    from_source: Settings
    asked: Settings  # What the user set this time.
    last: checkpoints.Checkpoint | None


def _plan(
    source: str | None, given: Settings, out: Path | None, resume: bool, own: Objects
) -> list[_Run]:
    """The runs to train: one, or one for each seed. JAX has not started."""
    read = {} if source is None else sources.read_source(source)
    seeds = _chosen_seeds((read | given).get("seed"), out, resume)
    its_run = sources.run_of(source) if source and sources.is_a_runs(source) else None
    if its_run and not (out and out.resolve() == its_run.resolve()):
        read = environments.with_kept_robot(read, its_run)
    if out and seeds:
        storage.require_inside(out, [run_folder.of_seed(out, seed) for seed in seeds])
    usual: Settings = {}  # A seed that has not begun is like the others.
    if resume and out and seeds:
        begun = (_stored(_folder_of(out, seed)) for seed in run_folder.seeds_in(out))
        usual = next(filter(None, begun), {})
    runs = []
    for seed in seeds or (None,):
        stored, last = usual, None
        if resume and out:
            stored = _stored(_folder_of(out, seed)) or usual
            last = checkpoints.latest(_folder_of(out, seed))
        earlier = (last.header.from_source if last else None) or {}
        asked = _changed_since(earlier, read, stored)
        # A run's config.json is stored data too: the user has not named the files in it.
        of_a_run, new = (asked, given) if its_run else ({}, layering.overlaid(asked, given))
        new = new if seed is None else new | {"seed": seed}
        settings = layering.layered(layering.overlaid(stored, of_a_run), new, own)
        move = _move_of(its_run) if its_run else last.move if last else None
        stored_code.require_known(settings, new | layering.keys_of(own), move)
        stored_code.note_as_trained_with(new, stored | of_a_run)
        runs.append(_Run(seed, settings, bool(stored), earlier | plain(read), new, last))
    return runs


def _train(
    algorithm: Algorithm,
    runs: list[_Run],
    out: Path | None,
    resume: bool,
    own: Objects,
    cluster: runtime.Cluster,
) -> tuple[Path, int]:
    """Returns the folder, and the signal that stopped the training or 0."""

    def resolved(run: _Run) -> ConfigDict:
        if run.last:
            return algorithm.resolve(run.settings, own, stored=run.last.header.config)
        inherited = resuming.networks_of_init_from(algorithm, run.settings)
        return algorithm.resolve(inherited | run.settings, own)

    threads = next((run.last.header.xla_threads for run in runs if run.last), None)
    if threads and runs[0].settings.get("impl") == "c":
        xla.prefer_cpu_threads(threads)  # So it resumes bit for bit on any number of cores.
    with runtime.configured(runs[0].settings, trains=True):
        runtime.join(cluster)
        configs = [resolved(run) for run in runs]
        out = out or _new_folder(configs[0].env, algorithm.name)
        stopped_by, setup = 0, None
        with _reserved(out, [run.seed for run in runs if run.seed is not None], resume):
            for run, config in zip(runs, configs, strict=True):
                stopped_by, setup = loop.train(
                    algorithm,
                    config,
                    _folder_of(out, run.seed),
                    resume,
                    own,
                    setup,
                    run.from_source,
                    run.asked,
                )
                if stopped_by:
                    break
    return out, stopped_by


def _folder_of(out: Path, seed: int | None) -> Path:
    return out if seed is None else run_folder.of_seed(out, seed)


def _move_of(run: Path) -> stored_code.Move | None:
    try:
        return checkpoints.find(run).move
    except SurefootError:  # A config is whole without its run's checkpoints.
        return None


def _changed_since(earlier: Settings, source: Settings, stored: Settings) -> Settings:
    """A config file that is given again asks only for what was changed in it.

    The rest would undo the flags that the run was started with. But naming the run's own code again
    says where that is now.
    """

    def names_it_again(key: str) -> bool:
        own, now = (re.findall(r":(\w+)", str(x.get(key))) for x in (stored, source))
        return key in stored_code.CODE_KEYS and own == now != []

    same = [key for key, x in plain(source).items() if key in earlier and earlier[key] == x]
    same += [key for key in sizing.KEYS if source.get(key) == AUTO and key in stored]  # Settled.
    for section in {key.rpartition(".")[0] for key in source if re.search(r"[*?]", key)}:
        globs = [key for key in source if key.rpartition(".")[0] == section]
        if globs != [key for key in earlier if key in globs and key in same]:
            same = [key for key in same if key not in globs]  # Their order matters, so all are new.
    return without(source, [key for key in same if not names_it_again(key)])


def _stored(folder: Path) -> Settings:
    run_folder.require_self_contained(folder)
    if imported.brax_folders(folder):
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
