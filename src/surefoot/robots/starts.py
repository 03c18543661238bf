"""Poses that a model's own constraints allow: its linkages, its joints' ranges and its contacts."""

import copy

import mujoco
import numpy as np

_STARTS = 1024
_TOLERANCE = 1e-4  # In metres or radians.
_RELUCTANT = 0.01  # A driven joint moves only where no passive one can close the linkage.


class Linkages:
    """Solves a model's equalities for the joints that follow the actuated ones."""

    def __init__(self, model: mujoco.MjModel, base: int, actuated: list[int]) -> None:
        self._model = copy.copy(model)
        self._model.opt.jacobian = mujoco.mjtJacobian.mjJAC_DENSE
        self._model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
        self._data = mujoco.MjData(self._model)
        self._base, self._actuated = model.dof_bodyid == base, model.jnt_dofadr[actuated]

    def reached(self, qpos: np.ndarray, angles: dict[int, float]) -> tuple[np.ndarray, float]:
        """Moves joints to these angles by degrees, so that no linkage folds the other way."""
        qpos, at, gap = qpos.copy(), list(angles), 0.0
        for between in np.linspace(qpos[at], list(angles.values()), 20):
            qpos[at] = between
            qpos, gap = self.closed(qpos, keep_actuated=True)
        return qpos, gap

    def closed(self, qpos: np.ndarray, *, keep_actuated: bool) -> tuple[np.ndarray, float]:
        """The nearest pose with them closed, by Gauss-Newton, and the widest gap that is left."""
        model, data, gap = self._model, self._data, 0.0
        mobility = np.where(self._base, 0, 1.0)
        mobility[self._actuated] = 0 if keep_actuated else _RELUCTANT
        data.qpos[:] = qpos
        for _ in range(50 if model.neq else 0):
            mujoco.mj_fwdPosition(model, data)
            gaps = data.efc_pos[: data.ne]
            gap = np.abs(gaps).max(initial=0)
            if gap < _TOLERANCE / 100:
                break
            jacobian = data.efc_J.reshape(-1, model.nv)[: data.ne] * mobility
            move = -mobility * np.linalg.lstsq(jacobian, gaps, rcond=1e-6)[0]
            # Short steps keep a knee on the side to which it was bent.
            mujoco.mj_integratePos(model, data.qpos, move, 0.3 / max(np.abs(move).max(), 0.3))
        return data.qpos.copy(), float(gap)


def valid_starts(
    model: mujoco.MjModel,
    linkages: Linkages,
    qpos: np.ndarray,
    joints: list[int],
    noise: np.ndarray,
) -> np.ndarray:
    """Rows of `qpos` with these joints moved by up to `noise`, or by less where that is invalid."""
    data, addresses = mujoco.MjData(model), model.jnt_qposadr[joints]
    low, high = np.where(model.jnt_limited[:, None], model.jnt_range, [-np.inf, np.inf])[joints].T

    def violation(pose: np.ndarray) -> float:
        data.qpos[:] = pose
        mujoco.mj_fwdPosition(model, data)
        return np.abs(data.efc_pos[: data.ne]).sum() - data.efc_pos[data.ne :].clip(max=0).sum()

    allowed = violation(qpos) + _TOLERANCE  # Parts may overlap in the file's own pose.
    bends = noise * np.random.default_rng(0).uniform(-1, 1, (_STARTS, len(joints)))
    starts = np.tile(qpos, (_STARTS, 1))
    for start, bend in zip(starts, bends, strict=True):
        for fraction in (1, 1 / 2, 1 / 4, 1 / 8):
            bent = qpos.copy()
            bent[addresses] = np.clip(qpos[addresses] + fraction * bend, low, high)
            bent, _ = linkages.closed(bent, keep_actuated=False)
            if violation(bent) <= allowed:
                start[:] = bent
                break
    return starts
