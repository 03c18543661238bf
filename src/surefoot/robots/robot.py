"""Reads a legged robot from its model: the base, the joints, a standing pose, the feet and gains.

Whatever is found can be stated instead, and what cannot be found is asked for.
"""

import dataclasses
import math
from collections.abc import Iterable

import mujoco
import numpy as np
from ml_collections import ConfigDict

from surefoot.core.errors import SurefootError, require_choice
from surefoot.core.nested import Bound, Settings
from surefoot.robots import archives, by_joint, poses, servos, urdf
from surefoot.robots.servos import Servo
from surefoot.robots.stance import Stance, name_of, with_probe

# The keys that `read_robot` takes. None means to find it.
KEYS = (
    *("base", "joints", "pose", "feet", "forward"),
    *("kp", "kv", "torque_limit", "no_load_speed", "armature", "action_scale"),
)
VELOCIMETER = "surefoot_velocity"  # At the centre, along the axes.
_STIFFNESS = 3.5  # Times a leg's load and its length. A bent leg then sags by about a tenth.
_BANDWIDTH = 4.5  # The least for a joint, in the leg's time scale. The gait's is 3.
_LAG = 0.15  # Damping over stiffness, in that scale.
_GAINS: dict[str, Bound] = {
    "kp": "above 0",
    "kv": "0 or more",
    "torque_limit": "above 0",
    "no_load_speed": "0 or more",
}
_SITE = mujoco.mjtObj.mjOBJ_SITE


@dataclasses.dataclass(frozen=True)
class Robot:
    """What was found in a model. Its ids still hold once a ground is added.

    Attributes:
        base: the free body.
        base_qpos: the addresses of its position and quaternion.
        qpos: the standing pose.
        ctrl: the controls that hold it.
        driven: the servos that the actions drive, in their order.
        held: the others, which hold the pose.
        armature: by joint, where it was stated or assumed, and so is not in the user's file.
        units: of each driven joint's travel: a radian, or the leg's length for a slide.
        centre: the middle of the hips, in the base's frame. Speeds are measured there.
        axes: the columns are forward, left and up, in the base's frame.
        feet: the site at each sole.
        touch: for each foot, the addresses of the sensors that add up to its load.
        sensor_scales: by which `sensordata` is as in the file, where a sensor has a gear.
        footprint: where each foot stands, from the centre along the axes.
        gap: between the inner edges of the left and the right feet.
        underside: the lowest points of the robot, from the base's origin, in the world's axes.
        height: of the centre of mass, above the soles.
        length: of a leg in that pose, from hip to sole.
        time: the square root of that over gravity. Gaits of all sizes are alike in these units.
        load: the weight on each leg.
        torque: a typical one, by which to measure effort.
        drop: how far the base sinks before that is a fall.
        choices: as the config would state them.
        report: says all that in words.
    """

    base: int
    base_qpos: np.ndarray
    qpos: np.ndarray
    ctrl: np.ndarray
    driven: list[Servo]
    held: list[Servo]
    armature: dict[str, float]
    units: np.ndarray
    centre: np.ndarray
    axes: np.ndarray
    feet: np.ndarray
    touch: list[np.ndarray]
    sensor_scales: np.ndarray
    footprint: np.ndarray
    gap: float
    underside: np.ndarray
    height: float
    length: float
    time: float
    load: float
    torque: float
    drop: float
    choices: Settings
    report: dict[str, str]

    @property
    def speed(self) -> float:
        return self.length / self.time

    @property
    def is_biped(self) -> bool:
        return len(self.feet) == 2


