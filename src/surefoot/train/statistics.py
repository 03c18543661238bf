"""Turns what each epoch reports into the lines of a run's logs."""

import collections
from collections.abc import Mapping

from surefoot.runs import log_keys
from surefoot.runs.checkpoints import Header
from surefoot.runs.log_keys import Line

Sums = dict[str, list[float]]  # A sum and its weight, by name.


class TrainingStatistics:
    """Means since each log's last line, and totals since the run began, before any resume.

    Attributes:
        since_evaluation: what a checkpoint between evaluations must carry for the next line.
    """

    def __init__(self, resumed: Header | None) -> None:
        self.since_evaluation: Sums = dict(resumed.since_evaluation) if resumed else {}
        self._since_logged: Sums = {}
        self._earlier = collections.Counter(resumed.totals if resumed else {})
        self._walltime = 0.0

    def add_epoch(self, metrics: Mapping[str, float], steps: int, seconds: float) -> None:
        self._walltime += seconds
        _add(self.since_evaluation, {f"training/{k}": v for k, v in metrics.items()}, weight=1)
        _add(self.since_evaluation, {log_keys.SPEED: steps}, weight=seconds)

    def add_episodes(self, count: int, sums: Mapping[str, float]) -> None:
        for window in (self.since_evaluation, self._since_logged) if count else ():
            _add(window, {f"episode/{name}": x for name, x in sums.items()}, weight=count)

    def totals(self, counts: Mapping[str, int], compile_time: float) -> dict[str, float]:
        own = {**counts, log_keys.WALLTIME: self._walltime, log_keys.COMPILE_TIME: compile_time}
        return {name: value + self._earlier[name] for name, value in own.items()}

    def line(self, step: int, totals: Mapping[str, float]) -> Line:
        """The training side of a line of `metrics.jsonl`."""
        always = (log_keys.FAULTS, log_keys.WALLTIME, log_keys.COMPILE_TIME)
        shown = {name: value for name, value in totals.items() if value or name in always}
        return {"step": step} | _means(self.since_evaluation) | shown

    def take_episodes_line(self, step: int) -> Line | None:
        """A line of `episodes.jsonl`, or None if no episode has ended since the last."""
        means, self._since_logged = _means(self._since_logged), {}
        return {"step": step} | means if means else None


def _add(window: Sums, sums: Mapping[str, float], weight: float) -> None:
    for name, value in sums.items():
        total, total_weight = window.get(name, (0, 0))
        window[name] = [total + value, total_weight + weight]


def _means(window: Sums) -> Line:
    means = {name: total / weight for name, (total, weight) in window.items()}
    if log_keys.TRAINING_RETURN in window:
        means[log_keys.EPISODES] = window[log_keys.TRAINING_RETURN][1]
    return means
