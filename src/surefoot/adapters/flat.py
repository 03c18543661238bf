"""A state in the form that is cheapest to pass to a compiled function, and to get back."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from surefoot.core.env import State


class _Layout(NamedTuple):
    structure: jax.tree_util.PyTreeDef
    empties: tuple[jax.ShapeDtypeStruct | None, ...]  # For each leaf; None if it has elements.


# `jit` compares layouts at every call, which is free if they are the same object.
_shared_layout = functools.lru_cache(_Layout)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """MJX's dataclasses flatten in Python, and many of their arrays are empty. Both cost a call."""

    arrays: list[jax.Array]
    layout: _Layout = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, state: State) -> Self:
        leaves, structure = jax.tree.flatten(state)
        empties = tuple(None if x.size else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        return cls([x for x in leaves if x.size], _shared_layout(structure, empties))

    def whole(self) -> State:
        """Call it under `jit`, where making the empty arrays is free."""
        arrays = iter(self.arrays)
        leaves = [next(arrays) if x is None else jnp.zeros_like(x) for x in self.layout.empties]
        return jax.tree.unflatten(self.layout.structure, leaves)
