"""A record's last healthy state, for MuJoCo's viewer."""

import os
import sys
from pathlib import Path

import mujoco
import numpy as np
from mujoco_playground import MjxEnv

from surefoot.core import storage
from surefoot.core.errors import SurefootError
from surefoot.faults.recorder import model_file
from surefoot.faults.records import FaultRecord, read_record
from surefoot.physics.c_models import with_values
from surefoot.upstream import envs
from surefoot.upstream.mjx_fields import STATE_FIELDS

_KEY_FIELDS = {"qpos": "qpos", "qvel": "qvel", "act": "act", "ctrl": "ctrl"}
_KEY_FIELDS |= {"mpos": "mocap_pos", "mquat": "mocap_quat"}


def view(path: Path) -> None:
    from mujoco import viewer

    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ):
        raise SurefootError("--view needs a display. Copy the saved files to a machine with one.")
    record = read_record(path)
    model = with_values(record.saved_model(), record.randomized)
    data = mujoco.MjData(model)
    for name, value in record.group("physics").items():
        if name in STATE_FIELDS:
            setattr(data, name, value)
    viewer.launch(model, data)


def save(model: mujoco.MjModel, env: MjxEnv, record: FaultRecord) -> Path:
    """Writes the model with the state as its keyframe "fault", or else just that keyframe's XML."""
    physics = record.group("physics")
    state = {key: physics[name].ravel() for key, name in _KEY_FIELDS.items() if name in physics}
    keyed = _with_spare_keyframe(model, env)
    if keyed is None:
        values = " ".join(f'{k}="{" ".join(map(repr, v.tolist()))}"' for k, v in state.items())
        path = record.path.with_suffix(".xml")
        text = f'<mujoco><keyframe><key name="fault" {values}/></keyframe></mujoco>\n'
        storage.write_atomically(path, text.encode())
        return path
    for key, value in state.items():
        getattr(keyed, f"key_{key}")[keyed.key("fault").id] = value
    path = record.path.with_suffix(".mjb")
    storage.write_atomically(path, model_file(keyed)[1])
    return path


def _with_spare_keyframe(model: mujoco.MjModel, env: MjxEnv) -> mujoco.MjModel | None:
    """A compiled model cannot grow, so this compiles the env's XML again and copies the values."""
    if (spec := _mj_spec_of(env)) is None or spec.key("fault"):
        return None
    spec.add_key(name="fault")
    keyed = spec.compile()
    if (keyed.nq, keyed.nbody, keyed.ngeom) != (model.nq, model.nbody, model.ngeom):
        return None
    for name in dir(model):
        old, new = getattr(keyed, name), getattr(model, name)
        if isinstance(new, np.ndarray) and new.dtype.kind == "f" and new.shape == old.shape:
            old[...] = new
    for name in ("timestep", "integrator", "iterations", "ls_iterations", "gravity"):
        setattr(keyed.opt, name, getattr(model.opt, name))
    return keyed


def _mj_spec_of(env: MjxEnv) -> mujoco.MjSpec | None:
    """None if the env has no `xml_path`, or if that does not compile by itself."""
    try:
        if assets := envs.assets_of(env):
            included = {name: x for name, x in assets.items() if name.endswith(".xml")}
            spec = mujoco.MjSpec.from_string(Path(env.xml_path).read_text(), included, assets)
        else:
            spec = mujoco.MjSpec.from_file(env.xml_path)
        spec.compile()
    except (AttributeError, NotImplementedError, OSError, TypeError, ValueError):
        return None
    return spec
