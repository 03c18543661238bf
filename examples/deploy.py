"""The robot's side of an exported policy, from the file's metadata alone. No JAX runs here.

    python examples/deploy.py run/policy.onnx my_robot.xml --command 0.5 0 0 --seconds 20

`Controller` is what goes onto the robot. `Simulation` stands in for its sensors and motor drivers.
"""

import argparse
import json
import sys
from collections import deque

import mujoco
import numpy as np
import onnxruntime

TEXT = ("obs_key", "ctrl", "torque")  # The rest of the metadata is JSON.
DRIVER_RATE = 2000  # Hz. A motor driver closes its loop far more often than the policy acts.


class Controller:
    """From sensor readings and a command to each motor's control, once in a control period."""

    def __init__(self, path):
        self.policy = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        stored = self.policy.get_modelmeta().custom_metadata_map
        self.meta = meta = {k: x if k in TEXT else json.loads(x) for k, x in stored.items()}
        needed = ("observation_terms", "control_period", "joint_names", "ctrl", "torque")
        if missing := [key for key in needed if key not in meta]:
            sys.exit(f"The metadata of {path} lacks {', '.join(missing)}. See the tutorial.")
        self.history = deque(maxlen=meta.get("observation_history", 1))
        self.action, self.steps = np.zeros(meta["action_size"]), 0
        self.ctrl = np.array(meta.get("default_pose", self.action))

    def step(self, readings, command):
        meta = self.meta
        phase = 2 * np.pi * meta.get("clock_frequency", 0) * self.steps * meta["control_period"]
        clock = np.array([np.sin(phase), np.cos(phase)]) * np.any(command)
        known = readings | {"command": command, "last_action": self.action, "clock": clock}
        obs = []
        for term in meta["observation_terms"]:
            if np.size(known.get(term["name"], ())) != term["size"]:
                sys.exit(f"No sensor gives the observation term {term}. Add it to `readings`.")
            obs.append((np.ravel(known[term["name"]]) - term["offset"]) * term["scale"])
        self.history.extend([np.concatenate(obs)] * (1 if self.history else self.history.maxlen))

        stacked = np.concatenate(self.history, dtype=np.float32)[None]
        (self.action,), (fault,) = self.policy.run(["action", "fault"], {"obs": stacked})
        if fault:
            sys.exit("A reading is not finite, or far out of range. Stop the motors.")
        base = meta["ctrl"].rpartition(" + ")[0]
        start = (meta | readings | {"previous_ctrl": self.ctrl})[base] if base else 0
        ctrl = start + np.multiply(meta.get("action_scale", 1), self.action)
        self.ctrl, self.steps = np.clip(ctrl, *ranges(meta, "control_range")), self.steps + 1
        return self.ctrl


def ranges(meta, key):
    """The lower and the upper ends. A motor with no limit has null."""
    listed = meta.get(key, [None] * meta["action_size"])
    return np.transpose([ends or (-np.inf, np.inf) for ends in listed])


def driver(meta):
    """Returns the function from the controls and the joints' state to the torques."""
    kp, kv, gear = (np.array(meta.get(key, 1), float) for key in ("kp", "kv", "gear"))
    law = {
        "kp * (ctrl - joint_position) - kv * joint_velocity": lambda u, q, v: kp * (u - q) - kv * v,
        "kv * (ctrl - joint_velocity)": lambda u, q, v: kv * (u - v),
        "gear * ctrl": lambda u, q, v: gear * u,
        "ctrl": lambda u, q, v: u,
    }[meta["torque"]]
    (low, high), top = ranges(meta, "torque_range"), np.array(meta.get("no_load_speed", np.inf))

    def torque(ctrl, position, velocity):
        wanted = law(ctrl, position, velocity)
        wanted = np.clip(wanted, high * (-1 - velocity / top), high * (1 - velocity / top))
        return np.clip(wanted, low, high)

    return torque


