"""The constants that MuJoCo's compiler derives, computed in JAX for a randomized model."""

import contextlib
import copy
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.scipy.spatial.transform import Rotation
from mujoco import mjx

from surefoot.physics.c_models import set_fields, without_warnings

_FREE, _BALL, _SLIDE = mjx.JointType.FREE, mjx.JointType.BALL, mjx.JointType.SLIDE
INERTIA = {  # The fields that they follow.
    *("body_mass", "body_inertia", "body_ipos", "body_iquat", "body_pos", "body_quat"),
    *("jnt_pos", "jnt_axis", "dof_armature", "tendon_armature"),
}
_SLIDES_ONLY = 2  # A value of `body_simple`.


class InertialConstants:
    """Derives them for models that differ from `mj_model` in their numbers alone.

    Tendons and transmissions keep the lever arms that they have in `mj_model`.
    """

    def __init__(self, mj_model: mujoco.MjModel) -> None:
        self._layout = m = mj_model
        self._is_within = np.eye(m.nbody, dtype=bool)  # [body, ancestor]
        for body in range(1, m.nbody):
            self._is_within[body] |= self._is_within[m.body_parentid[body]]

        joint_type = m.jnt_type[m.dof_jntid]
        within_joint = np.arange(m.nv) - m.jnt_dofadr[m.dof_jntid]
        self._is_free_slide = (joint_type == _FREE) & (within_joint < 3)
        self._slides = self._is_free_slide | (joint_type == _SLIDE)
        self._is_triple = (joint_type == _FREE) | (joint_type == _BALL)
        self._unit_axes = np.eye(3)[within_joint % 3]
        triple = 2 * m.dof_jntid + within_joint // 3
        self._dof_mean = (triple[:, None] == triple) / np.where(self._is_triple, 3, 1)
        self._tendon_arms, self._actuator_arms = _lever_arms(m)

    def __call__(self, model: mjx.Model) -> dict[str, jax.Array]:
        with jax.default_matmul_precision("highest"):
            return self._constants(model)

    def _constants(self, model: mjx.Model) -> dict[str, jax.Array]:
        m, tendons, actuators = self._layout, self._tendon_arms, self._actuator_arms
        linear, angular = self._jacobians(model)
        of_bodies = (
            jnp.einsum("bik,b,bjk->ij", linear, model.body_mass, linear)
            + jnp.einsum("bik,bk,bjk->ij", angular, model.body_inertia, angular)
            + jnp.diag(model.dof_armature)
            + (actuators.T * m.actuator_armature) @ actuators
        )
        inverse = jnp.linalg.inv(of_bodies + (tendons.T * model.tendon_armature) @ tendons)
        weights = [jnp.einsum("bik,ij,bjk->b", x, inverse, x) / 3 for x in (linear, angular)]
        is_particle = m.body_simple == _SLIDES_ONLY
        of_particle = 1 / jnp.maximum(model.body_mass, mujoco.mjMINVAL)
        return {
            "body_subtreemass": model.body_mass @ self._is_within,
            "body_invweight0": jnp.stack(
                [jnp.where(is_particle, of_particle, weights[0]), weights[1]], axis=-1
            ),
            "dof_invweight0": jnp.where(
                is_particle[m.dof_bodyid],
                of_particle[m.dof_bodyid],
                self._dof_mean @ jnp.diag(inverse),
            ),
            "dof_M0": jnp.diag(of_bodies),
            "tendon_invweight0": jnp.einsum("ti,ij,tj->t", tendons, inverse, tendons),
            "actuator_acc0": jnp.linalg.norm(actuators @ inverse, axis=-1),
        }

    def _jacobians(self, model: mjx.Model) -> tuple[jax.Array, jax.Array]:
        """[body, dof, 3] at `qpos0`: of the centre of mass, and of rotation about its own axes."""
        m = self._layout
        position, frame = self._poses(model)
        centre = position + jnp.einsum("bij,bj->bi", frame, model.body_ipos)
        own_frame = frame[m.dof_bodyid]
        local_axis = jnp.where(
            self._is_triple[:, None], self._unit_axes, model.jnt_axis[m.dof_jntid]
        )
        axis = jnp.einsum("dij,dj->di", own_frame, local_axis)
        axis = jnp.where(self._is_free_slide[:, None], self._unit_axes, axis)
        anchor = position[m.dof_bodyid]
        anchor += jnp.einsum("dij,dj->di", own_frame, model.jnt_pos[m.dof_jntid])

        moves, slides = self._is_within[:, m.dof_bodyid, None], self._slides[:, None]
        linear = moves * jnp.where(slides, axis, jnp.cross(axis, centre[:, None] - anchor))
        principal = frame @ _matrices(model.body_iquat)
        return jnp.asarray(linear), jnp.einsum("bdi,bik->bdk", moves * ~slides * axis, principal)

    def _poses(self, model: mjx.Model) -> tuple[jax.Array, jax.Array]:
        """Each round joins a body's pose to its ancestor's, and so doubles the depth covered."""
        position, frame = jnp.asarray(model.body_pos), _matrices(model.body_quat)
        position, frame = position.at[0].set(0), frame.at[0].set(jnp.eye(3))
        ancestor = self._layout.body_parentid
        while ancestor.any():
            position = position[ancestor] + jnp.einsum("bij,bj->bi", frame[ancestor], position)
            frame, ancestor = frame[ancestor] @ frame, ancestor[ancestor]
        return position, frame


