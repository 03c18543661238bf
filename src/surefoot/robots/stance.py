"""How a legged robot stands in one pose: on which feet, which way round, and whether it can."""

from collections.abc import Sequence

import mujoco
import numpy as np

from surefoot.core.errors import SurefootError, require_choice, suggest
from surefoot.physics.reach import colliding

AXES = {"x": (1, 0, 0), "y": (0, 1, 0), "z": (0, 0, 1)}
AXES |= {f"-{name}": (-x, -y, -z) for name, (x, y, z) in AXES.items()}
_FAR = 1000.0
# Of the height of the centre of mass. A pose is seldom quite level.
_TOUCHING, _NEARLY = 0.03, 0.15


def with_probe(spec: mujoco.MjSpec) -> mujoco.MjSpec:
    """A copy with a plane far below, to measure heights from. It comes last, so no id moves."""
    spec = spec.copy()
    probe = spec.worldbody.add_body(pos=[0, 0, -_FAR])
    plane = {"type": mujoco.mjtGeom.mjGEOM_PLANE, "size": [0, 0, 1]}
    probe.add_geom(mujoco.MjSpec().default, contype=0, conaffinity=0, **plane)
    return spec


def name_of(model: mujoco.MjModel, kind: str, index: int) -> str:
    return getattr(model, kind)(int(index)).name or f"{kind} {index}"


