"""Names for the leaves of a pytree, as records, checkpoints and randomized models use them."""

from typing import Any

import jax


def path_name(path: jax.tree_util.KeyPath, separator: str = "/") -> str:
    return jax.tree_util.keystr(path, simple=True, separator=separator)


def named_leaves(tree: Any, separator: str = "/") -> dict[str, Any]:
    return {path_name(path, separator): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
