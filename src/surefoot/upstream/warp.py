"""MJX-Warp's private fields, and the repair that lets every model trace on it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx

from surefoot.core.trees import PyTree
from surefoot.upstream.patching import private

# Warp reports these in its overflow mask too, though nothing was dropped.
_NOT_OVERFLOWS = ("ITERATIONS", "LS_ITERATIONS", "BADQACC")


def is_warp_data(value: object) -> bool:
    return isinstance(value, mjx.Data) and value.impl == mjx.Impl.WARP


def unshared(data: mjx.Data) -> dict[str, PyTree]:
    """The per-world fields of Warp's `Data`, in plain dicts, which `vmap` lets hold None."""
    own = {f.name: getattr(data._impl, f.name) for f in data._impl.fields()}
    fields = {f.name: getattr(data, f.name) for f in data.fields()}
    shared = private("mujoco.mjx.warp.types:DATA_NON_VMAP", "resets on Warp")
    return fields | {"_impl": {name: own[name] for name in own if name not in shared}}


def reshared(fields: dict[str, PyTree], data: mjx.Data) -> mjx.Data:
    """Undoes `unshared`, with the shared fields of `data`."""
    return data.replace(**fields | {"_impl": data._impl.replace(**fields["_impl"])})


def overflow_flags() -> Any:
    """Warp's `OverflowType`, the meaning of the bits in `info["overflow"]`."""
    return private("mujoco.mjx.warp:mjwp_types", "overflows on Warp").OverflowType


def dropping_bits() -> int:
    flags = overflow_flags()
    return int(flags.ALL) & ~sum(int(flags[name]) for name in _NOT_OVERFLOWS)


def with_warnings(model: mjx.Model, bits: int) -> mjx.Model:
    """Limits Warp's printed warnings, which come once per world and step, to `bits`."""
    return model.tree_replace({"opt._impl.warn_overflow": bits})


def deterministic(model: mjx.Model) -> mjx.Model:
    """Fixes the order of contacts, of constraints and of atomic sums."""
    kinds = private(
        "mujoco.mjx.third_party.mujoco_warp:DeterminismType", "xla.deterministic on Warp"
    )
    return model.tree_replace({"opt._impl.deterministic": int(kinds.ALL)})


def without_graphs(model: mjx.Model) -> mjx.Model:
    """MJX chooses CUDA graphs wherever there is a GPU, also for a model that runs on the CPU."""
    return model.tree_replace({"opt._impl.graph_mode": type(model.opt._impl.graph_mode).JAX})


def overflow_of(data: mjx.Data) -> jax.Array:
    return data._impl.overflow & dropping_bits()


def without_overflow(data: mjx.Data) -> mjx.Data:
    """Clears the mask, which Warp only ever adds to."""
    return data.tree_replace({"_impl.overflow": jnp.zeros_like(data._impl.overflow)})


def demand_of(data: mjx.Data) -> dict[str, jax.Array]:
    """What the last physics step asked of the buffers, whether or not it fitted."""
    impl = data._impl
    return {"pairs": impl.ncollision.max(), "contacts": impl.nacon.max(), "rows": impl.nefc}


def capacity_of(data: mjx.Data) -> dict[str, int]:
    return {"naconmax": int(data._impl.naconmax), "njmax": int(data._impl.njmax)}


def repair_large_scalars() -> None:
    """Lets models trace whose sensor-type bitmask does not fit in an int32.

    Warp hands its static scalars to JAX as operands too. It reads their values from its own copy,
    so it does not matter that JAX narrows an `np.int64`. The repair lasts for the process, because
    `vmap` traces these calls again after the env has returned.
    """
    ffi_callable = private("warp._src.jax.ffi:FfiCallable", "envs on Warp")
    original = ffi_callable.__call__
    if hasattr(original, "__wrapped__"):
        return

    @functools.wraps(original)
    def call(self: object, *args: object, **kwargs: object) -> object:
        widened = (np.int64(x) if type(x) is int and abs(x) >= 2**31 else x for x in args)
        return original(self, *widened, **kwargs)

    ffi_callable.__call__ = call


def hide_kernel_log() -> None:
    """Drops Warp's greeting and its line for each kernel that it loads."""
    import warp

    warp.config.log_level = warp.LOG_ERROR
