"""What an env's actions drive, found by running its own code with the physics left out."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.typing import ArrayLike
from mujoco import mjx

from surefoot.core.env import Env, State, physics_of, with_physics
from surefoot.core.errors import warn_of
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.upstream import envs, stepping
from surefoot.wrappers import Wrapper

_HELD_STEPS = 32  # Long enough for an action to pass through any latency of the env's own.
_NUDGE, _RANDOM_ROWS = 0.125, 8
_JOINTS = [int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)]


class _Probe(NamedTuple):
    """Its rows hold no action, each action nudged up and then down, and random ones."""

    actions: np.ndarray
    qpos: np.ndarray
    ctrl: np.ndarray  # By row, step and actuator. Step 0 is the start.
    seconds: float  # Of one step.

    def slopes(self, step: int) -> np.ndarray:
        """By action and actuator. One of the two nudges may be clipped."""
        up, down = np.split(self.ctrl[1:-_RANDOM_ROWS, step] - self.ctrl[0, step], 2)
        return np.where(np.abs(up) >= np.abs(down), up, -down) / _NUDGE


def describe(env: Env) -> Settings:
    """Facts about a single env, as plain data. Each list has one item for each action."""
    facts: Settings = {}
    if isinstance(dt := getattr(env, "dt", None), float | jax.Array | np.ndarray):
        facts["control_period"] = _rounded(dt)
    names, model = envs.mj_model_of(env), envs.model_of(env)
    if names is None or not isinstance(model, mjx.Model) or not model.nu or names.nu != model.nu:
        return facts
    if (probe := _probed(env)) is None:
        return facts
    if probe.seconds > 0:
        facts["control_period"] = _rounded(probe.seconds)
    drives = (probe.slopes(1) != 0) | (probe.slopes(-1) != 0)
    if (drives.sum(axis=1) != 1).any() or (drives.sum(axis=0) > 1).any():
        return facts
    actuators = drives.argmax(axis=1)
    joints = np.where(np.isin(names.actuator_trntype, _JOINTS), names.actuator_trnid[:, 0], -1)
    joints = joints[actuators]
    facts |= _of_model(names, model, actuators, joints)
    declared = _declared(env, names, joints)
    if formula := _formula(probe, model, actuators, joints, "kp" in facts):
        # What the env's code does outweighs what its config says.
        is_relative = formula["ctrl"].startswith(("joint_position", "previous_ctrl"))
        unscaled = {"action_scale": 1.0} if "action_scale" in declared else {}
        declared = (declared if is_relative else {}) | unscaled
    return facts | declared | formula


def _probed(env: Env) -> _Probe | None:
    def ticking(_physics: stepping.PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
        return d.replace(time=d.time + jnp.asarray(m.opt.timestep).reshape(()))

    def held(seed: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        key = jax.random.PRNGKey(seed)
        state = wrapped.reset(key)
        start = physics_of(state)
        qpos = start.qpos + jnp.sign(seed) * 0.05 * jax.random.normal(key, start.qpos.shape)
        start = start.replace(qpos=qpos.astype(start.qpos.dtype), time=0 * start.time)

        def step(state: State, _: None) -> tuple[State, tuple[jax.Array, jax.Array]]:
            state = wrapped.step(state, action)
            return state, (physics_of(state).ctrl, physics_of(state).time)

        _, (ctrl, time) = jax.lax.scan(step, with_physics(state, start), length=_HELD_STEPS)
        return start.qpos, jnp.concatenate([start.ctrl[None], ctrl]), time[0]

    wrapped, nudges = Wrapper(env), _NUDGE * np.eye(env.action_size)
    random = np.random.default_rng(0).uniform(-1, 1, (_RANDOM_ROWS, env.action_size))
    actions = np.concatenate([0 * nudges[:1], nudges, -nudges, random]).astype(np.float32)
    seeds = np.maximum(np.arange(len(actions)) + _RANDOM_ROWS + 1 - len(actions), 0)
    with (
        stepping.around("step", ticking),
        stepping.around("forward", lambda _physics, _m, d: d),
        jax.default_matmul_precision("highest"),
    ):
        try:
            if not isinstance(
                physics_of(jax.eval_shape(wrapped.reset, jax.random.PRNGKey(0))), mjx.Data
            ):
                return None
            qpos, ctrl, time = jax.device_get(jax.jit(jax.vmap(held))(seeds, actions))
        except (AttributeError, TypeError, ValueError) as error:
            warn_of(error, "An exported policy will not say what its actions drive")
            return None
    is_sound = np.isfinite(ctrl).all()
    return _Probe(actions, qpos, ctrl.astype(float), float(time[0])) if is_sound else None


def _of_model(
    names: mujoco.MjModel, model: mjx.Model, actuators: np.ndarray, joints: np.ndarray
) -> Settings:
    """The numbers are those of the model that is stepped, or None where one does not apply."""

    def of(field: str) -> np.ndarray:
        return np.asarray(getattr(model, f"actuator_{field}"))[actuators]

    gain, bias, gear = of("gainprm")[:, 0], of("biasprm"), of("gear")[:, 0]
    is_affine = of("biastype") == int(mujoco.mjtBias.mjBIAS_AFFINE)
    is_servo = is_affine & (bias[:, 1] == -gain) & (gain != 0)
    damping = np.asarray(model.dof_damping)[names.jnt_dofadr[joints]] if names.njnt else gain
    columns = {
        "actuator_names": [names.actuator(i).name or None for i in actuators],
        "joint_names": [(i >= 0 and names.joint(i).name) or None for i in joints],
        "kp": _where(is_servo, gain),
        "kv": _where(is_affine, 0 - bias[:, 2]),
        "joint_damping": _where(joints >= 0, damping),
        "gear": _where(np.full(len(gear), (gear != 1).any()), gear),
        "control_range": _where(of("ctrllimited"), of("ctrlrange")),
    }
    return {name: x for name, x in columns.items() if any(item is not None for item in x)}


def _declared(env: Env, names: mujoco.MjModel, joints: np.ndarray) -> Settings:
    """What a Playground env has under these names. Its pose has one value for each hinge."""
    facts: Settings = {}
    if isinstance(scale := envs.config_of(env).get("action_scale"), int | float):
        facts["action_scale"] = scale
    hinges = np.flatnonzero(names.jnt_type != int(mujoco.mjtJoint.mjJNT_FREE))
    pose = envs.default_pose_of(env)
    if pose is not None and np.shape(pose) == hinges.shape and np.isin(joints, hinges).all():
        facts["default_pose"] = _rounded(np.asarray(pose)[np.searchsorted(hinges, joints)])
    return facts


def _formula(
    probe: _Probe, model: mjx.Model, actuators: np.ndarray, joints: np.ndarray, has_servos: bool
) -> Settings:
    """The first rule that gives the env's own controls, for random actions from several starts."""
    ctrl, rows = probe.ctrl[..., actuators], np.arange(len(actuators))
    limited = np.asarray(model.actuator_ctrllimited, bool)[actuators, None]
    low, high = np.where(
        limited, np.asarray(model.actuator_ctrlrange)[actuators], [-np.inf, np.inf]
    ).T

    def matches(ruled: np.ndarray, step: int) -> np.ndarray:
        """By row. MuJoCo clips a control to its range, whether or not the env has."""
        ruled, actual = (np.clip(x, low, high) for x in (ruled, ctrl[:, step]))
        return np.isclose(ruled, actual, rtol=1e-4, atol=1e-4).all(axis=1)

    def holds(base: np.ndarray, scale: np.ndarray, step: int) -> bool:
        return bool(matches(base + scale * probe.actions, step).all())

    def holds_after_a_delay(base: np.ndarray, scale: np.ndarray) -> bool:
        """A filter settles on the same control too, but passes through others on its way."""
        known = (ctrl[:, 0], base, base + scale * probe.actions)
        jumps = (np.any([matches(x, step) for x in known], axis=0) for step in range(_HELD_STEPS))
        return holds(base, scale, -1) and all(map(np.all, jumps))

    at_once, settled = (probe.slopes(step)[rows, actuators] for step in (1, -1))
    offset = ctrl[0, -1]
    facts: Settings = {}
    if holds(ctrl[:, 0], at_once, 1) and holds(ctrl[:, 1], at_once, 2):
        base, scale = "previous_ctrl + ", at_once
    elif holds_after_a_delay(offset, scale := settled):
        name = "default_pose" if has_servos else "action_offset"
        base, facts = (f"{name} + ", {name: _rounded(offset)}) if offset.any() else ("", {})
    elif (joints >= 0).all() and holds_after_a_delay(
        probe.qpos[:, model.jnt_qposadr[joints]], scale
    ):
        base = "joint_position + "
    else:
        return {}
    scales = _rounded(scale, 5)
    if set(scales) == {1}:
        return facts | {"ctrl": f"{base}action"}
    is_one = np.allclose(scale, scale[0], rtol=1e-4, atol=0)
    facts["action_scale"] = _rounded(np.median(scale), 5) if is_one else scales
    return facts | {"ctrl": f"{base}action_scale * action"}


def _where(applies: np.ndarray, values: np.ndarray) -> list[PyTree]:
    return [_rounded(x) if known else None for known, x in zip(applies, values, strict=True)]


def _rounded(values: ArrayLike, digits: int = 6) -> PyTree:
    """Without the digits that only float32 put there."""
    return np.vectorize(lambda x: float(f"{x:.{digits}g}"))(np.asarray(values, float)).tolist()
