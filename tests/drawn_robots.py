"""Quadrupeds drawn at random, each with the facts that a test needs in order to drive its file."""

import dataclasses

import mujoco
import numpy as np

LEGS = ("fl", "fr", "hl", "hr")
POSE = {"roll": 0.1, "hip": 0.7, "knee": -1.4}
FEET = {
    "ball": '<geom name="{leg}_foot" class="foot" pos="0 0 -.16"/>',
    "cleats": '<body pos="0 -.012 -.16"><geom name="{leg}_foot" class="foot"/></body>'
    '<body pos="0 .012 -.16"><geom name="{leg}_toe" class="foot"/></body>',
    "long": '<geom name="{leg}_foot" class="foot" type="capsule" '
    'fromto="-.1 0 -.0758 .1 0 -.2442"/>',
    "linked": '<body pos="0 0 -.13"><joint name="{leg}_ankle"/>'
    '<geom name="{leg}_foot" class="foot" pos="0 0 -.04"/></body>',
}


def text(values):
    return " ".join(f"{x:.17g}" for x in values)


@dataclasses.dataclass
class Motor:
    """`limits` are of the joint's torque, and `targets` of its angle."""

    is_servo: bool
    gear: float
    limits: tuple[float, float]
    limited_by: str
    targets: tuple[float, float] | None
    rotor: bool
    delay: float
    time_constant: float

    def xml(self, joint, pose):
        def ends(name, values, factor):
            return f'{name}="{text(sorted(factor * np.array(values)))}"'

        gear, more = self.gear, []
        if self.is_servo:
            kp, kv = 25 / gear**2, 0.6 / gear**2
            more.append(f'gainprm="{kp!r}" biastype="affine" biasprm="0 {-kp!r} {-kv!r}"')
        if self.targets:
            more.append(ends("ctrlrange", pose + np.array(self.targets), gear))
        if self.limited_by != "actuatorfrcrange":
            more.append(ends(self.limited_by, self.limits, 1 / gear))
        if self.rotor:
            more.append(f'armature="{0.02 / gear**2!r}" damping="{0.3 / gear**2!r}"')
        if self.delay:
            more.append(f'delay="{self.delay}" nsample="400"')
        if self.time_constant:
            more.append(f'dyntype="filterexact" dynprm="{self.time_constant}"')
            if not self.is_servo:
                more.append(ends("actrange", self.limits, 1 / gear))
            elif self.targets:
                more.append(ends("actrange", pose + np.array(self.targets), gear))
        return f'<general name="{joint}" joint="{joint}" gear="{gear}" {" ".join(more)}/>'


