"""Masks glitches, and the steps that precede a blow-up, in Brax's transitions."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.env import TIME_OUT, InfoKey, Lifetime, Observation, State, with_info
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.faults import glitches, outliers, penalties
from surefoot.faults.detection import normalized_parts
from surefoot.faults.outliers import Changes, Verdict
from surefoot.upstream import acting, trainers

if TYPE_CHECKING:
    from brax.training.types import Transition

T = TypeVar("T")

MEMORY = InfoKey("runaway_filter", Lifetime.ENV)
FIELDS = ("truncation", "fault", "final_obs")  # The `info` entries that the filter reads.
_NEVER_CHOSEN = 1e30  # A log-probability beside which PPO's ratio, and its gradient, are 0.


class Counts(NamedTuple):
    left_out: jax.Array
    runaways: jax.Array


class Memory(NamedTuple):
    """Every leaf leads with the env axis."""

    history: outliers.History
    entry_obs: list[jax.Array]  # From which the latest outlier segment began, and by which action.
    entry_action: jax.Array
    last_reward: jax.Array  # That was no glitch, for `shown`.
    masked_in_episode: jax.Array
    counts: Counts  # Since they were last popped.
    recent_peaks: jax.Array  # Of each feature's magnitude, and of the reward's.


def init(state: State, action_size: int) -> Memory:
    """For a batch of envs that have just been reset."""
    envs, features = _features(state.obs, state.reward).shape
    return Memory(
        history=outliers.init(envs, features + 1),
        entry_obs=jax.tree.map(jnp.copy, jax.lax.stop_gradient(normalized_parts(state.obs))),
        entry_action=jnp.zeros((envs, action_size), jnp.float32),
        last_reward=jnp.zeros(envs, jnp.float32),
        masked_in_episode=jnp.zeros(envs, jnp.int32),
        counts=Counts(jnp.zeros(envs, jnp.int32), jnp.zeros(envs, jnp.int32)),
        recent_peaks=jax.lax.stop_gradient(jnp.abs(_with_reward(state.obs, 0 * state.reward))),
    )


def leave_out_runaways(
    state: State, transitions: Transition, discounting: float = penalties.DISCOUNTING
) -> tuple[State, Transition]:
    """Filters an unroll that you collected yourself. Brax's `acting` functions need no such call.

    A masked transition becomes a truncation with no reward, and takes the observation and the
    action of a healthy one. The step into the runaway keeps its own, and becomes the termination
    if there was one, so that a policy which causes blow-ups still pays for them. Where rewards are
    negative, that step and every other fault also get a penalty.

    Args:
        state: what the last step of a `wrap` env returned. Go on from the one that is returned.
        transitions: the steps since the last call, with time first and then the envs.
            `extras["state_extras"]` must hold each step's "truncation", "fault" and "final_obs".
        discounting: your learner's, which sizes the penalty.
    """
    if MEMORY.name not in state.info:
        raise SurefootError("leave_out_runaways needs a state from wrap(..., runaways=True).")
    reported = transitions.extras.get("state_extras", {}) if transitions.extras else {}
    if set(FIELDS) - set(reported) or transitions.reward.shape[1:] != state.reward.shape:
        raise SurefootError(
            "leave_out_runaways needs transitions shaped (time, envs), with these entries of each "
            f"step's info in extras['state_extras']: {', '.join(FIELDS)}."
        )
    return for_learning(state, transitions, discounting)[:2]


def for_learning(
    state: State, transitions: Transition, discounting: float
) -> tuple[State, Transition, jax.Array]:
    """Masks runaways if that is on, and penalizes faults. Also returns what it masked."""
    transitions = penalties.as_terminations(state, transitions)
    masked = jnp.zeros(transitions.reward.shape, bool)
    if MEMORY.name in state.info and _sees_observations(state):
        state, transitions, masked = _without_runaways(state, transitions)
    return *penalties.penalized(state, transitions, masked, discounting), masked


def _without_runaways(state: State, transitions: Transition) -> tuple[State, Transition, jax.Array]:
    memory: Memory = state.info[MEMORY.name]
    plain = jax.lax.stop_gradient(transitions)
    changes, before, after = _changes(plain)
    values = jnp.pad(before[0], ((0, 0), (0, 1)))
    history, verdict = outliers.judge(memory.history, changes, values)
    peaks = glitches.recent_peaks(memory.recent_peaks, after)
    limits = glitches.limits(peaks)
    verdict = _with_glitches(
        verdict, jnp.abs(before) > limits[:-1], jnp.abs(after) > limits, changes
    )
    # A glitch calms down, and would pass for the largest change that is healthy.
    history = history._replace(peak=jnp.where(history.peak > limits, 0, history.peak))
    masked_so_far, masked_in_episode = _tally(memory, verdict, plain.discount == 0)
    memory = _with_latest_entry(memory, plain, verdict)._replace(
        history=history,
        recent_peaks=peaks,
        masked_in_episode=masked_in_episode,
        counts=Counts(
            memory.counts.left_out + verdict.masked.sum(axis=0, dtype=jnp.int32),
            memory.counts.runaways + verdict.ends_runaway.sum(axis=0, dtype=jnp.int32),
        ),
    )
    filtered = _filtered(transitions, verdict, memory)
    # Brax logs these, as episode/NAME.
    if totals := transitions.extras["state_extras"].get("episode_metrics"):
        own = {"left_out": masked_so_far, "runaway": verdict.ends_runaway}
        own = jax.tree.map(lambda x: x.astype(jnp.float32), own)
        filtered = _with_reported(filtered, episode_metrics=own | totals)
    return with_info(state, **{MEMORY.name: memory}), filtered, verdict.masked


def with_glitches_held(state: State) -> State:
    """For a learner that cannot skip a transition: stores the signals that `shown` returns."""
    if (memory := state.info.get(MEMORY.name)) is None:
        return state
    values = _with_reward(state.obs, state.reward)
    peaks = glitches.recent_peaks(memory.recent_peaks, values[None])
    limits = glitches.limits(peaks)
    is_wild = (jnp.abs(values[:, :-1]) > limits[:-1]).any(axis=1)
    is_final_bonus = (state.done != 0) & (state.info["truncation"] == 0)
    is_glitch = (jnp.abs(state.reward) > limits[-1]) & ~is_final_bonus
    held = memory._replace(
        entry_obs=_where(is_wild, memory.entry_obs, normalized_parts(state.obs)),
        last_reward=jnp.where(is_glitch, memory.last_reward, state.reward).astype(jnp.float32),
        counts=memory.counts._replace(left_out=memory.counts.left_out + (is_wild | is_glitch)),
        recent_peaks=peaks,
    )
    return with_info(state, **{MEMORY.name: held})


def shown(state: State) -> State:
    """The last healthy observation and reward in the place of glitches."""
    if (memory := state.info.get(MEMORY.name)) is None:
        return state
    obs = _with_parts(state.obs, memory.entry_obs)
    limits = glitches.limits(memory.recent_peaks)[:-1]
    is_wild = (jnp.abs(_features(state.info["final_obs"], state.reward)) > limits).any(axis=1)
    state = with_info(state, final_obs=_where(is_wild, obs, state.info["final_obs"]))
    return state.replace(obs=obs, reward=memory.last_reward.astype(state.reward.dtype))


def pop_counts(state: State) -> tuple[State, dict[str, int]]:
    """Returns the state with its counts at zero, and their sums by the names in `Counts`."""
    if (memory := state.info.get(MEMORY.name)) is None:
        return state, {}
    sums = {name: int(np.asarray(x).sum()) for name, x in memory.counts._asdict().items()}
    if any(sums.values()):
        zeros = (jax.device_put(np.zeros(x.shape, x.dtype), x.sharding) for x in memory.counts)
        state = with_info(state, **{MEMORY.name: memory._replace(counts=Counts(*zeros))})
    return state, sums


def _sees_observations(state: State) -> bool:
    shapes = [jax.tree.map(jnp.shape, obs) for obs in (state.obs, state.info["final_obs"])]
    if shapes[0] != shapes[1]:
        warnings.warn(
            "A wrapper outside surefoot.wrap reshapes the observation, so the steps before a "
            "blow-up cannot be masked. Put that wrapper inside, or pass runaways=False.",
            SurefootWarning,
            stacklevel=1,
        )
    return shapes[0] == shapes[1]


def _applies_to(state: State) -> bool:
    return {penalties.WORST_COST.name, *FIELDS} <= set(state.info)


def _for_brax(state: State, transitions: Transition) -> tuple[State, Transition]:
    discounting = trainers.discounting(otherwise=penalties.DISCOUNTING)
    return for_learning(state, transitions, discounting)[:2]


FILTER = acting.Filter(_applies_to, FIELDS, _for_brax)


def _features(obs: Observation, reward: jax.Array) -> jax.Array:
    parts = [part.reshape(*reward.shape, -1) for part in normalized_parts(obs) if part.size]
    return jnp.concatenate([jnp.zeros((*reward.shape, 0)), *parts], -1, dtype=jnp.float32)


def _with_reward(obs: Observation, reward: jax.Array) -> jax.Array:
    return jnp.concatenate([_features(obs, reward), reward[..., None]], -1, dtype=jnp.float32)


def _changes(transitions: Transition) -> tuple[Changes, jax.Array, jax.Array]:
    """Also returns the features before each step, and after it with its reward."""
    reported, reward = transitions.extras["state_extras"], transitions.reward
    done, truncated = transitions.discount == 0, reported["truncation"] != 0
    before = _features(transitions.observation, reward)
    after = _with_reward(_where(done, reported["final_obs"], transitions.next_observation), reward)
    change = jnp.abs(after - jnp.pad(before, ((0, 0), (0, 0), (0, 1))))
    return Changes(change, reported["fault"] != 0, done & ~truncated, truncated), before, after


def _with_glitches(
    verdict: Verdict, before: jax.Array, after: jax.Array, changes: Changes
) -> Verdict:
    """`before` and `after` mark glitches. The reward for ending an episode may be any size."""
    is_wild = before.any(axis=-1)
    leads_to_one = after[..., :-1].any(axis=-1) | (after[..., -1] & ~changes.terminated)
    return verdict._replace(
        masked=verdict.masked | is_wild | leads_to_one,
        opens=(verdict.opens | (leads_to_one & ~verdict.masked)) & ~is_wild,
        terminates=verdict.terminates & verdict.masked,
    )


def _tally(memory: Memory, verdict: Verdict, done: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How many transitions of its episode were masked: at each step, and after the last."""
    total = memory.masked_in_episode + jnp.cumsum(verdict.masked, axis=0, dtype=jnp.int32)
    ended = jax.lax.cummax(jnp.where(done, total, 0))
    return total - jnp.concatenate([0 * ended[:1], ended[:-1]]), total[-1] - ended[-1]


