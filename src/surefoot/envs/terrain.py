"""Endless terrain: a few mocap boxes that follow the robot, at heights that follow from the cell.

It is plain state in `Data` and `info`, so resets, resumes, fault records and every backend have it.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from ml_collections import ConfigDict
from mujoco import mjx

from surefoot.core.env import Info
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings, numbers_in
from surefoot.envs.ground import Ground, turned
from surefoot.envs.terrain_kinds import Kind, random_of
from surefoot.robots import archives
from surefoot.robots.robot import Robot, two_digits

_MOST_BOXES = 200
_OF_A_GEOM = (
    *("contype", "conaffinity", "condim", "priority", "friction"),
    *("solref", "solimp", "margin", "gap", "adhesion"),
)
_OF_A_PAIR = (
    "condim",
    "friction",
    "solref",
    "solreffriction",
    "solimp",
    "margin",
    "gap",
    "adhesion",
)


class Terrain:
    """Takes the place of the scene's ground in the spec, and touches the robot as that did.

    Attributes:
        kinds: their names, in the order of `info["terrain_kind"]`.
        step_height: of the tallest step. An episode's is `info["terrain_step"]`.
        levels: the shares of that which episodes draw from.
        cell: the length and the width of a box.
    """

    INFO = ("terrain_kind", "terrain_step", "terrain_seed")
    is_level = has_edges = False

    def __init__(
        self,
        spec: mujoco.MjSpec,
        ground: Ground,
        robot: Robot,
        kinds: list[str],
        known: Mapping[str, Kind],
        config: ConfigDict,
    ) -> None:
        self.kinds = list(dict.fromkeys(kinds))
        self._functions = [known[name] for name in self.kinds]
        self._draws = np.array([self.kinds.index(name) for name in kinds])
        self._robot, sizes = robot, default_sizes(robot, config)
        self.step_height, tread = (
            numbers_in(f"terrain.{key}", sizes[key] if config[key] is None else config[key], 1)[0]
            for key in ("step_height", "tread")
        )
        if self.step_height > robot.length:
            raise SurefootError(
                f"terrain.step_height is in metres, and {self.step_height:g} is more than the "
                f"robot's leg, of {robot.length:.2f} m. Lower it."
            )
        self.cell, self._depth = tread * np.array([1, 2]), max(3 * self.step_height, robot.length)
        levels = sizes["levels"] if config.levels is None else config.levels
        count = len(levels) if isinstance(levels, list | tuple) else 1
        self.levels = numbers_in("terrain.levels", levels, max(count, 1), "0 or more")
        self.settings = {"step_height": self.step_height, "tread": tread, "levels": self.levels}
        self.name = f"endless {', '.join(self.kinds)}, with steps of up to {self.step_height:g} m"

        self._touching, corners = ground.touching()
        self.qpos, halves = ground.qpos.copy(), np.ptp(corners, axis=0) / 2
        self.qpos[robot.base_qpos[:3]] -= [*corners.mean(axis=0)[:2], ground.soles]
        radius = np.hypot(*halves[:2])
        self._platform = np.ceil((radius + 0.1 * robot.length) / self.cell - 0.5)
        # Tilted boxes would leave gaps, so those of a kind with slopes are closer together.
        self._pitches = np.array([self._pitch(name, known[name]) for name in self.kinds])
        # In full stride, or as it topples.
        reach = max(radius + 0.45 * robot.length, halves[2] + 0.1 * robot.length)
        self._window = np.ceil(2 * reach / self._pitches.min(axis=0)).astype(int) + 1
        if self._window.prod() > _MOST_BOXES:
            raise SurefootError(
                f"With treads of {tread:g} m, this robot needs {self._window.prod()} boxes under "
                f"it, and the limit is {_MOST_BOXES}. Raise terrain.tread."
            )
        self._replace(spec, ground)

    def first_info(self, rng: jax.Array) -> Info:
        kind, level, seed = jax.random.randint(rng, (3,), 0, 2**31 - 1)
        return {
            "terrain_kind": jnp.array(self._draws, jnp.int32)[kind % len(self._draws)],
            "terrain_step": self.step_height * jnp.array(self.levels)[level % len(self.levels)],
            "terrain_seed": seed,
        }

    def heights(self, points: jax.Array, info: Info) -> jax.Array:
        """Of the ground at each x and y."""
        pitch = jnp.array(self._pitches)[info["terrain_kind"]]
        cells = jnp.round(points / pitch)
        tops, rise = jax.jvp(lambda x: self._tops(x, info), [cells], [points / pitch - cells])
        return tops + rise

    def follow(self, data: mjx.Data, info: Info) -> mjx.Data:
        """Moves the boxes that the robot has left behind to where it is heading."""
        positions, quaternions = self.boxes(data.geom_xpos, info, self._window)
        return data.replace(
            mocap_pos=data.mocap_pos.at[-len(positions) :].set(positions),
            mocap_quat=data.mocap_quat.at[-len(positions) :].set(quaternions),
        )

    def boxes(self, geom_xpos: jax.Array, info: Info, window: np.ndarray) -> tuple[jax.Array, ...]:
        """Each keeps its cell until that leaves the window, so none moves under the robot."""
        pitch = jnp.array(self._pitches)[info["terrain_kind"]]
        cells = _slots(window)
        cells += window * jnp.round((self._middle(geom_xpos) / pitch - cells) / window)
        tops, slopes_of = jax.vjp(lambda x: self._tops(x, info), cells)
        (slopes,) = slopes_of(jnp.ones_like(tops))
        normals = jnp.column_stack([-slopes / pitch, jnp.ones_like(tops)])
        normals /= jnp.linalg.norm(normals, axis=1, keepdims=True)
        x, y, z = normals.T
        quaternions = jnp.column_stack([1 + z, -y, x, 0 * z]) / jnp.sqrt(2 + 2 * z)[:, None]
        return jnp.column_stack([cells * pitch, tops]), quaternions

    def cells_from_platform(self, geom_xpos: jax.Array) -> jax.Array:
        """Along x, as stairs run."""
        return jnp.abs(self._middle(geom_xpos)[0]) / self.cell[0] - self._platform[0] - 0.5

    def spread(self, starts: np.ndarray) -> np.ndarray:
        """Most face the stairs, more or less, since that is how a robot is driven at them."""
        robot, forward = self._robot, np.zeros(3)
        mujoco.mju_rotVecQuat(forward, robot.axes[:, 0], self.qpos[robot.base_qpos[3:]])
        angles = np.random.default_rng(0).normal(
            -np.arctan2(forward[1], forward[0]), 0.7, len(starts)
        )
        return np.array(
            [turned(x, robot, np.zeros(2), angle) for x, angle in zip(starts, angles, strict=True)]
        )

    def drawn(self, spec: mujoco.MjSpec, window: np.ndarray) -> mujoco.MjModel:
        """The model with this many more boxes, which are only for show."""
        for body in spec.bodies[-self._window.prod() :]:
            body.geoms[0].rgba[3] = 0
        for plane in (x for x in spec.geoms if x.type == mujoco.mjtGeom.mjGEOM_PLANE):
            plane.type, plane.size = mujoco.mjtGeom.mjGEOM_BOX, [1, 1, 1]  # Viser draws any plane.
        for i, (x, y) in enumerate(_slots(window)):
            box = self._add_box(spec, f"surefoot_scenery_{i}")
            box.contype = box.conaffinity = 0
            box.rgba[:3] *= 0.8 if x % 2 else 1
            box.rgba[:3] *= 0.94 if y % 2 else 1
        return archives.compiled(spec)

    def _add_box(self, spec: mujoco.MjSpec, name: str) -> mujoco.MjsGeom:
        """The origin of its body is the middle of its top."""
        body, half = spec.worldbody.add_body(name=name, mocap=True), self._depth / 2
        box = body.add_geom(mujoco.MjSpec().default, name=name, type=mujoco.mjtGeom.mjGEOM_BOX)
        box.size, box.pos, box.rgba = [*self.cell / 2, half], [0, 0, -half], [0.6, 0.62, 0.66, 1]
        return box

    def _middle(self, geom_xpos: jax.Array) -> jax.Array:
        places = geom_xpos[self._touching, :2]
        return (places.min(axis=0) + places.max(axis=0)) / 2

    def _tops(self, cells: jax.Array, info: Info) -> jax.Array:
        is_off = jnp.abs(cells) > self._platform
        off = jnp.where(is_off, cells - jnp.sign(cells) * self._platform, 0)
        random, zero = random_of(info["terrain_seed"]), jnp.zeros(1)
        steps = jnp.zeros(cells.shape[:-1])
        for kind, function in enumerate(self._functions):
            own = 1.0 * function(off[..., 0], off[..., 1], random) - function(zero, zero, random)
            steps = jnp.where(info["terrain_kind"] == kind, own, steps)
        return info["terrain_step"] * steps

    def _pitch(self, name: str, function: Kind) -> np.ndarray:
        def slopes(seed: jax.Array) -> jax.Array:
            cells, random = _slots(np.array([33, 33])).T - 16, random_of(seed)
            return jax.grad(lambda x: jnp.sum(function(x[0], x[1], random), dtype=float))(cells).T

        with jax.ensure_compile_time_eval():
            steepest = np.abs(jax.jit(jax.vmap(slopes))(np.arange(8) << 28)).max(axis=(0, 1))
        if not np.isfinite(steepest).all():
            raise SurefootError(
                f"The terrain kind {name!r} has a slope that is not finite, as sqrt has at 0. Add "
                "a small number there, or round x and y."
            )
        rise = steepest * self.step_height * max(1, *self.levels)
        return self.cell**2 / np.hypot(self.cell, rise)

    def _replace(self, spec: mujoco.MjSpec, ground: Ground) -> None:
        """The old ground stays in the model, unseen and untouched, for whatever names it."""
        geoms = {geom.id: geom for geom in spec.geoms}
        floor, old = geoms[ground.underfoot], [geoms[i] for i in ground.geoms]
        names = {geom.name for geom in old} - {""}
        pairs = [x for x in spec.pairs if {x.geomname1, x.geomname2} & names]
        for i, cell in enumerate(_slots(self._window) - self._window // 2):
            box = self._add_box(spec, f"surefoot_terrain_{i}")
            box.parent.pos = [*cell * self.cell, 0]  # A level floor, for trials in plain MuJoCo.
            for field in _OF_A_GEOM:
                setattr(box, field, getattr(floor, field))
            box.friction = box.friction.clip(mujoco.mjMINMU)  # Or Warp warns of each.
            for pair in (x for x in pairs if floor.name in (x.geomname1, x.geomname2)):
                other = pair.geomname2 if pair.geomname1 == floor.name else pair.geomname1
                contact = {field: getattr(pair, field) for field in _OF_A_PAIR}
                spec.add_pair(geomname1=box.name, geomname2=other, **contact)
        for pair in pairs:
            spec.delete(pair)
        for geom in old:
            geom.contype, geom.conaffinity, geom.material, geom.rgba = 0, 0, "", [0, 0, 0, 0]
        objects = mujoco.mjtObj
        gone = [(objects.mjOBJ_GEOM, x) for x in names] + [(objects.mjOBJ_BODY, floor.parent.name)]
        for sensor in (x for x in spec.sensors if x.type == mujoco.mjtSensor.mjSENS_CONTACT):
            if (sensor.objtype, sensor.objname) in gone:
                sensor.objtype, sensor.objname = objects.mjOBJ_UNKNOWN, ""
            if (sensor.reftype, sensor.refname) in gone:
                sensor.reftype, sensor.refname = objects.mjOBJ_UNKNOWN, ""
        for key in spec.keys:  # They would put the boxes at the origin.
            key.mpos, key.mquat = [], []


def _slots(window: np.ndarray) -> np.ndarray:
    return np.indices(tuple(window), float).reshape(2, -1).T


def default_sizes(robot: Robot, config: ConfigDict) -> Settings:
    """No larger than a building's stairs. They are lower for a robot that must feel its way."""
    share = 0.2 if robot.is_biped else 0.65
    return {
        "step_height": two_digits(min(share * robot.length, 0.18) * (1 if config.scan else 0.6)),
        "tread": two_digits(min(1.15 * robot.length, 0.3)),
        "levels": [0.25, 0.5, 0.75, 1.0],
    }
