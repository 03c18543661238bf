"""Finds the physics stage, and the part of the model, in which a step first went bad."""

from collections.abc import Iterator
from typing import NamedTuple, SupportsInt

import jax
import mujoco
import numpy as np
from mujoco import mjx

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
_FORCES = {
    "qfrc_passive": "its springs and dampers",
    "qfrc_actuator": "its actuators",
    "qfrc_bias": "Coriolis and centrifugal forces",
    "qfrc_constraint": "constraints",
}


class Substep(NamedTuple):
    """One call of `mjx.step`."""

    options: Fields
    before: Fields
    after: Fields


class Failure(NamedTuple):
    substep: int  # From 1.
    stage: str
    field: str
    part: str
    value: float
    driver: str | None  # What pushes that joint hardest.


def snapshot(data: mjx.Data) -> dict[str, jax.Array]:
    """What `first_failure` needs from the result of a step."""
    names = {name for name, *_ in _STAGES} | set(_FORCES)
    internal = data_fields.internals(data)
    return {name: getattr(data, name) for name in names - set(internal)} | internal


def first_failure(model: mujoco.MjModel, substeps: list[Substep], bounds: Bounds) -> Failure | None:
    """Returns None if the physics was healthy, or was handed a bad value to begin with."""
    for number, (_, before, after) in enumerate(substeps, 1):
        if any(_is_bad(x, getattr(bounds, name, np.inf)).any() for name, x in before.items()):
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
    def named(kind: str, index: SupportsInt) -> str:
        item = getattr(model, kind)(int(index))
        label = "equality constraint" if kind == "eq" else kind
        if item.name:
            return f"{label} {item.name!r}"
        body = {"joint": model.jnt_bodyid, "geom": model.geom_bodyid}.get(kind)
        return f"{label} {index}" + ("" if body is None else f" of {named('body', body[index])}")

    def owner(addresses: np.ndarray) -> int:
        return int(np.flatnonzero((addresses >= 0) & (addresses <= row))[-1])

    if rows == "dof":
        return named("joint", model.dof_jntid[row])
    if rows == "position":
        return named("joint", owner(model.jnt_qposadr))
    if rows == "sensor":
        return named("sensor", owner(model.sensor_adr))
    if rows == "activation":
        return named("actuator", owner(model.actuator_actadr))
    if rows == "contact":
        first, second = after["contact_geom"][row]
        return f"the contact between {named('geom', first)} and {named('geom', second)}"
    if rows != "constraint":
        return named(rows, row)
    kind = mujoco.mjtConstraint(int(after["efc_type"][row])).name.removeprefix("mjCNSTR_")
    if kind.startswith("CONTACT"):
        starts = after["contact_row"][: int(after["contacts_in_use"])]
        return _name(model, after, "contact", int(np.argmax(np.where(starts <= row, starts, -1))))
    index = after["efc_id"][row] if "efc_id" in after else _owner_of_row(model, after, kind, row)
    if kind == "FRICTION_DOF":
        return f"the friction loss of {named('joint', model.dof_jntid[index])}"
    what = {"EQUALITY": "eq", "LIMIT_JOINT": "joint"}.get(kind, "tendon")
    prefix = {"LIMIT": "the limit of ", "FRICTION": "the friction loss of "}
    return prefix.get(kind.partition("_")[0], "") + named(what, index)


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
