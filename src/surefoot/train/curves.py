"""Learning curves, of one run or of several."""

import itertools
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
    runs, sources = [], []
    for number, (name, log) in enumerate(logs.items()):
        color = f"C{number % 10}"
        lines = [_plot(axes, log, key, color=color, marker=".") for key, axes in panels.items()]
        runs.append((lines[0], name))
        styles = itertools.cycle(("--", ":", "-."))
        for key in (*ledger.SOURCES, ledger.OVERFLOWS):
            if any(line.get(key) for line in log):
                shade = color if len(logs) > 1 else f"C{1 + len(sources) % 9}"
                line = _plot(panels[ledger.FAULTS], log, key, color=shade, linestyle=next(styles))
                source = key.rpartition("/")[2]
                sources.append((line, f"{name}: {source}" if len(logs) > 1 else source))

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


def _plot(axes: Any, log: Log, key: str, **style: Any) -> Any:
    missing = 0 if key in ledger.COUNTERS else None  # A counter is left out while it is zero.
    points = [(line["step"], line.get(key, missing)) for line in log]
    points = [point for point in points if point[1] is not None]
    return axes.plot([x for x, _ in points], [y for _, y in points], **style)[0]
