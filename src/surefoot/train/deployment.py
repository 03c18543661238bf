"""What a robot's controller must know in order to run a policy, as checkpoints record it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.typing import ArrayLike
from ml_collections import ConfigDict
from mujoco import mjx

from surefoot.core.env import Env, Shapes, State, physics_of, without
from surefoot.core.errors import SurefootError, one_line, warn_of
from surefoot.core.nested import Settings
from surefoot.core.terms import POLICY_KEY
from surefoot.core.trees import PyTree
from surefoot.envs.building import peeled
from surefoot.faults.env_spec import plain
from surefoot.upstream import envs, stepping
from surefoot.wrappers import (
    ActionDelay,
    InjectFaults,
    ObservationDelay,
    ObservationHistory,
    Wrapper,
)
from surefoot.wrappers.in_c import InC

LACKING = "lacking"  # The key of a text that says why there can be no export.
_NOT_STORED = ("is_sensor", "mirror")  # Of a term. A controller needs neither.
_STEPS = 32  # Long enough for an action to pass through any latency of the env's own.
_JOINTS = [int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)]
_FILTERS = [int(mujoco.mjtDyn.mjDYN_FILTER), int(mujoco.mjtDyn.mjDYN_FILTEREXACT)]
_UNLIMITED = [-np.inf, np.inf]
_SERVO = "kp * (ctrl - joint_position) - kv * joint_velocity"
# The attribute that states the controls of a zero action, and Playground's names for it.
_POSES = ("default_pose", "_default_ctrl", "_default_tendon", "_default_pose")


class _Rollout(NamedTuple):
    """Of random actions, with the physics left out. Each array has a row for each step."""

    actions: np.ndarray
    qpos: np.ndarray  # Before the step.
    previous_ctrl: np.ndarray
    ctrl: np.ndarray
    drives: np.ndarray  # Whether each action moves each control.
    seconds: float  # Of one step.


def describe(env: Env, config: ConfigDict, obs_key: str | None, obs_shapes: Shapes) -> Settings:
    """`env` is single, with the config's wrappers. `obs_key` is None for a flat observation."""
    env = env.env if isinstance(env, InC) else env
    facts = _actuation(peeled(env.env if isinstance(env, InjectFaults) else env)[0])
    if config.action_repeat > 1:
        facts["action_repeat"] = config.action_repeat
        if "control_period" in facts:
            facts["control_period"] = round(facts["control_period"] * config.action_repeat, 9)

    layers = list(envs.layers(env))
    delays = {
        "action_delay": [x.steps for x in layers if isinstance(x, ActionDelay)],
        "observation_delay": [
            x.steps for x in layers if isinstance(x, ObservationDelay) and x.affects(obs_key)
        ],
    }
    for name, ranges in delays.items():
        if any(ends := [sum(end) for end in zip(*ranges, strict=True)]):
            facts[name] = ends
    if (length := _history(env, obs_key)) > 1:
        facts["observation_history"] = length
    if terms := terms_of(env, obs_shapes).get(obs_key or POLICY_KEY):
        facts["observation_terms"] = terms
    stated = envs.description_of(env).onnx_metadata
    facts |= plain(stated)
    lacking = _lacking(env, facts, stated)
    return facts | {LACKING: lacking} if lacking else without(facts, [LACKING])


def _lacking(env: Env, facts: Settings, stated: Settings) -> str | None:
    """What the env declares and the metadata does not have, with the fix."""
    if unwritten := sorted(stated.keys() - facts.keys()):
        return f"JSON cannot hold {unwritten[0]!r} of the env's onnx_metadata. Give plain values."
    if "ctrl" in facts:
        return None
    description = envs.description_of(env)
    has_scale = description.action_scale is not None
    fix = "give `ctrl` and its constants in the env's onnx_metadata."
    if LACKING in facts and (has_scale or stated or "observation_terms" in facts):
        return f"{facts[LACKING]} Fix that, or {fix}"
    if has_scale and description.default_pose is not None:
        problem = "The env's default_pose and action_scale do not reproduce its controls."
        return f"{problem} Correct them, or {fix}"
    return None


def terms_of(env: Env, obs_shapes: Shapes) -> dict[str, list[Settings]]:
    """The terms that a single env declares, by observation, checked against its shapes."""
    is_flat = not isinstance(obs_shapes, Mapping)
    shapes = obs_shapes if isinstance(obs_shapes, Mapping) else {POLICY_KEY: obs_shapes}
    found = {}
    for key, terms in envs.description_of(env).observation_terms.items():
        size = sum(term.size for term in terms) * _history(env, None if is_flat else key)
        if shapes.get(key) != (size,):
            raise SurefootError(
                f"observation_terms has {size} values for {key!r}, and the observation has the "
                f"shapes {shapes}. List every term, also in a wrapper that adds one."
            )
        if len({term.name for term in terms}) < len(terms):
            raise SurefootError(f"Two observation terms of {key!r} have one name. Rename one.")
        found[key] = [plain(without(dataclasses.asdict(x), _NOT_STORED)) for x in terms]
    return found


