"""Looks for a step of an env whose value is finite and whose gradient is not."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from mujoco import mjx

from surefoot.core.env import Env, Observation, State, physics_of, with_physics
from surefoot.core.trees import PyTree, float_leaves
from surefoot.diagnose.provenance import Origin, explain_gradient
from surefoot.physics.implicit import implicit_gradients, require_differentiable
from surefoot.upstream import envs
from surefoot.wrappers import Precision

Actor = Callable[[int, Observation], ArrayLike]  # From the step's number, to all envs' actions.
_DYNAMIC = ("qpos", "qvel", "act")


class GradientProbe(NamedTuple):
    tried: int  # Env steps with finite values.
    bad: int  # Those of them whose gradient is not finite.
    is_zero: bool  # Whether the reward never depended on the action or on the state.
    origin: Origin | None


def probe(
    env: Env, actor: Actor, num_envs: int = 8, steps: int = 20, seed: int = 0
) -> GradientProbe:
    """Differentiates each step's reward, observation and next state in its action and state."""
    require_differentiable(envs.model_of(env))
    env = Precision(env)

    def outputs(inputs: PyTree, state: State) -> tuple[PyTree, State]:
        action, varied = inputs
        physics = physics_of(state)
        physics = physics.replace(**varied) if isinstance(physics, mjx.Data) else varied
        with implicit_gradients():
            new = env.step(with_physics(state, physics), action)
        return float_leaves((new.reward, new.obs, _dynamic_part(new))), new

    @jax.jit
    @jax.vmap
    def step(state: State, action: jax.Array) -> PyTree:
        inputs = (action, _dynamic_part(state))
        values, pull, new = jax.vjp(lambda x: outputs(x, state), inputs, has_aux=True)
        # One backward pass for everything, and one for the reward alone.
        weights = [
            jnp.stack([jnp.ones_like(x), jnp.full_like(x, i == 0)]) for i, x in enumerate(values)
        ]
        gradients = float_leaves(jax.vmap(pull)(weights))
        finite = [jnp.isfinite(x[0]).all() for x in gradients]
        moves = [(x[1] != 0).any() for x in gradients]
        healthy = [jnp.isfinite(x).all() for x in values]
        return new, *(jnp.stack(flags) for flags in (healthy, finite, moves))

    state = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.PRNGKey(seed), num_envs))
    running, tried, bad, is_zero, origin = np.ones(num_envs, bool), 0, 0, True, None
    for number in range(steps):
        action = jnp.asarray(actor(number, state.obs))
        new, healthy, finite, moves = step(state, action)
        running &= np.all(healthy, axis=1)
        failing = np.flatnonzero(running & ~np.all(finite, axis=1))
        tried, bad = tried + int(running.sum()), bad + len(failing)
        is_zero &= not np.any(np.asarray(moves)[running])
        if len(failing) and origin is None:
            one, own_action = jax.tree.map(lambda x, i=failing[0]: x[i], (state, action))
            inputs = (own_action, _dynamic_part(one))
            origin = explain_gradient(lambda x, s: outputs(x, s)[0], inputs, one)
        running &= np.asarray(new.done) == 0
        state = new
    return GradientProbe(tried, bad, is_zero and tried > 0, origin)


def _dynamic_part(state: State) -> PyTree:
    physics = physics_of(state)
    if isinstance(physics, mjx.Data):
        return {name: getattr(physics, name) for name in _DYNAMIC}
    return physics
