"""What MJX settles about a model's fields when it puts the model on a device."""

import dataclasses
import typing
from collections.abc import Collection

import jax
import numpy as np
from mujoco import mjx

from surefoot.core.trees import PyTree
from surefoot.upstream.private import private

_FLUID = ("opt.density", "opt.viscosity", "opt.wind")


def is_static(node: PyTree, name: str) -> bool:
    """Whether a field is compiled in. MJX goes by its annotation, and Flax by its metadata."""
    (field,) = (x for x in dataclasses.fields(node) if x.name == name)
    if "pytree_node" in field.metadata:
        return not field.metadata["pytree_node"]
    is_mjxs = any(name in vars(x).get("__annotations__", ()) for x in _mjx_classes(node))
    return is_mjxs and jax.Array not in (field.type, *typing.get_args(field.type))


def is_shared_on_warp(name: str) -> bool:
    """Whether Warp has one value of the field for all worlds, or never reads it."""
    per_world = private("mujoco.mjx.warp.types:_BATCH_DIM", "randomization on Warp")["Model"]
    return not per_world.get(name.replace("_impl.", "").replace(".", "__"))


def rows_in_force(model: mjx.Model, name: str) -> np.ndarray:
    """False where MJX has left a force out of its program, because the field was 0."""
    on_warp = model.impl == mjx.Impl.WARP
    if name in _FLUID:
        return np.asarray(model._impl.has_fluid if on_warp else model.opt._impl.has_fluid_params)
    if name == "body_gravcomp":
        return np.asarray(model.flg_gravcomp)
    if name in ("dof_frictionloss", "tendon_frictionloss") and not on_warp:
        return getattr(model._impl, name.replace("_", "_has"))
    return np.asarray(True)


def with_forces(model: mjx.Model, names: Collection[str]) -> mjx.Model:
    """A model for JAX in which `rows_in_force` is true throughout, for these fields."""
    switches: dict[str, PyTree] = {}
    for name in names:
        if name in _FLUID:
            switches["opt._impl.has_fluid_params"] = True
        elif name == "body_gravcomp":
            switches["flg_gravcomp"] = True
        else:
            switches[f"_impl.{name.replace('_', '_has')}"] = np.ones(
                getattr(model, name).shape, bool
            )
    return model.tree_replace(switches)


def with_reach_on_terrain(model: mjx.Model, rbound: np.ndarray) -> mjx.Model:
    """MJX-JAX looks at a patch of a height field whose size it fixes by each geom's bound."""
    if model.impl != mjx.Impl.JAX or not model.nhfield:
        return model
    largest = np.maximum(model._impl.geom_rbound_hfield, rbound)
    return model.tree_replace({"_impl.geom_rbound_hfield": largest})


def _mjx_classes(node: PyTree) -> list[type]:
    return [cls for cls in type(node).__mro__ if cls.__module__.startswith("mujoco.mjx")]
