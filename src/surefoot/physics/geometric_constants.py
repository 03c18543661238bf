"""The constants that the compiler derives from where things are: loops' anchors, tendons' lengths.

They take all of MuJoCo's kinematics, so C MuJoCo works them out, on the host, for each draw.
"""

import contextlib
import copy
from collections.abc import Mapping

import jax
import mujoco
import numpy as np

from surefoot.physics.c_models import set_fields, without_warnings

GEOMETRY = {
    *("qpos0", "qpos_spring", "body_pos", "body_quat", "jnt_pos", "jnt_axis", "site_pos"),
    *("site_quat", "geom_pos", "geom_quat", "geom_size", "wrap_prm", "actuator_gear"),
}
OF_POSES = ("eq_data", "tendon_lengthspring")  # `mj_setConst` alone would leave these as they are.
_OF_TENDONS = ("tendon_length0", "tendon_invweight0")
_OF_INERTIA = ("body_subtreemass", "body_invweight0", "dof_invweight0", "dof_M0", "actuator_acc0")
ALL = (*OF_POSES, *_OF_TENDONS, *_OF_INERTIA)
_WELD = int(mujoco.mjtEq.mjEQ_WELD)
_MUSCLE = int(mujoco.mjtGain.mjGAIN_MUSCLE)


class GeometricConstants:
    def __init__(self, mj_model: mujoco.MjModel) -> None:
        self._model = mj_model
        # What the XML states, or the env has set since, does not come out of this.
        self._is_stated = {name: np.zeros(len(getattr(mj_model, name)), bool) for name in OF_POSES}
        derived = self._on_host({}, 1)
        for name in OF_POSES:
            is_alike = np.isclose(derived[name][0], getattr(mj_model, name), rtol=1e-5, atol=1e-7)
            self._is_stated[name] = ~is_alike.all(axis=1)

    def changed_by(self, draws: Mapping[str, np.ndarray]) -> set[str]:
        """Of those that need more than the inertias. Each field leads with an axis of draws."""
        geometry = {name: x for name, x in draws.items() if name in GEOMETRY}
        derived = self._on_host(geometry, len(next(iter(geometry.values()))))
        has_muscles = _MUSCLE in self._model.actuator_gaintype
        return {
            name
            for name in (*OF_POSES, *_OF_TENDONS, *["actuator_acc0"] * has_muscles)
            if not np.allclose(derived[name], getattr(self._model, name), rtol=1e-5, atol=1e-6)
        }

    def __call__(
        self, names: tuple[str, ...], draws: Mapping[str, jax.Array], count: int
    ) -> dict[str, jax.Array]:
        dtype = jax.dtypes.canonicalize_dtype(float)
        shapes = {
            name: jax.ShapeDtypeStruct((count, *own.shape), dtype)
            for name in names
            if (own := getattr(self._model, name)).size
        }

        def derive(values: Mapping[str, jax.Array]) -> dict[str, np.ndarray]:
            derived = self._on_host({name: np.asarray(x) for name, x in values.items()}, count)
            return {name: derived[name].astype(dtype) for name in shapes}

        inputs = {k: x for k, x in draws.items() if hasattr(self._model, k) and x.size}
        return jax.pure_callback(
            derive, shapes, jax.lax.stop_gradient(inputs), vmap_method="sequential"
        )

    def _on_host(self, draws: Mapping[str, np.ndarray], count: int) -> dict[str, np.ndarray]:
        model, data = copy.copy(self._model), mujoco.MjData(self._model)
        derived = {name: np.full((count, *getattr(model, name).shape), np.nan) for name in ALL}
        stated = {name: rows for name, rows in self._is_stated.items() if name not in draws}
        for i in range(count):
            set_fields(model, {name: values[i] for name, values in draws.items()})
            # This is how the compiler asks for a weld's pose.
            model.eq_data[(model.eq_type == _WELD) & ~self._is_stated["eq_data"], 6:10] = 0
            with without_warnings(), contextlib.suppress(mujoco.FatalError):  # NaN is a fault.
                mujoco.mj_setConst(model, data)
                if model.ntendon and "tendon_lengthspring" not in draws:
                    model.tendon_lengthspring[:] = _lengths_at_rest(model, data)[:, None]
                for name, rows in stated.items():
                    getattr(model, name)[rows] = getattr(self._model, name)[rows]
                for name in ALL:
                    derived[name][i] = getattr(model, name)
        return derived


def _lengths_at_rest(model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
    data.qpos = model.qpos_spring
    for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_tendon):
        stage(model, data)
    return data.ten_length
