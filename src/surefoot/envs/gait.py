"""Where the feet belong at each moment of a gait. A foot swings in the first half of its cycle."""

import jax
import jax.numpy as jnp
import numpy as np


def lifts(cycles: jax.Array) -> jax.Array:
    """For each foot, from 0 in stance to 1 at the top of its swing."""
    return jnp.maximum(jnp.sin(2 * jnp.pi * cycles), 0)


def strides(
    cycles: jax.Array,
    frequency: float,
    stance: np.ndarray,
    velocity: jax.Array,
    turn_rate: jax.Array,
) -> jax.Array:
    """Where each foot belongs under the base: back at this speed in stance, then forward.

    Without this a learner speeds the robot up by leaning on planted feet, until it tips.
    """
    ahead = 1 - 4 * jnp.abs(cycles % 1 - 0.5)  # From -1 at lift-off to 1.
    speeds = velocity + turn_rate * stance[:, ::-1] * np.array([-1, 1])
    return stance + ahead[:, None] * speeds / (4 * frequency)


def within_reach(command: jax.Array, velocity: jax.Array, lead: float) -> jax.Array:
    """Strides for a speed more than `lead` from the present one would trip the robot."""
    return velocity + lead * jnp.tanh((command - velocity) / lead)


def smooth_norm(error: jax.Array, rounding: float = 0.1) -> jax.Array:
    """Below `rounding` an error costs its square, and above it its size."""
    return jnp.sqrt(jnp.square(error).sum() + rounding**2)


def alternating(footprint: np.ndarray) -> list[float]:
    """Offsets in the cycle by which neighbours take turns: a walk, a trot or a tripod gait."""
    ahead, is_left = footprint[:, 0], footprint[:, 1] > footprint[:, 1].mean()
    rank = ((ahead > ahead[:, None]) & (is_left == is_left[:, None])).sum(axis=1)
    return ((is_left + rank) % 2 / 2).tolist()


def lag(footprint: np.ndarray, offsets: list[float]) -> float:
    """Half a cycle if the first foot and the one across from it take turns, and otherwise 0."""
    across = np.linalg.norm(footprint - footprint[0] * [1, -1, 1], axis=1).argmin()
    return round(2 * (offsets[across] - offsets[0])) % 2 / 2
