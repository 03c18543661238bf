"""What the joints and the feet go through.

A torque peaks and a foot lands between two actions, where an env shows nothing. So each recorded
step is taken again in plain C MuJoCo, and every step of the physics is measured, with its contacts.
"""

import copy
import math
from typing import NamedTuple, TypedDict

import mujoco
import numpy as np
from scipy import ndimage

from surefoot.core.errors import SurefootError
from surefoot.robots import servos
from surefoot.robots.stance import name_of

_LONGEST_STEP = 0.002  # With 5 ms, torques come out a tenth too high, and slip a fifth too low.
_BOUNCE = 0.03  # Seconds in the air that are no step.
_NEARLY = 0.95  # Of a limit.


class Joint(TypedDict):
    """In SI units. A limit is None where the model has none. `at_*` are shares of the time."""

    name: str
    torque_rms: float
    torque_p99: float
    torque_peak: float
    torque_limit: float | None
    at_torque_limit: float
    speed_rms: float
    speed_peak: float
    speed_limit: float | None
    at_stop: float
    shake: float  # The amplitude with which its control zigzags from step to step.
    shake_torque: float


class Foot(TypedDict):
    name: str
    slip: float  # The speed of its points of contact along the ground, weighted by their load.
    impact: float | None  # Its speed into the ground as it lands.
    peak_force: float  # In the robot's weights.
    clearance: float | None  # How far it rises in a step.
    frequency: float
    duty: float  # The share of the time that it is down.


class Motion(NamedTuple):
    """Of one trial. Each has a row for each step of the physics."""

    position: np.ndarray  # A column for each actuator.
    speed: np.ndarray
    torque: np.ndarray
    height: np.ndarray  # A column for each geom.
    load: np.ndarray
    slip: np.ndarray  # Times the load, as is the friction.
    friction: np.ndarray
    descent: np.ndarray
    zigzag: np.ndarray  # Of the controls, with a row for each action.


