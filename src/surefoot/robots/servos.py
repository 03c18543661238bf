"""Makes a position servo of each of a robot's motors, and keeps those that are servos already."""

import dataclasses
import math

import mujoco
import numpy as np

from surefoot.core.errors import SurefootError

Range = tuple[float, float]
_UNLIMITED = (-math.inf, math.inf)
_MOVABLE = [int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)]
_ON_A_JOINT = [int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)]
_UNFILTERED = int(mujoco.mjtDyn.mjDYN_NONE)
_FILTERS = [int(mujoco.mjtDyn.mjDYN_FILTER), int(mujoco.mjtDyn.mjDYN_FILTEREXACT)]
_FAR_OUT_OF_REACH = 1e6  # A speed or a torque.
# The power of its actuator's gear by which such a sensor differs from one at the joint.
_GEARED_SENSORS = {
    int(mujoco.mjtSensor.mjSENS_ACTUATORPOS): 1,
    int(mujoco.mjtSensor.mjSENS_ACTUATORVEL): 1,
    int(mujoco.mjtSensor.mjSENS_ACTUATORFRC): -1,
}


@dataclasses.dataclass(frozen=True)
class Servo:
    """In the joint's own units, whatever the actuator's gear.

    Attributes:
        name: of the joint.
        kp: 0 for a motor, until it is given one.
        torque_time_constant: of a motor's filter, or 0. A servo's own filter is of its target.
        no_load_speed: at which it has no torque left, or 0 if it has no torque-speed curve.
    """

    name: str
    actuator: int
    joint: int
    kp: float
    kv: float
    torque_range: Range
    target_range: Range
    torque_time_constant: float
    no_load_speed: float = 0.0


def enabled(model: mujoco.MjModel) -> list[int]:
    """The actuators that the file does not switch off."""
    if model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_ACTUATION):
        return []
    off = [group for group in range(31) if model.opt.disableactuator >> group & 1]
    return np.flatnonzero(~np.isin(model.actuator_group, off)).tolist()


def joint_of(model: mujoco.MjModel, actuator: int) -> int | None:
    """The hinge or slide that it drives, if that is what it does."""
    target = int(model.actuator_trnid[actuator, 0])
    is_on_joint = model.actuator_trntype[actuator] in _ON_A_JOINT
    return target if is_on_joint and model.jnt_type[target] in _MOVABLE else None


def is_supported(model: mujoco.MjModel, actuator: int) -> bool:
    """Whether it is a torque motor or a position servo."""
    own, bias = model.actuator(actuator), _bias(model, actuator)
    return bool(
        own.gaintype[0] == int(mujoco.mjtGain.mjGAIN_FIXED)
        and own.biastype[0] <= int(mujoco.mjtBias.mjBIAS_AFFINE)
        and own.dyntype[0] in (_UNFILTERED, *_FILTERS)
        and own.gainprm[0] * own.gear[0]
        and (not bias.any() or (bias[0], bias[1]) == (0, -own.gainprm[0]))
    )


def read(model: mujoco.MjModel, actuator: int) -> Servo:
    own, bias = model.actuator(actuator), _bias(model, actuator)
    joint, gear, gain = int(own.trnid[0]), float(own.gear[0]), float(own.gainprm[0])
    if not is_supported(model, actuator):
        raise SurefootError(
            f"The actuator of {model.joint(joint).name} is neither a torque motor nor a position "
            "servo. Make it a <motor> or a <position>, or leave it out of joints."
        )
    is_motor, is_filtered = not bias.any(), own.dyntype[0] in _FILTERS
    return Servo(
        model.joint(joint).name,
        actuator,
        joint,
        kp=0.0 if is_motor else gain * gear**2,
        kv=float(0 - bias[2]) * gear**2,
        torque_range=torque_range(model, actuator),
        target_range=_narrowest(
            [ends / gear for ends in _controls(model, actuator) if not is_motor]
        ),
        torque_time_constant=float(own.dynprm[0]) if is_motor and is_filtered else 0.0,
    )


def torque_range(model: mujoco.MjModel, actuator: int) -> Range:
    """At the joint, of any actuator that drives one."""
    own, torques = model.actuator(actuator), []
    if is_supported(model, actuator) and not _bias(model, actuator).any():
        torques += [own.gainprm[0] * own.gear[0] * ends for ends in _controls(model, actuator)]
    if own.forcelimited[0]:
        torques.append(own.gear[0] * own.forcerange)
    if model.jnt_actfrclimited[own.trnid[0]]:
        torques.append(model.jnt_actfrcrange[own.trnid[0]])
    return _narrowest(torques)


