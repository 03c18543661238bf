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
    """A bar on a terminal; otherwise a plain line for each evaluation, and one a minute."""

    def __init__(self, schedule: Schedule) -> None:
        self._total = schedule.budget.total_steps
        self._return: float | None = None
        self._last_line = time.monotonic()
        self._bar = None
        if sys.stdout.isatty():
            self._bar = tqdm(
                total=self._total,
                initial=schedule.first_step,
                file=sys.stdout,
                unit_scale=True,
                dynamic_ncols=True,
                postfix="compiling",
                bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}",
            )

    def show(self, line: Line) -> None:
        is_evaluation = log_keys.RETURN in line
        self._return = line.get(log_keys.RETURN, self._return)
        parts = [] if self._return is None else [f"return {self._return:.1f}"]
        if log_keys.TRAINING_RETURN in line and not is_evaluation:
            parts.append(f"training return {line[log_keys.TRAINING_RETURN]:.1f}")
        parts.append(f"faults {line[log_keys.FAULTS]}")
        parts += [f"{label} {line[name]}" for name, label in _RARE_COUNTS.items() if line.get(name)]
        if log_keys.SPEED in line:
            parts.append(f"{line[log_keys.SPEED]:,.0f} steps/s")
        parts.append(f"compile {line[log_keys.COMPILE_TIME]:.0f} s")
        if self._bar is not None:
            self._bar.n = min(line["step"], self._total)
            self._bar.set_postfix_str(", ".join(parts))
        elif is_evaluation or time.monotonic() - self._last_line > 60:
            self._last_line = time.monotonic()
            print(f"step {line['step']:,}/{self._total:,}: {', '.join(parts)}", flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
