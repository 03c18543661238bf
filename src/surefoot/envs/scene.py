"""Compiles a robot on its ground, tries it in C MuJoCo, and says how it differs from its file."""

import copy
import math

import mujoco
import numpy as np

from surefoot.core.errors import SurefootError
from surefoot.physics.c_models import without_warnings
from surefoot.physics.reach import colliding
from surefoot.robots import archives
from surefoot.robots.robot import Robot

_TIMESTEP, _HALVINGS = 0.005, 3
_HOLD = 2.0  # In the leg's time scale. A collapse is quicker, and a biped takes longer to tip.
_TRIALS = 32
_ALIKE = 0.15  # A gap in any joint. Eight public robots have 0.02 to 0.12 at twice the timestep.
_NO_SOFTENING = int(mujoco.mjtDisableBit.mjDSBL_REFSAFE)
_NO_SENSORS = int(mujoco.mjtDisableBit.mjDSBL_SENSOR)


def compiled(
    spec: mujoco.MjSpec, robot: Robot, ctrl_dt: float, sim_dt: float | None
) -> tuple[mujoco.MjModel, dict[str, str]]:
    """The model, at the longest timestep at which the legs do not chatter, and its summary."""
    own = archives.compiled(spec)  # Still with the file's options.
    option = spec.option
    # Models for MJX often cut these to what just holds at their own timestep.
    option.iterations = max(option.iterations, 10)
    option.ls_iterations = max(option.ls_iterations, 20)
    if option.integrator != mujoco.mjtIntegrator.mjINT_DISCRETE:
        option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    option.disableflags &= ~_NO_SENSORS

    longest = ctrl_dt / math.ceil(ctrl_dt / _TIMESTEP - 1e-9)
    for timestep in [sim_dt] if sim_dt else [longest / 2**i for i in range(_HALVINGS + 1)]:
        option.timestep = timestep
        for delayed in (*spec.actuators, *spec.sensors):
            if delayed.delay:  # Its buffer holds a sample for each step.
                delayed.nsample = max(delayed.nsample, math.ceil(delayed.delay / timestep) + 1)
        model = archives.compiled(spec)
        if _is_smooth(robot, model):
            _require_holding(robot, model)
            return model, _changes(own, model, is_halved=timestep < longest and not sim_dt)
    raise SurefootError(
        f"The robot's legs shake or blow up at sim_dt={timestep:g}. Give its joints their "
        "armature, as in armature=0.01, or lower sim_dt."
    )


def standing_data(robot: Robot, model: mujoco.MjModel) -> mujoco.MjData:
    """As if the servos had always held the pose: their filters and delays are full of it."""
    data = mujoco.MjData(model)
    data.qpos[:], data.ctrl[:] = robot.qpos, robot.ctrl
    for servo in (*robot.driven, *robot.held):
        i = servo.actuator
        if model.actuator_actadr[i] >= 0 and not servo.torque_time_constant:
            data.act[model.actuator_actadr[i]] = robot.ctrl[i]
        if samples := model.actuator_history[i, 0]:
            mujoco.mj_initCtrlHistory(model, data, i, None, np.full(samples, robot.ctrl[i]))
    return data


def cheaper(robot: Robot, model: mujoco.MjModel, substeps: int) -> tuple[mujoco.MjModel, str]:
    """A model to train on, and how it differs. It keeps its timestep unless `substeps` is even."""
    cheap, changes = copy.copy(model), []
    if model.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC:
        cheap.opt.cone, cheap.opt.impratio = mujoco.mjtCone.mjCONE_PYRAMIDAL, 1
        changes.append("a pyramidal cone with an impratio of 1")
    coarse = copy.copy(cheap)
    coarse.opt.timestep *= 2
    if substeps % 2 == 0 and _responds_alike(robot, cheap, coarse):
        cheap = coarse
        changes.append(f"a timestep of {cheap.opt.timestep:g} s")
    return cheap, " and ".join(changes)


def random_actions(robot: Robot) -> np.ndarray:
    return np.random.default_rng(0).uniform(-0.5, 0.5, (_TRIALS, len(robot.driven)))


def response(robot: Robot, model: mujoco.MjModel, targets: np.ndarray) -> mujoco.MjData:
    """The standing robot, a moment after its driven joints were given these targets."""
    data = standing_data(robot, model)
    data.ctrl[[servo.actuator for servo in robot.driven]] = targets
    seconds = round(0.7 * robot.time / 0.02) * 0.02 or 0.02  # Whole steps of any usual size.
    with without_warnings():
        mujoco.mj_step(model, data, round(seconds / model.opt.timestep))
        mujoco.mj_forward(model, data)
    return data


