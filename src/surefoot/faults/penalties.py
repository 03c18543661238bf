"""Makes a fault worse for a learner than any way of going on.

Where rewards are positive, a termination does that by itself. Where they are negative it is a gain,
and a truncation is no better: PPO's other advantages are then below its 0. So the learner's copy of
the step gets a penalty. The env's own reward, and with it every logged return, stays 0.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from surefoot.core.env import InfoKey, Lifetime, State, with_info
from surefoot.faults.detection import Fault

if TYPE_CHECKING:
    from brax.training.types import Transition

# For each env, the most that going on could cost, to judge by its recent rewards.
WORST_COST = InfoKey("worst_cost", Lifetime.ENV)
HAS_COSTS = InfoKey("had_negative_reward", Lifetime.ENV)  # Only under `on_fault="auto"`.
DISCOUNTING = 0.99  # For a learner that does not say.
_OF_AN_ADVANTAGE = 0.9  # About the discounting times GAE's lambda.
_LONGEST_HORIZON = 1e4  # In steps. With no discounting it would be infinite.
_FORGETTING = 0.999  # For each step, so that the penalty shrinks as the policy's costs do.
_MARGIN = 2  # With constant rewards, a penalty of just the cost would be a tie.
_SAMPLE = 64  # The envs that stand for the batch.
_RARE = 20  # A cost that fewer than one env in this many have had may be part of a blow-up.


def init(state: State) -> jax.Array:
    """For a batch of envs that have just been reset."""
    return jnp.zeros(state.done.shape, jnp.float32)


def as_terminations(state: State, transitions: Transition) -> Transition:
    """`on_fault="auto"` truncates for the sake of learners that get no penalty."""
    if HAS_COSTS.name not in state.info:
        return transitions
    reported = transitions.extras["state_extras"]
    truncation = jnp.where(_may_be_the_policys(reported["fault"]), 0, reported["truncation"])
    extras = transitions.extras | {"state_extras": reported | {"truncation": truncation}}
    return transitions._replace(extras=extras)


def penalized(
    state: State, transitions: Transition, masked: jax.Array, discounting: float
) -> tuple[State, Transition]:
    """Of transitions with a time axis. A termination that is `masked` is a step into a runaway."""
    reported = transitions.extras["state_extras"]
    is_terminal = (transitions.discount == 0) & (reported["truncation"] == 0)
    state = _remembering(state, transitions.reward, is_terminal, discounting)
    pays = is_terminal & (_may_be_the_policys(reported["fault"]) | masked)
    return state, transitions._replace(reward=_with_penalty(state, pays, transitions.reward))


def penalized_step(state: State, reward: jax.Array) -> tuple[State, jax.Array]:
    """For a learner that takes each step as it comes, and bootstraps at a truncation.

    A fault that truncates stays a truncation, and so keeps the costs that were still to come. The
    penalty need only outweigh those that the critic has yet to learn, over the span of an advantage
    estimate. A larger one would drown the rest of the batch.
    """
    is_cut = state.info["truncation"] != 0
    state = _remembering(state, reward[None], ((state.done != 0) & ~is_cut)[None], _OF_AN_ADVANTAGE)
    return state, _with_penalty(state, _may_be_the_policys(state.info["fault"]), reward)


def _may_be_the_policys(fault: jax.Array) -> jax.Array:
    """A bad start is not, and nor is a full buffer."""
    return (fault != 0) & (fault != int(Fault.OVERFLOW)) & (fault & int(Fault.RESET) == 0)


def _remembering(
    state: State, rewards: jax.Array, is_terminal: jax.Array, discounting: float
) -> State:
    """Any reward could come at every step from now on, but for one that ends the episode."""
    horizon = 1 / max(1 - discounting, 1 / _LONGEST_HORIZON)
    costs = -jax.lax.stop_gradient(rewards).astype(jnp.float32) * jnp.where(is_terminal, 1, horizon)
    earlier = state.info[WORST_COST.name] * _FORGETTING ** len(rewards)
    worst = jnp.maximum(earlier, costs.max(axis=0)).astype(jnp.float32)
    return with_info(state, **{WORST_COST.name: worst})


def _with_penalty(state: State, pays: jax.Array, rewards: jax.Array) -> jax.Array:
    sample = jnp.sort(state.info[WORST_COST.name][:_SAMPLE], descending=True, stable=False)
    penalty = _MARGIN * sample[len(sample) // _RARE]
    return rewards - jnp.where(pays, penalty, 0).astype(rewards.dtype)
