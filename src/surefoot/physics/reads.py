"""Finds the fields of `mjx.Data` that an env's step reads, its physics included."""

import functools
import warnings
from collections.abc import Callable

import jax
from mujoco import mjx

from surefoot.core.env import State
from surefoot.core.state import physics_of, with_physics
from surefoot.core.trees import named_leaves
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
        stepping.around("step", _to_analyze),
        stepping.around("forward", _to_analyze),
        warnings.catch_warnings(action="ignore"),  # The real step gives them.
    ):
        program = jax.make_jaxpr(split_step)(jax.tree.leaves(physics_of(state)))
    others = [True] * (len(program.out_avals) - len(names))
    wanted = list(map(is_public, names))
    while True:
        read = liveness.live_inputs(program, wanted + others)
        more = [a or b for a, b in zip(wanted, read, strict=True)]
        if more == wanted:
            return frozenset(name for name, is_read in zip(names, read, strict=True) if is_read)
        wanted = more


def _to_analyze(physics: stepping.PhysicsFn, model: mjx.Model, data: mjx.Data) -> mjx.Data:
    if not warp.is_warp_data(data):
        return _traced_once(physics, model, data)
    return (
        warp_inputs.like_physics(data) if warp_inputs.is_understood(model) else physics(model, data)
    )


@functools.partial(jax.jit, static_argnums=0)
def _traced_once(physics: stepping.PhysicsFn, model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """A run asks about its physics several times, for training and for evaluation."""
    return physics(model, data)
