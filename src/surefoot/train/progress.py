"""What a run shows while it trains."""

import sys
import time
from typing import Any, Self

import jax.monitoring
from tqdm import tqdm

from surefoot.train import checkpoints, ledger


class CompileClock:
    """Measures the time that JAX spends tracing and compiling, so that speeds can leave it out."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []

    def __enter__(self) -> Self:
        jax.monitoring.register_event_time_span_listener(self._on_span)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._on_span)

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self._spans)

    def _on_span(self, event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            while self._spans and self._spans[-1][0] >= start_time:  # Traces nest.
                self._spans.pop()
            self._spans.append((start_time, end_time))


class Progress:
    """A bar on a terminal; otherwise a plain line for each evaluation, and one a minute."""

    def __init__(self, first_step: int, total_steps: int) -> None:
        self._total = total_steps
        self._return: float | None = None
        self._last_line = time.monotonic()
        self._bar = None
        if sys.stdout.isatty():
            self._bar = tqdm(
                total=total_steps,
                initial=first_step,
                file=sys.stdout,
                unit_scale=True,
                dynamic_ncols=True,
                postfix="compiling",
                bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}",
            )

    def show(self, line: dict[str, Any]) -> None:
        self._return = line.get(checkpoints.RETURN, self._return)
        parts = [] if self._return is None else [f"return {self._return:.1f}"]
        parts.append(f"faults {line[ledger.FAULTS]}")
        for name, label in ((ledger.OVERFLOWS, "overflows"), (ledger.DROPPED, "dropped gradients")):
            parts += [f"{label} {line[name]}"] if line.get(name) else []
        if "training/sps" in line:
            parts.append(f"{line['training/sps']:,.0f} steps/s")
        parts.append(f"compile {line['training/compile_time']:.0f} s")
        if self._bar is not None:
            self._bar.n = min(line["step"], self._total)
            self._bar.set_postfix_str(", ".join(parts))
        elif checkpoints.RETURN in line or time.monotonic() - self._last_line > 60:
            self._last_line = time.monotonic()
            print(f"step {line['step']:,}/{self._total:,}: {', '.join(parts)}", flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
