"""The two ways into a training run: the commands, and `fit`."""

import os
import re
import signal
import time
from pathlib import Path
from secrets import token_hex
from typing import Any

from surefoot import algorithms
from surefoot.config import layering, sources
from surefoot.core import nested
from surefoot.core.env import Env, RandomizationFn
from surefoot.core.errors import SurefootError
from surefoot.core.garbage import rare_full_collections
from surefoot.core.nested import Settings
from surefoot.envs.objects import NO_OBJECTS, Objects
from surefoot.runs import checkpoints, run_folder
from surefoot.train import runtime, training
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
        algorithm: "ppo", "apg" or "sac".
        out: the run's folder.
        eval_env: another env to evaluate on, or its name.
        randomization_fn: `(model, rng) -> (batched model, in_axes)`, in place of the env's own.
        resume: go on with the run in `out`, if there is one. Its settings stay unless given again.
        **settings: config keys. A section is a dict, as in `faults={"records": 0}`.
    """
    chosen, folder = algorithms.named(algorithm), Path(out).expanduser()
    source, env_object = (
        (os.fspath(env), None) if isinstance(env, str | os.PathLike) else (None, env)
    )
    given, own = layering.from_python(env_object, eval_env, randomization_fn, settings)
    merged = _layered(_stored(folder) if resume else {}, source, given, own)
    with rare_full_collections(), runtime.configured(merged, refuse_late_flags=True):
        runtime.join(runtime.Cluster())
        config = chosen.resolve(
            merged, own, as_trained=_unchanged(folder, merged) if resume else ()
        )
        stopped_by = training.train(chosen, config, folder, resume, own)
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
    stored = _stored(out) if resume and out else {}
    if source is None and not stored:
        missing = f"{out} holds no run to resume. " if resume else ""
        raise SurefootError(f"{missing}Give --config a config file or an env's name.")
    chosen = algorithms.named(algorithm)
    settings = _layered(stored, source, (chosen.schema.trial if trial else {}) | overrides)
    if chosen.is_short(settings):  # Not in `fit`, whose caller has other programs to compile.
        xla.prefer_older_cpu_emitters()

    with runtime.configured(settings):
        runtime.join(cluster or runtime.Cluster())
        config = chosen.resolve(
            settings, as_trained=_unchanged(out, settings) if resume and out else ()
        )
        folder = out or _new_folder(config.env, algorithm)
        training.train(chosen, config, folder, resume)
    return folder


def _layered(
    stored: Settings, source: str | None, given: Settings, own: Objects = NO_OBJECTS
) -> Settings:
    if source is None:
        return layering.layered(stored, given, own)
    if sources.is_a_runs(source):
        return layering.layered(stored | sources.read_source(source), given, own)
    return layering.layered(stored, sources.read_source(source) | given, own)


def _stored(folder: Path) -> Settings:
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
    if not checkpoints.folders_in(folder):
        return []
    trained = nested.flatten(checkpoints.find(folder).header.config)
    return [key for key, value in trained.items() if sources.parsed(settings.get(key)) == value]


def _new_folder(env: str, algorithm: str) -> Path:
    name = re.sub(r"\W", "_", env.rpartition(":")[2])
    # The random part keeps runs that are launched together apart.
    return Path("runs", f"{name}-{algorithm}-{time.strftime('%Y%m%d-%H%M%S')}-{token_hex(2)}")
