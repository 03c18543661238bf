"""Says what JAX is at, whenever tracing or compiling one program takes long."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

import jax.monitoring
from tqdm import tqdm

SECONDS = 30.0
_STAGES = {
    "/jax/core/compile/jaxpr_trace_duration": "tracing",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lowering",
    "/jax/core/compile/backend_compile_duration": "compiling",
}


@contextlib.contextmanager
def beating() -> Iterator[None]:
    begun: dict[tuple[str, float], str] = {}  # The function's name, by stage and time.
    ended = threading.Event()

    def on_start(event: str, value: float, **facts: str | int) -> None:
        if event in _STAGES:
            begun[event, value] = str(facts.get("fun_name", "<lambda>")).replace(
                "<lambda>", "a program"
            )

    def on_end(event: str, start_time: float, end_time: float, **facts: str | int) -> None:
        begun.pop((event, start_time), None)

    def beat() -> None:
        while not ended.wait(SECONDS):
            for (event, start), name in list(begun.copy().items())[:1]:  # They nest.
                if (seconds := time.time() - start) > SECONDS / 2:
                    line = f"{_STAGES[event]} {name}, {tqdm.format_interval(seconds)} so far"
                    tqdm.write(f"surefoot: {line}", sys.stderr)

    jax.monitoring.register_scalar_listener(on_start)
    jax.monitoring.register_event_time_span_listener(on_end)
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        jax.monitoring.unregister_scalar_listener(on_start)
        jax.monitoring.unregister_event_time_span_listener(on_end)
