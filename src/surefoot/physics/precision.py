"""Precision policies for physics."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from mujoco import mjx

from surefoot.core.errors import SurefootError, require_choice
from surefoot.core.trees import PyTree, cast_floats
from surefoot.upstream import stepping, xla
from surefoot.upstream.patching import TracePatch

PrecisionPolicy = Literal["default", "float32", "float64"]
POLICIES: tuple[PrecisionPolicy, ...] = get_args(PrecisionPolicy)


def require_possible(policy: str, impl: str | None) -> None:
    require_choice("precision", policy, POLICIES)
    if policy == "float64" and impl == "warp":
        raise SurefootError(
            "float64 physics is impossible on Warp, whose kernels are float32 only. "
            'Use impl="jax", or precision="float32".'
        )


def require_ready(policy: str, model: PyTree) -> None:
    """Refuses a policy that this model or process cannot honour."""
    is_mjx = isinstance(model, mjx.Model)
    require_possible(policy, model.impl.value if is_mjx else None)
    if policy != "float64":
        return
    if not xla.jax_option("enable_x64") or (is_mjx and model.body_mass.dtype != jnp.float64):
        raise SurefootError(
            "float64 physics needs JAX's x64 mode before the env is built. Call "
            '`jax.config.update("jax_enable_x64", True)` first, then build the env.'
        )


@contextlib.contextmanager
def matmul_precision(policy: str) -> Iterator[None]:
    """Applies a policy to the matmuls traced in the block, and to their derivatives."""
    if policy == "default":
        yield
        return
    with jax.default_matmul_precision("highest"), unpinned_dots():
        yield


@contextlib.contextmanager
def float64_data() -> Iterator[None]:
    """An env puts its own float32 arrays in its data, and MJX's loops refuse the mix."""
    with stepping.around("step", _on_float64_data), stepping.around("forward", _on_float64_data):
        yield


def _on_float64_data(physics: stepping.PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
    return physics(m, cast_floats(d, jnp.float64))


def _unpinned_dot(dot: Callable[..., jax.Array], *args: Any, **kwargs: Any) -> jax.Array:
    if kwargs.get("precision") == jax.lax.Precision.HIGH:
        del kwargs["precision"]
    return dot(*args, **kwargs)


# MJX's convex collisions pin `HIGH`, which is TF32 on a GPU.
unpinned_dots = TracePatch((jnp, "dot", _unpinned_dot))


def _tf32_dot(bind: Callable[..., jax.Array], *operands: jax.Array, **params: Any) -> jax.Array:
    if params["precision"] != (jax.lax.Precision.HIGHEST,) * 2:
        operands = tuple(
            jax.lax.reduce_precision(x, 8, 10) if jax.typeof(x).dtype == jnp.float32 else x
            for x in operands
        )
    return bind(*operands, **params)


# Rounds the inputs of every float32 matmul that a GPU would be free to run in TF32.
emulated_tf32 = TracePatch((jax.lax.dot_general_p, "bind", _tf32_dot))
