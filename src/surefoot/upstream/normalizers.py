"""Brax's observation normalizer: three repairs to its update, and the mode that it does not save.

The repairs are all in the statistics, so whoever applies `(obs - mean) / std` gets the policy's
own input: Brax's inference function, `load_policy` and ONNX alike.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.trees import PyTree, is_float
from surefoot.upstream import trainers
from surefoot.upstream.patching import hook_in_place

if TYPE_CHECKING:
    from brax.training.acme.running_statistics import RunningStatisticsState

    Update = Callable[..., RunningStatisticsState]

Screen = Callable[[jax.Array], jax.Array]  # Marks the values to ignore, in (time, envs, ...).

_LEAST_STD = 1e-6  # Brax's.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)  # Of a value, as a fraction of it.
_ROUNDING_NEAR_ZERO = 2e-7  # What is left of terms of about 1 that cancel.


def install(screen: Screen) -> None:
    """Lasts for the process, and leaves alone a trainer whose env is not Surefoot's."""
    from brax.training.acme import running_statistics

    hook_in_place(running_statistics, "update", functools.partial(_in_trainer, screen))


def _in_trainer(
    screen: Screen, update: Update, state: RunningStatisticsState, batch: PyTree, **options: Any
) -> RunningStatisticsState:
    state_of_envs = trainers.state_in_training()
    if state_of_envs is None or "autoreset" not in state_of_envs.info:
        return update(state, batch, **options)
    if trainers.trainer_at_work() == "apg" and "runaway_filter" in state_of_envs.info:
        # Its transitions pass no filter.
        batch = jax.tree.map(
            lambda x, mean: jnp.where(screen(x), mean, x) if is_float(x) else x, batch, state.mean
        )
    return repaired_update(update, state, batch, **options)


def repaired_update(
    update: Update, state: RunningStatisticsState, batch: PyTree, **options: Any
) -> RunningStatisticsState:
    """Brax's `update`, right for features that are far from zero, constant, or integers."""
    is_first = (state.count.hi == 0) & (state.count.lo == 0)

    def pivot_of(values: jax.Array, mean: jax.Array) -> jax.Array:
        first = values.reshape(-1, *mean.shape)[0].astype(mean.dtype)
        if axis := options.get("pmap_axis_name"):
            first = jax.lax.pmax(first, axis)
        return jnp.where(is_first, first, mean)

    # About zero, float32 would lose the variance of a feature near 5,000 in the very first batch.
    pivots = jax.tree.map(pivot_of, batch, state.mean)
    centred = state.replace(mean=jax.tree.map(jnp.zeros_like, state.mean))
    shifted = jax.tree.map(jnp.subtract, batch, pivots)
    new = update(centred, shifted, **options | {"std_min_value": 0})

    # Brax passes integers to the network as they are.
    def mean_of(values: jax.Array, pivot: jax.Array, shift: jax.Array) -> jax.Array:
        return pivot + shift if is_float(values) else jnp.zeros_like(pivot)

    def std_of(values: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
        # A constant has no std to divide by. With Brax's least, any change to it would be huge.
        varies = is_float(values) & (std > _ROUNDING_NEAR_ZERO + _ROUNDING * jnp.abs(mean))
        return jnp.where(varies, jnp.maximum(std, _LEAST_STD), 1)

    means = jax.tree.map(mean_of, batch, pivots, new.mean)
    return new.replace(mean=means, std=jax.tree.map(std_of, batch, means, new.std))


def in_mode_of(
    initial: RunningStatisticsState, saved: RunningStatisticsState
) -> RunningStatisticsState:
    """The same mean and std, to be updated with the mode and the `std_eps` of `initial`."""
    from brax.training.acme.running_statistics import NormalizationMode

    count = 2.0**32 * float(saved.count.hi) + float(saved.count.lo)
    weight = count if initial.mode == NormalizationMode.WELFORD else 1

    def summed(std: np.ndarray) -> np.ndarray:
        return (weight * np.maximum(std.astype(float) ** 2 - saved.std_eps, 0)).astype(std.dtype)

    std_eps = np.asarray(initial.std_eps, np.result_type(saved.std_eps))
    return saved.replace(summed_variance=jax.tree.map(summed, saved.std), std_eps=std_eps)