def _with_latest_entry(memory: Memory, transitions: Transition, verdict: Verdict) -> Memory:
    steps, envs = verdict.opens.shape
    when = jnp.where(verdict.opens, jnp.arange(steps)[:, None], -1).max(axis=0)

    def latest(new: jax.Array, old: jax.Array) -> jax.Array:
        return _where(when >= 0, new[when, jnp.arange(envs)].astype(old.dtype), old)

    obs = jax.tree.map(latest, normalized_parts(transitions.observation), memory.entry_obs)
    if not _is_off_policy(memory, transitions):
        return memory._replace(entry_obs=obs)
    action = latest(transitions.action, memory.entry_action)
    return memory._replace(entry_obs=obs, entry_action=action)


def _is_off_policy(memory: Memory, transitions: Transition) -> bool:
    """Whether an old observation and action make a whole transition, as they do for SAC."""
    shape = getattr(transitions.action, "shape", ())
    has_extras = jax.tree.leaves(transitions.extras.get("policy_extras"))
    return shape == (1, *memory.entry_action.shape) and not has_extras


def _filtered(transitions: Transition, verdict: Verdict, memory: Memory) -> Transition:
    masked, is_wild = verdict.masked, verdict.masked & ~verdict.opens
    # An action goes with its observation and its probability, or PPO's ratio would overflow.
    own = (transitions.observation, transitions.action, transitions.extras.get("policy_extras"))
    entry_obs = _with_parts(transitions.observation, memory.entry_obs)
    donor, has_donor = _donors(is_wild)
    substitute = jax.tree.map(lambda x: x.reshape(donor.size, *x.shape[2:])[donor], own)
    last_resort = (entry_obs, *jax.tree.map(jnp.zeros_like, own[1:]))
    obs, action, extras = _where(is_wild, _where(has_donor, substitute, last_resort), own)

    is_terminal = masked & verdict.opens & verdict.terminates
    if _is_off_policy(memory, transitions):  # The step into it went by in an earlier call.
        is_terminal = masked & verdict.terminates
        entry = (entry_obs, memory.entry_action[None].astype(jnp.result_type(action)))
        obs, action = _where(is_terminal, entry, (obs, action))

    reported = transitions.extras["state_extras"]
    changed: dict[str, Observation] = {
        "truncation": jnp.where(masked, ~is_terminal, reported["truncation"])
    }
    if isinstance(extras, dict) and "log_prob" in extras:
        # PPO gives a truncation no advantage, and then subtracts the batch's mean from that.
        is_void = (masked | (reported["fault"] != 0)) & (changed["truncation"] != 0)
        extras = extras | {
            "log_prob": _where(is_void, jnp.float32(_NEVER_CHOSEN), extras["log_prob"])
        }
    changed["final_obs"] = _where(masked, obs, reported["final_obs"])
    if TIME_OUT.name in reported:
        changed[TIME_OUT.name] = jnp.where(masked, 0, reported[TIME_OUT.name])
    filtered = transitions._replace(
        observation=obs,
        action=action,
        reward=jnp.where(masked, 0, transitions.reward),
        discount=jnp.where(masked, 0, transitions.discount),
        next_observation=_where(masked, obs, transitions.next_observation),
        extras=transitions.extras | ({} if extras is None else {"policy_extras": extras}),
    )
    return _with_reported(filtered, **changed)


def _donors(is_wild: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The flat index of the nearest healthy transition before each, and whether there is any."""
    index = jnp.arange(is_wild.size).reshape(is_wild.shape)
    healthy = jnp.where(is_wild, -1, index)
    donor = jax.lax.cummax(healthy, axis=1)  # Of the same step, so that each step has its own.
    return jnp.where(donor < 0, healthy.max(), donor), healthy.max() >= 0


def _with_parts(obs: Observation, parts: list[jax.Array]) -> Observation:
    """`obs` with these in the place of its normalized parts, at every step."""
    new = {id(old): part for old, part in zip(normalized_parts(obs), parts, strict=True)}
    return jax.tree.map(lambda x: jnp.broadcast_to(new[id(x)], x.shape) if id(x) in new else x, obs)


def _with_reported(transitions: Transition, **entries: object) -> Transition:
    reported = transitions.extras["state_extras"] | entries
    return transitions._replace(extras=transitions.extras | {"state_extras": reported})


def _where(mask: jax.Array, chosen: T, otherwise: T) -> T:
    def pick(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(mask.reshape(mask.shape + (1,) * (old.ndim - mask.ndim)), new, old)

    return jax.tree.map(pick, chosen, otherwise)
