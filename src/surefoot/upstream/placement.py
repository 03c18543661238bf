"""Keeps MJX's models and data on this process's devices.

MJX puts them on `jax.devices()[0]`, which in a run of several processes only the first can reach.
"""

from typing import Any

import jax
from mujoco.mjx._src import io

_resolve = io._resolve_impl_and_device


def repair() -> None:
    if jax.process_count() > 1:
        vars(io).update(_resolve_impl_and_device=_resolve_locally)


def _resolve_locally(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
    impl, device = _resolve(*args, **kwargs)
    if device.process_index != jax.process_index():
        device = jax.local_devices(backend=device.platform)[0]
    return impl, device
