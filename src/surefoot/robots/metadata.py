"""What a robot's controller needs, beyond the observation terms and the driven actuators."""

import mujoco
import numpy as np

from surefoot.core.nested import Settings
from surefoot.robots.robot import Robot


def of(robot: Robot, model: mujoco.MjModel) -> Settings:
    own = np.flatnonzero(model.body_rootid[model.jnt_bodyid] == robot.base)
    by_joint = np.split(robot.qpos, model.jnt_qposadr[1:])
    actuated = [servo.joint for servo in (*robot.driven, *robot.held)]
    passive = [x for x in own[1:] if x not in actuated and model.joint(x).name]
    return {
        "command_axes": robot.axes.T.tolist(),
        "command_origin": robot.centre.tolist(),
        "standing_qpos": np.concatenate([by_joint[x] for x in own]).tolist(),
        "passive_joints": {model.joint(x).name: by_joint[x].tolist() for x in passive},
        "armature": robot.armature,
        "held_joints": {
            x.name: {
                "target": robot.ctrl[x.actuator],
                "kp": x.kp,
                "kv": x.kv,
                "torque_range": x.torque_range if np.isfinite(x.torque_range).all() else None,
                "no_load_speed": x.no_load_speed or None,
                "torque_time_constant": x.torque_time_constant or None,
            }
            for x in robot.held
        },
    }
