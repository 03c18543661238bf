"""The gradient check: whether an env's gradients are finite, how they grow, and what has none."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from mujoco import mjx

from surefoot.core import nested
from surefoot.core.env import Env, Observation, State, physics_of, with_physics
from surefoot.core.errors import one_line
from surefoot.core.trees import PyTree, float_leaves, is_float
from surefoot.diagnose.findings import Report
from surefoot.diagnose.provenance import Origin, explain_gradient
from surefoot.physics.implicit import implicit_gradients, require_differentiable
from surefoot.upstream import envs
from surefoot.wrappers import Precision

Actor = Callable[[int, Observation], ArrayLike]  # From the step's number, to all envs' actions.
_DYNAMIC = ("qpos", "qvel", "act")
HORIZONS = (1, 2, 4, 8, 16, 32, 64)
_DIRECTIONS = 4
_ACTION_STD = 0.4  # A new policy's noise.
# Masses and springs make the norm grow like a low power of the horizon. This is the fifth.
_STEEPEST = 32
_SHORTEST = 4  # Before that, the norm is still leaving zero.
_TERM = re.compile("reward|cost|penalty|bonus")


class GradientProbe(NamedTuple):
    tried: int  # Env steps with finite values.
    bad: int  # Those of them whose gradient is not finite.
    is_zero: bool  # Whether the reward never depended on the action or on the state.
    origin: Origin | None


def add_findings(env: Env, report: Report) -> None:
    random = np.random.default_rng(0)

    def actor(_number: int, obs: Observation) -> np.ndarray:
        actions = random.uniform(-1, 1, (len(jax.tree.leaves(obs)[0]), env.action_size))
        actions[0] = 0  # Norms and square roots fail at zero, where a new policy starts.
        return actions.astype(np.float32)

    try:
        found = probe(env, actor)
    except (NotImplementedError, ValueError) as error:
        report.add(
            "gradient", "warning", f"there is none, so APG and SHAC cannot run: {one_line(error)}"
        )
        return
    if found.bad:
        # A library's env is not the user's to fix, and PPO does not need the gradient.
        is_ours = found.origin is None or not found.origin.in_library
        detail = f"not finite in {found.bad} of {found.tried} steps, which APG and SHAC would drop"
        detail += f"; from {found.origin}" if found.origin else ""
        report.add("gradient", "defect" if is_ours else "warning", detail)
    elif found.is_zero:
        report.add(
            "gradient", "warning", "the reward's is exactly zero, so APG cannot learn, nor can SHAC"
        )
    elif found.tried:
        report.add("gradient", "ok", f"finite in {found.tried} steps")
    else:
        report.add("gradient", "note", "not tried: no step had finite values")
        return
    try:
        _add_horizons(env, report)
    except (TypeError, ValueError, NotImplementedError) as error:  # Such as from a `custom_vjp`.
        report.add("gradient norm", "note", f"not measured: {one_line(error)}")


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


def _add_horizons(env: Env, report: Report, num_envs: int = 8) -> None:
    """Pushes random changes of every action forward through one rollout.

    The mean square of the return's response to them is its gradient's squared norm, at every
    horizon at once. In forward mode, one term's NaN does not reach the others.
    """
    env = Precision(env)

    @jax.jit
    @jax.vmap
    def step(state: State, tangents: PyTree, action: jax.Array, changes: jax.Array) -> PyTree:
        leaves, structure = jax.tree.flatten(state)

        def stepped(floats: list[jax.Array], action: jax.Array) -> tuple[PyTree, State]:
            varied = iter(floats)
            merged = [next(varied) if is_float(x) else x for x in leaves]
            with implicit_gradients():
                new = env.step(jax.tree.unflatten(structure, merged), action)
            return (float_leaves(new), float_leaves(new.metrics), new.reward), new

        def push(tangent: list[jax.Array], change: jax.Array) -> PyTree:
            primals = (float_leaves(state), action)
            return jax.jvp(stepped, primals, (tangent, change), has_aux=True)[1:]

        return jax.vmap(push, out_axes=(0, None))(tangents, changes)

    random = np.random.default_rng(0)
    state = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.PRNGKey(0), num_envs))
    tangents = [
        np.zeros((num_envs, _DIRECTIONS, *x.shape[1:]), x.dtype) for x in float_leaves(state)
    ]
    owners = [name for name, x in sorted(state.metrics.items()) for _ in float_leaves(x)]
    response, running = np.zeros((num_envs, _DIRECTIONS)), np.ones(num_envs, bool)
    values: dict[str, set[bytes]] = {name: set() for name in owners}
    norms, smooth, unknown = [], set(), set()
    for _ in range(HORIZONS[-1]):
        action = np.tanh(random.normal(0, _ACTION_STD, (num_envs, env.action_size)))
        changes = random.choice([-1, 1], (num_envs, _DIRECTIONS, env.action_size))
        (tangents, of_metrics, of_reward), state = step(
            state, tangents, action.astype(np.float32), changes.astype(np.float32)
        )
        running &= np.isfinite(state.reward)
        response[running] += np.asarray(of_reward)[running]
        norms.append(np.where(running, np.sqrt(np.square(response).mean(axis=1)), np.nan))
        for name, value, tangent in zip(
            owners, float_leaves(state.metrics), of_metrics, strict=True
        ):
            values[name].update(x.tobytes() for x in np.asarray(value)[running] + 0)
            derivatives = np.asarray(tangent)[running]
            smooth.update([name] if np.nan_to_num(derivatives).any() else [])
            unknown.update([name] if np.isnan(derivatives).any() else [])
        running &= np.asarray(state.done) == 0  # No gradient crosses a reset.

    _add_norms(np.array(norms)[np.array(HORIZONS) - 1], report)
    terms = [x for x in _terms(env, list(values)) if x in smooth or x not in unknown]
    stepwise = [x for x in terms if x not in smooth and len(values[x]) > 1]
    constant = [x for x in terms if x not in smooth and len(values[x]) <= 1]
    report.data["zero_gradient_terms"] = stepwise + constant
    groups = {
        "these change but their gradient is always zero": stepwise,
        "these never changed, so have none": constant,
    }
    if detail := "; ".join(f"{what}: {', '.join(x)}" for what, x in groups.items() if x):
        report.add("reward terms", "warning" if stepwise else "note", detail)
    elif terms:
        report.add("reward terms", "ok", f"{len(terms)} in `metrics` have a gradient")


def _add_norms(norms: np.ndarray, report: Report) -> None:
    """By horizon and env. They are NaN once an env's episode has ended, or its gradient is."""
    reached = norms[np.isnan(norms).mean(axis=1) <= 0.5]
    if not len(reached):
        return report.add("gradient norm", "note", "not measured: it is NaN from the first step")
    if not (largest := np.nanmax(reached, axis=1)).any():
        return
    median = np.nanquantile(reached, 0.5, axis=1, method="higher")
    typical = median if median[-1] else largest
    rows = list(zip(HORIZONS, typical.tolist(), largest.tolist(), strict=False))
    shown = ", ".join(f"{x:.2g} at {horizon}" for horizon, x, _ in rows)
    report.add("gradient norm", "note", f"by horizon, in a typical env: {shown} steps")

    pairs, longest = itertools.pairwise(rows), rows[-1][0]
    explodes = (h for (h, x, _), (_, y, _) in pairs if h >= _SHORTEST and y > _STEEPEST * x > 0)
    steps = next(explodes, longest)
    flag = f"--config.horizon_length={steps}"
    if steps < longest:
        advice = f"it explodes after {steps} steps, so try {flag}"
    elif steps < HORIZONS[-1]:
        advice = f"most episodes end or get a NaN gradient within {2 * steps} steps, so try {flag}"
    else:
        advice = f"it does not explode, so {flag} or less will do"
    report.add("gradient window", "note" if steps < HORIZONS[-1] else "ok", advice)
    report.data["gradient_norms"] = [{"horizon": h, "typical": x, "largest": y} for h, x, y in rows]
    report.data["suggested_horizon"] = steps


def _terms(env: Env, metrics: list[str]) -> list[str]:
    """The metrics that are named as parts of the reward or, if none is, all of them."""
    settings = nested.flatten(envs.config_of(env))
    named = (x for x in metrics if _TERM.search(x) or f"reward_config.scales.{x}" in settings)
    return list(named) or metrics