def _matrices(quats: jax.Array) -> jax.Array:
    return Rotation.from_quat(jnp.roll(quats, -1, axis=-1)).as_matrix()


def _lever_arms(m: mujoco.MjModel) -> tuple[np.ndarray, np.ndarray]:
    """How fast each tendon and each actuator lengthens with each dof, at `qpos0`."""
    data = mujoco.MjData(m)
    for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_tendon, mujoco.mj_transmission):
        stage(m, data)
    tendons, actuators = np.zeros((m.ntendon, m.nv)), np.zeros((m.nu, m.nv))
    mujoco.mju_sparse2dense(tendons, data.ten_J, m.ten_J_rownnz, m.ten_J_rowadr, m.ten_J_colind)
    rows = (data.moment_rownnz, data.moment_rowadr, data.moment_colind)
    mujoco.mju_sparse2dense(actuators, data.actuator_moment, *rows)
    return tendons, actuators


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


_TYPES = mjx.GeomType


def geom_bounds(model: mjx.Model) -> dict[str, jax.Array]:
    """Returns `geom_rbound` and `geom_aabb` for the model's `geom_size`, as the compiler would."""
    size = jnp.asarray(model.geom_size)
    radius, length = size[:, 0], size[:, 1]
    shapes = {  # The half-extents of the box around each, and the radius of the sphere.
        _TYPES.SPHERE: (jnp.stack([radius, radius, radius], -1), radius),
        _TYPES.CAPSULE: (jnp.stack([radius, radius, radius + length], -1), radius + length),
        _TYPES.CYLINDER: (jnp.stack([radius, radius, length], -1), jnp.hypot(radius, length)),
        _TYPES.ELLIPSOID: (size, size.max(axis=-1)),
        _TYPES.BOX: (size, jnp.linalg.norm(size, axis=-1)),
    }
    boxes, rbound = jnp.reshape(model.geom_aabb, (-1, 2, 3)), jnp.asarray(model.geom_rbound)
    extents = boxes[:, 1]
    for geom_type, (own_extents, own_rbound) in shapes.items():
        is_one = np.asarray(model.geom_type) == geom_type
        extents = jnp.where(is_one[:, None], own_extents, extents)
        rbound = jnp.where(is_one, own_rbound, rbound)
    aabb = boxes.at[:, 1].set(extents).reshape(model.geom_aabb.shape)
    return {"geom_rbound": rbound, "geom_aabb": aabb}
