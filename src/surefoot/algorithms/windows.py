"""The returns of a short window of steps. Arrays have time first, and then the envs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Window(NamedTuple):
    rewards: jax.Array
    next_values: jax.Array  # Of the observation that each step led to, before any reset.
    terminated: jax.Array
    truncated: jax.Array
    skipped: jax.Array  # Steps of a blow-up. The step before one counts as truncated.


def objective(window: Window, discount: float) -> jax.Array:
    """Each env's discounted return: of the episode that it is in, plus of each that it begins."""
    returns = lambda_returns(window, discount, 1.0)
    begins = jnp.roll(_ends(window), 1, axis=0) & ~window.skipped
    return jnp.where(begins, returns, 0).sum(axis=0)


def lambda_returns(window: Window, discount: float, lambda_: float) -> jax.Array:
    """TD(lambda). A time limit or the window's end takes the critic's value, a termination none."""

    def back(later: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        reward, value, ends = step
        ahead = jnp.where(ends, value, (1 - lambda_) * value + lambda_ * later)
        return (reward + discount * ahead,) * 2

    values = jnp.where(window.terminated, 0, window.next_values)
    steps = (window.rewards, values, _ends(window))
    return jax.lax.scan(back, jnp.zeros_like(values[0]), steps, reverse=True)[1]


def _ends(window: Window) -> jax.Array:
    before_skipped = jnp.roll(window.skipped, -1, axis=0)
    return (window.terminated | window.truncated | window.skipped | before_skipped).at[-1].set(True)
