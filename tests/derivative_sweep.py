"""Holds the derivatives of `surefoot.step` to differences of `mjx.step`, at singular poses."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import singular_poses
from mujoco import mjx
from singular_poses import Scene

import surefoot
from surefoot.upstream import mjx_fields

TOLERANCE = 1e-5
EXACT, ONE_SIDED, TIED = "exact", "one-sided", "one-sided†"
# Of the differences. Rounding spoils the small step and curvature the large, and a kink both.
_STEPS = np.array([1e-7, 3e-6])
_KINK = 2 * TOLERANCE  # A smaller jump in the slope would leave both sides within the tolerance.
_ROUNDING = 1e-9  # XLA fuses a step differently once it is differentiated.


class Verdict(NamedTuple):
    word: str
    error: float  # The largest, among the inputs in which the step is smooth.


def _outputs(scene: Scene, step: Callable[..., mjx.Data]) -> Callable[..., jax.Array]:
    """Its first argument changes the positions, the velocities, the controls and the sizes."""
    model = mjx.put_model(scene.model, impl="jax")
    data = mjx.make_data(scene.model, impl="jax")

    def outputs(change: jax.Array, qpos: jax.Array, qvel: jax.Array) -> jax.Array:
        position, speed, (ctrl,), size = jnp.split(change, np.cumsum([scene.period] * 2 + [1]))
        moved = data.replace(
            qpos=qpos + jnp.resize(position, model.nq),
            qvel=qvel + jnp.resize(speed, model.nv),
            ctrl=data.ctrl + ctrl + 0.5,
        )
        new = step(model.replace(geom_size=model.geom_size + size), moved)
        return jnp.concatenate([new.qvel, new.sensordata])

    return outputs


def _reverse(outputs: Callable[..., jax.Array], *inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, pull = jax.vjp(lambda change: outputs(change, *inputs[1:]), inputs[0])
    # A zero weight is how a discarded branch's NaN gets through, so all outputs count once.
    return values, jax.lax.map(lambda row: pull(row)[0], jnp.eye(len(values), dtype=values.dtype))


def sweep(scene: Scene, float32: bool = True) -> dict[str, dict[str, Verdict]]:
    """By entry, and then by pose."""
    zero = np.zeros(2 * scene.period + 4)
    is_finite = dict.fromkeys(scene.poses, True)
    if float32:
        with jax.enable_x64(False):
            ours = jax.jit(functools.partial(_reverse, _outputs(scene, surefoot.step)))
            is_finite = {k: np.isfinite(ours(zero, *x)[1]).all() for k, x in scene.poses.items()}
    found: dict[str, dict[str, Verdict]] = {name: {} for name in scene.entries}
    with jax.enable_x64(True):
        ours = jax.jit(functools.partial(_reverse, _outputs(scene, surefoot.step)))
        stock = jax.jit(
            _outputs(scene, lambda model, data: mjx.step(mjx_fields.castable(model), data))
        )
        for pose, state in scene.poses.items():
            values, jacobian = jax.device_get(ours(zero, *state))
            offsets = np.multiply.outer(np.outer(_STEPS, np.arange(-2, 3)), _directions(len(zero)))
            around = np.apply_along_axis(stock, -1, offsets, *state).swapaxes(2, 3)
            for name, rows in scene.entries.items():
                verdict = _judged(values[rows], jacobian[rows], around[:, :, rows])
                found[name][pose] = verdict if is_finite[pose] else Verdict("NaN in float32", 0)
    return found


def _directions(inputs: int) -> np.ndarray:
    """Each input alone, and then a mix of all."""
    return np.vstack([np.eye(inputs), np.random.default_rng(0).uniform(-1, 1, inputs)])


def _judged(values: np.ndarray, jacobian: np.ndarray, around: np.ndarray) -> Verdict:
    """`around` has stock MJX's values by step size, multiple of the step, output and direction."""
    if not np.isfinite(jacobian).all():
        return Verdict("NaN", 0)
    if not np.allclose(values, around[0, 2, :, 0], rtol=_ROUNDING, atol=_ROUNDING):
        return Verdict("other values", 0)
    slopes = np.diff(around, axis=1) / _STEPS[:, None, None, None]
    central = slopes[:, 1:3].mean(axis=1)
    sizes = np.maximum(np.abs(central).max(axis=1), 1)
    is_straight = np.abs(np.diff(slopes, 2, axis=1)).max(axis=(1, 2)) <= _KINK * sizes
    directions = _directions(jacobian.shape[1])
    # Where branches meet, each input alone may look smooth, but their slopes do not add up.
    unexplained = np.abs(central[..., :-1] @ directions[-1] - central[..., -1]).max(axis=1)
    is_straight[:, -1] &= unexplained <= _KINK * sizes.max(axis=1)
    errors = np.abs(jacobian @ directions.T - central).max(axis=1) / sizes
    errors, is_smooth = np.where(is_straight, errors, np.inf), is_straight.any(axis=0)
    error = float(errors.min(axis=0)[is_smooth].max(initial=0))
    if not is_smooth.all():
        return Verdict(ONE_SIDED if error <= TOLERANCE else TIED, error)
    return Verdict(EXACT if error <= TOLERANCE else f"off by {error:.0e}", error)


def _pairs_with(*kinds: str) -> Scene:
    pairs = [x for x in singular_poses.PAIRS if x[0] in kinds and singular_poses.is_supported(x)]
    return singular_poses.geom_pairs(pairs)


# A NaN in one entry spreads through the solver, so each scene holds only a few pairs.
PAIR_SCENES = {
    kinds[0]: functools.partial(_pairs_with, *kinds)
    for kinds in (
        ["plane"],
        ["hfield"],
        ["sphere"],
        ["capsule"],
        ["ellipsoid", "cylinder"],
        ["box", "mesh"],
    )
}
SCENES = PAIR_SCENES | {
    name: getattr(singular_poses, name) for name in ("cones", "rays", "sensors", "joints")
}
