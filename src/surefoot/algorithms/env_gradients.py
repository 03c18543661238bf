"""Averages the envs' gradients so that no few of them decide the direction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Clipped(NamedTuple):
    mean: jax.Array
    metrics: dict[str, jax.Array]


def clipped_mean(gradients: jax.Array, quantile: float, axis_name: str) -> Clipped:
    """Takes a row for each of this device's envs. The result is that of all devices.

    A row that is not finite is dropped. The rest are scaled down to a quantile of their norms,
    among those that are not zero: most are where the reward is sparse.
    """
    peaks = jnp.maximum(jnp.abs(gradients).max(axis=1), jnp.finfo(gradients.dtype).tiny)
    own = peaks * jnp.linalg.norm(gradients / peaks[:, None], axis=1)  # Squares could overflow.
    norms = jax.lax.all_gather(own, axis_name, tiled=True)
    counted = jnp.where(jnp.isfinite(norms) & (norms > 0), norms, jnp.nan)
    limit, median, largest = jnp.nan_to_num(
        jnp.nanquantile(counted, jnp.array([quantile, 0.5, 1], norms.dtype))
    )
    scales = jnp.where(own > limit, limit / own, 1)
    rows = jnp.where(jnp.isfinite(own)[:, None], gradients * scales[:, None], 0)
    metrics = {
        "env_grad_norm_median": median,
        "env_grad_norm_max": largest,
        "clipped_env_share": (counted > limit).mean(),
        "dropped_env_share": (~jnp.isfinite(norms)).mean(),
    }
    return Clipped(jax.lax.pmean(rows.mean(axis=0), axis_name), metrics)
