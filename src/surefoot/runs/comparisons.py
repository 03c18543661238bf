"""Plots runs beside each other: the mean and range over seeds, of any logged metric."""

import fnmatch
from collections.abc import Iterable, Sequence
from pathlib import Path

from surefoot.config import sources
from surefoot.core.env import without
from surefoot.core.errors import SurefootError, suggest
from surefoot.core.nested import Settings
from surefoot.runs import curves, log_keys, logs, run_folder
from surefoot.runs.curves import Log

MAX_PANELS = 64
_PREFIXES = ("", "eval/episode_", "eval/", "training/", "episode/", "eval/episode_reward/")
_REWARD_TERMS = ("eval/episode_reward/", "eval/episode_reward_")


def plot(folders: Sequence[Path], metrics: Sequence[str], path: Path) -> None:
    """Without `metrics`, draws the panels of a run's own curves and the reward terms."""
    groups = {label: list(map(_read, runs)) for label, runs in _grouped(folders).items()}
    lines = (line for group in groups.values() for log in group for line in log)
    logged = sorted({key for line in lines for key in line} - {"step"})
    panels = {key: key for name in metrics for key in _matches(name, logged)}
    if len(panels) > MAX_PANELS:
        raise SurefootError(f"That is {len(panels)} metrics, and the limit is {MAX_PANELS}.")
    if not metrics:
        terms = [key for key in _without_spreads(logged, logged) if key.startswith(_REWARD_TERMS)]
        terms = terms[: MAX_PANELS - len(curves.PANELS)]
        panels = curves.PANELS | {key: key.removeprefix("eval/episode_") for key in terms}
    curves.draw_groups(groups, panels, path)


def _grouped(folders: Sequence[Path]) -> dict[str, list[Path]]:
    """By label. A group is runs whose configs differ only in the seed."""
    alike: dict[str | Path, list[Path]] = {}
    for folder in dict.fromkeys(folders):
        key = folder if run_folder.seeds_in(folder) else _all_but_seed(folder)
        alike.setdefault(key, []).append(folder)
    groups: dict[str, list[Path]] = {}
    for key, runs in alike.items():
        if isinstance(key, Path):
            seeds = [run_folder.of_seed(key, seed) for seed in run_folder.seeds_in(key)]
            begun = [run for run in seeds if run_folder.read_metrics(run)] or [key]
            configs = {_all_but_seed(run) for run in begun if (run / run_folder.CONFIG).exists()}
            groups |= _grouped(begun) if len(configs) > 1 else {str(key): begun}
        elif len({repr(_config(run).get("seed")) for run in runs}) == len(runs) > 1:
            groups[f"{runs[0]} to {runs[-1].name}"] = runs
        else:
            groups |= {str(run): [run] for run in runs}
    return groups


def _read(run: Path) -> Log:
    """Both logs. For `episode/*`, the finer one takes the place of the other."""
    if not (evaluations := run_folder.read_metrics(run)):
        raise SurefootError(f"{run} has no {run_folder.METRICS}. Name a run's folder.")
    episodes = logs.read(run / run_folder.EPISODES)
    finer = {key for line in episodes for key in line} - {"step"}
    return [without(line, finer) for line in evaluations] + episodes


def _config(folder: Path) -> Settings:
    try:
        return sources.read_json(folder / run_folder.CONFIG)
    except (OSError, SurefootError):  # Its log can still be drawn, by itself.
        return {"folder": str(folder)}


def _all_but_seed(folder: Path) -> str:
    return repr(sorted(without(_config(folder), ["seed"]).items()))


def _matches(name: str, logged: list[str]) -> list[str]:
    """A name may leave out a prefix such as `eval/episode_`."""
    for prefix in _PREFIXES:
        if (key := prefix + name) in logged or key in log_keys.COUNTERS:
            return [key]
        if found := fnmatch.filter(logged, key):
            return _without_spreads(found, logged) or found
    short = {key.removeprefix(prefix) for key in logged for prefix in _PREFIXES}
    raise SurefootError(
        f"No run has logged {name!r}. {suggest(name, sorted(short))} The names are in "
        f"{run_folder.METRICS}."
    )


def _without_spreads(keys: Iterable[str], logged: list[str]) -> list[str]:
    return [key for key in keys if not (key.endswith("_std") and key[:-4] in logged)]
