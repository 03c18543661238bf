"""Replays physics steps in C MuJoCo, and writes a fault's state for its viewer."""

import contextlib
import copy
import gzip
import os
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx
from mujoco_playground import MjxEnv

from surefoot.core.env import Env
from surefoot.core.errors import SurefootError, one_line
from surefoot.diagnose import onset, stages
from surefoot.diagnose.stages import Substep
from surefoot.faults.detection import Bounds, unhealthy
from surefoot.faults.records import MAX_BYTES, FaultRecord, read_record
from surefoot.physics.c_models import with_values, without_warnings
from surefoot.physics.c_worlds import Worlds
from surefoot.upstream import specs
from surefoot.upstream.mjx_fields import STATE_FIELDS

OPTIONS = ("timestep", "integrator", "iterations", "ls_iterations")
_MEDIUM = ("gravity", "density", "viscosity")
_TUNABLE = (
    *("actuator_gainprm", "actuator_biasprm", "actuator_dynprm", "actuator_gear"),
    *("jnt_stiffness", "dof_damping", "dof_frictionloss", "dof_armature"),
    *("tendon_stiffness", "tendon_damping", "body_mass", "body_inertia", "eq_solref"),
)
_SET_BY_THE_ENV = ("ctrl", "qfrc_applied", "xfrc_applied", "eq_active", "mocap_pos", "mocap_quat")
_WATCHED = ("qpos", "qvel", "qacc", "act", "sensordata")
_KEY_FIELDS = {"qpos": "qpos", "qvel": "qvel", "act": "act", "ctrl": "ctrl"}
_KEY_FIELDS |= {"mpos": "mocap_pos", "mquat": "mocap_quat"}


def with_recorded_parameters(model: mujoco.MjModel, record: FaultRecord) -> mujoco.MjModel:
    return with_values(model, record.group("info/randomized"))


def stepped_values(model: mjx.Model) -> dict[str, jax.Array]:
    """What an env, its randomizer or `TunePhysics` may have changed since it was compiled."""
    options = {f"opt.{x}": getattr(model.opt, x) for x in (*OPTIONS, *_MEDIUM)}
    fields = options | {name: getattr(model, name) for name in _TUNABLE}
    return {name: jnp.asarray(value + 0) for name, value in fields.items()}


def is_healthy(
    model: mujoco.MjModel, substeps: list[Substep], bounds: Bounds, repeats: int = 1
) -> bool:
    """Runs the same substeps, from the same state and with the same controls.

    `repeats` of them show whether a growth that is still within bounds goes on.
    """
    speeds = []
    for after, _ in _replayed(model, substeps * repeats):
        if any(unhealthy(x, getattr(bounds, name)).any() for name, x in after.items()):
            return False
        speeds.append(float(np.abs(after["qvel"]).max()))
    return not onset.goes_on(speeds[len(substeps) - 1 :: len(substeps)])


def why_given_up(model: mujoco.MjModel, substeps: list[Substep]) -> str | None:
    """What C MuJoCo says of substeps that it fails at, other than by a blow-up."""
    return next(filter(None, (failure for _, failure in _replayed(model, substeps))), None)


def _replayed(
    model: mujoco.MjModel, substeps: list[Substep]
) -> Iterator[tuple[dict[str, np.ndarray], str | None]]:
    """`model` has the substeps' options. Its own results carry over, as do the env's controls."""
    worlds, blank = Worlds(model, 1), mujoco.MjData(model)
    results = {x: np.empty((1, getattr(blank, x).size)) for x in _WATCHED if getattr(blank, x).size}
    for number, (_, before, _) in enumerate(substeps):
        names = _SET_BY_THE_ENV if number else before
        worlds.run(1, {x: before[x].reshape(1, -1) for x in names if before[x].size}, {}, results)
        yield results, worlds.failure


