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
from surefoot.core.env import Env, RandomizationFn
from surefoot.core.errors import SurefootError
from surefoot.core.garbage import rare_full_collections
from surefoot.core.nested import Settings
from surefoot.runs import run_folder
from surefoot.train import runtime, training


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
    named: Settings = {}
    if isinstance(env, str | os.PathLike):
        named, env_object = sources.read_source(os.fspath(env)), None
    else:
        env_object = env
    given, own = layering.from_python(env_object, eval_env, randomization_fn, settings)
    merged = layering.layered(_stored(folder) if resume else {}, named | given, own)
    with rare_full_collections(), runtime.configured(merged, refuse_late_flags=True):
        runtime.join(runtime.Cluster())
        stopped_by = training.train(chosen, chosen.resolve(merged, own), folder, resume, own)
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
    given = sources.read_source(source) if source is not None else {}
    settings = layering.layered(stored, given | (chosen.schema.trial if trial else {}) | overrides)

    with runtime.configured(settings):
        runtime.join(cluster or runtime.Cluster())
        config = chosen.resolve(settings)
        folder = out or _new_folder(config.env, algorithm)
        training.train(chosen, config, folder, resume)
    return folder


def _stored(folder: Path) -> Settings:
    path = folder / run_folder.CONFIG
    return sources.read_json(path) if path.exists() else {}


def _new_folder(env: str, algorithm: str) -> Path:
    name = re.sub(r"\W", "_", env.rpartition(":")[2])
    # The random part keeps runs that are launched together apart.
    return Path("runs", f"{name}-{algorithm}-{time.strftime('%Y%m%d-%H%M%S')}-{token_hex(2)}")
