"""Holds an env's physics to C MuJoCo's, field by field and sensor by sensor, in the same states."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.core.env import Env, State, physics_of, without
from surefoot.core.trees import PyTree
from surefoot.diagnose.findings import Report
from surefoot.physics import c_models, constants, corrections
from surefoot.physics.c_worlds import Worlds
from surefoot.physics.precision import matmul_precision
from surefoot.upstream import envs
from surefoot.upstream.mjx_fields import STATE_FIELDS
from surefoot.wrappers.batch import MODEL, Batch

# In the order in which they are worked out, each with the element that a row belongs to.
_SMOOTH = {
    **{"xpos": "body", "xmat": "body", "site_xpos": "site", "ten_length": "tendon"},
    **{"qfrc_bias": "dof", "qfrc_passive": "dof", "actuator_force": "actuator"},
    **{"qfrc_actuator": "dof", "qacc_smooth": "dof"},
}
_FIELDS = (*_SMOOTH, "qacc", "sensordata")
_OF_COLLISIONS = [
    int(getattr(mujoco.mjtSensor, f"mjSENS_{x}"))
    for x in ("GEOMDIST", "GEOMNORMAL", "GEOMFROMTO", "CONTACT")
]
_DERIVED = set(constants.ALL) - set(constants.OF_POSES)
_NAME = "against C MuJoCo"


class _Tolerance(NamedTuple):
    error: float  # As a fraction of the largest value, or of 1.
    states: float  # The fraction of them that may be beyond it, as on the edge of a shape.


_EXACT = _Tolerance(1e-2, 0.1)
_SOLVED = _Tolerance(0.25, 0.5)  # Each backend finds its own contacts, and stops its solver early.


def add_findings(wrapped: Env, states: Sequence[State], report: Report) -> None:
    """`states` are some that `wrapped` has returned."""
    compiled = envs.mj_model_of(wrapped)
    if compiled is None or not (
        envs.runs_on_mjx(wrapped) and isinstance(physics_of(states[0]), mjx.Data)
    ):
        return
    pairs = list(_both_results(wrapped, compiled, states))
    if not pairs:
        report.add(_NAME, "note", "not tried: C MuJoCo could take none of the states")
        return
    own, in_c = jax.tree.map(lambda *rows: np.stack(rows), *pairs)

    def difference(what: str, field: str, part: slice, tolerance: _Tolerance) -> Iterator[str]:
        ours, theirs = own[field][:, part], in_c[field][:, part]
        errors = np.nan_to_num(abs(ours - theirs), nan=np.inf)
        scale = np.maximum(abs(theirs).max(axis=1, initial=0), 1)
        is_off = errors.max(axis=1, initial=0) > tolerance.error * scale
        if is_off.mean() > tolerance.states:
            state, index = np.unravel_index(errors.argmax(), errors.shape)
            where = _element(compiled, field, int(index), errors.shape[1])
            yield (
                f"{what}{where} differs in {is_off.sum()} of {len(is_off)} states, as in "
                f"{ours[state, index]:.4g} here and {theirs[state, index]:.4g} in C"
            )

    defects = [
        x for name in _SMOOTH if name in own for x in difference(name, name, slice(None), _EXACT)
    ][:1]
    doubts = list(difference("qacc", "qacc", slice(None), _SOLVED)) if "qacc" in own else []
    for i in range(compiled.nsensor):
        sensor = compiled.sensor(i)
        part = slice(sensor.adr[0], sensor.adr[0] + sensor.dim[0])
        is_solved = (
            sensor.needstage[0] == int(mujoco.mjtStage.mjSTAGE_ACC)
            or sensor.type[0] in _OF_COLLISIONS
        )
        found, tolerance = (doubts, _SOLVED) if is_solved else (defects, _EXACT)
        found += difference(f"sensor {sensor.name or i!r}", "sensordata", part, tolerance)
    if defects:
        report.add(_NAME, "defect", "; ".join(defects[:4]))
    elif doubts:
        report.add(_NAME, "warning", f"after contacts and the solver, {'; '.join(doubts[:4])}")
    else:
        report.add(_NAME, "ok", f"poses, forces and sensors agree in {len(pairs)} states")


def _both_results(
    wrapped: Env, compiled: mujoco.MjModel, states: Sequence[State]
) -> Iterator[tuple[PyTree, PyTree]]:
    def forward(m: mjx.Model, d: mjx.Data) -> dict[str, jax.Array]:
        with matmul_precision("float32"), corrections.applied():
            d = mjx.forward(m, d)
        return {name: x.ravel() for name in _FIELDS if (x := getattr(d, name)).size}

    batch = next(x for x in envs.layers(wrapped) if isinstance(x, Batch))
    results_of = jax.jit(lambda state: physics_of(batch.map_physics(forward, state)))
    shared, _ = c_models.differences(batch.shared_model, compiled)
    for state in states:
        data = physics_of(state)
        inputs = {name: x for name in STATE_FIELDS if (x := getattr(data, name)).size}
        own, inputs, drawn = jax.device_get((results_of(state), inputs, state.info.get(MODEL, {})))
        for i in range(len(state.done)):
            values = without(shared | {name: x[i] for name, x in drawn.items()}, _DERIVED)
            in_c = {name: np.empty((1, x.shape[1])) for name, x in own.items()}
            rows = {name: x[i].reshape(1, -1) for name, x in inputs.items()}
            Worlds(c_models.with_values(compiled, values), 1).run(0, rows, {}, in_c)
            if all(np.isfinite(x).all() for x in in_c.values()):
                yield {k: x[i] for k, x in own.items()}, {k: x[0] for k, x in in_c.items()}


def _element(m: mujoco.MjModel, field: str, index: int, size: int) -> str:
    if field == "sensordata":
        return ""
    kind = _SMOOTH.get(field, "dof")
    if kind == "dof":
        kind, row = "joint", int(m.dof_jntid[index])
    else:
        row = index * getattr(m, "nu" if kind == "actuator" else f"n{kind}") // size
    return f" of {kind} {getattr(m, kind)(row).name or row!r}"
