"""What a robot stands on: how it enters the model, its height, and where the robot starts."""

import copy
import functools
import warnings

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx
from scipy.spatial.transform import Rotation

from surefoot.core.env import Info
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.envs.height_map import GROUP_0, REACH, HeightMap, around
from surefoot.physics.reach import colliding
from surefoot.robots import archives
from surefoot.robots.robot import Robot

_EVERY_KIND = 2**31 - 1  # Of `contype`.
_PLANE, _MESH = int(mujoco.mjtGeom.mjGEOM_PLANE), int(mujoco.mjtGeom.mjGEOM_MESH)
_TRIES = 40  # At a place for each start.
_BESIDE = 0.2 * np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])  # A foot, in legs.


class Ground:
    """The scene's own fixed geoms. Where it has none, this adds a floor to the spec.

    Attributes:
        name: for the summary.
        qpos: the robot's standing pose on it.
        soles: their height in that pose.
        geoms: their ids, with those that are only for show.
        underfoot: the one that the robot stands on.
    """

    def __init__(self, spec: mujoco.MjSpec, robot: Robot) -> None:
        model, self.name = archives.compiled(spec), "its own ground"
        if not (_is_fixed(model) & colliding(model)).any():
            _add_floor(spec, model)
            model, self.name = archives.compiled(spec), "an added floor"
        self._model = model = _with_hulls(spec, model)
        self._data, self._robot = mujoco.MjData(model), robot
        self._is_own = model.body_rootid[model.geom_bodyid] == robot.base
        is_fixed = _is_fixed(model)
        self._is_ground = is_fixed & _touches(model, self._is_own)
        if (is_untouched := is_fixed & colliding(model) & ~self._is_ground).any():
            geom = is_untouched.argmax()
            message = f"The robot passes through geom {model.geom(geom).name or geom}. If that is "
            message += "meant as ground, give it a <pair> with each foot, or a matching contype."
            warnings.warn(message, SurefootWarning, stacklevel=1)
        # Rays are to meet the ground alone, seen or not. They stop at a plane's drawn edge.
        model.geom_group[:], model.geom_matid[:], model.geom_rgba[:, 3] = ~self._is_ground, -1, 1
        model.geom_size[model.geom_type == _PLANE] = 0
        mujoco.mj_kinematics(model, self._data)

        self.geoms, self.qpos = np.flatnonzero(is_fixed), self._placed(robot)
        soles = robot.underside + self.qpos[robot.base_qpos[:3]]
        self.soles = soles[:, 2].min()
        self.underfoot = self._below(soles[0] + [0, 0, robot.height])[1]
        self._corners = corners = _corners(model, self._data)  # With the robot as it was placed.
        self._bounds = around(corners[self._is_ground])
        covers_it = ((corners[:, 0] < soles[0]) & (corners[:, 1] > soles[0]))[:, :2].all(axis=1)
        model.geom_group[covers_it & (corners[:, 0, 2] > self.soles + robot.height)] = 1  # A roof.

    @functools.cached_property
    def _map(self) -> HeightMap:
        start, leg = self.qpos[self._robot.base_qpos[:2]], self._robot.length
        found = HeightMap(self._model, self._data, self._corners, start, leg)
        if found.is_level:
            return found
        self.name = "its own uneven ground"
        if found.is_cut:
            self.name += f", up to {REACH * leg:.0f} m from the start"
            self._bounds[:, :2] = self._bounds[:, :2].clip(start - REACH * leg, start + REACH * leg)
        return found

    @property
    def is_level(self) -> bool:
        return self._map.is_level

    @property
    def has_edges(self) -> bool:
        return bool(np.isfinite(self._bounds).any())

    def first_info(self, rng: jax.Array) -> Info:
        return {}

    def heights(self, points: jax.Array, info: Info) -> jax.Array:
        """Of the highest surface at each x and y."""
        return self._map(points)

    def follow(self, data: mjx.Data, info: Info) -> mjx.Data:
        return data

    def spread(self, starts: np.ndarray) -> np.ndarray:
        """Over uneven ground and turned every way, wherever the robot can get to and stand."""
        if (extent := self._map.extent) is None or self.is_level:
            return starts
        robot, base, rng = self._robot, self._robot.base_qpos, np.random.default_rng(0)
        home, margin = self.qpos[base[:2]], 3 * robot.length
        low, high = np.minimum(extent[0] - margin, home), np.maximum(extent[1] + margin, home)
        low, high = np.clip([low, high], *self._bounds[:, :2] + [[margin], [-margin]])
        spread = starts.copy()
        for start in spread:
            for place in low + (high - low) * rng.random((_TRIES, 2)):
                moved = turned(start, robot, home, rng.uniform(-np.pi, np.pi))
                moved[base[:2]] += place - home
                if self._map.leads_to(place) and self._stands(moved):
                    start[:] = moved
                    break
        return spread

    def touching(self) -> tuple[np.ndarray, np.ndarray]:
        """The robot's geoms that can touch it, and the corners of a box around them."""
        is_floor = np.arange(self._model.ngeom) == self.underfoot
        ids = np.flatnonzero(_touches(self._model, is_floor) & self._is_own)
        return ids, around(self._corners[ids])

    def require_nothing_loose(self) -> None:
        free = self._model.jnt_bodyid[self._model.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE)]
        for body in free[free != self._robot.base]:
            raise SurefootError(
                "Endless terrain is only under the robot, so the scene's free body "
                f"{self._model.body(body).name or body} would fall. Take it out."
            )

    def _below(self, point: np.ndarray) -> tuple[float, int]:
        """The height of the first surface under this point, or NaN, and its geom."""
        geom = np.zeros(1, np.int32)
        depth = mujoco.mj_ray(self._model, self._data, point, [0, 0, -1], GROUP_0, True, -1, geom)
        return point[2] - depth if depth >= 0 else np.nan, int(geom[0])

    def _stands(self, qpos: np.ndarray) -> bool:
        """Sets the height of the base. The ground must be there, and even enough to land on."""
        robot, data = self._robot, self._data
        data.qpos[:] = qpos
        mujoco.mj_kinematics(self._model, data)
        feet = data.site_xpos[robot.feet]
        top = min(self._bounds[1, 2], self.soles + REACH * robot.length) + robot.length
        places = (feet[:, None, :2] + robot.length * _BESIDE).reshape(-1, 2)
        under = np.array([self._below(np.array([*place, top]))[0] for place in places])
        if not np.ptp(under) < (0.1 if robot.is_biped else 0.35) * robot.length:
            return False
        qpos[robot.base_qpos[2]] += under.max() - self.soles
        return self._overlap(qpos, ~self._is_own) <= 0

    def _placed(self, robot: Robot) -> np.ndarray:
        """Its `qpos`, moved straight up or down until a foot just touches.

        That is the ground beneath where the file has it, or else the next above with room for it.
        """
        points = robot.underside + robot.qpos[robot.base_qpos[:3]]
        for rise in robot.height * np.array([1, 2, 4, 8, 16, 64]):
            top = points[:, 2].min() + rise
            gaps = np.array([z - self._below(np.array([x, y, top]))[0] for x, y, z in points])
            if np.isnan(gaps[: len(robot.feet)]).any():
                continue
            qpos = robot.qpos.copy()
            qpos[robot.base_qpos[2]] -= np.nanmin(gaps)
            if self._overlap(qpos, self._is_ground) < 0.1 * robot.height:
                return qpos
        raise SurefootError(
            'The scene has no ground under the robot. Add <geom type="plane" size="0 0 1"/> to its '
            "worldbody, or start the robot above the ground that it has."
        )

    def has_left(self, feet: jax.Array) -> jax.Array:
        """Whether half of the feet, at these places in the world, are past its edge or below it."""
        is_off = (feet < self._bounds[0]).any(axis=1) | (feet > self._bounds[1])[:, :2].any(axis=1)
        return jnp.mean(is_off) >= 0.5

    def _overlap(self, qpos: np.ndarray, others: np.ndarray) -> float:
        model, data = self._model, self._data
        data.qpos[:] = qpos
        mujoco.mj_fwdPosition(model, data)
        geoms = data.contact.geom
        is_between = self._is_own[geoms].any(axis=1) & others[geoms].any(axis=1)
        return -data.contact.dist[is_between].min(initial=0)


