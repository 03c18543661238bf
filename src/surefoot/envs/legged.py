"""Reads a legged robot from its MJCF: the base, the joints, a standing pose, the feet and gains.

Whatever is found can be stated instead, and what cannot be found is asked for.
"""

import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import mujoco
import numpy as np
from ml_collections import ConfigDict

from surefoot.core.errors import SurefootError, require_choice, suggest
from surefoot.core.nested import Settings, numbers_in
from surefoot.envs import mjcf, servos
from surefoot.envs.servos import Servo
from surefoot.envs.stance import Stance, name_of, with_probe
from surefoot.physics.c_models import without_warnings

VELOCIMETER = "local_linvel"  # Playground's name, which is where `eval/tracking_error` looks.
_SITE = mujoco.mjtObj.mjOBJ_SITE
_POSE_NAMES = ("home", "stand", "standing")
STIFFNESS = 3.5  # Times a leg's load and its length. A bent leg then sags by about a tenth.
_BANDWIDTH = 4.5  # At least, in the leg's time scale: half as fast again as the gait.
_LAG = 0.15  # Damping over stiffness, in that scale.
_HOLD = 2.0  # In that scale too. A collapse is quicker, and a biped takes longer to tip.
_TIMESTEP, _HALVINGS = 0.005, 3
_ADD_A_POSE = (
    'Add or correct <keyframe><key name="home" qpos="..."/></keyframe>, or set pose to the '
    "actuated joints' angles. A qpos has every joint of the scene in order, with seven numbers for "
    'a free one. It is in radians, but ranges are in degrees without <compiler angle="radian"/>.'
)


@dataclasses.dataclass(frozen=True)
class Robot:
    """A compiled scene, and what was found in it.

    Attributes:
        model: with ground under the robot, and a servo on each of its actuated joints.
        base: the free body.
        qpos: the standing pose, with the feet on the ground.
        ctrl: the controls that hold it.
        driven: the servos that the actions drive, in their order.
        held: the others, which hold the pose.
        units: of each driven joint's travel: a radian, or the leg's length for a slide.
        feet: the site at each sole.
        axes: the columns are forward, left and up, in the base's frame.
        footprint: where each foot stands, from the base along those axes.
        length: of a leg in that pose, from hip to sole.
        time: the square root of that over gravity. Gaits of all sizes are alike in these units.
        load: the weight on each leg.
        drop: how far the base sinks before that is a fall.
        choices: as the config would state them.
        report: says all that in words.
    """

    model: mujoco.MjModel
    base: int
    qpos: np.ndarray
    ctrl: np.ndarray
    driven: list[Servo]
    held: list[Servo]
    units: np.ndarray
    feet: np.ndarray
    axes: np.ndarray
    footprint: np.ndarray
    length: float
    time: float
    load: float
    drop: float
    choices: Settings
    report: dict[str, str]

    @property
    def speed(self) -> float:
        return self.length / self.time

    @property
    def act(self) -> np.ndarray:
        """Of the standing pose. Servos with a time constant have one."""
        addresses, act = self.model.actuator_actadr, np.zeros(self.model.na)
        act[addresses[addresses >= 0]] = self.ctrl[addresses >= 0]
        return act