def read_robot(spec: mujoco.MjSpec, config: ConfigDict) -> Robot:
    """`config` has the `KEYS`. The spec gets its servos, and sensors on the base and the feet."""
    model = archives.compiled(spec)
    spec.compiler.fusestatic = spec.compiler.discardvisual = False  # Compiling it has done those.
    bodies = {body.id: body for body in spec.bodies}
    gravity = -model.opt.gravity[2]
    if gravity <= 0:
        raise SurefootError('Gravity must point down z, as in <option gravity="0 0 -9.81"/>.')
    base = _base(model, config.base)
    _refuse_ties_to_the_world(model, base)
    actuators = _actuators(model, base, is_choosing=config.joints is not None)
    names = by_joint.chosen("*" if config.joints is None else config.joints, list(actuators))
    # Any other actuator stays as it is, with a control of 0.
    others = [k for k, x in actuators.items() if k not in names and servos.is_supported(model, x)]

    armature = by_joint.numbers("armature", config.armature, names, others, "0 or more")
    for name, value in armature.items():
        spec.joint(name).armature, spec.actuators[actuators[name]].armature = value, 0
    assumed = spec.text(urdf.ASSUMED)
    if assumed is not None:
        armature = {name: spec.joint(name).armature for name in (*names, *others)}
    model = archives.compiled(with_probe(spec))

    pose, stance = poses.standing(model, base, names, others, config)
    forward = config.forward or stance.forward()
    axes, length = stance.axes(forward), stance.leg_length()
    time = math.sqrt(length / gravity)
    load = model.body_subtreemass[base] * gravity / len(stance.bodies)
    units = np.where(model.jnt_type == int(mujoco.mjtJoint.mjJNT_SLIDE), length, 1)
    bearing = _STIFFNESS * load * length
    inertias = 1 / model.dof_invweight0[model.jnt_dofadr]
    stiffness = np.maximum(bearing / units**2, inertias * (_BANDWIDTH / time) ** 2)

    stated = {k: by_joint.numbers(k, config[k], names, others, x) for k, x in _GAINS.items()}
    own = [servos.read(model, actuators[name]) for name in (*names, *others)]
    tuned = [_tuned(spec, servo, stated, stiffness[servo.joint], time) for servo in own]
    driven, held = tuned[: len(names)], tuned[len(names) :]
    ctrl = np.zeros(model.nu)
    for servo in tuned:
        ctrl[servo.actuator] = target = stance.qpos[model.jnt_qposadr[servo.joint]]
        servos.write(spec, servo)
        if servo in driven and abs(np.clip(target, *servo.target_range) - target) > 0.05:
            raise SurefootError(
                f"In {pose}, {servo.name} is at {target:g}, which is outside its servo's "
                "ctrlrange. Widen that, or set another pose."
            )

    units = units[[servo.joint for servo in driven]]
    # Arms that flail only disturb a learner. In a linkage, any joint may move a foot.
    is_of_a_leg = np.isin([servo.joint for servo in driven], stance.leg_joints()) | (model.neq > 0)
    reach = units * np.where(is_of_a_leg, 1, 0.25)
    softness = bearing / max([servo.kp for servo in driven] * units**2)
    _add_velocimeter(spec, bodies[base], stance.centre(), axes)
    soles = _add_touch_sensors(spec, bodies, stance)
    sensing = archives.compiled(spec)
    base_qpos = model.jnt_qposadr[model.body_jntadr[base]] + np.arange(7)
    idle = sorted(set(range(model.nu)) - {servo.actuator for servo in tuned})
    return Robot(
        base=base,
        base_qpos=base_qpos,
        qpos=stance.qpos,
        ctrl=ctrl,
        driven=driven,
        held=held,
        armature=armature,
        units=units,
        centre=stance.centre(),
        axes=axes,
        feet=np.array([sensing.site(parts[0]).id for parts in soles]),
        touch=[np.concatenate([sensing.sensor(x).adr for x in parts]) for parts in soles],
        sensor_scales=servos.sensor_scales(sensing, model.actuator_gear[:, 0]),
        footprint=stance.footprint(axes),
        gap=stance.gap(axes),
        underside=stance.underside() - stance.qpos[base_qpos[:3]],
        height=stance.height,
        length=length,
        time=time,
        load=load,
        torque=load * length / min(softness, 1),  # Stiff joints take more.
        drop=min(0.4 * length, 0.75 * stance.clearance),
        choices={
            "joints": names,
            "pose": ctrl[[servo.actuator for servo in driven]].tolist(),
            "forward": forward,
            "kp": [servo.kp for servo in driven],
            "kv": [servo.kv for servo in driven],
            "action_scale": _action_scale(config.action_scale, names, softness, reach),
        },
        report={
            "robot": f"{model.body_subtreemass[base]:.3g} kg, facing along {forward} of "
            + name_of(model, "body", base),
            "pose": f"{pose}, with legs of {length:.2f} m{poses.advice(stance, config)}",
            "feet": ", ".join(stance.names()),
            "joints": ", ".join(names),
            "held still": ", ".join(others),
            "not driven": ", ".join(name_of(model, "actuator", x) for x in idle),
            "motors": _of_motors(own[: len(names)], driven, armature),
            "assumed": "" if assumed is None else assumed.data,
        },
    )


