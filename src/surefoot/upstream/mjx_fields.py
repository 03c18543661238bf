"""The fields of MJX's `Model` and `Data`: which are state, which are compiled in, which private."""

import copy
import dataclasses
import typing
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.core.trees import PyTree
from surefoot.upstream.patching import private
from surefoot.upstream.warp import is_warp_data

PUBLIC_FIELDS = tuple(x.name for x in dataclasses.fields(mjx.Data) if x.name != "_impl")
# MuJoCo's `mjSTATE_INTEGRATION`: all that a step depends on.
STATE_FIELDS = (
    *("time", "qpos", "qvel", "act", "history", "plastic", "plugin_state", "qacc_warmstart"),
    *("ctrl", "qfrc_applied", "xfrc_applied", "eq_active", "mocap_pos", "mocap_quat", "userdata"),
)
# Not 0, or code that loops over contacts or constraints would skip them unnoticed.
_COUNTS = dict.fromkeys(("ne", "nf", "nl", "nefc", "ncon"), 1)


def is_state_or_sensor(name: str) -> bool:
    return name in STATE_FIELDS or name == "sensordata"


def model_container(compiled: mujoco.MjModel, empty: mjx.Model) -> mjx.Model:
    """Holds a model that `mjx.put_model` refuses. `empty` is what that makes of an empty one."""

    def filled(node: mjx.Model, source: object, *but_for: str) -> mjx.Model:
        names = [x.name for x in dataclasses.fields(node) if x.name not in ("_impl", *but_for)]
        return node.replace(**{name: copy.copy(getattr(source, name)) for name in names})

    opt = compiled.opt
    shell = filled(empty, compiled, "opt", "stat").replace(
        opt=filled(empty.opt, opt), stat=filled(empty.stat, compiled.stat)
    )
    shell = shell.tree_replace(
        {
            "cam_mat0": shell.cam_mat0.reshape(-1, 3, 3),
            "opt._impl.has_fluid_params": bool(opt.density or opt.viscosity or opt.wind.any()),
            "_impl.dof_hasfrictionloss": compiled.dof_frictionloss > 0,
            "_impl.tendon_hasfrictionloss": compiled.tendon_frictionloss > 0,
            "_impl.geom_rbound_hfield": compiled.geom_rbound.copy(),
        }
    )
    return jax.tree.map(lambda x: jnp.asarray(np.asarray(x)), shell)


def initial_data(compiled: mujoco.MjModel, private_fields: Collection[str]) -> mjx.Data:
    """In MuJoCo's initial state. Of the private fields, all but these are None."""
    initial = mujoco.MjData(compiled)

    def field(name: str) -> jax.Array:
        value = np.asarray(getattr(initial, name))
        shape = (len(value), 3, 3) if name.endswith("mat") else value.shape
        dtype = bool if name == "eq_active" else float
        return jnp.array(value, dtype) if name in STATE_FIELDS else jnp.zeros(shape, dtype)

    impl = _impl({name: field(name) for name in private_fields})
    return mjx.Data(**{name: field(name) for name in PUBLIC_FIELDS}, _impl=impl)


def stacked(worlds: Sequence[mujoco.MjData], batch: tuple[int, ...]) -> mjx.Data:
    """The public fields of C's `Data`, with these leading axes."""

    def field(name: str) -> np.ndarray:
        values = np.array([getattr(x, name) for x in worlds])
        shape = (values.shape[1], 3, 3) if name.endswith("mat") else values.shape[1:]
        return values.reshape(*batch, *shape)

    return mjx.Data(**{name: field(name) for name in PUBLIC_FIELDS}, _impl=_impl({}))


def stripped(d: mjx.Data, private_fields: Collection[str]) -> mjx.Data:
    return d.replace(_impl=_impl({name: getattr(d._impl, name) for name in private_fields}))


def _impl(fields: dict[str, jax.Array]) -> object:
    cls = private("mujoco.mjx._src.types:DataJAX", 'impl="c"')
    return cls(**dict.fromkeys(x.name for x in dataclasses.fields(cls)) | _COUNTS | fields)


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


def castable(model: PyTree) -> PyTree:
    """Where a rangefinder needs it, adds the colour of a material that no geom uses."""
    if not isinstance(model, mjx.Model) or model.impl != mjx.Impl.JAX or model.mat_rgba.size:
        return model
    if int(mujoco.mjtSensor.mjSENS_RANGEFINDER) not in model.sensor_type:
        return model
    return model.replace(
        mat_rgba=jnp.ones((*model.mat_rgba.shape[:-2], 1, 4), model.mat_rgba.dtype)
    )


def contacts(data: mjx.Data) -> dict[str, jax.Array]:
    """Each contact's distance and its two geoms. An unused row has a distance of 0."""
    impl = data._impl
    if not is_warp_data(data):
        return {"contact_dist": impl.contact.dist, "contact_geom": impl.contact.geom}
    distances = impl.contact__dist
    distances = jnp.where(jnp.arange(len(distances)) < impl.nacon.max(), distances, 0)
    return {"contact_dist": distances, "contact_geom": impl.contact__geom}
