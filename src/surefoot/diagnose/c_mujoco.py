"""Compares two compiled models."""

import mujoco
import numpy as np

from surefoot.diagnose.viewer import view
from surefoot.faults.records import FaultRecord

__all__ = ["are_alike", "saved_model", "view"]
OPTIONS = ("timestep", "integrator", "iterations", "ls_iterations")
saved_model = FaultRecord.saved_model


def are_alike(first: mujoco.MjModel, second: mujoco.MjModel) -> bool:
    pairs = [(getattr(first, name), getattr(second, name)) for name in _float_arrays(first)]
    pairs += [(getattr(first.opt, name), getattr(second.opt, name)) for name in OPTIONS]
    return all(np.shape(a) == np.shape(b) and np.allclose(a, b, atol=1e-6) for a, b in pairs)


def _float_arrays(model: mujoco.MjModel) -> list[str]:
    values = {name: getattr(model, name) for name in dir(model)}
    return [name for name, x in values.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
