"""The robot's side of an exported policy, from the file's metadata alone. No JAX runs here.

    python examples/deploy.py run/policy.onnx my_robot.xml --command 0.5 0 0 --seconds 20
    python examples/deploy.py run/policy.onnx my_robot.xml --command 0.5 0 0 --stairs 0.12

`Supervisor` and the `Controller` inside it are what goes onto the robot. `Simulation` stands in for
its sensors and motor drivers.
"""

import argparse
import json
import sys
from collections import deque
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np
import onnxruntime

TEXT = ("obs_key", "ctrl", "torque")  # The rest of the metadata is JSON.
SERVO = "kp * (ctrl - joint_position) - kv * joint_velocity"
PER_MOTOR = (
    *("default_pose", "kp", "kv", "gear", "torque_range", "no_load_speed"),
    *("delay", "time_constant", "torque_time_constant"),
)
ON_A_JOINT = (mujoco.mjtTrn.mjTRN_JOINT, mujoco.mjtTrn.mjTRN_JOINTINPARENT)
PLANE = mujoco.mjtGeom.mjGEOM_PLANE
DRIVER_RATE = 2000  # Hz. A motor driver closes its loop far more often than the policy acts.
STEPS, TREAD, AHEAD, LANDING = 6, 0.3, 1.0, 200.0  # Of --stairs, in metres.
OF_A_CONTACT = ("condim", "friction", "solref", "solimp", "margin", "gap", "adhesion")
RAMP_SPEED = 0.5  # In rad/s, of the joint that is furthest from the pose.
AT_THE_POSE, MOST_SAG = 0.01, 0.6  # In radians: of a target, and of a joint under load.
MOST_TILT = np.radians(60)  # Where training ends an episode.
OLDEST_READING = 3  # In control periods.
BY_MOTOR = ("joint_position", "joint_velocity", "joint_torque")


class Targets(NamedTuple):
    """For each motor, in the driver's order. `torque` in the metadata says what `ctrl` is."""

    ctrl: np.ndarray
    kp: np.ndarray
    kv: np.ndarray


