"""Makes a position servo of each of a robot's motors, and keeps those that are servos already."""

import dataclasses
from collections.abc import Mapping

import mujoco
import numpy as np

from surefoot.core.errors import SurefootError

_MOVABLE = [int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)]
_ON_A_JOINT = [int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)]
_UNFILTERED = int(mujoco.mjtDyn.mjDYN_NONE)
_FILTERS = [int(mujoco.mjtDyn.mjDYN_FILTER), int(mujoco.mjtDyn.mjDYN_FILTEREXACT)]


@dataclasses.dataclass(frozen=True)
class Servo:
    """In the joint's own units, whatever the actuator's gear.

    Attributes:
        kp: 0 for a motor, until `with_gains` gives it one.
        no_load_speed: at which it has no torque left, if it has a torque-speed curve.
    """

    actuator: int
    joint: int
    kp: float
    kv: float
    torque_range: tuple[float, float]
    target_range: tuple[float, float]
    no_load_speed: float | None = None


def joint_of(model: mujoco.MjModel, actuator: int) -> int | None:
    """The hinge or slide that it drives, if that is what it does."""
    target = int(model.actuator_trnid[actuator, 0])
    is_on_joint = model.actuator_trntype[actuator] in _ON_A_JOINT
    return target if is_on_joint and model.jnt_type[target] in _MOVABLE else None


def read(model: mujoco.MjModel, actuator: int, joint: int) -> Servo:
    own, gear = model.actuator(actuator), float(model.actuator_gear[actuator, 0])
    gain = float(own.gainprm[0])
    is_affine = own.biastype[0] == int(mujoco.mjtBias.mjBIAS_AFFINE)
    bias = own.biasprm[:3] if is_affine else np.zeros(3)
    is_plain = (
        own.gaintype[0] == int(mujoco.mjtGain.mjGAIN_FIXED)
        and (is_affine or own.biastype[0] == int(mujoco.mjtBias.mjBIAS_NONE))
        and own.dyntype[0] in (_UNFILTERED, *_FILTERS)
    )
    is_motor = not bias.any()
    if not (is_plain and gain * gear and (is_motor or (bias[0], bias[1]) == (0, -gain))):
        raise SurefootError(
            f"The actuator {own.name or actuator} is neither a torque motor nor a position servo. "
            "Make it a <motor> or a <position>."
        )

    def scaled(limited: np.ndarray, ends: np.ndarray, factor: float) -> np.ndarray:
        return np.sort(ends * factor) if limited.any() else np.array([-np.inf, np.inf])

    limits = [
        scaled(own.forcelimited, own.forcerange, gear),
        scaled(model.jnt_actfrclimited[joint], model.jnt_actfrcrange[joint], 1),
        scaled(own.ctrllimited & is_motor, own.ctrlrange, gain * gear),
    ]
    low, high = scaled(own.ctrllimited & (not is_motor), own.ctrlrange, 1 / gear)
    return Servo(
        actuator,
        joint,
        kp=0.0 if is_motor else gain * gear**2,
        kv=float(0 - bias[2]) * gear**2,
        torque_range=(float(max(x[0] for x in limits)), float(min(x[1] for x in limits))),
        target_range=(float(low), float(high)),
    )


def with_gains(servo: Servo, stated: Mapping[str, float], stiffness: float, lag: float) -> Servo:
    """A motor gets `stiffness`, or less if half a radian would then saturate it, and a damping of
    `lag` seconds times that. `stated` comes before those, and before a servo's own.
    """
    limit = stated.get("torque_limit")
    torque_range = servo.torque_range if limit is None else (-limit, limit)
    kp = stated.get("kp", servo.kp or float(f"{min(stiffness, 2 * torque_range[1]):.2g}"))
    return dataclasses.replace(
        servo,
        kp=kp,
        kv=stated.get("kv", servo.kv if servo.kp else float(f"{lag * kp:.2g}")),
        torque_range=torque_range,
        no_load_speed=stated.get("no_load_speed"),
    )


def write(spec: mujoco.MjSpec, servo: Servo, joint_name: str) -> None:
    """MuJoCo then closes the loop at every substep, and integrates its damping implicitly."""
    own, kp = spec.actuators[servo.actuator], servo.kp
    dynamics = own.dyntype, own.dynprm.copy()
    own.gear[0], own.gainprm[:], own.biasprm[:] = 1, 0, 0
    if servo.no_load_speed is None:
        own.set_to_position(kp, kv=servo.kv)
        own.dyntype, own.dynprm = dynamics
    elif own.dyntype != _UNFILTERED or np.isinf(servo.torque_range[1]):
        raise SurefootError(
            f"no_load_speed needs the actuator {own.name or servo.actuator} to have a torque "
            "limit, and no timeconst. Set torque_limit, or take the timeconst out."
        )
    else:  # With a motor constant of 1, the supply's volts are the no-load speed.
        own.set_to_dcmotor(
            motorconst=[1, 1],
            resistance=servo.no_load_speed / servo.torque_range[1],
            controller=[kp, 0, servo.kv, 0, 0, servo.no_load_speed],
            ctrlspec=mujoco.mjtCtrlInput.mjINPUT_POS,
        )
    own.inheritrange = 0
    own.forcelimited, own.forcerange = _limit(servo.torque_range)
    own.ctrllimited, own.ctrlrange = _limit(servo.target_range)
    joint = spec.joint(joint_name)
    joint.actfrclimited, joint.actfrcrange = _limit((-np.inf, np.inf))  # The servo has that now.


def _limit(ends: tuple[float, float]) -> tuple[int, tuple[float, float]]:
    return (1, ends) if np.isfinite(ends).all() else (0, (0.0, 0.0))