def turned(qpos: np.ndarray, robot: Robot, pivot: np.ndarray, angle: float) -> np.ndarray:
    """About this x and y."""
    base, qpos, quaternion = robot.base_qpos, qpos.copy(), np.zeros(4)
    cos, sin = np.cos(angle), np.sin(angle)
    qpos[base[:2]] = pivot + (qpos[base[:2]] - pivot) @ [[cos, sin], [-sin, cos]]
    mujoco.mju_mulQuat(quaternion, [np.cos(angle / 2), 0, 0, np.sin(angle / 2)], qpos[base[3:]])
    qpos[base[3:]] = quaternion
    return qpos


def _corners(model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
    """The least and the greatest of a box around each geom. A plane's are infinite."""
    rotations = data.geom_xmat.reshape(-1, 3, 3)
    middles = data.geom_xpos + np.einsum("gij,gj->gi", rotations, model.geom_aabb[:, :3])
    halves = np.einsum("gij,gj->gi", np.abs(rotations), model.geom_aabb[:, 3:])
    halves[model.geom_type == _PLANE] = np.inf
    return np.stack([middles - halves, middles + halves], axis=1)


def _is_fixed(model: mujoco.MjModel) -> np.ndarray:
    is_plane = model.geom_type == _PLANE  # Also on a mocap body.
    is_fixed = (model.body_weldid == 0) & (model.body_mocapid[model.body_rootid] < 0)
    return is_fixed[model.geom_bodyid] | is_plane


def _touches(model: mujoco.MjModel, others: np.ndarray) -> np.ndarray:
    """Marks the geoms that can touch one of those that `others` marks."""
    types = np.bitwise_or.reduce(model.geom_contype[others])
    affinities = np.bitwise_or.reduce(model.geom_conaffinity[others])
    touches = ((model.geom_contype & affinities) | (model.geom_conaffinity & types)) != 0
    touches[model.pair_geom1[others[model.pair_geom2]]] = True
    touches[model.pair_geom2[others[model.pair_geom1]]] = True
    return touches


def _with_hulls(spec: mujoco.MjSpec, model: mujoco.MjModel) -> mujoco.MjModel:
    """A copy for rays, which meet a mesh's faces. The robot meets its convex hull."""
    is_mesh = _is_fixed(model) & colliding(model) & (model.geom_type == _MESH)
    if not is_mesh.any():
        return copy.copy(model)
    hulls = spec.copy()
    for geom, twin in zip(spec.geoms, hulls.geoms, strict=True):
        if is_mesh[geom.id]:
            i = model.geom_dataid[geom.id]
            points = model.mesh_vert[model.mesh_vertadr[i] :][: model.mesh_vertnum[i]]
            turn = Rotation.from_quat(model.mesh_quat[i], scalar_first=True)
            points = turn.apply(points) + model.mesh_pos[i]  # As they were before compiling.
            twin.meshname = name = f"surefoot_hull_{geom.id}"
            hulls.add_mesh(mujoco.MjSpec().default, name=name, uservert=points.ravel())
    return archives.compiled(hulls)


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
