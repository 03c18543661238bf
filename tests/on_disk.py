"""Reads a run's checkpoints as the docs describe them, without Surefoot."""

import json
import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp


def folders(run):
    """Oldest first."""
    return sorted(Path(run).glob("checkpoints/[0-9]*"))


def header(path):
    """Here and below, of a checkpoint's folder or of a run's latest."""
    return json.loads((_folder(path) / "checkpoint.json").read_text())


def edit_header(path, **fields):
    (_folder(path) / "checkpoint.json").write_text(json.dumps(header(path) | fields))


def arrays(path):
    return dict(zip(header(path)["arrays"], _numbered(_folder(path) / "arrays"), strict=True))


def rollout_arrays(path):
    state = _folder(path) / "state"
    contents, found = _numbered(state / "arrays")[0], {}
    for name, (shape, dtype) in json.loads((state / "state.json").read_text())["leaves"].items():
        own, contents = np.split(contents, [math.prod(shape) * jnp.dtype(dtype).itemsize])
        found[name] = own.view(jnp.dtype(dtype)).reshape(shape)
    return found


def rename_leaves(path, rename):
    """Makes the saved envs look like those of another release."""
    file = _folder(path) / "state/state.json"
    stored = json.loads(file.read_text())
    leaves = {rename(name): leaf for name, leaf in stored["leaves"].items()}
    assert len(leaves) == len(stored["leaves"]) and list(leaves) != list(stored["leaves"])
    file.write_text(json.dumps(stored | {"leaves": leaves}))


def _folder(path):
    return (folders(path) or [Path(path)])[-1]


def _numbered(folder):
    stored = ocp.PyTreeCheckpointer().restore(folder)
    return [stored[str(i)] for i in range(len(stored))]
