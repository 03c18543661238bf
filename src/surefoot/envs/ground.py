"""What a robot stands on: how it enters the model, its height, and where the robot starts."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from surefoot.core.errors import SurefootError
from surefoot.physics.reach import colliding
from surefoot.robots import archives
from surefoot.robots.robot import Robot

_EVERY_KIND = 2**31 - 1  # Of `contype`.


class Ground:
    """The scene's own fixed geoms. Where it has none, this adds a floor to the spec.

    Attributes:
        name: for the summary.
        bounds: the least and the greatest corner of a box around it. A plane's are infinite.
    """

    def __init__(self, spec: mujoco.MjSpec) -> None:
        model, self.name = archives.compiled(spec), "its own ground"
        if not _is_ground(model).any():
            _add_floor(spec, model)
            model, self.name = archives.compiled(spec), "an added floor"
        self._model = model = copy.copy(model)
        self._data = data = mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        self._is_ground = is_ground = _is_ground(model)
        is_plane = model.geom_type == int(mujoco.mjtGeom.mjGEOM_PLANE)
        # Rays are to meet the ground alone, seen or not. They stop at a plane's drawn edge.
        model.geom_group[:], model.geom_matid[:], model.geom_rgba[:, 3] = ~is_ground, -1, 1
        model.geom_size[is_plane] = 0

        rotations = data.geom_xmat.reshape(-1, 3, 3)
        middles = data.geom_xpos + np.einsum("gij,gj->gi", rotations, model.geom_aabb[:, :3])
        halves = np.einsum("gij,gj->gi", np.abs(rotations), model.geom_aabb[:, 3:])
        halves[is_plane] = np.inf
        lows, highs = (middles - halves)[is_ground], (middles + halves)[is_ground]
        self.bounds = np.array([lows.min(axis=0), highs.max(axis=0)])

    @property
    def has_edges(self) -> bool:
        return bool(np.isfinite(self.bounds).all())

    def height_below(self, point: np.ndarray) -> float:
        """Of the first surface under this point, or NaN."""
        only_ground = np.eye(6, dtype=np.uint8)[0]
        depth = mujoco.mj_ray(
            self._model, self._data, point, [0, 0, -1], only_ground, True, -1, None
        )
        return point[2] - depth if depth >= 0 else np.nan

    def placed(self, robot: Robot) -> np.ndarray:
        """Its `qpos`, moved straight up or down until a foot just touches.

        That is the ground beneath where the file has it, or else the next above with room for it.
        """
        points = robot.underside + robot.qpos[robot.base_qpos[:3]]
        for rise in robot.height * np.array([1, 2, 4, 8, 16, 64]):
            top = points[:, 2].min() + rise
            gaps = np.array([z - self.height_below(np.array([x, y, top])) for x, y, z in points])
            if np.isnan(gaps[: len(robot.feet)]).any():
                continue
            qpos = robot.qpos.copy()
            qpos[robot.base_qpos[2]] -= np.nanmin(gaps)
            if self._overlap(robot, qpos) < 0.1 * robot.height:
                return qpos
        raise SurefootError(
            'The scene has no ground under the robot. Add <geom type="plane" size="0 0 1"/> to its '
            "worldbody, or start the robot above the ground that it has."
        )

    def has_left(self, feet: jax.Array) -> jax.Array:
        """Whether half of the feet, at these places in the world, are past its edge or below it."""
        is_off = (feet < self.bounds[0]).any(axis=1) | (feet > self.bounds[1])[:, :2].any(axis=1)
        return jnp.mean(is_off) >= 0.5

    def _overlap(self, robot: Robot, qpos: np.ndarray) -> float:
        model, data = self._model, self._data
        data.qpos[:] = qpos
        mujoco.mj_fwdPosition(model, data)
        is_own = model.body_rootid[model.geom_bodyid] == robot.base
        geoms = data.contact.geom
        is_between = is_own[geoms].any(axis=1) & self._is_ground[geoms].any(axis=1)
        return -data.contact.dist[is_between].min(initial=0)


def _is_ground(model: mujoco.MjModel) -> np.ndarray:
    is_plane = model.geom_type == int(mujoco.mjtGeom.mjGEOM_PLANE)  # Also on a mocap body.
    is_fixed = (model.body_weldid == 0) & (model.body_mocapid[model.body_rootid] < 0)
    return colliding(model) & (is_fixed[model.geom_bodyid] | is_plane)


def _add_floor(spec: mujoco.MjSpec, model: mujoco.MjModel) -> None:
    """It has none of the file's defaults, and leaves friction and softness to what touches it."""
    plane = mujoco.mjtGeom.mjGEOM_PLANE
    floor = spec.worldbody.add_geom(mujoco.MjSpec().default, type=plane, size=[0, 0, 0.05])
    floor.contype = floor.conaffinity = _EVERY_KIND
    floor.friction, floor.rgba = [0, 0, 0], [0.8, 0.8, 0.8, 1]
    # A geom with condim="1" counts on the floor's 3, and so on an equal priority.
    if (model.geom_condim[colliding(model)] > 1).all():
        floor.priority = model.geom_priority.min() - 1
    if not spec.lights:
        spec.worldbody.add_light(pos=[0, 0, 3], type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