class Mechanics:
    """Of the actuators that drive a hinge or a slide, and of the bodies that bear the robot."""

    def __init__(self, model: mujoco.MjModel, base: int, trials: list[dict[str, np.ndarray]]):
        self._model = model = copy.copy(model)
        if not model.nhistory:  # The buffer of a delay has room for only so many steps.
            model.opt.timestep /= np.ceil(model.opt.timestep / _LONGEST_STEP)
        self._base = model.body_rootid[base]
        self._is_own = (model.body_rootid[model.geom_bodyid] == self._base).tolist()
        self._is_fixed = (model.body_treeid[model.geom_bodyid] < 0).tolist()
        self._actuators = [
            x for x in servos.enabled(model) if servos.joint_of(model, x) is not None
        ]
        self._joints = model.actuator_trnid[self._actuators, 0]
        self._weight = model.body_subtreemass[self._base] * np.linalg.norm(model.opt.gravity)
        self.timestep = model.opt.timestep
        self.motions = [self._replayed(states) for states in trials]
        if not self.motions:
            raise SurefootError(
                "Every episode ended within three steps, so there is nothing to measure."
            )
        self.whole = Motion(*map(np.concatenate, zip(*self.motions, strict=True)))
        owners, loads = model.body_weldid[model.geom_bodyid], self.whole.load.mean(axis=0)
        bearing = np.flatnonzero(np.bincount(owners, loads) > 0.02 * self._weight)
        feet = (np.flatnonzero((owners == x) & (loads > 0)) for x in bearing)
        self.geoms_of_feet = [x for x in feet if not self._is_wheel(x[loads[x].argmax()])]

    def joints(self) -> list[Joint]:
        return [self._joint(i) for i in range(len(self._joints))]

    def feet(self) -> list[Foot]:
        return [self._foot(geoms) for geoms in self.geoms_of_feet]

    def friction(self) -> float | None:
        """The coefficient between the robot and the ground."""
        load = self.whole.load.sum()
        return float(self.whole.friction.sum() / load) if load else None

    def is_down(self, motion: Motion, geoms: np.ndarray) -> np.ndarray:
        in_the_air = motion.load[:, geoms].sum(axis=1) == 0
        shortest = np.ones(max(round(_BOUNCE / self.timestep), 1))
        return ~ndimage.binary_opening(in_the_air, shortest)

    def _joint(self, column: int) -> Joint:
        model, actuator = self._model, self._actuators[column]
        joint, whole = model.joint(self._joints[column]), self.whole
        position, speed, torque = (x[:, column] for x in whole[:3])
        low, high = servos.torque_range(model, actuator)
        limit, (gain, top_speed) = max(-low, high), servos.gain_and_top_speed(model, actuator)
        available = np.where(torque > 0, high, -low)
        if top_speed:
            available = np.minimum(available, limit * (1 - speed * np.sign(torque) / top_speed))
        from_middle = np.abs(position - joint.range.mean()) / (np.ptp(joint.range) / 2 or 1)
        shake = _rms(whole.zigzag[:, column])
        return Joint(
            name=name_of(model, "joint", joint.id),
            torque_rms=_rms(torque),
            torque_p99=float(np.percentile(np.abs(torque), 99)),
            torque_peak=float(np.abs(torque).max()),
            torque_limit=limit if np.isfinite(limit) else None,
            at_torque_limit=float(np.mean(np.abs(torque) >= _NEARLY * available)),
            speed_rms=_rms(speed),
            speed_peak=float(np.abs(speed).max()),
            speed_limit=top_speed or None,
            at_stop=float(joint.limited[0] * np.mean(from_middle > 0.99)),
            shake=shake,
            shake_torque=shake * gain,
        )

    def _foot(self, geoms: np.ndarray) -> Foot:
        model, whole, rises, landings = self._model, self.whole, [], []
        for motion in self.motions:
            height = motion.height[:, geoms].min(axis=1)
            for (swing,) in ndimage.find_objects(ndimage.label(~self.is_down(motion, geoms))[0]):
                if swing.start > 0 and swing.stop < len(height):
                    rises.append(height[swing].max() - height[[swing.start, swing.stop]].mean())
                    landings.append(motion.descent[swing.stop, geoms].max())
        loads = whole.load[:, geoms]
        load, main = loads.sum(axis=1), geoms[loads.sum(axis=0) > 0.9 * loads.sum()]
        name = model.geom(main[0]).name if main.size else ""
        return Foot(
            name=name or name_of(model, "body", model.geom_bodyid[geoms[0]]),
            slip=float(whole.slip[:, geoms].sum() / load.sum()),
            impact=float(np.median(landings)) if landings else None,
            peak_force=float(np.percentile(load[load > 0], 99) / self._weight),
            clearance=float(np.median(rises)) if rises else None,
            frequency=len(rises) / len(load) / self.timestep,
            duty=float(self.is_down(whole, geoms).mean()),
        )

    def _is_wheel(self, geom: int) -> bool:
        """Whether it is centred on a hinge of its own that has no stops."""
        model, data = self._model, mujoco.MjData(self._model)
        mujoco.mj_kinematics(model, data)
        is_own = model.jnt_bodyid == model.body_weldid[model.geom_bodyid[geom]]
        turns = is_own & (model.jnt_type == int(mujoco.mjtJoint.mjJNT_HINGE)) & ~model.jnt_limited
        off_axis = np.cross(data.geom_xpos[geom] - data.xanchor[turns], data.xaxis[turns])
        return bool((np.linalg.norm(off_axis, axis=1) < 0.05 * model.geom_rbound[geom]).any())

    def _replayed(self, states: dict[str, np.ndarray]) -> Motion:
        model, data, rows = self._model, mujoco.MjData(self._model), []
        qpos, dofs = model.jnt_qposadr[self._joints], model.jnt_dofadr[self._joints]
        for i, seconds in enumerate(np.diff(states["time"])):
            for name, values in states.items():
                setattr(data, name, values[i].reshape(np.shape(getattr(data, name))))
            data.ctrl = states["ctrl"][i + 1]
            for _ in range(round(seconds / self.timestep)):
                position, qvel = data.qpos[qpos], data.qvel.copy()
                mujoco.mj_step(model, data)
                of_joints = (position, qvel[dofs], data.qfrc_actuator[dofs])
                rows.append((*of_joints, data.geom_xpos[:, 2].copy(), *self._touches(data, qvel)))
        zigzag = np.diff(states["ctrl"][:, self._actuators], 2, axis=0) / 4
        return Motion._make([*map(np.array, zip(*rows, strict=True)), zigzag])

    def _touches(self, data: mujoco.MjData, qvel_before: np.ndarray) -> np.ndarray:
        """Of the robot with what does not move."""
        model, force, jacobian = self._model, np.zeros(6), np.zeros((3, self._model.nv))
        load, slip, friction, descent = touches = np.zeros((4, model.ngeom))
        for i, (first, second) in enumerate(data.contact.geom.tolist()):
            ground, geom = (first, second) if self._is_fixed[first] else (second, first)
            mujoco.mj_contactForce(model, data, i, force)
            if not (self._is_fixed[ground] and self._is_own[geom] and force[0]):
                continue
            contact = data.contact[i]
            mujoco.mj_jac(model, data, jacobian, None, contact.pos, model.geom_bodyid[geom])
            along_axes = contact.frame.reshape(3, 3) @ jacobian  # The first is the normal.
            before, after = along_axes @ qvel_before, along_axes @ data.qvel
            load[geom] += force[0]
            slip[geom] += force[0] * math.hypot(*(before + after)[1:]) / 2
            friction[geom] += force[0] * contact.friction[0] * (contact.dim > 1)
            descent[geom] = max(descent[geom], abs(before[0]))
        return touches


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
