"""Finds values that are within bounds, and yet so large and so rare that one ruins a normalizer.

A glitch has no growth to tell it by, so this goes by size alone: beyond any force or speed of a
robot, and far beyond what most envs have lately seen in that same feature.
"""

import jax
import jax.numpy as jnp

_LARGE = 3e4
_FACTOR = 30  # Times the peak of the median env.
_FORGETTING = 0.98  # For each step. Or in time, every env's peak would be its last glitch.
_SAMPLE = 64  # The envs that stand for the batch.


def limits(peaks: jax.Array) -> jax.Array:
    """The largest healthy magnitude of each feature, from each env's recent peaks."""
    sample = jnp.sort(peaks[:_SAMPLE], axis=0, stable=False)
    return jnp.maximum(_LARGE, _FACTOR * sample[(len(sample) - 1) // 2])


def recent_peaks(before: jax.Array, values: jax.Array) -> jax.Array:
    """After `values`, which lead with a time axis and an env axis."""
    return jnp.maximum(before * _FORGETTING ** len(values), jnp.abs(values).max(axis=0))


def among(values: jax.Array) -> jax.Array:
    """Marks the glitches, where there is no past to go by."""
    sizes = jnp.abs(values)
    return sizes > limits(sizes.max(axis=0))
