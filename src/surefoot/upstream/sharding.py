"""Under `shard_map`, a value's type says along which mesh axes it varies."""

from typing import TypeVar

import jax
from jax.typing import ArrayLike

T = TypeVar("T")


def varying_like(tree: T, reference: ArrayLike) -> T:
    """Marks constants as varying, as `reference` does, so that a loop can carry them."""
    axes = _varying_axes(reference)
    if not axes:
        return tree

    def mark(leaf: jax.Array) -> jax.Array:
        missing = tuple(axes - _varying_axes(leaf))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree)


def _varying_axes(value: ArrayLike) -> frozenset[str]:
    return jax.typeof(value).manual_axis_type.varying