def read_robot(spec: mujoco.MjSpec, config: ConfigDict) -> Robot:
    """`config` has the keys of `Joystick.default_config`, in which None means to find it."""
    spec = spec.copy()
    spec.compiler.fusestatic = spec.compiler.discardvisual = False  # Compiling it has done those.
    if not (has_ground := _has_ground(spec)):
        _add_floor(spec)
    model = mjcf.compiled(with_probe(spec))
    if (gravity := -model.opt.gravity[2]) <= 0:
        raise SurefootError('Gravity must point down z, as in <option gravity="0 0 -9.81"/>.')

    base = _base(model, config.base)
    own, others = _servos(model, base, config.joints)
    pose, stance = _standing(model, base, [servo.joint for servo in own], config)
    axes = stance.axes(forward := config.forward or stance.forward())
    length, qpos, ctrl = stance.leg_length(), stance.on_the_ground(), np.zeros(model.nu)
    time = math.sqrt(length / gravity)
    load = model.body_subtreemass[base] * gravity / len(stance.bodies)

    units = np.where(model.jnt_type == int(mujoco.mjtJoint.mjJNT_SLIDE), length, 1)

    def tuned(servo: Servo, stated: dict[str, float]) -> Servo:
        inertia = 1 / model.dof_invweight0[model.jnt_dofadr[servo.joint]]
        bearing = STIFFNESS * load * length / units[servo.joint] ** 2
        stiffness = max(bearing, inertia * (_BANDWIDTH / time) ** 2)
        return servos.with_gains(servo, stated, stiffness, _LAG * time)

    driven = list(map(tuned, own, _stated_gains(config, len(own))))
    held = [tuned(servo, {}) for servo in others]
    for servo in (*driven, *held):
        ctrl[servo.actuator] = target = qpos[model.jnt_qposadr[servo.joint]]
        servos.write(spec, servo, name := model.joint(servo.joint).name)
        if servo in driven and abs(np.clip(target, *servo.target_range) - target) > 0.05:
            raise SurefootError(
                f"In {pose}, {name} is at {target:g}, which is outside its servo's ctrlrange. "
                "Widen that, or set another pose."
            )
    sites = _add_sites(spec, base, axes, stance)
    # Models for MJX often cut these to what just holds at their own timestep.
    spec.option.iterations = max(spec.option.iterations, 10)
    spec.option.ls_iterations = max(spec.option.ls_iterations, 20)
    if spec.option.integrator != mujoco.mjtIntegrator.mjINT_DISCRETE:
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST

    joints = [model.joint(servo.joint).name for servo in driven]
    choices = {
        "joints": joints,
        "pose": ctrl[[servo.actuator for servo in driven]].tolist(),
        "forward": forward,
        "kp": [servo.kp for servo in driven],
        "kv": [servo.kv for servo in driven],
    }
    ground = "its own ground" if has_ground else "an added floor"
    limits = _range(servo.torque_range[1] for servo in driven)
    report = {
        "robot": f"{model.body_subtreemass[base]:.3g} kg, facing along {forward} of "
        f"{name_of(model, 'body', base)}, on {ground}",
        "pose": f"{pose}, with legs of {length:.2f} m",
        "feet": ", ".join(stance.names()),
        "joints": ", ".join(joints),
        "held still": ", ".join(model.joint(servo.joint).name for servo in held),
        "motors": f"{'position servos' if all(x.kp for x in own) else 'in a PD loop'}: kp "
        f"{_range(x.kp for x in driven)}, kv {_range(x.kv for x in driven)}, torque limit "
        f"{limits.replace('inf', 'none (set torque_limit)')}",
    }
    model = mjcf.compiled(spec)
    robot = Robot(
        model=model,
        base=base,
        qpos=qpos,
        ctrl=ctrl,
        driven=driven,
        held=held,
        units=units[[servo.joint for servo in driven]],
        feet=np.array([model.site(name).id for name in sites]),
        axes=axes,
        footprint=stance.footprint(axes),
        length=length,
        time=time,
        load=load,
        drop=min(0.4 * length, 0.75 * stance.clearance),
        choices=choices,
        report=report,
    )
    model.opt.timestep = choices["sim_dt"] = _timestep(robot, config)
    if not config.sim_dt and model.opt.timestep <= _TIMESTEP / 2:
        report["timestep"] = f"{model.opt.timestep:g} s. Armature on the joints would allow more"
    _require_holding(robot, stance.height)
    return robot


def _range(values: Iterable[float]) -> str:
    low, *_, high = sorted(2 * list(values))
    return " to ".join(dict.fromkeys(f"{float(f'{end:.3g}'):g}" for end in (low, high)))


def _names(key: str, value: str | Sequence[str]) -> list[str]:
    given = value if isinstance(value, list | tuple) else str(value).split(",")
    names = [str(name).strip() for name in given]
    if not names or len(set(names)) < len(names):
        raise SurefootError(f"{key} must be a list of different names; got {value!r}.")
    return names


def _stated_gains(config: ConfigDict, count: int) -> list[dict[str, float]]:
    keys = [x for x in ("kp", "kv", "torque_limit", "no_load_speed") if config[x] is not None]
    stated = {
        x: numbers_in(x, config[x], count, "0 or more" if x == "kv" else "above 0") for x in keys
    }
    return [{key: values[i] for key, values in stated.items()} for i in range(count)]


def _has_ground(spec: mujoco.MjSpec) -> bool:
    paired = {name for pair in spec.pairs for name in (pair.geomname1, pair.geomname2)}

    def has_fixed_geom(body: mujoco.MjsBody) -> bool:
        collides = any(x.contype or x.conaffinity or x.name in paired for x in body.geoms)
        is_fixed = not (body.joints or body.mocap)
        return is_fixed and (collides or any(map(has_fixed_geom, body.bodies)))

    return has_fixed_geom(spec.worldbody)


