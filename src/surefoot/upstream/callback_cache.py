"""Lets the persistent compilation cache hold programs that call the host.

JAX 0.10, the last for Python 3.11, skips them, and that is every training step with a fault count.
Its jaxlib can already attach callbacks to a loaded program, as later releases of JAX make it do.
"""

import inspect
import threading
from typing import Any

from jax._src import compilation_cache, compiler

_read, _write = compilation_cache.get_executable_and_time, compiler._cache_write
_compile = compiler.compile_or_get_cached
_compiling = threading.local()


def is_needed() -> bool:
    return "host_callbacks" not in inspect.signature(_read).parameters


def repair() -> None:
    if is_needed():
        vars(compiler).update(compile_or_get_cached=_noting_callbacks, _cache_write=_write_anyway)
        vars(compilation_cache).update(get_executable_and_time=_read_with_callbacks)


def _noting_callbacks(*args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(_compile).bind(*args, **kwargs).arguments
    _compiling.callbacks = list(arguments["host_callbacks"])
    try:
        return _compile(*args, **kwargs)
    finally:
        _compiling.callbacks = []


def _write_anyway(*args: Any) -> None:
    *others, _callbacks = args
    _write(*others, ())  # type: ignore[call-arg]


def _read_with_callbacks(key: str, options: Any, backend: Any, devices: Any) -> Any:
    callbacks = getattr(_compiling, "callbacks", [])
    return _read(key, options, _Attaching(backend, callbacks) if callbacks else backend, devices)


class _Attaching:
    def __init__(self, backend: Any, callbacks: list[Any]) -> None:
        self._backend, self._callbacks = backend, callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def deserialize_executable(self, *args: Any) -> Any:
        return self._backend.deserialize_executable(*args, self._callbacks)