def gain_and_top_speed(model: mujoco.MjModel, actuator: int) -> tuple[float, float]:
    """The torque for a unit of its control, and its no-load speed or 0, as `write` has them."""
    own = model.actuator(actuator)
    gains, gear = own.gainprm.tolist(), abs(own.gear.item(0))
    if own.gaintype[0] != int(mujoco.mjtGain.mjGAIN_DCMOTOR):
        return abs(gains[0]) * gear, 0.0
    return gains[4] * gear, gains[7] / gains[1] / gear if gains[7] < _FAR_OUT_OF_REACH else 0.0


def write(spec: mujoco.MjSpec, servo: Servo) -> None:
    """MuJoCo then closes the loop at every substep, and integrates its damping implicitly."""
    own, joint = spec.actuators[servo.actuator], spec.joint(servo.name)
    # The control becomes the joint's angle, so what the gear multiplied moves to the joint.
    joint.armature += own.armature * own.gear[0] ** 2
    joint.damping += own.damping * own.gear[0] ** 2
    own.armature, own.damping[:] = 0, 0
    for sensor in [
        x for x in spec.sensors if x.objname == own.name and int(x.type) in _GEARED_SENSORS
    ]:
        sensor.cutoff /= abs(own.gear[0]) ** _GEARED_SENSORS[int(sensor.type)]
    own.gear[0], own.gainprm[:], own.biasprm[:] = 1, 0, 0
    if servo.no_load_speed or servo.torque_time_constant:
        _make_dc_motor(own, servo)
    else:
        dynamics = own.dyntype, own.dynprm.copy()
        own.set_to_position(servo.kp, kv=servo.kv)
        own.dyntype, own.dynprm = dynamics
    own.inheritrange = 0
    own.actlimited, own.actrange = _limit(_UNLIMITED)
    own.forcelimited, own.forcerange = _limit(servo.torque_range)
    own.ctrllimited, own.ctrlrange = _limit(servo.target_range)
    low, high = joint.actfrcrange  # It may also cover gravity compensation, so it stays if it can.
    if low > servo.torque_range[0] or high < servo.torque_range[1]:
        joint.actfrclimited, joint.actfrcrange = _limit(_UNLIMITED)


def sensor_scales(model: mujoco.MjModel, gears: np.ndarray) -> np.ndarray:
    """What brings `sensordata` back to the readings that it would have with these gears."""
    scales = np.ones(model.nsensordata)
    for kind, i, at in zip(model.sensor_type, model.sensor_objid, model.sensor_adr, strict=True):
        if kind in _GEARED_SENSORS and gears[i]:
            scales[at] = (gears[i] / model.actuator_gear[i, 0]) ** _GEARED_SENSORS[kind]
    return scales


def _make_dc_motor(own: mujoco.MjsActuator, servo: Servo) -> None:
    """With a motor constant of 1, its volts are the no-load speed. Its inductance is the filter."""
    low, high = servo.torque_range
    stall = max(-low, high)
    if servo.no_load_speed and (
        math.isinf(stall) or (own.dyntype != _UNFILTERED and not servo.torque_time_constant)
    ):
        raise SurefootError(
            f"no_load_speed needs the joint {servo.name} to have a torque limit, and its servo no "
            "timeconst. Set torque_limit, or take the timeconst out."
        )
    if servo.torque_time_constant and low != -high:
        raise SurefootError(
            f"The motor of {servo.name} has a filter, and uneven limits. Set torque_limit."
        )
    volts = servo.no_load_speed or _FAR_OUT_OF_REACH
    own.dynprm[:], own.actdim = 0, -1
    own.set_to_dcmotor(
        motorconst=[1, 1],
        resistance=volts / min(stall, _FAR_OUT_OF_REACH),
        inductance=[0, servo.torque_time_constant],
        controller=[servo.kp, 0, servo.kv, 0, 0, volts],
        ctrlspec=mujoco.mjtCtrlInput.mjINPUT_POS,
    )


def _controls(model: mujoco.MjModel, actuator: int) -> list[np.ndarray]:
    """The ranges that hold its control."""
    own, ranges = model.actuator(actuator), []
    clamps = not model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL)
    if own.ctrllimited[0] and clamps:
        ranges.append(own.ctrlrange)
    if own.actlimited[0] and own.dyntype[0] in _FILTERS:  # It stays within the range of its input.
        ranges.append(own.actrange)
    return ranges


def _bias(model: mujoco.MjModel, actuator: int) -> np.ndarray:
    is_affine = model.actuator_biastype[actuator] == int(mujoco.mjtBias.mjBIAS_AFFINE)
    return model.actuator_biasprm[actuator, :3] if is_affine else np.zeros(3)


def _narrowest(ranges: list[np.ndarray]) -> Range:
    lows, highs = np.sort([_UNLIMITED, *ranges]).T
    return float(lows.max()), float(highs.min())


def _limit(ends: Range) -> tuple[int, Range]:
    return (1, ends) if np.isfinite(ends).all() else (0, (0.0, 0.0))