class DrawnRobot:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)

        def chance(probability=0.5):
            return bool(rng.random() < probability)

        self.clamps = chance(0.7)
        self.motors = {}
        for part in POSE:
            is_servo, time_constant = chance(), 0.008 * chance(0.4)
            limits = (-9, 9) if time_constant or chance(0.3) else (-9, 2.8)
            ways = ["forcerange", "actuatorfrcrange"] + ([] if is_servo else ["ctrlrange"] * 2)
            self.motors[part] = Motor(
                is_servo=is_servo,
                gear=float(rng.choice([1, 6, -3])),
                limits=limits,
                limited_by=str(rng.choice(ways)),
                targets=(-0.15, 0.2) if is_servo and chance(0.7) else None,
                rotor=chance(),
                delay=0.03 * (is_servo and chance()),
                time_constant=time_constant,
            )
        self.foot = str(rng.choice(list(FEET)))
        self.friction = float(rng.choice([0.15, 0.6, 1.4]))
        self.ground = str(rng.choice(["none", "none", "plane", "pairs"]))
        self.solref = float(rng.choice([0.008, 0.02, 0.05]))
        self.gravity = np.array([-1.2 * chance(), 0.5 * chance(0.3), -9.7])
        self.origin = np.array([-0.18, 0.06, -0.27]) * chance()
        self.has_odd_defaults, self.has_spare_actuators = chance(), chance(0.4)
        self.held = ["hr_knee"] * chance()
        self.timestep = float(rng.choice([0.0005, 0.002, 0.005]))
        self.integrator = str(rng.choice(["Euler", "implicitfast"]))
        self.iterations = int(rng.choice([6, 100]))
        self.joints = [f"{leg}_{part}" for leg in LEGS for part in POSE]

    def motor(self, joint):
        return self.motors[joint.partition("_")[2]]

    def pose(self, joint):
        leg, _, part = joint.partition("_")
        return -POSE[part] if part == "roll" and leg[1] == "r" else POSE[part]

    def xml(self, order=LEGS, with_floor=False):
        """A robot alone gets the floor, if any, on which its feet's own contacts hold."""
        legs, qpos = [], [*(self.origin + np.array([0, 0, 0.27])), 1, 0, 0, 0]
        for leg in order:
            legs.append(self._leg(leg))
            qpos += [self.pose(f"{leg}_{part}") for part in POSE] + [0.7] * (self.foot == "linked")
        feet = [f"{x}_{y}" for x in LEGS for y in ["foot", "toe"][: 1 + (self.foot == "cleats")]]
        contact = f'friction="{self.friction} {self.friction}" solref="{self.solref} 1"'
        pairs = [f'<pair geom1="floor" geom2="{x}" {contact}/>' for x in feet]
        links = [
            f'<joint joint1="{x}_ankle" joint2="{x}_knee" polycoef="0 -.5 0 0 0"/>' for x in LEGS
        ]
        actuators = [self.motor(x).xml(x, self.pose(x)) for x in self.joints]
        if self.has_spare_actuators:
            actuators = ['<position joint="fl_knee" kp="99" group="2"/>', *actuators]
        floor = {
            "none": '<geom class="floor" priority="-1"/>' if with_floor else "",
            "plane": f'<geom class="floor" friction="{self.friction}"/>',
            "pairs": '<geom class="floor"/>',
        }[self.ground].replace("<geom", '<geom name="floor"')
        odd = (
            '<site euler="0 0 1.5" pos="0 0 .3"/>',
            'quat="1 .1 0 0" margin=".002" gap=".001"',
        )
        site, geom = odd if self.has_odd_defaults else ("", "")
        return f"""<mujoco><compiler angle="radian"/>
          <option gravity="{text(self.gravity)}" timestep="{self.timestep}" actuatorgroupdisable="2"
            integrator="{self.integrator}" iterations="{self.iterations}">
            <flag clampctrl="{"enable" if self.clamps else "disable"}"/></option>
          <default>{site}<joint axis="0 1 0" armature=".008" damping=".1"/>
            <geom contype="{int(self.ground != "pairs")}" conaffinity="0" {geom}/>
            <default class="foot">
              <geom size=".02" mass=".03" friction="{self.friction}" solref="{self.solref} 1"/>
            </default>
            <default class="floor">
              <geom type="plane" size="0 0 1" conaffinity="1" quat="1 0 0 0" margin="0" gap="0"/>
            </default>
          </default>
          <worldbody>{floor}<body name="base"><freejoint/>
            <geom type="box" size=".18 .06 .035" pos="{text(-self.origin)}" mass="4"/>
            {"".join(legs)}</body></worldbody>
          <contact>{"".join(pairs) if self.ground == "pairs" else ""}</contact>
          <equality>{"".join(links) if self.foot == "linked" else ""}</equality>
          <actuator>{"".join(actuators)}</actuator>
          <sensor><jointactuatorfrc name="effort" joint="fl_knee"/>
            <actuatorfrc name="rotor_force" actuator="fr_hip"/>
            <actuatorpos name="rotor_angle" actuator="hl_knee" cutoff="5"/>
            <gyro name="local_linvel" site="imu"/></sensor>
          <keyframe><key name="home" qpos="{text(qpos)}"/></keyframe></mujoco>""".replace(
            "<freejoint/>", '<freejoint/><site name="imu"/>'
        )

    def _leg(self, leg):
        def joint(part, more=""):
            motor = self.motors[part]
            if motor.limited_by == "actuatorfrcrange":
                more += f' actuatorfrcrange="{text(motor.limits)}"'
            return f'<joint name="{leg}_{part}" {more}/>'

        hip = np.array([0.16 if leg[0] == "f" else -0.16, 0.09 if leg[1] == "l" else -0.09, 0])
        roll, knee = joint("roll", 'axis="1 0 0"'), joint("knee", 'range="-2.6 -1.36"')
        return f"""<body pos="{text(hip - self.origin)}">{roll}<geom size=".025" mass=".3"/>
          <body>{joint("hip")}<geom type="capsule" fromto="0 0 0 0 0 -.16" size=".012" mass=".4"/>
          <body name="{leg}_shin" pos="0 0 -.16">{knee}
          <geom type="capsule" fromto="0 0 0 0 0 -.1" size=".008" mass=".1"/>
          {FEET[self.foot].format(leg=leg)}</body></body></body>"""


class PlainMuJoCo:
    """Steps a drawn robot's own file. Each motor gets a PD loop, and each servo its target."""

    def __init__(self, robot, gains):
        self.robot, self.gains = robot, gains
        self.model = model = mujoco.MjModel.from_xml_string(robot.xml(with_floor=True))
        self.data = mujoco.MjData(model)

    def start(self, qpos, qvel):
        model, data = self.model, self.data
        mujoco.mj_resetData(model, data)
        data.qpos[:], data.qvel[:] = qpos, qvel
        for joint in self.robot.joints:
            motor, own = self.robot.motor(joint), model.actuator(joint)
            held = motor.gear * self.robot.pose(joint)
            if motor.is_servo and motor.time_constant:
                data.act[own.actadr[0]] = held
            if motor.delay:
                mujoco.mj_initCtrlHistory(model, data, own.id, None, np.full(400, held))
        mujoco.mj_forward(model, data)

    def step(self, targets, seconds):
        model, data = self.model, self.data
        for _ in range(round(seconds / model.opt.timestep)):
            for joint in self.robot.joints:
                motor, own = self.robot.motor(joint), data.joint(joint)
                target = targets.get(joint, self.robot.pose(joint))
                kp, kv = self.gains[joint]
                torque = kp * (target - own.qpos[0]) - kv * own.qvel[0]
                if motor.time_constant:  # A filter's input is kept within its range.
                    torque = np.clip(torque, *motor.limits)
                    ends = self.robot.pose(joint) + np.array(motor.targets or (-9, 9))
                    target = np.clip(target, *ends)
                ctrl = target * motor.gear if motor.is_servo else torque / motor.gear
                data.actuator(joint).ctrl = ctrl
            mujoco.mj_step(model, data)

    def sensor(self, name):
        """A motor's force is read within its joint's limit too, as the manual says."""
        reading, hip = self.data.sensor(name).data, self.robot.motors["hip"]
        if name == "rotor_force" and hip.limited_by == "actuatorfrcrange":
            return np.clip(reading * hip.gear, *hip.limits) / hip.gear
        return reading