class Supervisor:
    """Ramps the joints to the pose, then runs the policy, and damps for good if anything is amiss.

    `motor_names` has the joint of each motor, in the order in which the driver reads and writes.
    """

    def __init__(self, controller, motor_names):
        self.controller, motors = controller, with_held_joints(controller.meta)
        names, motor_names = motors["joint_names"], list(motor_names)
        if sorted(motor_names) != sorted(names):
            raise ValueError(f"Name each of the motors {names} once, in the driver's order.")
        # Indices that put an array of the driver's in the policy's order, and the other way round.
        self.from_driver = [motor_names.index(name) for name in names]
        self.to_driver = [names.index(name) for name in motor_names]
        self.kp, self.kv = numbers(motors, "kp", 0), numbers(motors, "kv", 0)
        self.damping = damping(motors)
        self.pose = numbers(motors, "default_pose", 0)
        self.limits = np.array(controller.meta.get("command_limits", np.inf))
        self.is_ramping, self.start = "default_pose" in controller.meta, None
        self.began = self.last_call = None
        self.stopped = None  # Or why.

    def step(self, readings, command, now):
        """`readings` also has the "time" of its oldest, on the clock of `now`, in seconds."""
        if not self.stopped:
            try:
                self.check(readings, now)
                return self.targets(self.control(readings, command, now), self.kp, self.kv)
            except Exception as error:  # Whatever it is, the motors must not stay stiff.
                self.stopped = f"{type(error).__name__}: {error}"
        return self.limp()

    def limp(self):
        """With no stiffness, the robot sinks to the ground."""
        return self.targets(0 * self.pose, 0 * self.kp, self.damping)

    def targets(self, *columns):
        return Targets(*(x[self.to_driver] for x in columns))

    def check(self, readings, now):
        meta = self.controller.meta
        if np.any(readings.get("fault")):
            raise RuntimeError("A driver reports a fault.")
        last_call = now if self.last_call is None else self.last_call
        self.last_call = now
        for then in (readings["time"], last_call):
            if not abs(now - then) <= OLDEST_READING * meta["control_period"]:
                raise RuntimeError("The readings are stale, or the loop has stalled.")
        joints = np.reshape([readings[x] for x in BY_MOTOR[:2]], (2, len(self.pose)))
        if not np.isfinite([*joints.flat, *readings["gravity"], *readings["gyro"]]).all():
            raise RuntimeError("A reading is not finite.")
        if abs(np.linalg.norm(readings["gravity"]) - 1) > 0.2:
            raise RuntimeError("gravity must be a unit vector.")
        up = meta.get("command_axes", np.eye(3))[2]
        if -np.dot(readings["gravity"], up) < np.cos(MOST_TILT):
            raise RuntimeError("The robot has tipped over.")

    def control(self, readings, command, now):
        by_motor = [x for x in BY_MOTOR if np.size(readings.get(x, ())) == len(self.pose)]
        ordered = {x: np.asarray(readings[x])[self.from_driver] for x in by_motor}
        if self.is_ramping:
            targets = self.ramp(ordered["joint_position"], now)
            if self.is_ramping:
                return targets
        driven = self.controller.meta["action_size"]
        own = readings | {name: x[:driven] for name, x in ordered.items()}
        ctrl = self.controller.step(own, np.clip(command, -self.limits, self.limits))
        return np.concatenate([ctrl, self.pose[driven:]])

    def ramp(self, position, now):
        if self.start is None:
            self.start, self.began = position, now
        distance, covered = np.abs(self.pose - self.start).max(), RAMP_SPEED * (now - self.began)
        if distance > 2 * np.pi:
            raise RuntimeError("A joint is over a turn from the pose. Are the readings in radians?")
        if distance - covered > AT_THE_POSE:
            return self.start + (self.pose - self.start) * covered / distance
        if np.abs(self.pose - position).max() > MOST_SAG:
            raise RuntimeError("A joint has not reached the pose. Check its sign and its zero.")
        self.is_ramping = False
        return self.pose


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
                raise ValueError(f"No sensor gives the term {term}. Add it to `readings`.")
            obs.append((np.ravel(known[term["name"]]) - term["offset"]) * term["scale"])
        self.history.extend([np.concatenate(obs)] * (1 if self.history else self.history.maxlen))

        stacked = np.concatenate(self.history, dtype=np.float32)[None]
        (self.action,), (fault,) = self.policy.run(["action", "fault"], {"obs": stacked})
        if fault:
            raise RuntimeError("A reading or the command is not finite, or is far out of range.")
        base = meta["ctrl"].rpartition(" + ")[0]
        start = (meta | readings | {"previous_ctrl": self.ctrl})[base] if base else 0
        ctrl = start + np.multiply(meta.get("action_scale", 1), self.action)
        self.ctrl, self.steps = np.clip(ctrl, *ranges(meta, "control_range")), self.steps + 1
        return self.ctrl


def ranges(meta, key):
    """The lower and the upper ends. A motor with no limit has null."""
    listed = meta.get(key, [None] * meta["action_size"])
    return np.reshape([ends or (-np.inf, np.inf) for ends in listed], (-1, 2)).T


def numbers(meta, key, default):
    """One for each motor. Where the key does not apply to one, it has null."""
    listed = meta.get(key, [None] * meta["action_size"])
    return np.array([default if x is None else x for x in listed], float)


def damping(meta):
    """A `kv` for stopping: a tenth of `kp` or of a torque motor's limit, or its own if more."""
    strength = numbers(meta, "kp", 0)
    if meta["torque"] in ("gear * ctrl", "ctrl"):
        most = np.abs(numbers(meta, "gear", 1) * ranges(meta, "control_range")).max(axis=0)
        strength = np.nan_to_num(np.minimum(most, ranges(meta, "torque_range")[1]), posinf=0)
    return np.maximum(numbers(meta, "kv", 0), strength / 10)


def driver(meta):
    """Returns the function from the controls, the joints' state and any other gains to torques."""
    gear, own_gains = numbers(meta, "gear", 1), [numbers(meta, key, 0) for key in ("kp", "kv")]
    law = {
        SERVO: lambda u, q, v, kp, kv: kp * (u - q) - kv * v,
        "kv * (ctrl - joint_velocity)": lambda u, q, v, kp, kv: kv * (u - v),
        "gear * ctrl": lambda u, q, v, kp, kv: gear * u - kv * v,
        "ctrl": lambda u, q, v, kp, kv: u - kv * v,
    }[meta["torque"]]
    (low, high), top = ranges(meta, "torque_range"), numbers(meta, "no_load_speed", np.inf)
    stall = np.maximum(-low, high)

    def torque(ctrl, position, velocity, *gains):
        wanted = law(ctrl, position, velocity, *(gains or own_gains))
        wanted = np.clip(wanted, stall * (-1 - velocity / top), stall * (1 - velocity / top))
        return np.clip(wanted, low, high)

    return torque