def with_results(model: mujoco.MjModel, substep: Substep) -> Substep:
    """Fills in what each stage of C's step made, which training only sees as NaN once it is bad."""
    model = copy.copy(model)
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)
    data = mujoco.MjData(model)
    _set(data, substep.before, STATE_FIELDS)
    if all(np.isfinite(x).all() for x in substep.before.values()):
        with without_warnings(), contextlib.suppress(mujoco.FatalError):
            mujoco.mj_step(model, data)
    return substep._replace(after=stages.snapshot(data))


def view(path: Path) -> None:
    """Opens a record's last healthy state in MuJoCo's viewer."""
    from mujoco import viewer

    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ):
        raise SurefootError("--view needs a display. Copy the saved files to a machine with one.")
    record = read_record(path)
    model = with_recorded_parameters(saved_model(record), record)
    data = mujoco.MjData(model)
    _set(data, record.group("physics"), STATE_FIELDS)
    viewer.launch(model, data)


def saved_model(record: FaultRecord) -> mujoco.MjModel:
    if record.header.model is None:
        raise SurefootError(f"{record.path} comes from an env with no MuJoCo model.")
    path = record.path.with_name(record.header.model)
    try:
        with tempfile.TemporaryDirectory() as folder, without_warnings():
            with gzip.open(path) as file:
                contents = file.read(MAX_BYTES + 1)
            if len(contents) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES:,} bytes")
            Path(folder, "model.mjb").write_bytes(contents)
            return mujoco.MjModel.from_binary_path(f"{folder}/model.mjb")
    except (EOFError, OSError, ValueError, zlib.error) as error:
        raise SurefootError(
            f"Cannot load {path} ({one_line(error)}). It must lie beside its record, and needs "
            f"MuJoCo {record.header.versions['mujoco']}."
        ) from error


def save_for_viewer(model: mujoco.MjModel, env: Env, record: FaultRecord) -> Path:
    """Writes the model with the state as its keyframe "fault", or else just that keyframe's XML."""
    physics = record.group("physics")
    state = {key: physics[name].ravel() for key, name in _KEY_FIELDS.items() if name in physics}
    keyed = _with_spare_keyframe(model, env)
    if keyed is None:
        values = " ".join(f'{k}="{" ".join(map(repr, v.tolist()))}"' for k, v in state.items())
        path = record.path.with_suffix(".xml")
        path.write_text(f'<mujoco><keyframe><key name="fault" {values}/></keyframe></mujoco>\n')
        return path
    for key, value in state.items():
        getattr(keyed, f"key_{key}")[keyed.key("fault").id] = value
    path = record.path.with_suffix(".mjb")
    mujoco.mj_saveModel(keyed, str(path))
    return path


def _with_spare_keyframe(model: mujoco.MjModel, env: MjxEnv) -> mujoco.MjModel | None:
    """A compiled model cannot grow, so this compiles the env's XML again and copies the values."""
    if (spec := specs.spec_of(env)) is None:
        return None
    try:
        spec.add_key(name="fault")
        keyed = spec.compile()
    except ValueError:  # It has a keyframe of that name.
        return None
    if (keyed.nq, keyed.nbody, keyed.ngeom) != (model.nq, model.nbody, model.ngeom):
        return None
    for name in _float_arrays(model):
        if getattr(model, name).shape == getattr(keyed, name).shape:
            getattr(keyed, name)[...] = getattr(model, name)
    for name in (*OPTIONS, "gravity"):
        setattr(keyed.opt, name, getattr(model.opt, name))
    return keyed


def are_alike(first: mujoco.MjModel, second: mujoco.MjModel) -> bool:
    pairs = [(getattr(first, name), getattr(second, name)) for name in _float_arrays(first)]
    pairs += [(getattr(first.opt, name), getattr(second.opt, name)) for name in OPTIONS]
    return all(np.shape(a) == np.shape(b) and np.allclose(a, b, atol=1e-6) for a, b in pairs)


def _float_arrays(model: mujoco.MjModel) -> list[str]:
    values = {name: getattr(model, name) for name in dir(model)}
    return [name for name, x in values.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"]


def _set(data: mujoco.MjData, fields: dict[str, np.ndarray], names: tuple[str, ...]) -> None:
    for name in set(names) & set(fields):
        setattr(data, name, fields[name])