def _base(model: mujoco.MjModel, stated: str | None) -> int:
    """The free body whose joints have actuators."""
    free = model.jnt_bodyid[model.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE)].tolist()
    targets = [servos.joint_of(model, actuator) for actuator in servos.enabled(model)]
    joints = [joint for joint in targets if joint is not None]
    actuated = [x for x in free if x in model.body_rootid[model.jnt_bodyid[joints]]]
    missing = []
    if not free or (joints and not actuated):
        missing.append("The robot has no free joint. Add <freejoint/> to its base body.")
    if not joints:
        missing.append(
            'The model has no enabled actuators on its joints. Add <actuator><motor joint="NAME" '
            'ctrlrange="-20 20"/></actuator> for each, with its torque limit. A URDF gets those by '
            "itself, if its name ends in .urdf."
        )
    if missing:
        raise SurefootError(" ".join(missing))
    by_name = {name_of(model, "body", x): x for x in actuated}
    if stated is not None:
        require_choice("base", stated, by_name)
    elif len(by_name) > 1:
        raise SurefootError(f"The scene has several robots. Set base to {' or '.join(by_name)}.")
    return actuated[0] if stated is None else by_name[stated]


def _refuse_ties_to_the_world(model: mujoco.MjModel, base: int) -> None:
    kinds = [int(mujoco.mjtEq.mjEQ_WELD), int(mujoco.mjtEq.mjEQ_CONNECT)]
    for tie in np.flatnonzero(np.isin(model.eq_type, kinds) & model.eq_active0).tolist():
        ends = [model.eq_obj1id[tie], model.eq_obj2id[tie]]
        bodies = model.site_bodyid[ends] if model.eq_objtype[tie] == int(_SITE) else ends
        is_fixed = model.body_dofnum[model.body_weldid[bodies]] == 0
        if base in model.body_rootid[bodies] and is_fixed.any():
            raise SurefootError(
                f"The robot is tied to the world by the weld or connect {name_of(model, 'eq', tie)}"
                ', so it cannot walk. Take that out, or give it active="false".'
            )


def _actuators(model: mujoco.MjModel, base: int, *, is_choosing: bool) -> dict[str, int]:
    """The robot's, by the names of their joints."""
    found: dict[str, int] = {}
    if model.nu != len(model.actuator_trnid):
        raise SurefootError("An actuator has several inputs. Make it a <motor> or a <position>.")
    for actuator in servos.enabled(model):
        joint = servos.joint_of(model, actuator)
        if joint is None and not is_choosing:
            raise SurefootError(
                f"The actuator {model.actuator(actuator).name or actuator} drives no hinge or "
                "slide. Take it out, or set joints to those that the policy drives."
            )
        if joint is not None and model.body_rootid[model.jnt_bodyid[joint]] == base:
            name = model.joint(joint).name
            if name in found:
                raise SurefootError(f"The joint {name} has two actuators. Keep one.")
            found[name] = actuator
    return found