def with_held_joints(meta):
    """The motors' metadata, with those that only hold a target after the driven ones."""
    held, joined = meta.get("held_joints", {}), {}
    for key in PER_MOTOR:
        own = meta.get(key, [None] * meta["action_size"])
        joined[key] = own + [joint.get(key) for joint in held.values()]
    joined["default_pose"][meta["action_size"] :] = [joint["target"] for joint in held.values()]
    names = [*meta["joint_names"], *held]
    return meta | joined | {"joint_names": names, "action_size": len(names)}


def opened(path):
    """A URDF gets what it got in training: a free base, and no mass but what it states."""
    path = Path(path)
    kind = path.suffix.lower().replace(".mjcf", ".xml")
    if kind == path.suffix:
        spec = mujoco.MjSpec.from_file(str(path))
    else:  # MuJoCo goes by the suffix.
        alias = path.name + kind
        spec = mujoco.MjSpec.from_file(str(path.with_name(alias)), {alias: path.read_bytes()})
    if kind == ".urdf":
        compiler, base = spec.compiler, spec.worldbody.first_body()
        compiler.inertiafromgeom, compiler.fusestatic, compiler.balanceinertia = 0, False, True
        compiler.boundmass, compiler.boundinertia = 1e-9, 1e-12
        if not base.joints:
            base.add_freejoint()
        for geom in base.find_all("geom"):
            geom.conaffinity = 0
            if not geom.contype:  # Only for show, and its mesh may be missing.
                spec.delete(geom)
        for mesh in spec.meshes:
            if all(geom.meshname != mesh.name for geom in spec.geoms):
                spec.delete(mesh)
            elif "://" in mesh.file:
                package, _, within = mesh.file.partition("://")[2].partition("/")
                places = [x / y / within for x in path.absolute().parents for y in (package, "")]
                mesh.file = str(next((x for x in places if x.is_file()), mesh.file))
    return spec, spec.compile()


def colliding(model):
    collides = (model.geom_contype | model.geom_conaffinity) != 0
    collides[model.pair_geom1] = collides[model.pair_geom2] = True
    return collides


def is_ground(model):
    is_fixed = (model.body_weldid == 0) & (model.body_mocapid[model.body_rootid] < 0)
    return colliding(model) & (is_fixed[model.geom_bodyid] | (model.geom_type == int(PLANE)))


def floor_of(spec, model):
    """The widest of the scene's fixed geoms. Where it has none, this adds one."""
    if is_ground(model).any():
        widths = np.where(model.geom_type == int(PLANE), np.inf, model.geom_rbound)
        widest = np.where(is_ground(model), widths, -1).argmax()
        return next(geom for geom in spec.geoms if geom.id == widest)
    floor = spec.worldbody.add_geom(mujoco.MjSpec().default, type=PLANE, size=[0, 0, 1])
    floor.contype, floor.conaffinity, floor.friction = 2**31 - 1, 2**31 - 1, [0, 0, 0]
    if (model.geom_condim[colliding(model)] > 1).all():  # The feet's softness holds too.
        floor.priority = model.geom_priority.min() - 1
    return floor


def use_hulls(spec, model):
    """Rays meet a mesh's faces, but feet its convex hull. A mesh without faces gets that one's."""
    is_mesh = is_ground(model) & (model.geom_type == int(mujoco.mjtGeom.mjGEOM_MESH))
    for geom in [x for x in spec.geoms if is_mesh[x.id]]:
        i, turn = model.geom_dataid[geom.id], np.zeros(9)
        mujoco.mju_quat2Mat(turn, model.mesh_quat[i])
        points = model.mesh_vert[model.mesh_vertadr[i] :][: model.mesh_vertnum[i]]
        points = points @ turn.reshape(3, 3).T + model.mesh_pos[i]
        geom.meshname = name = f"surefoot_hull_{geom.id}"
        spec.add_mesh(mujoco.MjSpec().default, name=name, uservert=points.ravel())


