"""Pytrees: the names and the dtypes of their leaves."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

PyTree: TypeAlias = Any  # JAX has no static type for one.
T = TypeVar("T")


def path_name(path: jax.tree_util.KeyPath, separator: str = "/") -> str:
    return jax.tree_util.keystr(path, simple=True, separator=separator)


def named_leaves(tree: PyTree, separator: str = "/") -> dict[str, jax.Array]:
    """Under the names that records, checkpoints and randomized models use, in the tree's order.

    Where paths read alike, as "a/b" and "a" then "b" do, all but the last get a `~` or several.
    """
    leaves = [(path_name(path, separator), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]
    plain = {name for name, _ in leaves}
    named: dict[str, jax.Array] = {}
    for own, leaf in reversed(leaves):
        name = own
        while name in named or (name != own and name in plain):
            name += "~"
        named[name] = leaf
    return dict(reversed(named.items()))


def map_named(fn: Callable[[str, jax.Array], ArrayLike | None], tree: T) -> T:
    """Maps `fn(name, leaf)` over a tree, with the names of `named_leaves`."""
    return jax.tree.unflatten(
        jax.tree.structure(tree), [fn(*x) for x in named_leaves(tree).items()]
    )


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_float(leaf: ArrayLike) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating)


def cast_floats(tree: T, dtype: DTypeLike) -> T:
    return jax.tree.map(lambda x: jnp.asarray(x, dtype) if is_float(x) else x, tree)


def is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def storable(leaf: jax.Array) -> jax.Array:
    """Turns a typed random key into its bits, which NumPy can hold."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def from_storable(value: ArrayLike, like: jax.Array) -> jax.Array:
    if is_key(like):
        return jax.random.wrap_key_data(jnp.asarray(value), impl=jax.random.key_impl(like))
    if isinstance(value, np.ndarray) and value.dtype.type is np.void:
        value = value.view(like.dtype)  # NumPy's files keep only the bytes of a bfloat16.
    return jnp.asarray(value, like.dtype)


def batched_in_front(values: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    """The operands of a batching rule, each led by the batch's axis. Shared ones are copied."""
    pairs = list(zip(values, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    ]


def float_leaves(tree: PyTree) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_float(leaf)]
