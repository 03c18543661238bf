"""Finds the physics stage, and the part of the model, in which a step first went bad."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, SupportsInt

import jax
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.faults.detection import Bounds, unhealthy
from surefoot.physics import c_models
from surefoot.physics.c_worlds import Worlds
from surefoot.upstream import mjx_fields, stepping
from surefoot.upstream.mjx_fields import STATE_FIELDS

Fields = dict[str, np.ndarray]

# In the order that MuJoCo computes them: the field, its stage, what its rows are, and its bound.
_STAGES = (
    ("xpos", "kinematics", "body", "qpos"),
    ("xquat", "kinematics", "body", "qpos"),
    ("contact_dist", "collision", "contact", None),
    ("qfrc_passive", "passive forces", "dof", None),
    ("qfrc_bias", "bias forces", "dof", None),
    ("actuator_force", "actuation", "actuator", None),
    ("qacc_smooth", "unconstrained acceleration", "dof", "qacc"),
    ("qacc", "constraint solver", "dof", "qacc"),
    ("sensordata", "sensors", "sensor", "sensordata"),
    ("act", "integration", "activation", "act"),
    ("qvel", "integration", "dof", "qvel"),
    ("qpos", "integration", "position", "qpos"),
)
_INPUT_ROWS = {"xfrc_applied": "body", "qfrc_applied": "dof"}


class Substep(NamedTuple):
    """One call of `mjx.step`."""

    parameters: Fields  # Those in which its model differs from the compiled one.
    before: Fields
    after: Fields


class Failure(NamedTuple):
    substep: int  # From 1.
    stage: str
    field: str
    part: str
    value: float
    driver: str | None = None  # The forces that cause it.


def observer(compiled: mujoco.MjModel, observe: Callable[[Substep], None]) -> stepping.PhysicsFn:
    """A hook on `mjx.step` that sends each call to the host."""

    def observed_step(step: stepping.PhysicsFn, model: mjx.Model, data: mjx.Data) -> mjx.Data:
        changed, traced = c_models.differences(model, compiled)
        new = step(model, data)
        if stepping.engine():  # C's step gives a bad world only NaN, and its `forward` shows why.
            computed, after = mjx.forward(model, data), {}
        else:
            computed, after = new, mjx_fields.contacts(new)
        for field, stage, *_ in _STAGES:
            if stage != "collision":
                after[field] = getattr(new if stage == "integration" else computed, field)

        def send(*fields: Fields) -> None:
            parameters, *states = jax.tree.map(np.asarray, fields)
            observe(Substep(changed | parameters, *states))

        before = {name: getattr(data, name) for name in STATE_FIELDS}
        jax.debug.callback(send, traced, before, after, ordered=True)
        return new

    return observed_step


def first_failure(model: mujoco.MjModel, substeps: list[Substep], bounds: Bounds) -> Failure | None:
    """Returns None if the physics was healthy, or was handed a bad value to begin with."""
    for number, (_, before, after) in enumerate(substeps, 1):
        if any(_bad_inputs(before, bounds)):
            return None
        for field, stage, rows, limit in _STAGES:
            values = after.get(field, np.zeros(0, np.float32))
            if (bad := unhealthy(values, getattr(bounds, limit) if limit else np.inf)).any():
                size = np.where(bad, np.nan_to_num(np.abs(values), nan=0), -1)
                index = np.unravel_index(np.argmax(size), values.shape)
                part = _part(model, after, rows, int(index[0]))
                return Failure(number, stage, field, part, float(values[index]))
    return None


def fastest(model: mujoco.MjModel, substeps: list[Substep]) -> Failure:
    """Where a growth that is still within bounds has got to."""
    after = substeps[-1].after
    dof = int(np.argmax(np.abs(after["qvel"])))
    part = _part(model, after, "dof", dof)
    return Failure(len(substeps), "integration", "qvel", part, float(after["qvel"][dof]))


def bad_input(
    model: mujoco.MjModel, substeps: list[Substep], bounds: Bounds
) -> tuple[str, str] | None:
    """The first bad field that the env handed to the physics, bare and with its part's name."""
    for _, before, after in substeps:
        for field, row in _bad_inputs(before, bounds):
            rows = _INPUT_ROWS.get(field)
            return field, f"{field} of {_part(model, after, rows, row)}" if rows else field
    return None


def error_in_c(model: mujoco.MjModel, substeps: list[Substep]) -> str | None:
    """Why C MuJoCo fails at these substeps, unless they merely blow up."""
    worlds = Worlds(model, 1)
    for substep in substeps:
        worlds.run(1, {k: x.reshape(1, -1) for k, x in substep.before.items() if x.size}, {}, {})
        if worlds.failure:
            return worlds.failure
    return None


def named(model: mujoco.MjModel, kind: str, index: SupportsInt) -> str:
    item = getattr(model, kind)(int(index))
    label = "equality constraint" if kind == "eq" else kind
    if item.name:
        return f"{label} {item.name!r}"
    body = {"joint": model.jnt_bodyid, "geom": model.geom_bodyid}.get(kind)
    return f"{label} {index}" + ("" if body is None else f" of {named(model, 'body', body[index])}")


def contact_between(model: mujoco.MjModel, first: SupportsInt, second: SupportsInt) -> str:
    return f"the contact between {named(model, 'geom', first)} and {named(model, 'geom', second)}"


def _bad_inputs(before: Fields, bounds: Bounds) -> Iterator[tuple[str, int]]:
    """Each bad field, with its first bad row."""
    for name, x in before.items():
        if x.dtype.kind == "f" and (bad := unhealthy(x, getattr(bounds, name, np.inf))).any():
            yield name, int(np.argwhere(np.atleast_1d(bad))[0, 0])


def _part(model: mujoco.MjModel, after: Fields, rows: str, row: int) -> str:
    if rows == "contact":
        return contact_between(model, *after["contact_geom"][row])
    if rows in ("body", "actuator"):
        return named(model, rows, row)
    kind, starts = {
        "dof": ("joint", model.jnt_dofadr),
        "position": ("joint", model.jnt_qposadr),
        "sensor": ("sensor", model.sensor_adr),
        "activation": ("actuator", model.actuator_actadr),
    }[rows]
    return named(model, kind, np.flatnonzero((starts >= 0) & (starts <= row))[-1])