def add_stairs(spec, floor, height):
    """Fixed boxes that touch the robot as the floor does. They wait far below, until it stands."""
    stairs = spec.worldbody.add_body(name="surefoot_stairs", pos=[0, 0, -1000])
    pairs = [x for x in spec.pairs if floor.name in (x.geomname1, x.geomname2)]
    for i in range(STEPS):
        half = np.array([TREAD if i < STEPS - 1 else LANDING, LANDING, (i + 1) * height]) / 2
        step = stairs.add_geom(mujoco.MjSpec().default, name=f"surefoot_step_{i}", size=half)
        step.type = mujoco.mjtGeom.mjGEOM_BOX
        step.pos = [AHEAD + i * TREAD + half[0], 0, half[2]]
        for field in (*OF_A_CONTACT, "contype", "conaffinity", "priority"):
            setattr(step, field, getattr(floor, field))
        for pair in pairs:
            foot = pair.geomname2 if pair.geomname1 == floor.name else pair.geomname1
            contact = {field: getattr(pair, field) for field in (*OF_A_CONTACT, "solreffriction")}
            spec.add_pair(geomname1=step.name, geomname2=foot, **contact)


def plain_motor(spec, joint, armature):
    """Makes the joint's actuator one whose control is its force, so that its sensors still read."""
    off = [group for group in range(31) if spec.option.disableactuator >> group & 1]
    own = [x for x in spec.actuators if x.target == joint and x.trntype in ON_A_JOINT]
    own = [x for x in own if x.group not in off]
    motor = own[0] if own else spec.add_actuator(target=joint, trntype=ON_A_JOINT[0])
    motor.set_to_motor()
    motor.ctrllimited = motor.forcelimited = motor.actlimited = False
    motor.inheritrange = motor.delay = motor.nsample = 0
    motor.actdim = -1
    if armature is not None:
        spec.joint(joint).armature, motor.armature = armature, 0
    return motor


