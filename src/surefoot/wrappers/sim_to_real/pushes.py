"""Shoves, as jumps in velocity."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from surefoot.core.env import Env, State
from surefoot.core.errors import SurefootError, suggest
from surefoot.core.state import physics_of, with_physics
from surefoot.upstream import envs
from surefoot.wrappers.sim_to_real.base import (
    SimToReal,
    Steps,
    drawn_steps,
    sizes_range,
    steps_range,
)

INTERVAL = (100, 250)
LONGEST_INTERVAL = 2**24


class Pushes(SimToReal):
    """Now and then adds to a body's horizontal velocity, in a random direction.

    A jump in velocity needs no scaling by mass, and an env cannot overwrite it as it can a force.

    Args:
        env: a single env with a MuJoCo model.
        strength: in m/s, or `(least, most)` to draw one for each push. A body that cannot move
            horizontally is pushed along whatever joints it has, so this may be in rad/s.
        interval: the steps between pushes, or `(least, most)`. The first comes at a random step
            within one interval.
        body: its name. By default, the first that has a joint, which is usually the robot's base.
    """

    memory_name = "pending_push"

    def __init__(
        self,
        env: Env,
        strength: float | Sequence[float],
        interval: Steps = INTERVAL,
        body: str | None = None,
    ) -> None:
        self.strength = sizes_range("The push strength", strength)
        self.interval = steps_range("The push interval", interval, 1, LONGEST_INTERVAL)
        super().__init__(env, strength=list(self.strength), interval=list(self.interval), body=body)
        model = envs.mj_model_of(env)
        if model is None or not model.njnt:
            raise SurefootError("Pushes needs an env with an `mj_model` that has joints.")
        self._dofs = _pushed_dofs(model, model.jnt_bodyid[0] if body is None else _id(model, body))

    def reset(self, rng: jax.Array) -> State:
        state = self._start(rng)
        if not hasattr(physics_of(state), "qvel"):
            raise SurefootError("Pushes needs an env whose state holds an `mjx.Data`.")
        key, for_interval, for_phase = jax.random.split(self._own_key(rng), 3)
        interval = drawn_steps(for_interval, self.interval)
        steps_left = jax.random.randint(for_phase, (), 0, interval, jnp.int32)
        return self._remembering(state, key=key, steps_left=steps_left)

    def step(self, state: State, action: jax.Array) -> State:
        memory, data = state.info[self._memory], physics_of(state)
        key, for_direction, for_strength, for_interval = jax.random.split(memory["key"], 4)
        direction = jax.random.normal(for_direction, self._dofs.shape, data.qvel.dtype)
        direction /= jnp.maximum(jnp.linalg.norm(direction), 1e-12)
        strength = jax.random.uniform(for_strength, (), data.qvel.dtype, *self.strength)
        is_due = memory["steps_left"] == 0
        qvel = data.qvel.at[self._dofs].add(jnp.where(is_due, strength * direction, 0))
        steps = jnp.where(is_due, drawn_steps(for_interval, self.interval), memory["steps_left"])
        state = super().step(with_physics(state, data.replace(qvel=qvel)), action)
        return self._remembering(state, key=key, steps_left=steps - 1)


def _id(model: mujoco.MjModel, name: str) -> int:
    jointed = {model.body(i).name: int(i) for i in model.jnt_bodyid if model.body(i).name}
    if name not in jointed:
        raise SurefootError(
            f"There is no body {name!r} with a joint, to push. {suggest(str(name), jointed)}"
        )
    return jointed[name]


def _pushed_dofs(model: mujoco.MjModel, body: int) -> np.ndarray:
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    horizontal = []
    for joint in np.flatnonzero(model.jnt_bodyid == body):
        kind, dof = mujoco.mjtJoint(model.jnt_type[joint]), model.jnt_dofadr[joint]
        if kind == mujoco.mjtJoint.mjJNT_FREE:
            horizontal += [dof, dof + 1]
        elif kind == mujoco.mjtJoint.mjJNT_SLIDE and abs(data.xaxis[joint, 2]) < 0.5:
            horizontal.append(dof)
    return np.array(horizontal) if horizontal else np.flatnonzero(model.dof_bodyid == body)
