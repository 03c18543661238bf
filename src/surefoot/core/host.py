"""Calls from compiled code to Python that cost nothing until they are due."""

from collections.abc import Callable

import jax
import numpy as np

from surefoot.core.trees import PyTree


def call_when(
    due: jax.Array,
    callback: Callable[[PyTree], None],
    operands: PyTree,
    prepare: Callable[[PyTree], PyTree] = lambda operands: operands,
) -> None:
    """Hands `prepare(operands)` to `callback` as NumPy arrays, only if the scalar `due` holds."""

    def on_host(payload: PyTree) -> None:
        callback(jax.tree.map(np.asarray, payload))

    # A plain `vmap` would turn the condition into "always".
    @jax.custom_batching.sequential_vmap
    def call(due: jax.Array, operands: PyTree) -> None:
        jax.lax.cond(due, lambda: jax.debug.callback(on_host, prepare(operands)), lambda: None)

    call(due, jax.lax.stop_gradient(operands))
