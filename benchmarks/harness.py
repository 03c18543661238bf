"""What the benchmarks share: compiling, interleaved timing and tables."""

import itertools
import os
import platform
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from surefoot.core import storage

_COMPILERS = ThreadPoolExecutor(4)


class Program:
    """A function that is traced at once, and compiled in the background where cores are spare."""

    def __init__(self, fn: Callable[..., Any], *args: Any, donate: bool = False) -> None:
        start = time.perf_counter()
        lowered = jax.jit(fn, donate_argnums=(0,) if donate else ()).lower(*args)
        self._tracing = time.perf_counter() - start
        self.out_types = lowered.out_info
        self._compiled = _COMPILERS.submit(seconds_of, lowered.compile)
        if cores() <= 2:
            self.wait()

    def wait(self) -> Any:
        return self._compiled.result()[1]

    def run(self, *args: Any) -> Any:
        return self.wait()(*args)

    @property
    def compile_seconds(self) -> float:
        return self._tracing + self._compiled.result()[0]

    @property
    def peak_bytes(self) -> int:
        """XLA's plan: arguments, results and temporaries, with donated buffers counted once."""
        use = self.wait().memory_analysis()
        peak = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
        return peak - use.alias_size_in_bytes


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def seconds_of(fn: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(fn(*args))
    return time.perf_counter() - start, result


def interleaved(samplers: dict[str, Callable[[], float]], rounds: int) -> dict[str, np.ndarray]:
    """Samples each in turn, in a new order every round, after one round to warm up."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    order = np.random.default_rng(0)
    for _ in range(rounds + 1):
        for name in order.permutation(list(samplers)):
            samples[name].append(samplers[name]())
    return {name: np.array(values[1:]) for name, values in samples.items()}


def spread(values: np.ndarray) -> str:
    """The median, and the quartiles."""
    low, median, high = np.percentile(values, [25, 50, 75])
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n{title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def print_machine() -> None:
    device = jax.devices()[0].device_kind
    if device == "cpu":
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
        device = f"{names[0] if names else platform.processor()}, {cores()} cores"
    shown = ("python", "jax", "mujoco", "warp-lang", "brax", "playground")
    print(f"{device}; " + ", ".join(f"{name} {storage.versions()[name]}" for name in shown))
