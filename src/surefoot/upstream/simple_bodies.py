"""Gives a compiled model the whole inertia matrix of the bodies that it calls simple.

For a lone body with its centre of mass at its joint, the compiler keeps only the diagonal. Once
that centre is moved, the body spins up by itself. The fix is `simple="false"`, but an env need
not have its XML, so the few arrays that follow from that are replaced in the model's binary form.
"""

import copy
import dataclasses
from collections.abc import Mapping

import mujoco
import numpy as np
from jax.typing import ArrayLike
from mujoco import mjx

from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree

COUPLING = ("body_ipos", "body_iquat", "jnt_pos", "jnt_axis")  # The fields that fill the matrix.
_LAST_ARRAYS = (
    *("M_rownnz", "M_rowadr", "M_colind", "mapM2M", "D_rownnz", "D_rowadr", "D_diag", "D_colind"),
    *("mapM2D", "mapD2M"),
)
_HEADER_BYTES, _ALIGNMENT = 20, 64


def coupled_by(model: mujoco.MjModel, values: Mapping[str, ArrayLike]) -> np.ndarray:
    """Marks the simple bodies that these fields, or any of their draws, make no longer simple."""
    bodies = np.zeros(model.nbody, bool)
    for name in values.keys() & COUPLING:
        if (own := getattr(model, name)).size:
            drawn = np.reshape(np.asarray(values[name]), (-1, *own.shape))
            rows = np.flatnonzero(~np.isclose(drawn, own, rtol=0, atol=1e-7).all(axis=(0, 2)))
            bodies[model.jnt_bodyid[rows] if name.startswith("jnt") else rows] = True
    return bodies & moving(model)


def moving(model: mujoco.MjModel) -> np.ndarray:
    """Marks the simple bodies that have a part in the matrix."""
    return (model.body_simple != 0) & (model.body_dofnum > 0)


def with_whole_inertia(model: mujoco.MjModel, bodies: np.ndarray) -> mujoco.MjModel:
    """A copy in which the marked bodies are not simple, and no matrix entry is left out."""
    model = copy.copy(model)
    model.dof_simplenum[:] = 0
    model.body_simple[bodies] = 0
    contents = np.empty(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, contents)
    old = {name: getattr(model, name) for name in _LAST_ARRAYS}
    new = old | _sparsity(model)
    old_end, new_end = (b"".join(x[k].astype(np.int32).tobytes() for k in old) for x in (old, new))
    if not contents.tobytes().endswith(old_end):
        raise SurefootError(
            'This MuJoCo lays out its models otherwise. Give bodies simple="false".'
        )

    def room(arrays: Mapping[str, np.ndarray]) -> int:
        *padded, last = (4 * x.size for x in arrays.values())
        return sum(-(-size // _ALIGNMENT) * _ALIGNMENT for size in padded) + last

    names = model._size_fields
    sizes = contents[_HEADER_BYTES : _HEADER_BYTES + 8 * len(names)].view(np.int64)
    sizes[names.index("nC")] = model.nM
    sizes[names.index("nbuffer")] += room(new) - room(old)
    binary = contents[: len(contents) - len(old_end)].tobytes() + new_end
    return mujoco.MjModel.from_binary_path("model.mjb", {"model.mjb": binary})


def put_again(model: mjx.Model, before: mujoco.MjModel, after: mujoco.MjModel) -> mjx.Model:
    """Takes what differs between the two, and keeps whatever the env has changed in `model`."""
    return _with_differences(model, *(mjx.put_model(x, impl=model.impl) for x in (before, after)))


def _with_differences(own: PyTree, before: PyTree, after: PyTree) -> PyTree:
    changes = {}
    for name in (x.name for x in dataclasses.fields(before)):
        old, new = getattr(before, name), getattr(after, name)
        if name == "_impl":
            changes[name] = _with_differences(own._impl, old, new)
        elif name not in ("opt", "stat") and not _are_equal(old, new):
            changes[name] = new
    return own.replace(**changes)


def _are_equal(first: PyTree, second: PyTree) -> bool:
    if dataclasses.is_dataclass(first) and dataclasses.is_dataclass(second):
        first, second = tuple(vars(first).values()), tuple(vars(second).values())
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return np.array_equal(first, second)


def _sparsity(m: mujoco.MjModel) -> dict[str, np.ndarray]:
    """Row by row: each dof's ancestors, and then itself."""
    lines: list[list[int]] = []
    for dof, parent in enumerate(m.dof_parentid):
        lines.append([*(lines[parent] if parent >= 0 else ()), dof])
    entries = [(row, column) for row, line in enumerate(lines) for column in line]
    in_m = {entry: i for i, entry in enumerate(entries)}
    both_halves = list(zip(np.repeat(range(m.nv), m.D_rownnz), m.D_colind, strict=True))
    in_d = {entry: i for i, entry in enumerate(both_halves)}
    counts = np.array(list(map(len, lines)), int)
    arrays = {
        "M_rownnz": counts,
        "M_rowadr": np.cumsum(counts) - counts,
        "M_colind": [column for _, column in entries],
        "mapM2M": [m.dof_Madr[i] + k for i, n in enumerate(counts) for k in reversed(range(n))],
        "mapM2D": [in_m[max(entry), min(entry)] for entry in both_halves],
        "mapD2M": [in_d[entry] for entry in entries],
    }
    return {name: np.asarray(values, np.int32) for name, values in arrays.items()}
