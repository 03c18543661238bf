"""Finds the physics stage, and the part of the model, in which a step first went bad."""

import functools
from collections.abc import Iterator
from typing import NamedTuple, SupportsInt

import mujoco
import numpy as np
from mujoco import mjx

from surefoot.core.trees import PyTree
from surefoot.faults.detection import Bounds, unhealthy
from surefoot.upstream import data_fields

Fields = dict[str, np.ndarray]

# In the order that MuJoCo computes them: the field, its stage, what its rows are, and its bound.
_STAGES = (
    ("xpos", "kinematics", "body", "qpos"),
    ("xquat", "kinematics", "body", "qpos"),
    ("cinert", "inertia", "body", None),
    ("contact_dist", "collision", "contact", None),
    ("qfrc_passive", "passive forces", "dof", None),
    ("qfrc_bias", "bias forces", "dof", None),
    ("actuator_force", "actuation", "actuator", None),
    ("qacc_smooth", "unconstrained acceleration", "dof", "qacc"),
    ("efc_aref", "constraint setup", "constraint", None),
    ("efc_force", "constraint solver", "constraint", None),
    ("qacc", "constraint solver", "dof", "qacc"),
    ("sensordata", "sensors", "sensor", "sensordata"),
    ("act", "integration", "activation", "act"),
    ("qvel", "integration", "dof", "qvel"),
    ("qpos", "integration", "position", "qpos"),
)
_INPUT_ROWS = {"xfrc_applied": "body", "qfrc_applied": "dof"}
_FORCES = {
    "qfrc_passive": "its springs and dampers",
    "qfrc_actuator": "its actuators",
    "qfrc_bias": "Coriolis and centrifugal forces",
    "qfrc_constraint": "constraints",
}


class Substep(NamedTuple):
    """One call of `mjx.step`."""

    options: Fields  # The model's, and those of its parameters that `c_mujoco` reads.
    before: Fields
    after: Fields


class Failure(NamedTuple):
    substep: int  # From 1.
    stage: str
    field: str
    part: str
    value: float
    driver: str | None  # The forces that cause it, or else what pushes that joint hardest.


def snapshot(data: mjx.Data | mujoco.MjData) -> dict[str, PyTree]:
    """What `first_failure` needs from the result of a step."""
    names = {name for name, *_ in _STAGES} | set(_FORCES)
    internal = data_fields.internals(data)
    return {name: getattr(data, name) for name in names - set(internal)} | internal


def first_failure(model: mujoco.MjModel, substeps: list[Substep], bounds: Bounds) -> Failure | None:
    """Returns None if the physics was healthy, or was handed a bad value to begin with."""
    for number, (_, before, after) in enumerate(substeps, 1):
        if _bad_inputs(before, bounds):
            return None
        for field, stage, rows, limit in _STAGES:
            values = after[field]
            bad = _is_bad(values, getattr(bounds, limit) if limit else np.inf)
            if rows in ("contact", "constraint"):
                bad &= np.arange(len(bad)) < after[f"{rows}s_in_use"]
            if bad.any():
                size = np.where(bad, np.nan_to_num(np.abs(values), nan=0), -1)
                index = np.unravel_index(np.argmax(size), values.shape)
                row = int(index[0])
                driver = _driver(model, after, row) if rows == "dof" and limit else None
                part = _name(model, after, rows, row)
                return Failure(number, stage, field, part, float(values[index]), driver)
    return None


def fastest(model: mujoco.MjModel, substeps: list[Substep]) -> Failure:
    """Where a growth that is still within bounds has got to."""
    after = substeps[-1].after
    dof = int(np.argmax(np.abs(after["qvel"])))
    part, value = _name(model, after, "dof", dof), float(after["qvel"][dof])
    return Failure(len(substeps), "integration", "qvel", part, value, _driver(model, after, dof))


def bad_input(
    model: mujoco.MjModel, substeps: list[Substep], bounds: Bounds
) -> tuple[str, str] | None:
    """The first bad field that the env handed to the physics, and the part of the model, if any."""
    for _, before, after in substeps:
        for field, bad in _bad_inputs(before, bounds).items():
            rows, row = _INPUT_ROWS.get(field), int(np.argwhere(np.atleast_1d(bad))[0, 0])
            return field, _name(model, after, rows, row) if rows else ""
    return None


