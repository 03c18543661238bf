"""The two ways into a training run: the commands, and `fit`."""

import os
import re
import signal
import time
from pathlib import Path
from secrets import token_hex
from typing import Any, NamedTuple, Self

from ml_collections import ConfigDict

from surefoot import algorithms
from surefoot.algorithms.base import Algorithm
from surefoot.config import layering, sources, stored_code
from surefoot.core import nested
from surefoot.core.env import Env, RandomizationFn, without
from surefoot.core.errors import SurefootError
from surefoot.core.garbage import rare_full_collections
from surefoot.core.nested import Settings
from surefoot.core.python_files import found_path
from surefoot.envs import snapshots
from surefoot.envs.objects import NO_OBJECTS, Objects
from surefoot.runs import brax_checkpoints, checkpoints, run_folder
from surefoot.train import resuming, runtime, training
from surefoot.train import seeds as several
from surefoot.upstream import xla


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
    with rare_full_collections(), runtime.configured(plan.first, refuse_late_flags=True):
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

    with runtime.configured(plan.first):
        plan.keep_rounding()
        runtime.join(cluster or runtime.Cluster())
        return plan.train(chosen)[0]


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
        seeds = several.chosen((read | given).get("seed"), out, resume)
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
        with several.reserved(out, seeds, self.resume):
            for seed, config in configs.items():
                folder = _folder_of(out, seed)
                stopped_by, setup = training.train(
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
