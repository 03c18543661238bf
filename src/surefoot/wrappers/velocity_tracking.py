"""For envs with a velocity command: how well they follow it, and a reward that teaches them to."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.scipy.spatial.transform import Rotation
from mujoco import mjx

from surefoot.core.env import Env, InfoKey, Lifetime, State, physics_of, with_info
from surefoot.core.errors import SurefootError
from surefoot.upstream import envs
from surefoot.wrappers.base import SingleEnvWrapper
from surefoot.wrappers.sim_to_real import base_of

SPEED_ERROR, COMMANDED_SPEED = "tracking/speed_error", "tracking/commanded_speed"
FALLS = "tracking/falls"
SHAPED_STEPS = InfoKey("shaped_steps", Lifetime.ENV)
_LARGE_ERROR = 1.5  # In m/s. Up to there the speed's term is positive, so that falling never pays.
_SENSORS = ("local_linvel", "local_linvel_pelvis")  # Playground's rewards read these.


class MeasureTracking(SingleEnvWrapper, builtin=True):
    """Adds the metrics of the tracking error and the fall rate, given a velocity command."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._velocity = velocity_reader(env)

    def reset(self, rng: jax.Array) -> State:
        state = super().reset(rng)
        if not (self._velocity and _has_command(state)):
            return state
        zeros = {x: jnp.zeros_like(state.reward) for x in (SPEED_ERROR, COMMANDED_SPEED, FALLS)}
        self._refuse_envs_metrics(state, zeros)
        return state.replace(metrics=state.metrics | zeros)

    def step(self, state: State, action: jax.Array) -> State:
        new = super().step(state, action)
        if not (self._velocity and _has_command(state)):
            return new
        command = state.info["command"][:2]  # The one that the action answered.
        gaps = {SPEED_ERROR: self._velocity(physics_of(new)) - command, COMMANDED_SPEED: command}
        speeds = {name: jnp.linalg.norm(x).astype(new.reward.dtype) for name, x in gaps.items()}
        has_fallen = (new.done != 0) & (new.info.get("truncation", 0) == 0)
        return new.replace(
            metrics=new.metrics | speeds | {FALLS: has_fallen.astype(new.reward.dtype)}
        )


def popped_tracking(totals: dict[str, np.ndarray]) -> tuple[float | None, float | None]:
    """The tracking error and the fall rate, taken out of episodes' totals.

    The error is the mean planar speed error, over that of standing still.
    """
    error, commanded = (
        np.sum(totals.pop(x, 0), dtype=float) for x in (SPEED_ERROR, COMMANDED_SPEED)
    )
    fall_rate = float(totals.pop(FALLS).mean()) if FALLS in totals else None
    return float(error / commanded) if commanded else None, fall_rate


class ShapeReward(SingleEnvWrapper, builtin=True):
    """Starts a joystick task on a reward that pays for walking, and fades into the env's own.

    Playground clips its reward at zero, and under exploration noise most steps are clipped, so a
    small run only learns to stand. The shaped reward is `dt` times: the env's `reward/*` metrics,
    which are its terms before the clip, plus `alive`, plus `speed` times (1.5 - the speed error).

    Args:
        env: a single env with a velocity command.
        steps: of this env, after which the reward is its own. The fade takes their second half.
        alive: makes a fall cost more than the few steps that a discounted return looks ahead.
        speed_steps: the same for the speed's term alone, which also pays for a wasteful gait.
        speed: its weight. Unlike the env's own term, it has a gradient at any error.
    """

    def __init__(
        self, env: Env, steps: float, alive: float, speed_steps: float, speed: float
    ) -> None:
        super().__init__(env)
        self._steps, self._alive, self._speed_steps, self._speed = steps, alive, speed_steps, speed
        first = jax.eval_shape(lambda: super(ShapeReward, self).reset(jax.random.PRNGKey(0)))
        self._terms = [name for name in first.metrics if name.startswith("reward/")]
        velocity = velocity_reader(env)
        if not (velocity and _has_command(first) and self._terms and hasattr(env, "dt")):
            raise SurefootError(
                "shaping.steps needs a joystick env like Playground's: a free base, `dt`, "
                'info["command"] as (vx, vy, yaw rate), and the terms of its reward as '
                'metrics["reward/NAME"]. Set shaping.steps=0.'
            )
        self._velocity = velocity
        self.declare_info(SHAPED_STEPS)

    def reset(self, rng: jax.Array) -> State:
        return with_info(super().reset(rng), **{SHAPED_STEPS.name: jnp.zeros((), jnp.int32)})

    def step(self, state: State, action: jax.Array) -> State:
        new, taken = super().step(state, action), state.info[SHAPED_STEPS.name]
        error = jnp.linalg.norm(self._velocity(physics_of(new)) - state.info["command"][:2])
        terms = sum(new.metrics[name] for name in self._terms)
        speed = _fading(taken, self._speed_steps) * self._speed * (_LARGE_ERROR - error)
        gain = self.dt * (terms + self._alive + speed) - new.reward
        reward = (new.reward + _fading(taken, self._steps) * gain).astype(new.reward.dtype)
        return with_info(new.replace(reward=reward), **{SHAPED_STEPS.name: taken + 1})


def _fading(taken: jax.Array, steps: float) -> jax.Array:
    return jnp.clip(2 * (1 - taken / steps), 0, 1)


def _has_command(state: State) -> bool:
    shape = getattr(state.info.get("command"), "shape", None)
    return shape == (3,) and isinstance(physics_of(state), mjx.Data)


def velocity_reader(env: Env) -> Callable[[mjx.Data], jax.Array] | None:
    """Of the base's forward and sideways speed: by its sensor, or else by its free joint."""
    if (model := envs.mj_model_of(env)) is None:
        return None
    stated = envs.description_of(env).velocity_sensor
    names = [stated] if stated else _SENSORS
    sensors = (mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_SENSOR, name) for name in names)
    if addresses := [model.sensor_adr[sensor] for sensor in sensors if sensor >= 0]:
        return lambda data: data.sensordata[addresses[0] : addresses[0] + 2]
    first = model.body_jntadr[model.body_rootid[base_of(env, model)]] if model.njnt else -1
    if first < 0 or (joint := model.joint(first)).type != int(mujoco.mjtJoint.mjJNT_FREE):
        return None
    quat, dofs = joint.qposadr + np.array([4, 5, 6, 3]), joint.dofadr + np.arange(3)

    def in_own_frame(data: mjx.Data) -> jax.Array:
        return Rotation.from_quat(data.qpos[quat]).apply(data.qvel[dofs], inverse=True)[:2]

    return in_own_frame