def named(model: mujoco.MjModel, kind: str, index: SupportsInt) -> str:
    item = getattr(model, kind)(int(index))
    label = "equality constraint" if kind == "eq" else kind
    if item.name:
        return f"{label} {item.name!r}"
    body = {"joint": model.jnt_bodyid, "geom": model.geom_bodyid}.get(kind)
    return f"{label} {index}" + ("" if body is None else f" of {named(model, 'body', body[index])}")


def _bad_inputs(before: Fields, bounds: Bounds) -> Fields:
    masks = {name: _is_bad(x, getattr(bounds, name, np.inf)) for name, x in before.items()}
    return {name: mask for name, mask in masks.items() if mask.any()}


def _is_bad(values: np.ndarray, bound: float) -> np.ndarray:
    if values.dtype.kind != "f":
        return np.zeros(values.shape, bool)
    return unhealthy(values, bound)


def _driver(model: mujoco.MjModel, after: Fields, dof: int) -> str | None:
    sizes = {name: abs(after[name][dof]) for name in _FORCES if np.isfinite(after[name][dof])}
    largest = max(sizes, key=lambda name: sizes[name], default=None)
    if largest is None or not sizes[largest]:
        return None
    forces = np.abs(after["efc_force"][: int(after["constraints_in_use"])])
    if largest == "qfrc_constraint" and forces.size:
        return _name(model, after, "constraint", int(np.argmax(forces)))
    return _FORCES[largest]


def _name(model: mujoco.MjModel, after: Fields, rows: str, row: int) -> str:
    name = functools.partial(named, model)

    def owner(addresses: np.ndarray) -> int:
        return int(np.flatnonzero((addresses >= 0) & (addresses <= row))[-1])

    if rows == "dof":
        return name("joint", model.dof_jntid[row])
    if rows == "position":
        return name("joint", owner(model.jnt_qposadr))
    if rows == "sensor":
        return name("sensor", owner(model.sensor_adr))
    if rows == "activation":
        return name("actuator", owner(model.actuator_actadr))
    if rows == "contact":
        first, second = after["contact_geom"][row]
        return f"the contact between {name('geom', first)} and {name('geom', second)}"
    if rows != "constraint":
        return name(rows, row)
    kind = mujoco.mjtConstraint(int(after["efc_type"][row])).name.removeprefix("mjCNSTR_")
    if kind.startswith("CONTACT"):
        starts = after["contact_row"][: int(after["contacts_in_use"])]
        return _name(model, after, "contact", int(np.argmax(np.where(starts <= row, starts, -1))))
    index = after["efc_id"][row] if "efc_id" in after else _owner_of_row(model, after, kind, row)
    if kind == "FRICTION_DOF":
        return f"the friction loss of {name('joint', model.dof_jntid[index])}"
    what = {"EQUALITY": "eq", "LIMIT_JOINT": "joint"}.get(kind, "tendon")
    prefix = {"LIMIT": "the limit of ", "FRICTION": "the friction loss of "}
    return prefix.get(kind.partition("_")[0], "") + name(what, index)


def _owner_of_row(model: mujoco.MjModel, after: Fields, kind: str, row: int) -> int:
    """The JAX backend keeps no owners, but lays out each kind of row in a fixed order."""
    rank = int(np.sum(after["efc_type"][:row] == after["efc_type"][row]))
    owners = list(_row_owners(model, kind))
    return int(owners[min(rank, len(owners) - 1)])


def _row_owners(model: mujoco.MjModel, kind: str) -> Iterator[SupportsInt]:
    if kind == "EQUALITY":
        for index in np.argsort(model.eq_type, kind="stable"):
            rows = {int(mujoco.mjtEq.mjEQ_CONNECT): 3, int(mujoco.mjtEq.mjEQ_WELD): 6}
            yield from [int(index)] * rows.get(int(model.eq_type[index]), 1)
    elif kind == "LIMIT_JOINT":
        is_ball = model.jnt_type == int(mujoco.mjtJoint.mjJNT_BALL)
        yield from sorted(np.flatnonzero(model.jnt_limited), key=lambda joint: not is_ball[joint])
    else:
        present = {"FRICTION_DOF": model.dof_frictionloss, "LIMIT_TENDON": model.tendon_limited}
        yield from np.flatnonzero(present.get(kind, model.tendon_frictionloss))
