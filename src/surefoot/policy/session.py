"""One env that runs without end under a policy, and that a person commands and pushes."""

from statistics import fmean

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from ml_collections import ConfigDict

from surefoot.core.env import Env, State, with_info
from surefoot.physics.offscreen import POSE_FIELDS
from surefoot.policy.loading import Policy
from surefoot.policy.remote import Remote
from surefoot.policy.scenery import Scenery
from surefoot.train import environments, runtime
from surefoot.wrappers import wrap

_FOREVER = 2**24


class Session:
    """Without a policy, every action is zero.

    Attributes:
        model: to draw.
        data: the present pose in it.
        distance: from which the whole robot is seen.
        seconds: of a step.
        achieved: the forward speed, the sideways speed and the turn rate, if those are commanded.
        ground: the kind of any endless terrain, and its steps' height, from the next reset on.
    """

    def __init__(self, env: Env, config: ConfigDict, policy: Policy | None) -> None:
        self.remote = remote = Remote(env)
        self.has_policy = policy is not None
        scenery = Scenery(env, remote.model)
        self.model = model = scenery.model
        self.data, self._pose = mujoco.MjData(model), jax.jit(scenery.pose)
        self.seconds, self.achieved = remote.dt * config.action_repeat, np.zeros(3)
        self._key = jax.random.PRNGKey(runtime.narrowed_seed(config.seed))
        self._directions = np.random.default_rng(config.seed)

        # A task with a command has no end. Any other starts again as it did in training.
        length = _FOREVER // config.action_repeat * config.action_repeat
        length = length if len(remote.ranges) else config.episode_length
        wrapped = wrap(env, length, starts="cached", **environments.task_options(config))

        def step(state: State, command: jax.Array, push: jax.Array) -> tuple[State, jax.Array]:
            state = remote.applied(state, command[None], push)
            action = policy(state.obs) if policy else jnp.zeros((1, env.action_size))
            state = wrapped.step(state, action)
            return state, remote.achieved(state)[0]

        self._reset, self._step = jax.jit(wrapped.reset), jax.jit(step)
        self.ground = None
        if terrain := remote.terrain:
            self.ground = terrain.kinds[0], round(terrain.step_height * fmean(terrain.levels), 3)
        self.reset()
        own = model.body_rootid[model.geom_bodyid] == model.body_rootid[remote.base]
        reach = np.linalg.norm(self.data.geom_xpos - self.data.xpos[remote.base], axis=1)
        self.distance = 3 * float((reach + model.geom_rbound)[own].max(initial=0.05))

    def reset(self) -> None:
        self._key, key = jax.random.split(self._key)
        self._state = state = self._reset(key[None])
        self._push = np.zeros(len(self.remote.dofs))
        if (terrain := self.remote.terrain) and self.ground:
            kind, step = self.ground
            self._state = with_info(
                state,
                terrain_kind=jnp.full_like(state.info["terrain_kind"], terrain.kinds.index(kind)),
                terrain_step=jnp.full_like(state.info["terrain_step"], step),
            )
        self._show()

    def push(self, strength: float) -> None:
        """In the next step, by so many m/s in a random direction."""
        direction = self._directions.normal(size=len(self._push))
        self._push = strength * direction / np.linalg.norm(direction)

    def step(self, command: np.ndarray) -> bool:
        """Returns whether the env itself ended the episode, as by a fall."""
        self._state, achieved = self._step(self._state, command, self._push)
        self.achieved, self._push = np.asarray(achieved), np.zeros_like(self._push)
        if not np.asarray(self._state.done)[0]:
            self._show()
            return False
        has_fallen = not np.asarray(self._state.info["truncation"])[0]
        self.reset()
        return has_fallen

    def _show(self) -> None:
        for name, values in zip(POSE_FIELDS, self._pose(self._state), strict=True):
            getattr(self.data, name).flat = np.asarray(values)
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            stage(self.model, self.data)