class Simulation:
    """The robot's own MJCF in C MuJoCo, with its actuators switched off and torques applied."""

    def __init__(self, path, meta):
        try:
            model = (spec := mujoco.MjSpec.from_file(path)).compile()
        except ValueError as error:
            sys.exit(f"{error}\nThe run's own robot-*.mjz can take the place of {path}.")
        collides = (model.geom_contype | model.geom_conaffinity) != 0
        collides[model.pair_geom1] = collides[model.pair_geom2] = True
        if not collides[model.body_weldid[model.geom_bodyid] == 0].any():
            floor = spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
            floor.contype, floor.conaffinity, floor.condim = 2**31 - 1, 2**31 - 1, 3
        self.model = model = spec.compile()
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_ACTUATION)
        self.data = data = mujoco.MjData(model)

        held = meta.get("held_joints", {})
        names = {model.joint(i).name for i in range(model.njnt)}
        if missing := [name for name in (*meta["joint_names"], *held) if name not in names]:
            sys.exit(f"{path} has no joint {missing[0]!r}. Is it the robot that was trained?")
        self.qpos, self.qvel = self.addresses(meta["joint_names"])
        self.held_qpos, self.held_qvel = self.addresses(held)
        self.held = [np.array([x[key] for x in held.values()]) for key in ("target", "kp", "kv")]
        # On a light joint, damping overshoots unless it is applied more often still.
        rates = np.append(np.broadcast_to(meta.get("kv", 0), len(self.qvel)), self.held[2])
        rates = rates * model.dof_invweight0[[*self.qvel, *self.held_qvel]]
        self.substeps = int(np.ceil(meta["control_period"] * max(DRIVER_RATE, *rates)))
        model.opt.timestep = meta["control_period"] / self.substeps
        self.base = model.body_rootid[model.dof_bodyid[self.qvel[0]]]
        if pose := meta.get("standing_qpos"):
            first = model.jnt_qposadr[model.body_jntadr[self.base]]
            data.qpos[first : first + len(pose)] = pose
        mujoco.mj_forward(model, data)

        self.torque, self.lagging = driver(meta), np.array(meta.get("default_pose", 0.0))
        lags = np.array([lag or 0 for lag in meta.get("time_constant", [0])])
        self.catching_up = 1 - np.exp(-model.opt.timestep / np.maximum(lags, 1e-9))
        # Rows of forward, left and up, in the base's frame.
        self.axes = np.array(meta.get("command_axes", np.eye(3)))
        self.first_height = self.height()

    def addresses(self, names):
        joints = np.array([self.model.joint(name).id for name in names], int)
        return self.model.jnt_qposadr[joints], self.model.jnt_dofadr[joints]

    def readings(self):
        """By the names of observation terms. Any sensor of the model is one too."""
        model, data = self.model, self.data
        own = {model.sensor(i).name: data.sensor(i).data for i in range(model.nsensor)}
        return own | {
            "gyro": self.velocity()[:3],
            "gravity": -data.xmat[self.base][6:],
            "joint_position": data.qpos[self.qpos],
            "joint_velocity": data.qvel[self.qvel],
        }

    def step(self, ctrl):
        data, (target, kp, kv) = self.data, self.held
        for _ in range(self.substeps):
            self.lagging = self.lagging + self.catching_up * (ctrl - self.lagging)
            torque = self.torque(self.lagging, data.qpos[self.qpos], data.qvel[self.qvel])
            holding = kp * (target - data.qpos[self.held_qpos]) - kv * data.qvel[self.held_qvel]
            data.qfrc_applied[self.qvel], data.qfrc_applied[self.held_qvel] = torque, holding
            mujoco.mj_step(self.model, data)
        mujoco.mj_forward(self.model, data)

    def velocity(self):
        """Angular and then linear, in the base's frame."""
        velocity, of_body = np.zeros(6), mujoco.mjtObj.mjOBJ_XBODY
        mujoco.mj_objectVelocity(self.model, self.data, of_body, self.base, velocity, 1)
        return velocity

    def height(self):
        """Of the base, above the robot's lowest geom."""
        own = self.model.body_rootid[self.model.geom_bodyid] == self.base
        return self.data.xpos[self.base, 2] - self.data.geom_xpos[own, 2].min()

    def has_fallen(self):
        has_tipped = self.data.xmat[self.base][6:] @ self.axes[2] < 0.5
        has_sunk = self.height() < self.first_height / 2 - 0.01
        return bool(has_tipped or has_sunk or self.data.warning.number.any())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policy", metavar="POLICY.onnx")
    parser.add_argument("robot", metavar="ROBOT.xml")
    parser.add_argument(
        "--command", nargs=3, type=float, default=[0, 0, 0], metavar=("VX", "VY", "YAW")
    )
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    if not 0 < options.seconds < np.inf:
        parser.error("--seconds must be above 0")

    controller = Controller(options.policy)
    robot = Simulation(options.robot, meta := controller.meta)
    if (np.abs(options.command) > (limits := meta.get("command_limits", np.inf))).any():
        print(f"The policy was trained on commands up to {limits}.", file=sys.stderr)
    speeds = []
    for _ in range(int(np.ceil(options.seconds / meta["control_period"] - 1e-9))):
        robot.step(controller.step(robot.readings(), options.command))
        spin, velocity = robot.velocity().reshape(2, 3) @ robot.axes.T
        speeds.append([*velocity[:2], spin[2]])
        if fell := robot.has_fallen():
            break
    means = dict(zip(("vx", "vy", "yaw_rate"), np.mean(speeds, 0).round(4).tolist(), strict=True))
    print(json.dumps(means | {"fell": fell, "seconds": round(robot.data.time, 3)}))


if __name__ == "__main__":
    main()
