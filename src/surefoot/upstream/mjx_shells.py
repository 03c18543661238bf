"""MJX's `Model` and `Data` as mere containers, for physics that MJX does not compute."""

import copy
import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.upstream.private import private

PUBLIC_FIELDS = tuple(x.name for x in dataclasses.fields(mjx.Data) if x.name != "_impl")
# MuJoCo's `mjSTATE_INTEGRATION`: all that a step depends on.
STATE_FIELDS = (
    *("time", "qpos", "qvel", "act", "history", "plastic", "plugin_state", "qacc_warmstart"),
    *("ctrl", "qfrc_applied", "xfrc_applied", "eq_active", "mocap_pos", "mocap_quat", "userdata"),
)
# Not 0, or code that loops over contacts or constraints would skip them unnoticed.
_COUNTS = dict.fromkeys(("ne", "nf", "nl", "nefc", "ncon"), 1)


def model(compiled: mujoco.MjModel, empty: mjx.Model) -> mjx.Model:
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


def data(compiled: mujoco.MjModel, private_fields: Collection[str]) -> mjx.Data:
    """In MuJoCo's initial state. Of the private fields, all but these are None."""
    initial = mujoco.MjData(compiled)

    def field(name: str) -> jax.Array:
        value = np.asarray(getattr(initial, name))
        shape = (len(value), 3, 3) if name.endswith("mat") else value.shape
        dtype = bool if name == "eq_active" else float
        return jnp.array(value, dtype) if name in STATE_FIELDS else jnp.zeros(shape, dtype)

    impl = _impl({name: field(name) for name in private_fields})
    return mjx.Data(**{name: field(name) for name in PUBLIC_FIELDS}, _impl=impl)


def stripped(d: mjx.Data, private_fields: Collection[str]) -> mjx.Data:
    return d.replace(_impl=_impl({name: getattr(d._impl, name) for name in private_fields}))


def _impl(fields: dict[str, jax.Array]) -> object:
    cls = private("mujoco.mjx._src.types:DataJAX", 'impl="c"')
    return cls(**dict.fromkeys(x.name for x in dataclasses.fields(cls)) | _COUNTS | fields)
