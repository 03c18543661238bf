"""Finds a robot's left-right mirror from where its joints and feet are as it stands."""

import mujoco
import numpy as np

from surefoot.core.mirror import NoMirror, Reflection
from surefoot.robots.robot import Robot

_FLIP = np.array([1, -1, 1])  # Of forward, left and up.
_MISMATCH = 0.15  # In leg lengths, plus 1 less the cosine between two joints' axes.


def reflections(robot: Robot, model: mujoco.MjModel) -> dict[str, Reflection]:
    """By the names that an observation term may give as its `mirror`."""
    left = np.abs(robot.axes[:, 1])
    if left.max() < 0.999:
        raise NoMirror("no axis of the base points sideways as the robot stands")
    in_base = np.where(left == left.max(), -1, 1)

    data = mujoco.MjData(model)
    data.qpos[:] = robot.qpos
    mujoco.mj_kinematics(model, data)
    rotation, joints = data.xmat[robot.base].reshape(3, 3), [x.joint for x in robot.driven]
    anchors = (data.xanchor[joints] - data.xpos[robot.base]) @ rotation - robot.centre
    axes = data.xaxis[joints] @ rotation
    is_hinge = model.jnt_type[joints] == int(mujoco.mjtJoint.mjJNT_HINGE)
    # In a mirror, a hinge also turns the other way.
    cosines = (axes * in_base * np.where(is_hinge, -1, 1)[:, None]) @ axes.T
    mismatch = _distances(anchors, in_base) / robot.length + 1 - np.abs(cosines)
    mismatch += is_hinge[:, None] != is_hinge
    order = _counterparts(mismatch, [x.name for x in robot.driven])
    signs = np.sign(cosines[np.arange(len(order)), order])

    names = robot.report["feet"].split(", ")
    feet = _counterparts(_distances(robot.footprint, _FLIP) / robot.length, names)
    coordinates = [3 * foot + axis for foot in feet for axis in range(3)]
    return {
        "joints": Reflection(order, signs.tolist()),
        "feet": Reflection(feet, [1.0] * len(feet)),
        "foot_vectors": Reflection(coordinates, _FLIP.tolist() * len(feet)),
        "base_vector": Reflection.in_place(in_base.tolist()),
        "base_rotation": Reflection.in_place((-in_base).tolist()),
    }


def _distances(points: np.ndarray, flip: np.ndarray) -> np.ndarray:
    """From each one's image to each."""
    return np.linalg.norm((points * flip)[:, None] - points, axis=2)


def _counterparts(mismatch: np.ndarray, names: list[str]) -> list[int]:
    """One on the middle plane is its own."""
    order = mismatch.argmin(axis=1).tolist()
    for i, other in enumerate(order):
        if order[other] != i or mismatch[i, other] > _MISMATCH:
            raise NoMirror(f"{names[i]} has no counterpart on the other side, in this pose")
    return order
