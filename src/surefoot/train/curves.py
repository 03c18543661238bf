"""Learning curves, of one run or of several."""

import itertools
import textwrap
from pathlib import Path
from typing import Any

from surefoot import plotting
from surefoot.train import checkpoints, ledger

Log = list[dict[str, Any]]
_PANELS = {
    "Evaluation return": checkpoints.RETURN,
    "Evaluation episode length": "eval/avg_episode_length",
    "Training faults so far": ledger.FAULTS,
    "Training steps a second": "training/sps",
}


def draw(logs: dict[str, Log], path: Path) -> None:
    """Plots the logs, which are keyed by the runs' names."""
    figure = plotting.new_figure(9, 5.5)
    panels = dict(zip(_PANELS.values(), figure.subplots(2, 2, sharex=True).flat, strict=True))
    runs: list[tuple[Any, str]] = []
    sources: list[tuple[Any, str]] = []
    for number, (name, log) in enumerate(logs.items()):
        color = f"C{number % 10}"
        lines = [_plot(axes, log, key, color=color, marker=".") for key, axes in panels.items()]
        runs.append((lines[0], name))
        styles = itertools.cycle(("--", ":", "-."))
        for keys in _alike(log, (*ledger.SOURCES, ledger.OVERFLOWS)):
            shade = color if len(logs) > 1 else f"C{1 + len(sources) % 9}"
            line = _plot(panels[ledger.FAULTS], log, keys[0], color=shade, linestyle=next(styles))
            label = textwrap.fill(", ".join(key.rpartition("/")[2] for key in keys), 36)
            sources.append((line, f"{name}: {label}" if len(logs) > 1 else label))

    plotting.legend(panels[checkpoints.RETURN], runs)
    plotting.legend(panels[ledger.FAULTS], sources)
    for title, key in _PANELS.items():
        axes = panels[key]
        axes.set_title(title)
        axes.grid(alpha=0.3)
        if key != checkpoints.RETURN:
            top = max(1, 1.08 * axes.dataLim.ymax)
            axes.set_ylim(-0.03 * top, top)
    figure.supxlabel("Env steps", fontsize="medium")
    plotting.save_figure(figure, path)


def _alike(log: Log, keys: tuple[str, ...]) -> list[list[str]]:
    """Groups the counters that rose together, as one NaN makes several do."""
    groups: dict[tuple[int, ...], list[str]] = {}
    for key in keys:
        groups.setdefault(tuple(line.get(key, 0) for line in log), []).append(key)
    return [group for counts, group in groups.items() if any(counts)]


def _plot(axes: Any, log: Log, key: str, **style: Any) -> Any:
    missing = 0 if key in ledger.COUNTERS else None  # A counter is left out while it is zero.
    points = [(line["step"], line.get(key, missing)) for line in log]
    points = [point for point in points if point[1] is not None]
    return axes.plot([x for x, _ in points], [y for _, y in points], **style)[0]
