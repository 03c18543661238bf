"""Learning curves, of one run or of several."""

import itertools
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot.core import plotting
from surefoot.runs import log_keys
from surefoot.runs.log_keys import Line

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

Log = list[Line]
_PANELS = {
    "Evaluation return": log_keys.RETURN,
    "Evaluation episode length": "eval/avg_episode_length",
    "Training faults so far": log_keys.FAULTS,
    "Training steps a second": log_keys.SPEED,
}


def draw(logs: dict[str, Log], path: Path) -> None:
    """Plots the logs, which are keyed by the runs' names."""
    figure = plotting.new_figure(9, 5.5)
    panels = dict(zip(_PANELS.values(), figure.subplots(2, 2, sharex=True).flat, strict=True))
    runs: list[tuple[Line2D, str]] = []
    sources: list[tuple[Line2D, str]] = []
    for number, (name, log) in enumerate(logs.items()):
        color = f"C{number % 10}"
        lines = [_plot(axes, log, key, color=color, marker=".") for key, axes in panels.items()]
        runs.append((lines[0], name))
        styles = itertools.cycle(("--", ":", "-."))
        for keys in _alike(log, (*log_keys.FAULT_SOURCES, log_keys.OVERFLOWS)):
            shade = color if len(logs) > 1 else f"C{1 + len(sources) % 9}"
            line = _plot(panels[log_keys.FAULTS], log, keys[0], color=shade, linestyle=next(styles))
            label = textwrap.fill(", ".join(key.rpartition("/")[2] for key in keys), 36)
            sources.append((line, f"{name}: {label}" if len(logs) > 1 else label))

    plotting.legend(panels[log_keys.RETURN], runs)
    plotting.legend(panels[log_keys.FAULTS], sources)
    for title, key in _PANELS.items():
        axes = panels[key]
        axes.set_title(title)
        axes.grid(alpha=0.3)
        if key != log_keys.RETURN:
            top = max(1, 1.08 * axes.dataLim.ymax)
            axes.set_ylim(-0.03 * top, top)
    figure.supxlabel("Env steps", fontsize="medium")
    plotting.save_figure(figure, path)


def _alike(log: Log, keys: tuple[str, ...]) -> list[list[str]]:
    """Groups the counters that rose together, as one NaN makes several do."""
    groups: dict[tuple[float, ...], list[str]] = {}
    for key in keys:
        groups.setdefault(tuple(line.get(key, 0) for line in log), []).append(key)
    return [group for counts, group in groups.items() if any(counts)]


def _plot(axes: "Axes", log: Log, key: str, **style: Any) -> "Line2D":
    missing = 0 if key in log_keys.COUNTERS else None  # A counter is left out while it is zero.
    points = [(line["step"], y) for line in log if (y := line.get(key, missing)) is not None]
    return axes.plot([x for x, _ in points], [y for _, y in points], **style)[0]