def _history(env: Env, key: str | None) -> int:
    stacks = (x for x in envs.layers(env) if isinstance(x, ObservationHistory) and x.affects(key))
    return math.prod(x.length for x in stacks)


def _actuation(env: Env) -> Settings:
    """What the actions drive. Each list has one item for each action."""
    facts: Settings = {}
    if isinstance(dt := getattr(env, "dt", None), float | jax.Array | np.ndarray):
        facts["control_period"] = _rounded(dt)
    names, model = envs.mj_model_of(env), envs.model_of(env)
    if names is None or not isinstance(model, mjx.Model) or not model.nu or names.nu != model.nu:
        return facts
    try:
        rollout = _rolled_out(env)
    except (AttributeError, TypeError, ValueError) as error:
        warn_of(error, "Surefoot cannot work out what the env's actions drive, for an export")
        return facts | {LACKING: f"Stepping the env without its physics gave {one_line(error)}."}
    if rollout is None:
        return facts
    if rollout.seconds > 0:
        facts["control_period"] = _rounded(rollout.seconds)
    if (rollout.drives.sum(axis=1) != 1).any() or (rollout.drives.sum(axis=0) > 1).any():
        return facts
    actuators = rollout.drives.argmax(axis=1)
    joints = np.where(np.isin(names.actuator_trntype, _JOINTS), names.actuator_trnid[:, 0], -1)
    facts |= _of_model(names, model, actuators, joints[actuators])
    return facts | _rule(env, rollout, model, actuators, joints[actuators], "kp" in facts)


