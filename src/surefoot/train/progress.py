"""What a run shows while it trains."""

import sys
import threading
import time
from typing import Self

import jax.monitoring
from tqdm import tqdm

from surefoot.runs import log_keys
from surefoot.runs.log_keys import Line
from surefoot.train.schedule import Schedule

_QUIET = 60  # The most seconds between lines, where there is no bar.
_RARE_COUNTS = {
    log_keys.RUNAWAYS: "runaways",
    log_keys.LEFT_OUT: "rows left out",
    log_keys.OVERFLOWS: "overflows",
    log_keys.REUSED_STARTS: "reused starts",
    log_keys.DROPPED: "dropped gradients",
}


class CompileClock:
    """Measures the time that JAX spends tracing and compiling, so that speeds can leave it out."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        jax.monitoring.register_event_time_span_listener(self._on_span)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._on_span)

    @property
    def seconds(self) -> float:
        with self._lock:
            return sum(end - start for start, end in self._spans)

    def _on_span(self, event: str, start_time: float, end_time: float, **kwargs: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            with self._lock:
                # Traces nest, and two threads' compiles overlap.
                while self._spans and self._spans[-1][1] >= start_time:
                    start, end = self._spans.pop()
                    start_time, end_time = min(start, start_time), max(end, end_time)
                self._spans.append((start_time, end_time))


class Progress:
    """A bar on a terminal; otherwise a plain line for each evaluation, and one a minute.

    A thread keeps the clock going, because a compile or an epoch can take minutes.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._total, self._step = schedule.budget.total_steps, schedule.first_step
        self._first_step, self._last_step = schedule.first_step, schedule.last_step
        self._scores: list[str] = []
        self._parts: list[str] = []
        self._began = self._last_line = time.monotonic()
        self._paced_from: tuple[float, int] | None = None
        self._ends: float | None = None
        self._bar = None
        if sys.stdout.isatty():
            self._bar = tqdm(
                total=self._total,
                initial=schedule.first_step,
                file=sys.stdout,
                unit_scale=True,
                dynamic_ncols=True,
                bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}",
            )
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._tick, daemon=True).start()

    def show(self, line: Line) -> None:
        if is_evaluation := log_keys.RETURN in line:
            self._scores = [f"return {line[log_keys.RETURN]:.1f}"]
            if log_keys.TRACKING_ERROR in line:
                self._scores.append(f"tracking error {line[log_keys.TRACKING_ERROR]:.2f}")
        parts = list(self._scores)
        if log_keys.TRAINING_RETURN in line and not is_evaluation:
            parts.append(f"training return {line[log_keys.TRAINING_RETURN]:.1f}")
        parts.append(f"faults {line[log_keys.FAULTS]}")
        parts += [f"{label} {line[name]}" for name, label in _RARE_COUNTS.items() if line.get(name)]
        if log_keys.SPEED in line:
            parts.append(f"{line[log_keys.SPEED]:,.0f} steps/s")
        parts.append(f"compile {line[log_keys.COMPILE_TIME]:.0f} s")
        with self._lock:
            self._step, self._parts = int(line["step"]), parts
            self._estimate(line.get(log_keys.SPEED))
        self._draw(is_evaluation)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            if self._bar is not None:
                self._bar.close()

    def _estimate(self, speed: float | None) -> None:
        """By the wall clock since the first epoch, which has the evaluations but no compile."""
        now = time.monotonic()
        if self._step == self._first_step:
            return
        since, first = self._paced_from = self._paced_from or (now, self._step)
        if self._step > first:
            speed = (self._step - first) / max(now - since, 1e-6)
        if speed:
            self._ends = now + max(self._last_step - self._step, 0) / speed

    def _tick(self) -> None:
        while not self._closed.wait(1):
            self._draw()

    def _draw(self, is_due: bool = False) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            now = time.monotonic()
            times = [f"{tqdm.format_interval(now - self._began)} so far"]
            if self._ends is None:
                times.insert(0, "compiling")
            else:
                times.append(f"{tqdm.format_interval(max(self._ends - now, 0))} left")
            text = ", ".join([*times, *self._parts])  # A narrow terminal cuts the end off.
            if self._bar is not None:
                self._bar.n = min(self._step, self._total)
                self._bar.set_postfix_str(text)
            elif is_due or now - self._last_line > (_QUIET if self._ends else _QUIET / 2):
                self._last_line = now
                print(f"step {self._step:,}/{self._total:,}: {text}", flush=True)
