"""Commands and pushes a batch of envs from outside, and reads the speeds that they achieve."""

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.env import Env, State, physics_of, with_info, with_physics
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.envs import Legged
from surefoot.policy.scenery import terrain_of
from surefoot.upstream import envs
from surefoot.wrappers.sim_to_real import INTERVAL, base_of, pushed_dofs
from surefoot.wrappers.velocity_tracking import velocity_reader

NO_PUSHES: Settings = {
    "wrappers.push_strength": 0,
    "wrappers.push_interval": INTERVAL,
    "wrappers.push_body": None,
}
OF_RANDOMIZATION = ("randomization", "env_overrides.randomize")  # How those keys begin.
AXES = {"forward": "m/s", "sideways": "m/s", "turn": "rad/s"}  # Of a velocity command.
_COUNTDOWN = "steps_until_next_cmd"  # As in Playground.


class Remote:
    """Made from a single env.

    Attributes:
        model: its `mj_model`.
        dt: the seconds in its step.
        robot: if it is a `Legged`.
        terrain: its endless terrain, if it has any.
        base: the body that is pushed.
        dofs: along which.
        forward: in that body's frame.
        ranges: the least and the most of each part of `info["command"]`. Empty if it has none.
        has_speed: whether the command is a velocity, along the `AXES`.
    """

    def __init__(self, env: Env) -> None:
        if (model := envs.mj_model_of(env)) is None or not model.njnt:
            raise SurefootError("This needs an env with an `mj_model` that has joints.")
        first = jax.eval_shape(env.reset, jax.random.PRNGKey(0))
        if not hasattr(physics_of(first), "qpos"):
            raise SurefootError("This needs an env whose state holds an `mjx.Data`.")
        self.model, self.base = model, base_of(env, model)
        self.dt, self.terrain = float(getattr(env, "dt", 0.02)), terrain_of(env)
        self.robot = inner.robot if isinstance(inner := envs.innermost(env), Legged) else None
        self.forward = self.robot.axes[:, 0] if self.robot else np.array([1.0, 0, 0])
        self.dofs = pushed_dofs(model, self.base)
        self.ranges = _ranges(env, getattr(first.info.get("command"), "shape", ()))
        self._planar = velocity_reader(env) if len(self.ranges) == len(AXES) else None
        self.has_speed = self._planar is not None

    def applied(self, state: State, commands: jax.Array, pushes: jax.Array) -> State:
        """Before a step. A push is added to the velocity of the `dofs`."""
        data = physics_of(state)
        state = with_physics(state, data.replace(qvel=data.qvel.at[:, self.dofs].add(pushes)))
        if not len(self.ranges):
            return state
        if _COUNTDOWN in state.info:
            state = with_info(state, **{_COUNTDOWN: jnp.full_like(state.info[_COUNTDOWN], 2**30)})
        return with_info(state, command=commands.astype(state.info["command"].dtype))

    def achieved(self, state: State) -> jax.Array:
        """Along the `AXES`, or zeros for any other command."""
        data, planar = physics_of(state), self._planar
        if planar is None:
            return jnp.zeros((len(state.done), len(AXES)))
        fields = {name: getattr(data, name) for name in ("qpos", "qvel", "sensordata")}
        speeds = jax.vmap(lambda own: planar(data.replace(**own)))(fields)
        return jnp.column_stack([speeds, data.cvel[:, self.base, 2]])


def _ranges(env: Env, shape: tuple[int, ...]) -> np.ndarray:
    """The env's `command_limits`, or else the span of its first commands, or else 1."""
    if len(shape) != 1:
        return np.zeros((0, 2))
    if (stated := np.asarray(envs.description_of(env).command_limits)).shape == shape:
        return np.outer(stated, [-1.0, 1.0])
    keys = jax.random.split(jax.random.PRNGKey(0), 4096)
    drawn = np.array(jax.jit(jax.vmap(lambda key: env.reset(key).info["command"]))(keys), float)
    if not drawn.any():
        return np.outer(np.ones(shape), [-1, 1])
    return np.column_stack([drawn.min(axis=0, initial=0), drawn.max(axis=0, initial=0)]).round(2)