def _add_floor(spec: mujoco.MjSpec) -> None:
    floor = spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 0.05])
    floor.contype = floor.conaffinity = 2**31 - 1
    floor.condim, floor.group, floor.rgba = 3, 0, [0.8, 0.8, 0.8, 1]
    if not spec.lights:
        spec.worldbody.add_light(pos=[0, 0, 3], type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)


def _add_sites(spec: mujoco.MjSpec, base: int, axes: np.ndarray, stance: Stance) -> list[str]:
    """One for the velocimeter, and one at each sole, whose names it returns."""
    mjcf.compiled(spec)  # Gives the bodies their ids.
    bodies = {body.id: body for body in spec.bodies}
    mujoco.mju_mat2Quat(quat := np.zeros(4), axes.ravel())
    site = bodies[base].add_site(name="surefoot_heading", pos=[0, 0, 0], quat=quat, group=5)
    if (own := spec.sensor(VELOCIMETER)) is not None:
        own.name = f"own_{VELOCIMETER}"
    spec.add_sensor(
        name=VELOCIMETER,
        type=mujoco.mjtSensor.mjSENS_VELOCIMETER,
        objtype=_SITE,
        objname=site.name,
    )
    names = [f"surefoot_sole_{i}" for i in range(len(stance.bodies))]
    for name, body, sole in zip(names, stance.bodies, stance.soles_in_feet(), strict=True):
        zone = {"type": mujoco.mjtGeom.mjGEOM_SPHERE, "size": [stance.leg_length() / 2] * 3}
        bodies[body].add_site(name=name, pos=sole, group=5, **zone)
        spec.add_sensor(name=name, type=mujoco.mjtSensor.mjSENS_TOUCH, objtype=_SITE, objname=name)
    return names


def _base(model: mujoco.MjModel, stated: str | None) -> int:
    """The free body whose joints have actuators."""
    free = model.jnt_bodyid[model.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE)].tolist()
    joints = [x for i in range(model.nu) if (x := servos.joint_of(model, i)) is not None]
    actuated = [x for x in free if x in model.body_rootid[model.jnt_bodyid[joints]]]
    missing = []
    if not free or (joints and not actuated):
        missing.append("The robot has no free joint. Add <freejoint/> to its base body.")
    if not joints:
        missing.append(
            'The model has no actuators on its joints. Add <actuator><motor joint="NAME" '
            'ctrlrange="-20 20"/></actuator> for each, with its torque limit. A URDF cannot hold '
            "those: mujoco.MjSpec.from_file(URDF).to_xml() gives the MJCF to add them to."
        )
    if missing:
        raise SurefootError(" ".join(missing))
    by_name = {name_of(model, "body", x): x for x in actuated}
    if stated is not None:
        require_choice("base", stated, by_name)
    elif len(by_name) > 1:
        raise SurefootError(f"The scene has several robots. Set base to {' or '.join(by_name)}.")
    return actuated[0] if stated is None else by_name[stated]


def _servos(
    model: mujoco.MjModel, base: int, stated: Sequence[str] | None
) -> tuple[list[Servo], list[Servo]]:
    """Those to drive, and those that hold the pose. Any other actuator's control stays at 0."""
    found: dict[str, Servo] = {}
    if model.nu != len(model.actuator_trnid):
        raise SurefootError("An actuator has several inputs. Make it a <motor> or a <position>.")
    for actuator in range(model.nu):
        joint = servos.joint_of(model, actuator)
        if joint is None and stated is None:
            raise SurefootError(
                f"The actuator {name_of(model, 'actuator', actuator)} drives no hinge or slide. "
                "Take it out, or set joints to those that the policy is to drive."
            )
        if joint is not None and model.body_rootid[model.jnt_bodyid[joint]] == base:
            if (name := model.joint(joint).name) in found:
                raise SurefootError(f"The joint {name} has two actuators. Keep one.")
            found[name] = servos.read(model, actuator, joint)
    names = list(found) if stated is None else _names("joints", stated)
    for name in (x for x in names if x not in found):
        raise SurefootError(f"The robot has no actuated joint {name!r}. {suggest(name, found)}")
    return [found.pop(name) for name in names], list(found.values())