def relative_gaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between two sets of trials, for each value, over its std or else that of a typical value."""
    stds = np.concatenate([first, second]).std(axis=0)
    return np.abs(first - second).mean(axis=0) / (np.maximum(stds, stds.mean()) + 1e-6)


def _responds_alike(robot: Robot, fine: mujoco.MjModel, coarse: mujoco.MjModel) -> bool:
    softens = _quickest_constraint(coarse) < 2 * coarse.opt.timestep
    delays = np.concatenate([coarse.actuator_delay, coarse.sensor_delay])
    if softens or delays.any() or not _is_smooth(robot, coarse):
        return False
    actuators = [servo.actuator for servo in robot.driven]
    trials = robot.ctrl[actuators] + 0.5 * random_actions(robot) * robot.units
    at = fine.jnt_qposadr[[servo.joint for servo in robot.driven]]
    ends = [np.array([response(robot, m, x).qpos[at] for x in trials]) for m in (fine, coarse)]
    return bool(relative_gaps(*ends).max() < _ALIKE)


def _is_smooth(robot: Robot, model: mujoco.MjModel) -> bool:
    """As the legs flail in the air."""
    model = copy.copy(model)
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
    actuators = [servo.actuator for servo in robot.driven]
    dofs = model.jnt_dofadr[[servo.joint for servo in robot.driven]]
    data, speeds = standing_data(robot, model), []
    with without_warnings():
        for move in np.random.default_rng(0).uniform(-0.5, 0.5, (20, len(dofs))):
            data.ctrl[actuators] = robot.ctrl[actuators] + move * robot.units
            for _ in range(math.ceil(robot.time / 2 / model.opt.timestep)):
                mujoco.mj_step(model, data)
                speeds.append(data.qvel[dofs] * robot.time / robot.units)
    # A saturated motor overshoots on a light leg, and then turns about at every step.
    changes = np.diff(speeds, axis=0)
    chatter = (changes[1:] * changes[:-1] < -25).mean(axis=0).max()
    return not data.warning.number.any() and chatter < 0.1


def _require_holding(robot: Robot, model: mujoco.MjModel) -> None:
    data, seconds = standing_data(robot, model), _HOLD * robot.time
    with without_warnings():
        mujoco.mj_forward(model, data)
        start = data.subtree_com[robot.base, 2]
        mujoco.mj_step(model, data, math.ceil(seconds / model.opt.timestep))
    if data.warning.number.any() or np.abs(data.qvel).max() > 100:
        raise SurefootError(
            f"The robot blows up as it stands, at sim_dt={model.opt.timestep:g}. Lower sim_dt, or "
            "soften its contacts."
        )
    sag = start - data.subtree_com[robot.base, 2]
    if sag > robot.height / 2:
        raise SurefootError(
            f"The robot cannot stand in {robot.report['pose']}: it sinks by {sag:.2f} m in "
            f"{seconds:.1f} s. Its motors are {robot.report['motors']}. Raise kp or torque_limit, "
            "and check that its feet collide with the ground."
        )


def _changes(own: mujoco.MjModel, model: mujoco.MjModel, *, is_halved: bool) -> dict[str, str]:
    old, new, rows = own.opt, model.opt, {}
    if new.timestep != old.timestep or is_halved:
        rows["timestep"] = f"{new.timestep:g} s, where the file has {old.timestep:g}"
        rows["timestep"] += ". Armature on the joints would allow more" if is_halved else ""
    # MuJoCo lets no constraint act in less than two steps.
    quickest = max(_quickest_constraint(own), 2 * old.timestep)
    if quickest < 2 * new.timestep and not new.disableflags & _NO_SOFTENING:
        rows["contacts"] = (
            f"up to {(2 * new.timestep / quickest) ** 2:.3g} times softer than the file's solref, "
            f"as limits and linkages may be. A sim_dt of {quickest / 2:g} or less keeps them"
        )
    if new.integrator != old.integrator:
        name = mujoco.mjtIntegrator(old.integrator).name.removeprefix("mjINT_").lower()
        rows["integrator"] = f"implicitfast, where the file has {name}"
    if (new.iterations, new.ls_iterations) != (old.iterations, old.ls_iterations):
        rows["solver"] = (
            f"{new.iterations} iterations and {new.ls_iterations} of line search, where the file "
            f"has {old.iterations} and {old.ls_iterations}"
        )
    if old.disableflags & _NO_SENSORS:
        rows["sensors"] = "on, where the file has them off"
    if own.actuator_delay.any():
        rows["delay"] = f"up to {own.actuator_delay.max():g} s, of each target before its PD loop"
    return rows


def _quickest_constraint(model: mujoco.MjModel) -> float:
    """The shortest time constant. A negative `solref` is a stiffness, which no timestep changes."""
    solrefs = [model.geom_solref[colliding(model)], model.pair_solref, model.eq_solref]
    solrefs += [model.jnt_solref[model.jnt_limited], model.tendon_solref_lim[model.tendon_limited]]
    if model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_OVERRIDE):
        solrefs.append(model.opt.o_solref[None])
    times = np.concatenate(solrefs)[:, 0]
    return float(times[times > 0].min(initial=np.inf))
