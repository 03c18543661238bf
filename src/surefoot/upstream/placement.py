"""Keeps MJX's models and data on this process's devices.

MJX puts them on `jax.devices()[0]`, which in a run of several processes only the first can reach.
"""

import functools
import inspect
from typing import Any

import jax

from surefoot.upstream.private import private


def repair() -> None:
    if jax.process_count() == 1:
        return
    resolve = private("mujoco.mjx._src.io:_resolve_impl_and_device", "runs of several processes")
    if hasattr(resolve, "__wrapped__"):
        return

    @functools.wraps(resolve)
    def resolve_locally(*args: Any, **kwargs: Any) -> tuple[object, object]:
        impl, device = resolve(*args, **kwargs)
        if device.process_index != jax.process_index():
            device = jax.local_devices(backend=device.platform)[0]
        return impl, device

    vars(inspect.getmodule(resolve)).update(_resolve_impl_and_device=resolve_locally)
