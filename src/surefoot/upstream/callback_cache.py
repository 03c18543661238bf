"""Lets the persistent compilation cache hold programs that call the host.

JAX 0.10, the last for Python 3.11, skips them, and that is every training step with a fault count.
Its jaxlib can already attach callbacks to a loaded program, as later releases of JAX make it do.
"""

import functools
import inspect
import threading
from typing import Any

from surefoot.upstream.private import find, private

_READ = "jax._src.compilation_cache:get_executable_and_time"
_PURPOSE = "its compilation cache, which xla.cache=false turns off"


def is_needed() -> bool:
    read = find(_READ)
    return read is not None and "host_callbacks" not in inspect.signature(read).parameters


@functools.cache
def repair() -> None:
    """Lasts for the process."""
    if not is_needed():
        return
    read = private(_READ, _PURPOSE)
    write = private("jax._src.compiler:_cache_write", _PURPOSE)
    compile_or_load = private("jax._src.compiler:compile_or_get_cached", _PURPOSE)
    compiling = threading.local()

    def noting_callbacks(*args: Any, **kwargs: Any) -> object:
        arguments = inspect.signature(compile_or_load).bind(*args, **kwargs).arguments
        compiling.callbacks = list(arguments["host_callbacks"])
        try:
            return compile_or_load(*args, **kwargs)
        finally:
            compiling.callbacks = []

    def write_anyway(*args: object) -> None:
        *others, _callbacks = args
        write(*others, ())

    def read_with_callbacks(key: str, options: object, backend: object, devices: object) -> object:
        callbacks = getattr(compiling, "callbacks", [])
        return read(key, options, _Attaching(backend, callbacks) if callbacks else backend, devices)

    vars(inspect.getmodule(read)).update(get_executable_and_time=read_with_callbacks)
    vars(inspect.getmodule(write)).update(
        compile_or_get_cached=noting_callbacks, _cache_write=write_anyway
    )


class _Attaching:
    def __init__(self, backend: Any, callbacks: list[object]) -> None:
        self._backend, self._callbacks = backend, callbacks

    def __getattr__(self, name: str) -> object:
        return getattr(self._backend, name)

    def deserialize_executable(self, *args: object) -> object:
        return self._backend.deserialize_executable(*args, self._callbacks)