def _rolled_out(env: Env) -> _Rollout | None:
    def drifting(_physics: stepping.PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
        """The joints move, or their positions could not be told from a fixed pose."""
        time = d.time + jnp.asarray(m.opt.timestep).reshape(())
        return d.replace(time=time, qpos=d.qpos + 2**-10)

    def step(state: State, action: jax.Array) -> tuple[State, tuple[jax.Array, ...]]:
        before, after = physics_of(state), physics_of(state := wrapped.step(state, action))
        return state, (before.qpos, before.ctrl, after.ctrl, after.time - before.time)

    def run(actions: jax.Array) -> tuple[jax.Array, ...]:
        return jax.lax.scan(step, wrapped.reset(key), actions)[1]

    wrapped, size, key = Wrapper(env), env.action_size, jax.random.PRNGKey(0)
    actions = np.random.default_rng(0).uniform(-1, 1, (_STEPS, size)).astype(np.float32)
    masks = 1 - np.eye(size + 1, size, k=-1, dtype=np.float32)  # All, then each one left out.
    with (
        stepping.around("step", drifting),
        stepping.around("forward", lambda _physics, _m, d: d),
        jax.default_matmul_precision("highest"),
    ):
        if not isinstance(physics_of(jax.eval_shape(wrapped.reset, key)), mjx.Data):
            return None
        runs = jax.jit(jax.vmap(run))(masks[:, None] * actions)
    qpos, previous, ctrl, seconds = jax.device_get(runs)
    drives = (ctrl[1:] != ctrl[0]).any(axis=1)
    rollout = _Rollout(actions, qpos[0], previous[0], ctrl[0], drives, float(seconds[0, 0]))
    return rollout if np.isfinite(ctrl).all() else None


def _rule(
    env: Env,
    rollout: _Rollout,
    model: mjx.Model,
    actuators: np.ndarray,
    joints: np.ndarray,
    has_servos: bool,
) -> Settings:
    """The rule, if any, that gives the env's own controls from the constants that it states."""
    stated = envs.description_of(env).action_scale
    scale = 1 if stated is None else stated
    pose = next((x for name in _POSES if (x := getattr(env, name, None)) is not None), ())
    if np.shape(scale) not in ((), joints.shape) or np.asarray(scale).dtype.kind not in "iuf":
        return {}
    pose_name = "default_pose" if has_servos else "action_offset"
    bases = {"": np.zeros(()), "previous_ctrl": rollout.previous_ctrl[:, actuators]}
    if has_pose := np.shape(pose) == joints.shape:
        bases[pose_name] = np.asarray(pose)
    if (joints >= 0).all():
        bases["joint_position"] = rollout.qpos[:, model.jnt_qposadr[joints]]

    # MuJoCo clips a control to its range, whether or not the env has.
    limited = _is_clipped(model)[:, None]
    low, high = np.where(limited, model.actuator_ctrlrange, _UNLIMITED)[actuators].T
    actual = np.clip(rollout.ctrl[:, actuators], low, high)
    ruled = {
        k: np.clip(x + np.asarray(scale) * rollout.actions, low, high) for k, x in bases.items()
    }
    name = next((k for k, x in ruled.items() if np.allclose(x, actual, rtol=1e-4, atol=1e-4)), None)
    if name is None:
        return {}
    term = "action" if np.all(np.equal(scale, 1)) else "action_scale * action"
    facts: Settings = {"ctrl": f"{name} + {term}" if name else term}
    if stated is not None:
        facts["action_scale"] = _rounded(stated)
    # Beside a relative rule the pose is unchecked, and Playground's is in the joints' order.
    if name == pose_name or (name and has_pose and has_servos and (np.diff(joints) > 0).all()):
        facts[pose_name] = _rounded(bases[pose_name])
    return facts


def _of_model(
    names: mujoco.MjModel, model: mjx.Model, actuators: np.ndarray, joints: np.ndarray
) -> Settings:
    """The numbers are those of the model that is stepped, or None where one does not apply."""

    def of(field: str) -> np.ndarray:
        return np.asarray(getattr(model, f"actuator_{field}"))[actuators]

    gains, bias, gear = of("gainprm"), of("biasprm"), of("gear")[:, 0]
    gain, is_affine = gains[:, 0], of("biastype") == int(mujoco.mjtBias.mjBIAS_AFFINE)
    is_servo = is_affine & (bias[:, 1] == -gain) & (gain != 0)
    # A DC motor under position control, as `robots/servos.py` makes them.
    has_curve = of("gaintype") == int(mujoco.mjtGain.mjGAIN_DCMOTOR)
    has_curve &= names.actuator_ctrlspec[actuators] == int(mujoco.mjtCtrlInput.mjINPUT_POS)
    damping = np.asarray(model.dof_damping)[names.jnt_dofadr[joints]] if names.njnt else gain
    time_constant, delay = of("dynprm")[:, 0], names.actuator_delay[actuators]
    columns = {
        "actuator_names": [names.actuator(i).name or None for i in actuators],
        "joint_names": [(i >= 0 and names.joint(i).name) or None for i in joints],
        "kp": _where(is_servo | has_curve, np.where(has_curve, gains[:, 4], gain)),
        "kv": _where(is_affine | has_curve, np.where(has_curve, gains[:, 6], 0 - bias[:, 2])),
        "joint_damping": _where(joints >= 0, damping),
        "gear": _where(np.full(len(gear), (gear != 1).any()), gear),
        "control_range": _where(_is_clipped(model)[actuators], of("ctrlrange")),
        "torque_range": _where(*_torque_ranges(model, actuators, joints)),
        "no_load_speed": _where(has_curve, gains[:, 7] / np.where(has_curve, gains[:, 1], 1)),
        "time_constant": _where(np.isin(of("dyntype"), _FILTERS), time_constant),
        "torque_time_constant": _where(has_curve & (time_constant > 0), time_constant),
        "delay": _where(delay > 0, delay),
    }
    is_fixed = of("gaintype") == int(mujoco.mjtGain.mjGAIN_FIXED)
    has_no_bias = ~(is_affine[:, None] * bias).any(axis=1)
    laws = {
        _SERVO: ((is_fixed & is_servo & (bias[:, 0] == 0)) | has_curve) & (gear == 1),
        "gear * ctrl": is_fixed & (gain == 1) & has_no_bias,
        "kv * (ctrl - joint_velocity)": is_fixed
        & is_affine
        & (gear == 1)
        & (bias[:, :3] == gain[:, None] * [0, 0, -1]).all(axis=1),
    }
    is_direct = (joints >= 0) & np.isin(of("dyntype"), [int(mujoco.mjtDyn.mjDYN_NONE), *_FILTERS])
    law = next(
        (law for law, holds in laws.items() if (holds & (is_direct | has_curve)).all()), None
    )
    if law == "gear * ctrl" and (gear == 1).all():
        law = "ctrl"
    known = {name: x for name, x in columns.items() if any(item is not None for item in x)}
    return known | ({"torque": law} if law else {})


def _is_clipped(model: mjx.Model) -> np.ndarray:
    clips = not model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL)
    return np.asarray(model.actuator_ctrllimited, bool) & clips


def _torque_ranges(
    model: mjx.Model, actuators: np.ndarray, joints: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each has one at its joint, and the narrower of the actuator's and the joint's."""
    gear = np.asarray(model.actuator_gear)[actuators, :1]
    own = np.sort(np.asarray(model.actuator_forcerange)[actuators] * gear)
    ranges = np.where(np.asarray(model.actuator_forcelimited)[actuators, None], own, _UNLIMITED)
    for i in (i for i, joint in enumerate(joints) if joint >= 0 and model.jnt_actfrclimited[joint]):
        ranges[i] = np.clip(ranges[i], *np.asarray(model.jnt_actfrcrange)[joints[i]])
    return np.isfinite(ranges).all(axis=1) & (joints >= 0), ranges


def _where(applies: np.ndarray, values: np.ndarray) -> list[PyTree]:
    return [_rounded(x) if known else None for known, x in zip(applies, values, strict=True)]


def _rounded(values: ArrayLike) -> PyTree:
    """Without the digits that only float32 put there."""
    return np.vectorize(lambda x: float(f"{x:.6g}"))(np.asarray(values, float)).tolist()
