"""Learning curves of one run or of several: the mean and range over seeds, of any logged metric."""

import fnmatch
import io
import itertools
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from surefoot.config import sources
from surefoot.core import storage
from surefoot.core.env import without
from surefoot.core.errors import SurefootError, optional, suggest
from surefoot.core.nested import Settings
from surefoot.runs import logs, run_folder
from surefoot.runs.logs import Line

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

Log = list[Line]
Groups = Mapping[str, Sequence[Log]]  # The logs of one config's seeds, by a label.
PANELS = {  # Titles, by key.
    logs.RETURN: "Evaluation return",
    "eval/avg_episode_length": "Evaluation episode length",
    logs.FAULTS: "Training faults so far",
    logs.SPEED: "Training steps a second",
}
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
        terms = [key for key in _without_stds(logged, logged) if key.startswith(_REWARD_TERMS)]
        terms = terms[: MAX_PANELS - len(PANELS)]
        panels = PANELS | {key: key.removeprefix("eval/episode_") for key in terms}
    draw_groups(groups, panels, path)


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
        if (key := prefix + name) in logged or key in logs.COUNTERS:
            return [key]
        if found := fnmatch.filter(logged, key):
            return _without_stds(found, logged) or found
    short = {key.removeprefix(prefix) for key in logged for prefix in _PREFIXES}
    raise SurefootError(
        f"No run has logged {name!r}. {suggest(name, sorted(short))} The names are in "
        f"{run_folder.METRICS}."
    )


def _without_stds(keys: Iterable[str], logged: list[str]) -> list[str]:
    return [key for key in keys if not (key.endswith("_std") and key[:-4] in logged)]


def draw_groups(groups: Groups, panels: Mapping[str, str], path: Path) -> None:
    """Draws one panel for each key, with the mean and the range of each group."""
    columns = 2 if len(panels) == 4 else min(len(panels), 4)
    rows = -(-len(panels) // columns)
    width, height = (4.5, 2.5) if columns < 4 else (3.3, 2.1)
    size = (max(width * columns, 7), height * rows + 0.7 + 0.2 * len(groups))
    # Unlike pyplot, this needs no display and touches no global state.
    figure = optional("matplotlib.figure", "plot").Figure(size, layout="constrained")
    entries: dict[str, Line2D] = {}
    all_logs = [log for seeds in groups.values() for log in seeds]
    for place, (key, title) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, sharex=next(iter(figure.axes), None))
        for number, (label, seeds) in enumerate(groups.items()):
            label += f": mean and range of {len(seeds)} seeds" if len(seeds) > 1 else ""
            entries[label] = _band(axes, seeds, key, f"C{number % 10}")
        if key == logs.FAULTS:
            _add_sources(axes, groups)
        axes.set_title(_printable(title), fontsize="medium", parse_math=False)
        axes.grid(alpha=0.3)
        axes.ticklabel_format(axis="x", scilimits=(0, 4))
        if key in PANELS and key != logs.RETURN:
            top = max([1, *(1.08 * _points(log, key)[1].max(initial=0) for log in all_logs)])
            axes.set_ylim(-0.03 * top, top)
    _legend(figure, [(x, label) for label, x in entries.items()], "outside upper center")
    figure.supxlabel("Env steps", fontsize="medium")
    _save_figure(figure, path)


def _add_sources(axes: "Axes", groups: Groups) -> None:
    entries: list[tuple[Line2D, str]] = []
    for number, (name, seeds) in enumerate(groups.items()):
        styles = itertools.cycle(("--", ":", "-."))
        for keys in _alike(seeds, (*logs.FAULT_SOURCES, logs.OVERFLOWS)):
            color = f"C{number % 10}" if len(groups) > 1 else f"C{1 + len(entries) % 9}"
            steps, values = _shared([_points(log, keys[0]) for log in seeds])
            (line,) = axes.plot(steps, values.mean(axis=0), color=color, linestyle=next(styles))
            label = textwrap.fill(", ".join(key.rpartition("/")[2] for key in keys), 36)
            entries.append((line, f"{name}: {label}" if len(groups) > 1 else label))
    _legend(axes, entries)


def _alike(seeds: Sequence[Log], keys: tuple[str, ...]) -> list[list[str]]:
    """Groups the counters that rose together, as one NaN makes several do."""
    groups: dict[tuple[float, ...], list[str]] = {}
    for key in keys:
        groups.setdefault(tuple(line.get(key, 0) for log in seeds for line in log), []).append(key)
    return [group for counts, group in groups.items() if any(counts)]


def _band(axes: "Axes", seeds: Sequence[Log], key: str, color: str) -> "Line2D":
    """Where only some of the seeds have got to, each of those is a thin line."""
    runs = [points for log in seeds if (points := _points(log, key)).size]
    if not runs:
        return axes.plot([], [], color=color, marker=".")[0]
    steps, values = _shared(runs)
    if len(runs) > 1:
        axes.fill_between(steps, values.min(0), values.max(0), color=color, alpha=0.25, linewidth=0)
        for x, y in runs:
            later = np.append(steps[-1:], x[x > steps.max(initial=-1)])
            axes.plot(later, np.interp(later, x, y), color=color, linewidth=0.6)
    return axes.plot(steps, values.mean(0), color=color, marker="." if len(steps) < 40 else "")[0]


def _shared(runs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The steps that all the seeds span, and each one's values there."""
    steps = np.unique(np.concatenate([x for x, _ in runs]))
    steps = steps[np.all([(x[0] <= steps) & (steps <= x[-1]) for x, _ in runs], axis=0)]
    return steps, np.array([np.interp(steps, x, y) for x, y in runs])


def _points(log: Log, key: str) -> np.ndarray:
    """A row of steps, and a row of values. A counter is left out of the log while it is zero."""
    is_counted = key in logs.COUNTERS
    found = {
        line["step"]: line.get(key, 0)
        for line in log
        if key in line or (is_counted and not _is_of_episodes(line))
    }
    points = np.array(sorted(found.items()), float).reshape(-1, 2)
    return points[np.isfinite(points).all(axis=1)].T


def _is_of_episodes(line: Line) -> bool:
    return len(line) > 1 and all(key.startswith("episode/") for key in line if key != "step")


def _save_figure(figure: "Figure", path: Path) -> None:
    kind = path.suffix[1:].lower() or "png"
    if path.is_dir():
        raise SurefootError(f"{path} is a folder. Name a file, such as {path / 'curves.png'}.")
    if kind not in figure.canvas.get_supported_filetypes():
        raise SurefootError(
            f"{path} ends in {path.suffix}, which is no picture format. Add .png, .pdf or .svg."
        )
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=100)
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_atomically(path, image.getvalue())


def _legend(
    owner: "Axes | Figure",
    entries: Sequence[tuple["Line2D", str]],
    place: Literal["best", "outside upper center"] = "best",
) -> None:
    """Shows users' names as they are: `$` starts no formula, and a leading `_` hides nothing."""
    if not entries:
        return
    lines = [line for line, _ in entries]
    shown = owner.legend(lines, ["x"] * len(entries), fontsize="small", loc=place)
    for text, (_, label) in zip(shown.get_texts(), entries, strict=True):
        text.set(text=_printable(label), parse_math=False)


def _printable(text: str) -> str:
    """A folder's name need not be Unicode, and the fonts take nothing else."""
    return text.encode(errors="replace").decode()
