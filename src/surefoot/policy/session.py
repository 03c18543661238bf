"""One env that runs without end under a policy, and that a person commands and pushes."""

from statistics import fmean

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from ml_collections import ConfigDict
from mujoco import mjx

from surefoot.core.env import Env, State, physics_of, with_info, with_physics
from surefoot.core.errors import SurefootError
from surefoot.physics.offscreen import POSE_FIELDS
from surefoot.policy.loading import Policy
from surefoot.policy.scenery import Scenery
from surefoot.train import environments, runtime
from surefoot.upstream import envs
from surefoot.wrappers import wrap
from surefoot.wrappers.sim_to_real import base_of, pushed_dofs
from surefoot.wrappers.velocity_tracking import velocity_reader

_FOREVER = 2**24
_COUNTDOWN = "steps_until_next_cmd"  # As in Playground.


class Session:
    """Without a policy, every action is zero.

    Attributes:
        model: to draw.
        data: the present pose in it.
        distance: from which the whole robot is seen.
        seconds: of a step.
        limits: of each part of the env's `info["command"]`. Empty if it has none.
        achieved: the forward speed, the sideways speed and the turn rate, if those are commanded.
        endings: how many episodes the env itself has ended, as by a fall.
        terrain: the env's endless terrain, if it has any.
        ground: its kind, and the height of its steps, from the next reset on.
    """

    def __init__(self, env: Env, config: ConfigDict, policy: Policy | None) -> None:
        if (model := envs.mj_model_of(env)) is None or not model.njnt:
            raise SurefootError("play needs an env with an `mj_model` that has joints.")
        scenery = Scenery(env, model)
        self.model = model = scenery.model
        self.terrain, self._pose = scenery.terrain, jax.jit(scenery.pose)
        self.data = mujoco.MjData(self.model)
        self.seconds = float(getattr(env, "dt", 0.02)) * config.action_repeat
        self._base = base_of(env, model)
        self._dofs = pushed_dofs(model, self._base)
        self._key = jax.random.PRNGKey(runtime.narrowed_seed(config.seed))
        self._directions = np.random.default_rng(config.seed)

        first = jax.eval_shape(env.reset, self._key)
        if not hasattr(physics_of(first), "qpos"):
            raise SurefootError("play needs an env whose state holds an `mjx.Data`.")
        self.limits = _limits(env, getattr(first.info.get("command"), "shape", ()))
        velocity = velocity_reader(env) if len(self.limits) == 3 else None
        self.achieved = np.zeros(3) if velocity else None
        # A task with a command has no end. Any other starts again as it did in training.
        length = _FOREVER // config.action_repeat * config.action_repeat
        length = length if len(self.limits) else config.episode_length
        wrapped = wrap(env, length, starts="cached", **environments.task_options(config))

        def step(state: State, command: jax.Array, push: jax.Array) -> tuple[State, jax.Array]:
            data = physics_of(state)
            state = with_physics(state, data.replace(qvel=data.qvel.at[:, self._dofs].add(push)))
            if len(self.limits):
                state = with_info(state, command=command[None].astype(state.info["command"].dtype))
            if len(self.limits) and _COUNTDOWN in state.info:
                state = with_info(state, **{_COUNTDOWN: state.info[_COUNTDOWN] * 0 + 2})
            action = policy(state.obs) if policy else jnp.zeros((1, env.action_size))
            state = wrapped.step(state, action)
            planar = velocity(_first(physics_of(state))) if velocity else jnp.zeros(2)
            return state, planar

        self._reset, self._step = jax.jit(wrapped.reset), jax.jit(step)
        self.endings = 0
        self.ground = None
        if terrain := self.terrain:
            self.ground = terrain.kinds[0], round(terrain.step_height * fmean(terrain.levels), 3)
        self.reset()
        own = model.body_rootid[model.geom_bodyid] == model.body_rootid[self._base]
        reach = np.linalg.norm(self.data.geom_xpos - self.data.xpos[self._base], axis=1)
        self.distance = 3 * float((reach + model.geom_rbound)[own].max(initial=0.05))

    def reset(self) -> None:
        self._key, key = jax.random.split(self._key)
        self._state = state = self._reset(key[None])
        if self.terrain and self.ground:
            kind, step = self.ground
            self._state = with_info(
                state,
                terrain_kind=jnp.full_like(
                    state.info["terrain_kind"], self.terrain.kinds.index(kind)
                ),
                terrain_step=jnp.full_like(state.info["terrain_step"], step),
            )
        self._show()

    def step(self, command: np.ndarray, push: float = 0.0) -> None:
        """`push` is in m/s, and takes a random direction."""
        direction = self._directions.normal(size=len(self._dofs))
        shove = push * direction / np.linalg.norm(direction)
        self._state, planar = self._step(self._state, command, shove)
        self._show()
        if self.achieved is not None:
            mujoco.mj_objectVelocity(
                self.model, self.data, mujoco.mjtObj.mjOBJ_BODY, self._base, spin := np.zeros(6), 0
            )
            self.achieved = np.append(planar, spin[2])
        if np.asarray(self._state.done)[0]:
            self.endings += int(not np.asarray(self._state.info["truncation"])[0])
            self.reset()

    def _show(self) -> None:
        for name, values in zip(POSE_FIELDS, self._pose(self._state), strict=True):
            getattr(self.data, name).flat = np.asarray(values)
        self.data.qvel.flat = np.asarray(physics_of(self._state).qvel)
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight, mujoco.mj_comVel):
            stage(self.model, self.data)


def _first(data: mjx.Data) -> mjx.Data:
    """Those fields of a batch of one that hold a velocity."""
    return data.replace(**{name: getattr(data, name)[0] for name in ("qpos", "qvel", "sensordata")})


def _limits(env: Env, shape: tuple[int, ...]) -> np.ndarray:
    """The env's `command_limits`, or else those in the config of Playground's Go1, or else 1."""
    if len(shape) != 1:
        return np.zeros(0)
    stated = envs.description_of(env).command_limits
    if stated is None:
        stated = envs.config_of(env).get("command_config", {}).get("a")
    return np.array(stated, float) if np.shape(stated) == shape else np.ones(shape)
