"""Finds the fields of `mjx.Data` that an env's step reads, its physics included."""

import functools
import itertools
import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from mujoco import mjx

from surefoot.core.env import State, physics_of, with_physics
from surefoot.core.trees import PyTree, map_named, named_leaves
from surefoot.upstream import liveness, stepping, warp, warp_inputs

Fields = frozenset[str]  # Leaves of `Data`, under the names that `named_leaves` gives them.


def is_public(name: str) -> bool:
    """Whether users may count on it. On JAX, `data.contact` is a private field's public name."""
    return not name.startswith("_impl/") or name.startswith("_impl/contact/")


def fields_read(step: Callable[[State], State], state: State) -> Fields:
    """The fields of one env's `state` that decide anything public, in this step or a later one."""
    names = list(named_leaves(physics_of(state)))

    def split_step(fields: list[jax.Array]) -> tuple[list[jax.Array], State]:
        data = jax.tree.unflatten(jax.tree.structure(physics_of(state)), fields)
        new = step(with_physics(state, data))
        return jax.tree.leaves(physics_of(new)), with_physics(new, None)

    with (
        stepping.around("step", _like_physics),
        stepping.around("forward", _like_physics),
        warnings.catch_warnings(action="ignore"),  # The real step gives them.
    ):
        program = jax.make_jaxpr(split_step)(jax.tree.leaves(physics_of(state)))
    others = [True] * (len(program.out_avals) - len(names))
    wanted = list(map(is_public, names))
    while True:
        read = liveness.live_inputs(program, wanted + others)
        more = [a or b for a, b in zip(wanted, read, strict=True)]
        if more == wanted:
            return frozenset(itertools.compress(names, read))
        wanted = more


class _Flow(NamedTuple):
    """How one call of the physics uses `Data`. It may leave the other fields as they were."""

    inputs: Fields
    rewritten: Fields


def _like_physics(physics: stepping.PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
    """Computes nothing of use, but its results depend on `d` at least as the real ones do."""
    leaves = named_leaves(d)
    if not warp.is_warp_data(d):
        arrays, structure = jax.tree.flatten((m, d))
        types = tuple(jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype) for x in arrays)
        flow = _traced_flow(physics, structure, types)
    elif warp_inputs.is_understood(m):
        flow = _Flow(frozenset(filter(warp_inputs.is_input, leaves)), warp_inputs.REWRITTEN)
    else:
        return physics(m, d)
    # A model that the env makes from its data passes that on too.
    inputs = [jnp.zeros(()), *(leaves[name] for name in flow.inputs)]
    inputs += [x for x in jax.tree.leaves(m) if isinstance(x, jax.core.Tracer)]
    tie = jax.lax.optimization_barrier(inputs)[0]

    def result(name: str, leaf: jax.Array) -> jax.Array:
        left = jnp.zeros_like(leaf) if name in flow.rewritten else leaf
        return jax.lax.optimization_barrier((left, tie))[0]

    return map_named(result, d)


@functools.lru_cache(maxsize=8)  # A run asks for training and for evaluation, each twice.
def _traced_flow(
    physics: stepping.PhysicsFn, structure: Hashable, types: tuple[jax.ShapeDtypeStruct, ...]
) -> _Flow:
    m, d = jax.tree.unflatten(cast(PyTree, structure), types)
    program = jax.make_jaxpr(lambda d, m: physics(m, d))(d, m).jaxpr
    names = list(named_leaves(d))
    is_new = [new is not old for new, old in zip(program.outvars, program.invars, strict=False)]
    is_read = liveness.live_inputs(program, is_new)
    return _Flow(*(frozenset(itertools.compress(names, marks)) for marks in (is_read, is_new)))
