"""Warns when all envs fault at once, where no listener would be told."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.errors import SurefootWarning
from surefoot.faults.detection import Fault
from surefoot.upstream import callback_cache

_MANY = 8  # Fewer envs may all fault by chance, but not twice in a row.


class Alarm:
    """Its callback is pure. With an effect, every call of a step would leave JAX's fast path."""

    def __init__(self) -> None:
        self._has_rung = False
        callback_cache.repair()

    def carried_by(self, flags: jax.Array, fault: jax.Array, before: jax.Array) -> jax.Array:
        """Returns `flags` as they are. The warning is given only if they are used.

        Args:
            flags: any booleans.
            fault: each env's mask in this step.
            before: the same for the step before.
        """
        is_due = fault.all() & (before.all() | (len(fault) >= _MANY))
        no = jnp.zeros_like(is_due)

        def ring() -> jax.Array:
            return no | jax.pure_callback(self._ring, no, is_due, fault, vmap_method="sequential")

        return flags | jax.lax.cond(is_due, ring, lambda: no)

    def _ring(self, is_due: np.ndarray, fault: np.ndarray) -> np.bool_:
        if np.asarray(is_due) and not self._has_rung:
            self._has_rung = True
            sources = ", ".join(Fault.names(np.bitwise_or.reduce(np.asarray(fault))))
            warnings.warn(
                f"Every one of {len(fault)} envs had a fault in the same step ({sources}). While "
                "that goes on, nothing is learned. `surefoot check` finds the cause.",
                SurefootWarning,
                stacklevel=1,
            )
        return np.False_