class Stance:
    """A robot in one pose.

    Args:
        model: with the probe.
        base: the free body.
        joints: those that the policy drives.
        feet: the names of geoms or bodies, or None to take the lowest.

    Attributes:
        bodies: the feet, each by its uppermost body.
        soles: the middle of what each stands on, in the world.
        height: of the centre of mass, above the soles.
        clearance: of the base's own geoms, above them.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        base: int,
        joints: list[int],
        qpos: np.ndarray,
        feet: Sequence[str] | None,
    ) -> None:
        self._model, self._base, self._joints, self.qpos = model, base, joints, qpos
        self._data = data = mujoco.MjData(model)
        data.qpos[:] = qpos
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        own = np.flatnonzero(colliding(model) & (model.body_rootid[model.geom_bodyid] == base))
        if not own.size:
            raise SurefootError('No geom of the robot collides. Give its feet contype="1".')
        self._bottoms = {geom: self._bottom(geom) for geom in own.tolist()}
        self._ground = min(point[2] for point in self._bottoms.values())
        self.height = data.subtree_com[base, 2] - self._ground
        groups = self._lowest() if feet is None else [self._named(name) for name in feet]
        self._groups = groups = [self._touching(geoms) for geoms in groups]
        self.bodies = [int(model.geom_bodyid[geoms].min()) for geoms in groups]
        self._corners = [np.concatenate([self._outline(x) for x in geoms]) for geoms in groups]
        self.soles = np.stack([(x.min(axis=0) + x.max(axis=0)) / 2 for x in self._corners])
        self._are_stated = feet is not None
        of_base = model.body_weldid[model.geom_bodyid] == base
        belly = min((x[2] for geom, x in self._bottoms.items() if of_base[geom]), default=np.inf)
        self.clearance = belly - self.soles[:, 2].min()

    def flaw(self, moved: list[int]) -> str | None:
        """Why it cannot stand like this. Joints that were `moved` are held to their ranges too."""
        model, data = self._model, self._data
        for joint in (model.joint(x) for x in (*self._joints, *moved)):
            angle, (low, high) = data.qpos[joint.qposadr[0]], joint.range
            if (
                joint.limited[0]
                and len(joint.qpos0) == 1
                and not low - 0.01 <= angle <= high + 0.01
            ):
                return f"{joint.name} is at {angle:g}, outside its range of {low:g} to {high:g}"
        for body, corners in zip(self.bodies, self._corners, strict=True):
            if not self._leg(body) or not (self._are_stated or self._is_a_tip(body, corners)):
                return f"it rests on {name_of(model, 'body', body)}, which is no foot"
        if self.clearance < _TOUCHING * self.height:
            return f"it rests on {name_of(model, 'body', self._base)}, which is no foot"
        if len(set(self.bodies)) < len(self.bodies):
            return "feet names one foot twice"
        if len(self.bodies) < 2:
            return f"it has only {self.names()[0]} to stand on"
        offsets = (np.concatenate(self._corners) - data.subtree_com[self._base])[:, :2]
        angles = np.linspace(0, 2 * np.pi, 65)
        if (offsets @ [np.cos(angles), np.sin(angles)]).max(axis=0).min() < -_NEARLY * self.height:
            return f"its centre of mass is not above {' and '.join(self.names())}"
        return None

    def names(self) -> list[str]:
        """Of each foot's geom, or of its body if it has several."""
        model = self._model
        return [
            (not others and model.geom(geom).name) or name_of(model, "body", body)
            for body, (geom, *others) in zip(self.bodies, self._groups, strict=True)
        ]

    def leg_length(self) -> float:
        return float(np.linalg.norm(self._hips() - self.soles, axis=1).mean())

    def centre(self) -> np.ndarray:
        """The middle of the hips, in the base's frame, whose own origin may be anywhere."""
        rotation = self._data.xmat[self._base].reshape(3, 3)
        return (self._hips().mean(axis=0) - self._data.xpos[self._base]) @ rotation

    def has_legs_as_drawn(self) -> bool:
        at = self._model.jnt_qposadr[[x for body in self.bodies for x in self._leg(body)]]
        return np.allclose(self._data.qpos[at], self._model.qpos0[at])

    def wheels(self) -> list[int]:
        """The driven joints that can turn right round under a foot without lifting it."""
        model, found = self._model, []
        for body, geoms in zip(self.bodies, self._groups, strict=True):
            joint = model.joint(self._leg(body)[-1])
            has_stops = joint.limited[0] and np.ptp(joint.range) < 6.2  # Less than a turn.
            if has_stops or abs(self._data.xaxis[joint.id, 2]) > 0.7:
                continue
            heights = [self._height_when_turned(geoms, joint.id, x) for x in (0, 1, 2, 4)]
            if np.ptp(heights) < _TOUCHING * self.height:
                found.append(joint.id)
        return found

    def forward(self) -> str:
        """The base's x axis, unless both the hinges and the hips say that it points sideways."""
        rotation = self._data.xmat[self._base].reshape(3, 3)
        legs = list({joint for body in self.bodies for joint in self._leg(body)})
        hinges = np.square(self._data.xaxis[legs] @ rotation).sum(axis=0)
        spread = np.ptp(self._hips() @ rotation, axis=0)
        is_long = (spread[0] > spread[1:].max()) == (len(self.bodies) > 2)  # A biped is wide.
        if (hinges[0] > 1.2 * hinges[1:].max() and not is_long) or abs(rotation[2, 0]) > 0.7:
            raise SurefootError(
                "The robot does not seem to face along its base's x axis. Set forward to the axis "
                "of the base that it does face, such as y or -y, or to x if that is right."
            )
        return "x"

    def axes(self, forward: str) -> np.ndarray:
        """The columns are forward, left and up, in the base's frame."""
        require_choice("forward", forward, AXES)
        up = self._data.xmat[self._base].reshape(3, 3)[2]
        if np.linalg.norm(left := np.cross(up, AXES[forward])) < 0.7:
            raise SurefootError(f"forward={forward} points up or down as the robot stands.")
        left /= np.linalg.norm(left)
        return np.stack([np.cross(left, up), left, up], axis=1)

    def footprint(self, axes: np.ndarray) -> np.ndarray:
        """Where each foot is from the centre, along these axes."""
        rotation = self._data.xmat[self._base].reshape(3, 3)
        return (self.soles - self._hips().mean(axis=0)) @ rotation @ axes

    def gap(self, axes: np.ndarray) -> float:
        left = self._data.xmat[self._base].reshape(3, 3) @ axes[:, 1]
        sideways = (np.concatenate(self._corners) - self.soles.mean(axis=0)) @ left
        return 2 * float(np.abs(sideways).min())

    def leg_joints(self) -> list[int]:
        """The driven joints above a foot, or in one."""
        model = self._model
        own = [x for x in self._joints if set(self.bodies) & {*self._lineage(model.jnt_bodyid[x])}]
        return [*own, *(joint for body in self.bodies for joint in self._leg(body))]

    def parts_of_feet(self) -> list[dict[int, np.ndarray]]:
        """For each foot, the bodies that can bear its load, and the sole in each one's frame."""
        model, data, feet = self._model, self._data, []
        bodies = sorted({int(model.geom_bodyid[geom]) for geom in self._bottoms})
        for geoms, sole in zip(self._groups, self.soles, strict=True):
            touching = set(model.geom_bodyid[geoms].tolist())
            parts = [x for x in bodies if touching.intersection(self._lineage(x))]
            feet.append({x: (sole - data.xpos[x]) @ data.xmat[x].reshape(3, 3) for x in parts})
        return feet

    def underside(self) -> np.ndarray:
        """The points that could touch the ground first, in the world. Each foot's lowest leads."""
        lowest = [self._bottoms[geoms[0]] for geoms in self._groups]
        lowest.append(min(self._bottoms.values(), key=lambda x: x[2]))  # If the feet are misstated.
        return np.concatenate([lowest, *self._corners])

    def _hips(self) -> np.ndarray:
        return self._data.xanchor[[self._leg(body)[0] for body in self.bodies]]

    def _lowest(self) -> list[list[int]]:
        """Geoms of one leg go together, as a heel and its toes do."""
        feet: dict[tuple[int, ...], list[int]] = {}
        for geom, (_, _, z) in self._bottoms.items():
            leg = tuple(self._leg(self._model.geom_bodyid[geom]))
            if z <= self._ground + (_NEARLY if leg else _TOUCHING) * self.height:
                above = (x for x in feet if x and leg[: len(x)] == x)
                feet.setdefault(next(above, leg), []).append(geom)
        return list(feet.values())

    def _named(self, name: str) -> list[int]:
        model, choices = self._model, dict[str, list[int]]()
        for geom in self._bottoms:
            body = model.geom_bodyid[geom]
            parts = [x for x in self._lineage(body) if self._leg(x) == self._leg(body)]
            for owner in {model.geom(geom).name, *(model.body(x).name for x in parts)} - {""}:
                choices.setdefault(owner, []).append(geom)
        if name not in choices:
            raise SurefootError(
                f"feet names {name!r}, which is no colliding geom or body of the robot. "
                + suggest(name, choices)
            )
        return choices[name]

    def _touching(self, geoms: list[int]) -> list[int]:
        heights = {geom: self._bottoms[geom][2] for geom in geoms}
        level = min(heights.values()) + _TOUCHING * self.height
        return sorted((x for x in geoms if heights[x] <= level), key=heights.__getitem__)

    def _height_when_turned(self, geoms: list[int], joint: int, angle: float) -> float:
        model, data = self._model, self._data
        data.qpos[model.jnt_qposadr[joint]] += angle
        mujoco.mj_kinematics(model, data)
        height = min(self._bottom(geom)[2] for geom in geoms)
        data.qpos[:] = self.qpos
        mujoco.mj_kinematics(model, data)
        return height

    def _bottom(self, geom: int, up: Sequence[float] = (0, 0, 1)) -> np.ndarray:
        """Its lowest point, if that way were up."""
        model, data, probe = self._model, self._data, self._model.ngeom - 1
        mujoco.mju_quatZ2Vec(quat := np.zeros(4), np.array(up, float))
        mujoco.mju_quat2Mat(data.geom_xmat[probe], quat)
        mujoco.mj_geomDistance(model, data, probe, geom, 2 * _FAR, ends := np.zeros(6))
        return ends[3:]

    def _outline(self, geom: int) -> np.ndarray:
        """Where it would touch the ground if it rocked a little: a sole's corners, or a tip."""
        return np.stack([self._bottom(geom, (x, y, 1)) for x in (-0.1, 0.1) for y in (-0.1, 0.1)])

    def _is_a_tip(self, body: int, corners: np.ndarray) -> bool:
        """Where a robot kneels or sits, its leg goes on past the place that touches the ground."""
        model, data, joint = self._model, self._data, self._leg(body)[-1]
        limb = [x for x in self._bottoms if joint in self._leg(model.geom_bodyid[x])]
        beyond = [x for x in limb if self._leg(model.geom_bodyid[x])[-1] != joint]
        longest, touch = (
            np.linalg.norm(points - data.xanchor[joint], axis=1).max()
            for points in (data.geom_xpos[limb], corners)
        )
        rises = (data.geom_xpos[beyond, 2] > self._ground + _NEARLY * self.height).any()
        return bool(touch > longest / 2 and not rises)

    def _lineage(self, body: int) -> list[int]:
        return [int(body), *self._lineage(self._model.body_parentid[body])] if body else []

    def _leg(self, body: int) -> list[int]:
        """The driven joints from the base down to this body."""
        return sorted(x for x in self._joints if self._model.jnt_bodyid[x] in self._lineage(body))
