"""Reaches the matmuls that `jax.default_matmul_precision` does not."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from surefoot.upstream.patching import TracePatch


def _unpinned_dot(dot: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("precision") == jax.lax.Precision.HIGH:
        del kwargs["precision"]
    return dot(*args, **kwargs)


# MJX's convex collisions pin `HIGH`, which is TF32 on a GPU.
unpinned_dots = TracePatch((jnp, "dot", _unpinned_dot))
