"""Learning curves, of one run or of several."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from surefoot.core import plotting
from surefoot.runs import log_keys
from surefoot.runs.log_keys import Line

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

Log = list[Line]
Groups = Mapping[str, Sequence[Log]]  # The logs of one config's seeds, by a label.
PANELS = {  # Titles, by key.
    log_keys.RETURN: "Evaluation return",
    "eval/avg_episode_length": "Evaluation episode length",
    log_keys.FAULTS: "Training faults so far",
    log_keys.SPEED: "Training steps a second",
}


def draw(logs: dict[str, Log], path: Path) -> None:
    """Plots the logs, which are keyed by the runs' names."""
    draw_groups({name: [log] for name, log in logs.items()}, PANELS, path)


def draw_groups(groups: Groups, panels: Mapping[str, str], path: Path) -> None:
    """Draws one panel for each key, with the mean and the range of each group."""
    columns = 2 if len(panels) == 4 else min(len(panels), 4)
    rows = -(-len(panels) // columns)
    width, height = (4.5, 2.5) if columns < 4 else (3.3, 2.1)
    figure = plotting.new_figure(max(width * columns, 7), height * rows + 0.7 + 0.2 * len(groups))
    entries: dict[str, Line2D] = {}
    all_logs = [log for logs in groups.values() for log in logs]
    for place, (key, title) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, sharex=next(iter(figure.axes), None))
        for number, (label, logs) in enumerate(groups.items()):
            label += f": mean and range of {len(logs)} seeds" if len(logs) > 1 else ""
            entries[label] = _band(axes, logs, key, f"C{number % 10}")
        if key == log_keys.FAULTS:
            _add_sources(axes, groups)
        axes.set_title(plotting.printable(title), fontsize="medium", parse_math=False)
        axes.grid(alpha=0.3)
        axes.ticklabel_format(axis="x", scilimits=(0, 4))
        if key in PANELS and key != log_keys.RETURN:
            top = max([1, *(1.08 * _points(log, key)[1].max(initial=0) for log in all_logs)])
            axes.set_ylim(-0.03 * top, top)
    plotting.legend(figure, [(x, label) for label, x in entries.items()], "outside upper center")
    figure.supxlabel("Env steps", fontsize="medium")
    plotting.save_figure(figure, path)


def _add_sources(axes: "Axes", groups: Groups) -> None:
    sources: list[tuple[Line2D, str]] = []
    for number, (name, logs) in enumerate(groups.items()):
        styles = itertools.cycle(("--", ":", "-."))
        for keys in _alike(logs, (*log_keys.FAULT_SOURCES, log_keys.OVERFLOWS)):
            color = f"C{number % 10}" if len(groups) > 1 else f"C{1 + len(sources) % 9}"
            steps, values = _shared([_points(log, keys[0]) for log in logs])
            (line,) = axes.plot(steps, values.mean(axis=0), color=color, linestyle=next(styles))
            label = textwrap.fill(", ".join(key.rpartition("/")[2] for key in keys), 36)
            sources.append((line, f"{name}: {label}" if len(groups) > 1 else label))
    plotting.legend(axes, sources)


def _alike(logs: Sequence[Log], keys: tuple[str, ...]) -> list[list[str]]:
    """Groups the counters that rose together, as one NaN makes several do."""
    groups: dict[tuple[float, ...], list[str]] = {}
    for key in keys:
        groups.setdefault(tuple(line.get(key, 0) for log in logs for line in log), []).append(key)
    return [group for counts, group in groups.items() if any(counts)]


def _band(axes: "Axes", logs: Sequence[Log], key: str, color: str) -> "Line2D":
    """Where only some of the seeds have got to, each of those is a thin line."""
    seeds = [points for log in logs if (points := _points(log, key)).size]
    if not seeds:
        return axes.plot([], [], color=color, marker=".")[0]
    steps, values = _shared(seeds)
    if len(seeds) > 1:
        axes.fill_between(steps, values.min(0), values.max(0), color=color, alpha=0.25, linewidth=0)
        for x, y in seeds:
            later = np.append(steps[-1:], x[x > steps.max(initial=-1)])
            axes.plot(later, np.interp(later, x, y), color=color, linewidth=0.6)
    return axes.plot(steps, values.mean(0), color=color, marker="." if len(steps) < 40 else "")[0]


def _shared(seeds: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The steps that all the seeds span, and each one's values there."""
    steps = np.unique(np.concatenate([x for x, _ in seeds]))
    steps = steps[np.all([(x[0] <= steps) & (steps <= x[-1]) for x, _ in seeds], axis=0)]
    return steps, np.array([np.interp(steps, x, y) for x, y in seeds])


def _points(log: Log, key: str) -> np.ndarray:
    """A row of steps, and a row of values. A counter is left out of the log while it is zero."""
    is_counted = key in log_keys.COUNTERS
    found = {
        line["step"]: line.get(key, 0)
        for line in log
        if key in line or (is_counted and not _is_of_episodes(line))
    }
    points = np.array(sorted(found.items()), float).reshape(-1, 2)
    return points[np.isfinite(points).all(axis=1)].T


def _is_of_episodes(line: Line) -> bool:
    return len(line) > 1 and all(key.startswith("episode/") for key in line if key != "step")
