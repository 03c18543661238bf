"""Selects and gathers worlds in pytrees that may hold Warp's `Data`.

Warp keeps one contact buffer for all worlds. Those leaves have no batch axis, so a plain
`jax.tree.map` over them is wrong.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree
from surefoot.upstream import warp

T = TypeVar("T")


def select(done: ArrayLike, if_done: T, otherwise: T) -> T:
    """Takes `if_done` in the worlds where `done` is non-zero, and `otherwise` in the rest.

    Args:
        done: a scalar (also under `vmap`), or an array shaped like the leading axes of the leaves.
        if_done: an `mjx.Data`, or any pytree, such as a `State`.
        otherwise: a pytree of the same structure. Warp's shared contact buffer comes from here. It
            is stale for the selected worlds until their next step, which does not read it.
    """
    done = jnp.asarray(done) != 0

    def pick(new: PyTree, old: PyTree) -> PyTree:
        if new is old:
            return old
        shape = jnp.shape(old.time if warp.is_warp_data(old) else old)
        if shape[: done.ndim] != done.shape:
            raise SurefootError(
                f"select got `done` of shape {done.shape} and a leaf of shape {shape}. Pass a "
                "scalar, or one flag for each world."
            )
        if not warp.is_warp_data(old):
            return jnp.where(done.reshape(done.shape + (1,) * (len(shape) - done.ndim)), new, old)
        where = type(old).where  # It takes a scalar only.
        for _ in range(done.ndim):
            where = jax.vmap(where)
        return where(old, done, new)

    return jax.tree.map(pick, if_done, otherwise, is_leaf=warp.is_warp_data)


def per_world(tree: T) -> T:
    """Leaves out the leaves that all worlds share, and empty ones."""

    def strip(node: PyTree) -> PyTree:
        if warp.is_warp_data(node):
            node = warp.unshared(node)
        return jax.tree.map(lambda x: x if jnp.size(x) else None, node)

    return jax.tree.map(strip, tree, is_leaf=warp.is_warp_data)


def filled_from(stripped: T, whole: T) -> T:
    """Undoes `per_world`, with the missing leaves taken from `whole`."""

    def fill(node: PyTree, part: PyTree) -> PyTree:
        if warp.is_warp_data(node):
            return warp.reshared(filled_from(part, warp.unshared(node)), node)
        return node if part is None else part

    return jax.tree.map(fill, whole, stripped, is_leaf=warp.is_warp_data)


def restricted(tree: T, like: PyTree) -> T:
    """Leaves out of a `per_world` tree the leaves that `like` lacks."""
    return jax.tree.map(
        lambda other, own: None if other is None else own, like, tree, is_leaf=lambda x: x is None
    )


def rows(tree: T, index: jax.Array) -> T:
    """Gathers worlds from a `per_world` tree."""
    return jax.tree.map(lambda x: x.at[index].get(mode="clip", wrap_negative_indices=False), tree)
