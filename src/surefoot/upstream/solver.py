"""The insides of MJX's constraint solver, and the places to hook derivatives into MJX."""

from collections.abc import Callable
from typing import Any

import jax
from mujoco import mjx
from mujoco.mjx._src import math, solver

from surefoot.upstream.patching import TracePatch


def derivative_hooks(
    solve: Callable[..., Any], quat_integrate: Callable[..., Any], quat_sub: Callable[..., Any]
) -> TracePatch:
    """MJX looks these three up on their modules each time that it traces a step."""
    return TracePatch(
        (solver, "solve", solve),
        (math, "quat_integrate", quat_integrate),
        (math, "quat_sub", quat_sub),
    )


def solution_of(data: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The fields that the solver writes."""
    return data.qacc, data.qfrc_constraint, data._impl.efc_force


def with_solution(data: Any, solution: tuple[jax.Array, ...]) -> Any:
    names = ("qacc", "qfrc_constraint", "_impl.efc_force")
    return data.tree_replace(dict(zip(names, solution, strict=True)))


def forces_at(model: Any, data: Any, qacc: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns `M qacc - qfrc_smooth`, `qfrc_constraint` and `efc_force` at an acceleration."""
    context = solver.Context.create(model, data.replace(qacc=qacc), grad=False)
    return context.Ma - data.qfrc_smooth, context.qfrc_constraint, context.efc_force


def has_capstan_friction(model: mjx.Model) -> bool:
    return bool(getattr(model._impl, "ncap", 0))


quat_mul = math.quat_mul
quat_inv = math.quat_inv