def _poses(
    model: mujoco.MjModel, joints: list[int], stated: object
) -> Iterator[tuple[str, np.ndarray]]:
    """Those to try, best first."""
    keys = {name_of(model, "key", i): model.key_qpos[i] for i in range(model.nkey)}
    names = [name for name in _POSE_NAMES if name in keys][:1]
    if isinstance(stated, str):
        if stated not in keys:
            raise SurefootError(f"The model has no keyframe {stated!r}. {suggest(stated, keys)}")
        names = [stated]
    elif stated is not None:
        angles = numbers_in("pose", stated, len(joints), "finite")
        at = model.jnt_qposadr[joints]
        # The base and the other joints come from the keyframe that has these angles, if one has.
        alike = (qpos for qpos in keys.values() if np.allclose(qpos[at], angles))
        qpos = np.array(next(alike, keys[names[0]] if names else model.qpos0))
        qpos[at] = angles
        yield "the stated pose", qpos
        return
    yield from ((f"the keyframe {name}", keys[name]) for name in names or keys)
    if not names:
        yield "the pose that it is drawn in", model.qpos0


def _standing(
    model: mujoco.MjModel, base: int, joints: list[int], config: ConfigDict
) -> tuple[str, Stance]:
    feet, flaws = None if config.feet is None else _names("feet", config.feet), []
    for name, qpos in _poses(model, joints, config.pose):
        if not (flaw := (stance := Stance(model, base, joints, qpos, feet)).flaw()):
            return name, stance
        flaws.append(f"In {name}, {flaw}.")
    raise SurefootError(
        f"The robot has no pose that stands. {' '.join(flaws[:5])} {_ADD_A_POSE} If the pose is "
        "right, set feet to their names."
    )


def _standing_data(robot: Robot) -> mujoco.MjData:
    data = mujoco.MjData(robot.model)
    data.qpos[:], data.ctrl[:], data.act[:] = robot.qpos, robot.ctrl, robot.act
    return data


def _timestep(robot: Robot, config: ConfigDict) -> float:
    """The longest at which the legs do not chatter as they flail in the air."""
    model, actuators = copy.copy(robot.model), [servo.actuator for servo in robot.driven]
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
    dofs = model.jnt_dofadr[[servo.joint for servo in robot.driven]]

    def is_smooth(timestep: float) -> bool:
        model.opt.timestep, data, speeds = timestep, _standing_data(robot), []
        for move in np.random.default_rng(0).uniform(-0.5, 0.5, (20, len(dofs))):
            data.ctrl[actuators] = robot.ctrl[actuators] + move * robot.units
            for _ in range(math.ceil(robot.time / 2 / timestep)):
                mujoco.mj_step(model, data)
                speeds.append(data.qvel[dofs] * robot.time / robot.units)
        # A saturated motor overshoots on a light leg, and then turns about at every step.
        changes = np.diff(speeds, axis=0)
        chatter = (changes[1:] * changes[:-1] < -25).mean(axis=0).max()
        return not data.warning.number.any() and chatter < 0.1

    longest = config.ctrl_dt / math.ceil(config.ctrl_dt / _TIMESTEP - 1e-9)
    tried = [config.sim_dt] if config.sim_dt else [longest / 2**i for i in range(_HALVINGS + 1)]
    with without_warnings():
        for timestep in filter(is_smooth, tried):
            return timestep
    raise SurefootError(
        f"The robot's legs shake or blow up at sim_dt={tried[-1]:g}. Give its joints their "
        'armature, as in <joint armature="0.01"/>, or lower sim_dt.'
    )


def _require_holding(robot: Robot, height: float) -> None:
    model, data, seconds = robot.model, _standing_data(robot), _HOLD * robot.time
    with without_warnings():
        mujoco.mj_forward(model, data)
        start = data.subtree_com[robot.base, 2]
        mujoco.mj_step(model, data, math.ceil(seconds / model.opt.timestep))
    if data.warning.number.any() or np.abs(data.qvel).max() > 100:
        raise SurefootError(
            f"The robot blows up as it stands, at sim_dt={model.opt.timestep:g}. Lower sim_dt, or "
            "soften its contacts."
        )
    if (sag := start - data.subtree_com[robot.base, 2]) > height / 2:
        raise SurefootError(
            f"The robot cannot stand in {robot.report['pose']}: it sinks by {sag:.2f} m in "
            f"{seconds:.1f} s. Its motors are {robot.report['motors']}. Raise kp or torque_limit, "
            "and check that its feet collide with the ground."
        )