class Simulation:
    """The robot's own file in C MuJoCo, driven by the torques that the metadata describes."""

    def __init__(self, path, meta, stairs=None):
        try:
            spec, model = opened(path)
        except (OSError, ValueError) as error:
            sys.exit(f"{error}\nThe run's own robot-*.mjz can take the place of {path}.")
        motors = with_held_joints(meta)
        self.motor_names = names = motors["joint_names"]
        if missing := [name for name in names if spec.joint(name) is None]:
            sys.exit(f"{path} has no joint {missing[0]!r}. Is it the robot that was trained?")
        use_hulls(spec, model)
        floor = floor_of(spec, model)
        if stairs:
            add_stairs(spec, floor, stairs)
        actuators = [plain_motor(spec, x, meta.get("armature", {}).get(x)) for x in names]
        for key in spec.keys:  # They may have entries for what was just taken out.
            spec.delete(key)
        spec.option.disableflags &= ~int(mujoco.mjtDisableBit.mjDSBL_SENSOR)
        model = spec.compile()
        joints = [model.joint(name).id for name in names]
        # On a light joint, damping overshoots unless it is applied more often still.
        rates = damping(motors) * model.dof_invweight0[model.jnt_dofadr[joints]]
        rate = max(DRIVER_RATE, 1 / model.opt.timestep, *rates)
        self.substeps = int(np.ceil(meta["control_period"] * rate - 1e-9))
        spec.option.timestep = timestep = meta["control_period"] / self.substeps
        for sensor in spec.sensors:
            if sensor.delay:  # Its buffer holds a sample for each step.
                sensor.nsample = max(sensor.nsample, int(sensor.delay / timestep) + 2)
        self.model = model = spec.compile()
        self.data = mujoco.MjData(model)
        for joint, low, high in zip(joints, *ranges(motors, "torque_range"), strict=True):
            own_low, own_high = model.jnt_actfrcrange[joint]  # A limit may have been stated anew.
            model.jnt_actfrclimited[joint] &= own_low <= low + 1e-4 and own_high >= high - 1e-4

        ids = [actuator.id for actuator in actuators]
        self.controls, self.gears = model.actuator_ctrladr[ids], model.actuator_gear[ids, 0]
        self.qpos, self.qvel = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self.base, self.driven = model.body_rootid[model.jnt_bodyid[joints[0]]], meta["action_size"]
        # In the base's frame: rows of forward, left and up, and the point that follows a command.
        self.axes = np.array(meta.get("command_axes", np.eye(3)))
        self.origin = np.array(meta.get("command_origin", np.zeros(3)))
        self.stand(motors)
        self.first_height, self.first_z = self.height(), self.centre()[2]
        self.scan_points, self.scan_range = meta.get("scan_points"), meta.get("scan_range")
        self.show_rays_the_ground()
        if stairs:
            (x, y), body = self.heading()[0], model.body("surefoot_stairs")
            under_base = self.data.xpos[self.base, :2]
            body.pos = [*under_base, self.ground_at(under_base)]
            mujoco.mju_axisAngle2Quat(body.quat, [0, 0, 1], np.arctan2(y, x))
            mujoco.mj_forward(model, self.data)

        self.torque, pose = driver(motors), numbers(motors, "default_pose", 0)
        self.steps_late = np.ceil(numbers(motors, "delay", 0) / timestep - 1e-6).astype(int)
        self.sent = np.tile(pose, (self.steps_late.max() + 1, 1))  # The newest is first.
        self.target, self.output = pose, np.zeros(len(names))
        self.target_filter, self.torque_filter = (
            1 - np.exp(-timestep / numbers(motors, key, 1e-12))
            for key in ("time_constant", "torque_time_constant")
        )

    def stand(self, motors):
        """Joints go by their names, since another file may have them in another order."""
        model, data = self.model, self.data
        if pose := motors.get("standing_qpos"):
            own = np.flatnonzero(model.body_rootid[model.jnt_bodyid] == self.base)
            first, end = np.append(model.jnt_qposadr, model.nq)[[own[0], own[-1] + 1]]
            count = len(pose) if len(pose) == end - first else 7
            data.qpos[first : first + count] = pose[:count]
            data.qpos[self.qpos] = motors["default_pose"]
            for name, qpos in motors.get("passive_joints", {}).items():
                if mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_JOINT, name) >= 0:
                    data.joint(name).qpos = qpos
            for _ in range(100):  # Up and out of this file's ground, which may be higher.
                mujoco.mj_forward(model, data)
                roots = model.body_rootid[model.geom_bodyid[data.contact.geom]]
                is_on_ground = (roots == self.base).sum(axis=1) == 1
                data.qpos[first + 2] -= data.contact.dist[is_on_ground].min(initial=0)
        mujoco.mj_forward(model, data)

    def show_rays_the_ground(self):
        """All of it, drawn or not, and nothing else. A roof over the start is no ground."""
        model = self.model
        model.geom_group[:], model.geom_matid[:], model.geom_rgba[:, 3] = ~is_ground(model), -1, 1
        model.geom_size[model.geom_type == int(PLANE)] = 0  # Or rays would stop at its drawn edge.
        while (roof := self.ray(self.centre(), [0, 0, 1])[1]) >= 0:
            model.geom_group[roof] = 1

    def ray(self, start, direction):
        group_0, geom = np.eye(6, dtype=np.uint8)[0], np.zeros(1, np.int32)
        length = mujoco.mj_ray(self.model, self.data, start, direction, group_0, True, -1, geom)
        return (length, geom[0]) if length >= 0 else (np.inf, -1)

    def ground_at(self, place):
        top = self.centre()[2] + 100
        return top - self.ray([*place, top], [0, 0, -1])[0]

    def centre(self):
        return self.data.xpos[self.base] + self.data.xmat[self.base].reshape(3, 3) @ self.origin

    def heading(self):
        """Level unit vectors, ahead and to the left."""
        x, y, _ = self.data.xmat[self.base].reshape(3, 3) @ self.axes[0]
        return np.array([[x, y], [-y, x]]) / np.hypot(x, y)

    def scan(self):
        """On a robot, this comes from an elevation map."""
        centre = self.centre()
        places = centre[:2] + self.scan_points @ self.heading()
        return np.clip([centre[2] - self.ground_at(x) for x in places], *self.scan_range)

    def readings(self, with_held=False):
        """By the names of observation terms. Any sensor of the model is one too."""
        motors = slice(None if with_held else self.driven)
        model, data, gravity = self.model, self.data, self.model.opt.gravity
        own = {model.sensor(i).name: data.sensor(i).data for i in range(model.nsensor)}
        own.setdefault("joint_torque", self.output[motors])
        if self.scan_points:
            own["scan"] = self.scan()
        return own | {
            "gyro": self.velocity()[:3],
            "gravity": self.in_base(gravity / np.linalg.norm(gravity)),
            "joint_position": data.qpos[self.qpos[motors]],
            "joint_velocity": data.qvel[self.qvel[motors]],
            "time": data.time,
        }

    def step(self, ctrl, *gains):
        data, each = self.data, np.arange(len(self.qpos))
        for _ in range(self.substeps):
            self.sent[1:] = self.sent[:-1]
            self.sent[0, : len(ctrl)] = ctrl
            self.target += self.target_filter * (self.sent[self.steps_late, each] - self.target)
            wanted = self.torque(self.target, data.qpos[self.qpos], data.qvel[self.qvel], *gains)
            self.output += self.torque_filter * (wanted - self.output)
            data.ctrl[self.controls] = self.output / self.gears
            mujoco.mj_step(self.model, data)
        mujoco.mj_forward(self.model, data)

    def in_base(self, vector):
        return vector @ self.data.xmat[self.base].reshape(3, 3)

    def velocity(self):
        """Angular and then linear, in the base's frame."""
        velocity, of_body = np.zeros(6), mujoco.mjtObj.mjOBJ_XBODY
        mujoco.mj_objectVelocity(self.model, self.data, of_body, self.base, velocity, 1)
        velocity[3:] += np.cross(velocity[:3], self.origin)
        return velocity

    def height(self):
        """Of the centre of mass, above the robot's lowest geom."""
        own = self.model.body_rootid[self.model.geom_bodyid] == self.base
        return self.data.subtree_com[self.base, 2] - self.data.geom_xpos[own, 2].min()

    def has_fallen(self):
        has_tipped = self.in_base(np.array([0, 0, 1])) @ self.axes[2] < 0.5
        has_sunk = self.height() < self.first_height / 2 - 0.01
        return bool(has_tipped or has_sunk or self.data.warning.number.any())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policy", metavar="POLICY.onnx")
    parser.add_argument("robot", metavar="ROBOT.xml", help="or its URDF, or the run's robot-*.mjz")
    parser.add_argument(
        "--command", nargs=3, type=float, default=[0, 0, 0], metavar=("VX", "VY", "YAW")
    )
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument(
        "--stairs", type=float, metavar="HEIGHT", help="of each of six steps up, from 1 m ahead"
    )
    parser.add_argument(
        "--lying", action="store_true", help="start limp on the ground, and ramp up to the pose"
    )
    options = parser.parse_args()
    if options.stairs is not None and not 0 < options.stairs <= 1:
        parser.error("--stairs is the height of one step in metres, above 0 and at most 1")
    if not 0 < options.seconds < np.inf:
        parser.error("--seconds must be above 0")
    if not Path(options.policy).is_file():
        parser.error(f"There is no file {options.policy}. `surefoot export RUN` writes one.")

    controller = Controller(options.policy)
    robot = Simulation(options.robot, meta := controller.meta, options.stairs)
    if (np.abs(options.command) > (limits := meta.get("command_limits", np.inf))).any():
        print(f"The policy was trained on commands up to {limits}.", file=sys.stderr)
    supervisor = Supervisor(controller, robot.motor_names)
    supervisor.limits = np.inf  # A simulation may be asked for more.
    while options.lying and robot.data.time < 3:
        robot.step(*supervisor.limp())
    began, speeds = robot.data.time, []
    for _ in range(int(np.ceil(options.seconds / meta["control_period"] - 1e-9))):
        readings = robot.readings(with_held=True)
        robot.step(*supervisor.step(readings, options.command, robot.data.time))
        spin, velocity = robot.velocity().reshape(2, 3) @ robot.axes.T
        speeds.append([*velocity[:2], spin[2]])
        fell = robot.has_fallen() and not supervisor.is_ramping
        if fell or supervisor.stopped:
            break
    means = dict(zip(("vx", "vy", "yaw_rate"), np.mean(speeds, 0).round(4).tolist(), strict=True))
    end = {"fell": fell, "seconds": round(robot.data.time - began, 3)}
    print(json.dumps(means | end | {"climbed": round(robot.centre()[2] - robot.first_z, 3)}))
    if supervisor.stopped:
        sys.exit(f"The motors were set to damp. {supervisor.stopped}")


if __name__ == "__main__":
    main()
