"""Calls from compiled code to Python that cost nothing until they are due."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def call_when(
    due: jax.Array,
    callback: Callable[[Any], None],
    operands: Any,
    prepare: Callable[[Any], Any] = lambda operands: operands,
) -> None:
    """Hands `prepare(operands)` to `callback` as NumPy arrays, only if the scalar `due` holds."""

    def on_host(payload: Any) -> None:
        callback(jax.tree.map(np.asarray, payload))

    # A plain `vmap` would turn the condition into "always".
    @jax.custom_batching.sequential_vmap
    def call(due: jax.Array, operands: Any) -> None:
        jax.lax.cond(due, lambda: jax.debug.callback(on_host, prepare(operands)), lambda: None)

    call(due, jax.lax.stop_gradient(operands))
