"""Restores `jax.device_put_replicated`, which Brax's trainers call and JAX 0.10 removed."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from surefoot.core.trees import PyTree
from surefoot.upstream.xla import Device


def is_missing() -> bool:
    return getattr(jax, "device_put_replicated", _replicate) is _replicate


def repair() -> None:
    """Lasts for the process: Brax calls the function after `wrap` has returned."""
    if is_missing():
        vars(jax)["device_put_replicated"] = _replicate


def pmap_sharding(devices: Sequence[Device]) -> jax.NamedSharding:
    """That of the results of Brax's `pmap`. An input with any other makes it compile twice."""
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("i",)), jax.P("i"))


def _replicate(tree: PyTree, devices: Sequence[Device]) -> PyTree:
    sharding = pmap_sharding(devices)

    def stack(leaf: ArrayLike) -> jax.Array:
        array = np.asarray(leaf)
        return jax.device_put(np.broadcast_to(array, (len(devices), *array.shape)), sharding)

    return jax.tree.map(stack, tree)
