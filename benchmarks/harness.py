"""What the benchmarks share: compiling, interleaved timing and tables."""

import platform
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from surefoot.core import storage
from surefoot.physics.c_worlds import thread_count

PAGE = Path(__file__).resolve().parent.parent / "docs/benchmarks.md"
_COMPILERS = ThreadPoolExecutor(4)


class Program:
    """A function that is traced at once. Unless its `compile_seconds` count, it is compiled in the
    background, while the next is traced.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *args: Any,
        donate: bool = False,
        options: dict[str, Any] | None = None,
        is_timed: bool = False,
    ) -> None:
        start = time.perf_counter()
        if not hasattr(fn, "lower"):
            fn = jax.jit(fn, donate_argnums=(0,) if donate else ())
        lowered = fn.lower(*args)
        self._tracing = time.perf_counter() - start
        self.out_types = lowered.out_info
        self._compiled = _COMPILERS.submit(seconds_of, lowered.compile, options)
        if is_timed:
            self.wait()

    def wait(self) -> Any:
        return self._compiled.result()[1]

    def run(self, *args: Any) -> Any:
        return self.wait()(*args)

    @property
    def compile_seconds(self) -> float:
        return self._tracing + self.xla_seconds

    @property
    def xla_seconds(self) -> float:
        return self._compiled.result()[0]

    @property
    def peak_bytes(self) -> int:
        """XLA's plan: arguments, results and temporaries, with donated buffers counted once."""
        use = self.wait().memory_analysis()
        peak = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
        return peak - use.alias_size_in_bytes


def seconds_of(fn: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(fn(*args))
    return time.perf_counter() - start, result


def interleaved(
    samplers: dict[str, Callable[[], float]],
    rounds: int,
    wait_for_turn: Callable[[], object] = lambda: None,
) -> dict[str, np.ndarray]:
    """Samples each in turn, in a new order every round, after one round to warm up."""
    for sample in samplers.values():
        sample()
    wait_for_turn()
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    order = np.random.default_rng(0)
    for _ in range(rounds):
        for name in order.permutation(list(samplers)):
            samples[name].append(samplers[name]())
    return {name: np.array(values) for name, values in samples.items()}


def spread(values: np.ndarray) -> str:
    """The median, and the quartiles."""
    low, median, high = np.percentile(values, [25, 50, 75])
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: list[list[Any]]

    def markdown(self) -> str:
        rows = [self.header, ["---"] * len(self.header), *self.rows]
        return "\n".join([f"{self.title}\n", *(f"| {' | '.join(map(str, x))} |" for x in rows)])


def joined(tables: Iterable[Table]) -> list[Table]:
    """Makes one table of those with the same title."""
    by_title: dict[str, Table] = {}
    for table in tables:
        by_title.setdefault(table.title, table._replace(rows=[])).rows.extend(table.rows)
    return list(by_title.values())


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n{Table(title, header, list(map(list, rows))).markdown()}", flush=True)


def publish(name: str, text: str, page: Path | None = None) -> None:
    """Rewrites what a page, by default the benchmarks', has between the marks of this name."""
    page = page or PAGE
    begin, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text().partition(begin)
    if end not in rest:
        raise SystemExit(f"{page} has no {begin} and {end}, between which these tables go.")
    page.write_text(f"{before}{begin}\n{text}\n{end}{rest.partition(end)[2]}")


def machine() -> str:
    device = jax.devices()[0].device_kind
    if device == "cpu":
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
        device = f"{names[0] if names else platform.processor()}, {thread_count()} cores"
    shown = ("python", "jax", "mujoco", "warp-lang", "brax", "playground")
    return f"{device}; " + ", ".join(f"{name} {storage.versions()[name]}" for name in shown)


def print_machine() -> None:
    print(machine())
