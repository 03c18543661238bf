"""Tells, from one env's past alone, that its speed is growing without bound.

An unstable integration multiplies its error by the same factor at every step. Healthy motion adds
to its speed instead, so its factor falls: 2, 1.5, 1.33 for a rotor under constant torque.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from mujoco import mjx

from surefoot.core.env import Info, Observation, State
from surefoot.core.info import InfoKey, Lifetime
from surefoot.core.state import physics_of
from surefoot.core.trees import is_float

GROWTH = InfoKey("speed_growth", Lifetime.EPISODE)
USUAL_SPEED = InfoKey("usual_peak_speed", Lifetime.ENV, identifies_start=True)

_SLOWEST_PACE = math.log(1.2)
_STEADY = 0.15  # By this share, a step's pace may differ from the fastest before it.
_ENOUGH = math.log(4)
_MARGIN = 10  # Random actions can multiply a speed by chance, but not far past the env's usual.
_FORGETTING = 0.9


class Growth(NamedTuple):
    """How the speed has been growing. In `info`, it is one array."""

    pace: jax.Array  # The logarithm of the largest factor, among the steps that have kept up.
    evidence: jax.Array  # The sum of the paces that kept up.
    steps: jax.Array  # How many in a row have raised the speed by a fifth or more.


def at_rest(limit: float) -> Info:
    """An env that has no past yet is given the benefit of the doubt."""
    return {GROWTH.name: jnp.zeros(3, jnp.float32), USUAL_SPEED.name: jnp.float32(limit)}


def watch(before: State, after: State, limit: float) -> tuple[jax.Array, Info]:
    """Returns whether this step ends a runaway above the speed `limit`, and the new entries."""
    last, usual = Growth(*before.info[GROWTH.name]), before.info[USUAL_SPEED.name]
    speed = speed_of(after)
    pace = jnp.log(speed / jnp.maximum(speed_of(before), 1e-12))
    grows = (pace >= _SLOWEST_PACE) & jnp.isfinite(pace)
    keeps_up = grows & (pace >= (1 - _STEADY) * last.pace)
    credit = jnp.minimum(pace, last.pace)
    # An impact also speeds up faster and faster, for a step or two.
    credit = jnp.where(pace <= (1 + _STEADY) * last.pace, credit, jnp.minimum(credit, math.log(2)))
    growth = Growth(
        # Against the last step alone, growth as a power of time would keep up.
        pace=jnp.where(keeps_up, jnp.maximum(pace, last.pace), jnp.where(grows, pace, 0)),
        evidence=jnp.where(keeps_up, last.evidence + credit, 0),
        steps=jnp.where(grows, last.steps + 1, 0),
    )
    is_runaway = (growth.evidence >= _ENOUGH) & (speed > jnp.maximum(limit, _MARGIN * usual))
    is_usual = ~keeps_up & jnp.isfinite(speed)
    usual = jnp.maximum(_FORGETTING * usual, jnp.where(is_usual, speed, 0))
    return is_runaway, {GROWTH.name: jnp.stack(growth), USUAL_SPEED.name: usual}


def speed_of(state: State) -> jax.Array:
    """The largest joint velocity or, where the physics has none, the largest observation."""
    physics = physics_of(state)
    parts = [physics.qvel] if isinstance(physics, mjx.Data) else normalized_parts(state.obs)
    peaks = [jnp.abs(part).max(initial=0).astype(jnp.float32) for part in parts]
    return jax.lax.stop_gradient(jnp.stack([jnp.float32(0), *peaks]).max())


def normalized_parts(obs: Observation) -> list[jax.Array]:
    """The arrays of an observation that Brax's normalizer would learn from."""
    if isinstance(obs, Mapping):
        obs = {key: part for key, part in obs.items() if not str(key).startswith("pixels/")}
    return [part for part in jax.tree.leaves(obs) if is_float(part)]
