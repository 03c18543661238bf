"""Whether an env's gradients can teach: how they grow, and which reward terms have none."""

import itertools
import re
from typing import NamedTuple

import jax
import numpy as np

from surefoot.core import nested
from surefoot.core.env import Env, State
from surefoot.core.trees import PyTree, float_leaves, is_float
from surefoot.diagnose.findings import Report
from surefoot.physics.implicit import implicit_gradients
from surefoot.upstream import envs
from surefoot.wrappers import Precision

HORIZONS = (1, 2, 4, 8, 16, 32, 64)
_DIRECTIONS = 4
_ACTION_SPREAD = 0.4  # A new policy's noise.
# Masses and springs make the norm grow like a low power of the horizon. This is the fifth.
_STEEPEST = 32
_SHORTEST = 4  # Before that, the norm is still leaving zero.
_TERM = re.compile("reward|cost|penalty|bonus")


class Slopes(NamedTuple):
    """`norms` are of the return's gradient in all earlier actions, by horizon and env.

    They are NaN once an env's episode has ended, or its slope is.
    """

    norms: np.ndarray
    stepwise: list[str]  # The terms that changed, and never had a gradient.
    constant: list[str]
    smooth: list[str]


def measure(env: Env, num_envs: int = 8) -> Slopes:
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
            return jax.jvp(stepped, (float_leaves(state), action), (tangent, change), has_aux=True)[
                1:
            ]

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
        action = np.tanh(random.normal(0, _ACTION_SPREAD, (num_envs, env.action_size)))
        changes = random.choice([-1, 1], (num_envs, _DIRECTIONS, env.action_size))
        (tangents, of_metrics, of_reward), state = step(
            state, tangents, action.astype(np.float32), changes.astype(np.float32)
        )
        running &= np.isfinite(state.reward)
        response[running] += np.asarray(of_reward)[running]
        norms.append(np.where(running, np.sqrt(np.square(response).mean(axis=1)), np.nan))
        for name, value, slope in zip(owners, float_leaves(state.metrics), of_metrics, strict=True):
            values[name].update(x.tobytes() for x in np.asarray(value)[running] + 0)
            slopes = np.asarray(slope)[running]
            smooth.update([name] if np.nan_to_num(slopes).any() else [])
            unknown.update([name] if np.isnan(slopes).any() else [])
        running &= np.asarray(state.done) == 0  # No gradient crosses a reset.

    terms = [x for x in _terms(env, list(values)) if x in smooth or x not in unknown]
    return Slopes(
        np.array(norms)[np.array(HORIZONS) - 1],
        stepwise=[x for x in terms if x not in smooth and len(values[x]) > 1],
        constant=[x for x in terms if x not in smooth and len(values[x]) <= 1],
        smooth=[x for x in terms if x in smooth],
    )


def window(norms: np.ndarray) -> int:
    """Takes those at the first of `HORIZONS`. Returns the longest before the norm explodes."""
    for (horizon, now), (_, later) in itertools.pairwise(zip(HORIZONS, norms, strict=False)):
        if horizon >= _SHORTEST and now > 0 and later > _STEEPEST * now:
            return horizon
    return HORIZONS[len(norms) - 1]


def add_findings(found: Slopes, report: Report) -> None:
    reached = found.norms[np.isnan(found.norms).mean(axis=1) <= 0.5]
    if not len(reached):
        report.add("gradient norm", "note", "not measured: it is NaN from the first step")
    elif (largest := np.nanmax(reached, axis=1)).any():
        median = np.nanquantile(reached, 0.5, axis=1, method="higher")
        _add_growth(median if median[-1] else largest, largest, report)
    report.data["zero_gradient_terms"] = found.stepwise + found.constant
    parts = [
        f"{what}: {', '.join(names)}"
        for what, names in (
            ("these change but their gradient is always zero", found.stepwise),
            ("these never changed, so have none", found.constant),
        )
        if names
    ]
    if parts:
        report.add("reward terms", "warning" if found.stepwise else "note", "; ".join(parts))
    elif found.smooth:
        report.add("reward terms", "ok", f"{len(found.smooth)} in `metrics` have a gradient")


def _add_growth(typical: np.ndarray, largest: np.ndarray, report: Report) -> None:
    steps = window(typical)
    shown = ", ".join(f"{x:.2g} at {h}" for h, x in zip(HORIZONS, typical, strict=False))
    report.add("gradient norm", "note", f"by horizon, in a typical env: {shown} steps")
    if steps < HORIZONS[len(typical) - 1]:
        advice = f"it explodes after {steps} steps, so try --config.horizon_length={steps}"
    elif steps < HORIZONS[-1]:
        advice = (
            f"most episodes end or get a NaN gradient within {2 * steps} steps, so try "
            f"--config.horizon_length={steps}"
        )
    else:
        advice = f"it does not explode, so --config.horizon_length={steps} or less will do"
    report.add("gradient window", "note" if steps < HORIZONS[-1] else "ok", advice)
    report.data["gradient_norms"] = [
        {"horizon": h, "typical": float(x), "largest": float(y)}
        for h, x, y in zip(HORIZONS, typical, largest, strict=False)
    ]
    report.data["suggested_horizon"] = steps


def _terms(env: Env, metrics: list[str]) -> list[str]:
    """The metrics that are named as parts of the reward or, if none is, all of them."""
    settings = nested.flatten(envs.config_of(env))
    named = (x for x in metrics if _TERM.search(x) or f"reward_config.scales.{x}" in settings)
    return list(named) or metrics