def _tuned(
    spec: mujoco.MjSpec,
    servo: Servo,
    stated: dict[str, dict[str, float]],
    stiffness: float,
    time: float,
) -> Servo:
    """What is stated comes first, and then the file's own.

    A motor gets `stiffness`, or less if half a radian would then saturate it.
    """
    given = {key: values[servo.name] for key, values in stated.items() if servo.name in values}
    limit = given.get("torque_limit")
    torque_range = servo.torque_range if limit is None else (-limit, limit)
    kp = given.get("kp", servo.kp or two_digits(min(stiffness, 2 * max(np.abs(torque_range)))))
    top_speed = spec.numeric(urdf.NO_LOAD_SPEED + servo.name)
    return dataclasses.replace(
        servo,
        kp=kp,
        kv=given.get("kv", servo.kv if servo.kp else two_digits(_LAG * time * kp)),
        torque_range=torque_range,
        no_load_speed=given.get("no_load_speed", 0.0 if top_speed is None else top_speed.data[0]),
    )


def _action_scale(
    stated: Settings | float | None, names: list[str], softness: float, reach: np.ndarray
) -> float | list[float]:
    """Softer servos must aim further. It is one number where that will do."""
    usual = np.clip(0.5 * softness ** (1 / 3), 0.4, 1) * reach
    given = by_joint.numbers("action_scale", stated, names, bound="0 or more")
    scales = [given.get(name, two_digits(x)) for name, x in zip(names, usual, strict=True)]
    if not any(scales):
        raise SurefootError("action_scale must be above 0 for some joint.")
    return scales if len(set(scales)) > 1 else scales[0]


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _add_velocimeter(
    spec: mujoco.MjSpec, base: mujoco.MjsBody, centre: np.ndarray, axes: np.ndarray
) -> None:
    quat = np.zeros(4)
    mujoco.mju_mat2Quat(quat, axes.ravel())
    # MuJoCo's own defaults, since the file's could turn or move it.
    base.add_site(mujoco.MjSpec().default, name=VELOCIMETER, pos=centre, quat=quat, group=5)
    kind = mujoco.mjtSensor.mjSENS_VELOCIMETER
    spec.add_sensor(name=VELOCIMETER, type=kind, objtype=_SITE, objname=VELOCIMETER)


def _add_touch_sensors(
    spec: mujoco.MjSpec, bodies: dict[int, mujoco.MjsBody], stance: Stance
) -> list[list[str]]:
    """Each feels only its own body's contacts, and has the name of its site."""
    names, size, kind = [], [stance.leg_length() / 2] * 3, mujoco.mjtSensor.mjSENS_TOUCH
    for foot, parts in enumerate(stance.parts_of_feet()):
        names.append([f"surefoot_sole_{foot}_{body}" for body in parts])
        for name, (body, sole) in zip(names[-1], parts.items(), strict=True):
            bodies[body].add_site(mujoco.MjSpec().default, name=name, pos=sole, size=size, group=5)
            spec.add_sensor(name=name, type=kind, objtype=_SITE, objname=name)
    return names


def _of_motors(own: list[Servo], driven: list[Servo], armature: dict[str, float]) -> str:
    limits = _range(x.torque_range[1] for x in driven).replace("inf", "none (set torque_limit)")
    text = "position servos" if all(x.kp for x in own) else "in a PD loop"
    text += f": kp {_range(x.kp for x in driven)}, kv {_range(x.kv for x in driven)}"
    text += f", torque limit {limits}"
    if speeds := [x.no_load_speed for x in driven if x.no_load_speed]:
        text += f", no-load speed {_range(speeds)}"
    return f"{text}, armature {_range(armature.values())}" if armature else text


def _range(values: Iterable[float]) -> str:
    rounded = [float(f"{x:.3g}") for x in values]
    low, high = min(rounded), max(rounded)
    return f"{low:g}" if low == high else f"{low:g} to {high:g}"
