"""Plots the steps before a fault."""

from pathlib import Path

import mujoco
import numpy as np

from surefoot.core import plotting
from surefoot.faults.records import FaultRecord

_LABELLED = 4


def plot(record: FaultRecord, model: mujoco.MjModel | None) -> Path | None:
    """Returns None if the record has no history."""
    history = record.history
    if not history:
        return None
    figure = plotting.new_figure(8, 2.2 * len(history))
    panels = figure.subplots(len(history), squeeze=False, sharex=True)[:, 0]
    for axes, (name, past) in zip(panels, history.items(), strict=True):
        last = record.arrays[name if name == "action" else f"physics/{name}"]
        values = np.vstack([past, last])
        lines = axes.plot(np.arange(-len(past), 1), values, marker=".")
        largest = np.argsort(-np.nan_to_num(np.abs(values[-1]), nan=np.inf))[:_LABELLED]
        plotting.legend(axes, [(lines[i], _label(model, name, i)) for i in largest])
        axes.set(ylabel=name, yscale="symlog" if (np.abs(values) > 100).any() else "linear")
        axes.grid(alpha=0.3)
    panels[-1].set_xlabel("Steps before the fault")
    path = record.path.with_suffix(".png")
    plotting.save_figure(figure, path)
    return path


def _label(model: mujoco.MjModel | None, field: str, index: int) -> str:
    if model is None or field not in ("qpos", "qvel"):
        return f"{field}[{index}]"
    addresses = model.jnt_qposadr if field == "qpos" else model.jnt_dofadr
    joint = int(np.searchsorted(addresses, index, side="right")) - 1
    return f"{field}[{index}] {model.joint(joint).name}".strip()
