"""Keeps Python's garbage collector from slowing down imports and tracing."""

import contextlib
import gc
from collections.abc import Iterator

_THRESHOLDS = (20_000, 20, 100)


@contextlib.contextmanager
def rare_full_collections() -> Iterator[None]:
    """Importing and tracing make millions of lasting objects, which each collection walks again."""
    before = gc.get_threshold()
    gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
