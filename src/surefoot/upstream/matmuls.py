"""Reaches the matmuls that `jax.default_matmul_precision` does not."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from surefoot.upstream.patching import TracePatch


def _unpinned_dot(dot: Callable[..., jax.Array], *args: Any, **kwargs: Any) -> jax.Array:
    if kwargs.get("precision") == jax.lax.Precision.HIGH:
        del kwargs["precision"]
    return dot(*args, **kwargs)


# MJX's convex collisions pin `HIGH`, which is TF32 on a GPU.
unpinned_dots = TracePatch((jnp, "dot", _unpinned_dot))


def _tf32_dot(bind: Callable[..., jax.Array], *operands: jax.Array, **params: Any) -> jax.Array:
    if params["precision"] != (jax.lax.Precision.HIGHEST,) * 2:
        operands = tuple(
            jax.lax.reduce_precision(x, 8, 10) if jax.typeof(x).dtype == jnp.float32 else x
            for x in operands
        )
    return bind(*operands, **params)


# Rounds the inputs of every float32 matmul that a GPU would be free to run in TF32.
emulated_tf32 = TracePatch((jax.lax.dot_general_p, "bind", _tf32_dot))
