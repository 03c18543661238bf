"""Restores `jax.device_put_replicated`, which Brax's trainers call and JAX 0.10 removed."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def is_missing() -> bool:
    return getattr(jax, "device_put_replicated", _replicate) is _replicate


def repair() -> None:
    """Lasts for the process: Brax calls the function after `wrap` has returned."""
    if is_missing():
        vars(jax)["device_put_replicated"] = _replicate


def _replicate(tree: Any, devices: Sequence[Any]) -> Any:
    # The axis has the name of Brax's pmap axis; under any other, the epoch compiles twice.
    mesh = jax.sharding.Mesh(np.array(devices), ("i",))
    sharding = jax.NamedSharding(mesh, jax.P("i"))

    def stack(leaf: Any) -> jax.Array:
        leaf = np.asarray(leaf)
        return jax.device_put(np.broadcast_to(leaf, (len(devices), *leaf.shape)), sharding)

    return jax.tree.map(stack, tree)
