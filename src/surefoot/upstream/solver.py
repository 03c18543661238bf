"""The insides of MJX's constraint solver, and the places to hook derivatives into MJX."""

from collections.abc import Callable

import jax
from mujoco import mjx

from surefoot.upstream.patching import TracePatch
from surefoot.upstream.private import private

_SOLVER, _MATH = "mujoco.mjx._src.solver", "mujoco.mjx._src.math"
_PURPOSE = "gradients"


def derivative_hooks(
    solve: Callable[..., mjx.Data],
    quat_integrate: Callable[..., jax.Array],
    quat_sub: Callable[..., jax.Array],
) -> TracePatch:
    """MJX looks these three up on their modules each time that it traces a step."""
    return TracePatch(
        (_SOLVER, "solve", solve),
        (_MATH, "quat_integrate", quat_integrate),
        (_MATH, "quat_sub", quat_sub),
        needed_for=_PURPOSE,
    )


def solution_of(data: mjx.Data) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The fields that the solver writes."""
    return data.qacc, data.qfrc_constraint, data._impl.efc_force


def with_solution(data: mjx.Data, solution: tuple[jax.Array, ...]) -> mjx.Data:
    names = ("qacc", "qfrc_constraint", "_impl.efc_force")
    return data.tree_replace(dict(zip(names, solution, strict=True)))


def forces_at(
    model: mjx.Model, data: mjx.Data, qacc: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns `M qacc - qfrc_smooth`, `qfrc_constraint` and `efc_force` at an acceleration."""
    create = private(f"{_SOLVER}:Context", _PURPOSE).create
    context = create(model, data.replace(qacc=qacc), grad=False)
    return context.Ma - data.qfrc_smooth, context.qfrc_constraint, context.efc_force


def has_capstan_friction(model: mjx.Model) -> bool:
    return bool(getattr(model._impl, "ncap", 0))


def quat_mul(a: jax.Array, b: jax.Array) -> jax.Array:
    return private(f"{_MATH}:quat_mul", _PURPOSE)(a, b)


def quat_inv(quat: jax.Array) -> jax.Array:
    return private(f"{_MATH}:quat_inv", _PURPOSE)(quat)
