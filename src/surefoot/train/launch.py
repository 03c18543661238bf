"""Turns a command line into a training run."""

import re
import time
from pathlib import Path
from secrets import token_hex
from typing import Any

from surefoot.errors import SurefootError
from surefoot.train import config_sources, defaults, run_folder, runtime


def launch(
    algorithm: str,
    source: str | None,
    overrides: dict[str, Any],
    out: Path | None = None,
    *,
    resume: bool = False,
    trial: bool = False,
    cluster: runtime.Cluster | None = None,
) -> Path:
    """Trains, and returns the run's folder. Later layers win: a resumed run's own config, then
    `source`, then the trial sizes, then `overrides`.
    """
    settings: dict[str, Any] = {}
    if resume and out is None:
        raise SurefootError("--resume needs --out, to say which run.")
    if resume and out and (out / run_folder.CONFIG).exists():
        settings = config_sources.read_json(out / run_folder.CONFIG)
    elif source is None:
        missing = f"{out} holds no run to resume. " if resume else ""
        raise SurefootError(f"{missing}Give --config a config file or an env's name.")
    settings |= config_sources.read_source(source) if source is not None else {}
    settings |= (defaults.TRIAL[algorithm] if trial else {}) | overrides

    runtime.prepare(settings)
    runtime.join(cluster or runtime.Cluster())
    # Imported only now, so that nothing they do can start JAX's backend too early.
    from surefoot.train import config, training

    resolved = config.resolve(algorithm, settings)
    folder = out or _new_folder(resolved.env, algorithm)
    training.train(resolved, folder, resume)
    return folder


def _new_folder(env: str, algorithm: str) -> Path:
    name = re.sub(r"\W", "_", env.rpartition(":")[2])
    # The random part keeps runs that are launched together apart.
    return Path("runs", f"{name}-{algorithm}-{time.strftime('%Y%m%d-%H%M%S')}-{token_hex(2)}")
