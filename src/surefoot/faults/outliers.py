"""Finds the transitions of an unroll that precede a blow-up, by comparing each env with the others.

It looks at how much each feature changes in a step, so a value may be large and steady. An outlier
segment begins where a change is far above the usual. It is kept if it calms down or stops
growing, and masked if it ends in a fault, or is still growing when the view of it ends.
"""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

T = TypeVar("T")

_OUTLIER = 4  # Times the usual peak change.
_GROWTH = 1.3  # Times the change at the last growth step.
_CALM_STEPS = 4  # That close a segment; up to four times as many once it has grown.
_LONGEST_GAP = 32  # In steps between growth steps: growth of 1% a step.
_ORDINARY = 1.0  # A flag that flips, or a first reward, may be rare but is no blow-up.
_WILD = 1e3
_EXPLOSIVE = 1e4  # What grows past this, and wildly past its limit, has blown up for good.
_SAMPLE = 64  # The envs that stand for the batch: sorting is most of the cost.


class Changes(NamedTuple):
    """Each leads with a time axis and an env axis."""

    change: jax.Array  # Of each feature. The last is the reward: the change of the return.
    fault: jax.Array
    terminated: jax.Array
    truncated: jax.Array


class Segment(NamedTuple):
    """Each env's open segment, or zeros."""

    level: jax.Array  # Each feature's change at its last growth step, or when it became an outlier.
    waited: jax.Array  # Each feature's steps since then.
    longest_gap: jax.Array  # Each feature's, between its growth steps.
    credit: jax.Array  # Each feature's: 2 after growth that kept pace, and 1 less after other.
    has_exploded: jax.Array
    growth_steps: jax.Array
    length: jax.Array
    since_outlier: jax.Array


class History(NamedTuple):
    """What one unroll hands to the next. Every leaf leads with the env axis."""

    last_change: jax.Array
    peak: jax.Array  # Each feature's largest change that proved healthy in this env.
    segment: Segment


class Verdict(NamedTuple):
    masked: jax.Array
    opens: jax.Array  # A segment begins here: the step's own observation is still healthy.
    terminates: jax.Array  # The step's segment ends in a termination, within this unroll.
    ends_runaway: jax.Array  # The last step of an episode that ran away.


_Progress = tuple[Segment, jax.Array]  # With the env's healthy peaks.


def init(envs: int, features: int) -> History:
    def per_feature(dtype: DTypeLike = jnp.float32) -> jax.Array:
        return jnp.zeros((envs, features), dtype)

    waited, gap, credit = (per_feature(jnp.int32) for _ in range(3))
    counts = (jnp.zeros(envs, jnp.int32) for _ in range(3))
    segment = Segment(per_feature(), waited, gap, credit, jnp.zeros(envs, bool), *counts)
    return History(per_feature(), per_feature(), segment)


def judge(history: History, changes: Changes, values: jax.Array) -> tuple[History, Verdict]:
    """`values` holds each env's features before the first step."""
    usual, value_range = _usual_sizes(history, changes, values)
    # A new command is a rare jump too, but stays among the values that other envs have.
    limit = jnp.maximum(jnp.maximum(_OUTLIER * usual, value_range) + 1e-6, history.peak)
    limit = limit.at[:, -1].max(_ORDINARY)
    if len(changes.change) == 1:  # For one step, a branch would cost a GPU more than it saves.
        return _examined(history, changes, limit, usual)
    peak = changes.change.max(axis=0)

    def all_calm(*_: object) -> tuple[History, Verdict]:
        after = History(_ongoing(changes)[-1], jnp.maximum(history.peak, peak), history.segment)
        return after, Verdict(*(jnp.zeros_like(changes.fault) for _ in Verdict._fields))

    is_calm = (peak <= limit).all() & (history.segment.length == 0).all()
    return jax.lax.cond(is_calm, all_calm, _examined, history, changes, limit, usual)


def _examined(
    history: History, changes: Changes, limit: jax.Array, usual: jax.Array
) -> tuple[History, Verdict]:
    # A pole that begins to fall grows steadily too, but by less than other features always change.
    slight = jnp.minimum(_ORDINARY, _OUTLIER * usual[:-1].max(initial=0))
    (segment, peak), (length, closes, ran_away) = jax.lax.scan(
        functools.partial(_follow, limit.T, usual[:, None], slight),
        _transposed((history.segment, history.peak)),
        changes._replace(change=changes.change.swapaxes(1, 2)),
    )
    steps = len(length)
    is_suspect = _growing(segment, slight).any(axis=0) | segment.has_exploded
    if steps > 1:  # A learner that sees one step at a time would never see any rare jump.
        is_leap = (segment.level > jnp.maximum(_OUTLIER * limit.T, _ORDINARY)).any(axis=0)
        is_suspect |= (segment.length == 1) & is_leap
    fate = ran_away.at[-1].set(ran_away[-1] | is_suspect)
    leads_in = (length == 0) & _is_outgrown(changes, limit)
    start = _next_step(~leads_in)
    is_inside = (length > 0) | (jnp.take_along_axis(length, start, 0) == 1)
    continues = jnp.concatenate([history.segment.length[None] > 0, (is_inside & ~closes)[:-1]])
    end = _next_step(closes)
    verdict = Verdict(
        masked=is_inside & jnp.take_along_axis(fate, end, 0),
        opens=is_inside & ~continues,
        terminates=jnp.take_along_axis(changes.terminated, end, 0),
        ends_runaway=ran_away,
    )
    return History(_ongoing(changes)[-1], *_transposed((peak, segment))), verdict


def _follow(
    limit: jax.Array, usual: jax.Array, slight: jax.Array, progress: _Progress, step: Changes
) -> tuple[_Progress, tuple[jax.Array, ...]]:
    """Gives the step's place in its segment, and whether it closes it, as a runaway.

    Here, and in the functions that it calls, the envs come last, so that a CPU can vectorize.
    """
    segment, peak = progress
    now = _advanced(segment, step, limit)
    is_open = now.length > 0
    is_runaway = is_open & _is_runaway(now, step, slight)
    closes = step.terminated | step.truncated | _has_calmed(now)
    healthy = jnp.where(is_open, jnp.where(closes, now.level, 0), step.change)
    # A runaway's first steps passed as healthy, and must not raise the limit for the next.
    peak = jnp.where(is_runaway, jnp.minimum(peak, usual), jnp.maximum(peak, healthy))
    after = jax.tree.map(lambda x: jnp.where(closes, jnp.zeros_like(x), x), now)
    return (after, peak), (now.length, closes, is_runaway)


def _transposed(tree: T) -> T:
    return jax.tree.map(jnp.transpose, tree)


def _next_step(holds: jax.Array) -> jax.Array:
    """For each step, the first from it on in which something holds, or else the last."""
    steps = len(holds)
    return jax.lax.cummin(jnp.where(holds, jnp.arange(steps)[:, None], steps - 1), reverse=True)


def _is_outgrown(changes: Changes, limit: jax.Array) -> jax.Array:
    """Marks the first steps of growth, which are above the usual but not yet outliers."""
    size = (changes.change / limit).max(axis=-1)
    next_size = jnp.concatenate([size[1:], jnp.zeros_like(size[:1])])
    return (size > 1 / _OUTLIER) & (next_size > size) & ~(changes.terminated | changes.truncated)


def _usual_sizes(
    history: History, changes: Changes, values: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each feature's usual peak change, and the range of its values in the middle half of envs.

    A peak is usual if one env in ten has it in this unroll, or half have it, ever or right now.
    """
    changes = jax.tree.map(lambda x: x[:, :_SAMPLE], changes)
    before = jnp.concatenate([history.last_change[None, :_SAMPLE], _ongoing(changes)[:-1]])
    # Changes that the next step outgrew don't count, so many envs may be blowing up at once.
    is_settled = (changes.change <= _GROWTH * before) & ~changes.fault[..., None]
    recent = jnp.where(is_settled, before, 0).max(axis=0)
    samples = jnp.stack([recent, history.peak[:_SAMPLE], changes.change[0], values[:_SAMPLE]])
    recent, ever, now, values = jnp.sort(samples, axis=1, stable=False)
    last = len(recent) - 1
    usual = jnp.maximum(recent[9 * last // 10], jnp.maximum(ever, now)[last // 2])
    return usual, values[3 * last // 4] - values[last // 4]


def _ongoing(changes: Changes) -> jax.Array:
    """The changes that have a next step to be compared with."""
    return jnp.where((changes.terminated | changes.truncated)[..., None], 0, changes.change)


def _advanced(segment: Segment, step: Changes, limit: jax.Array) -> Segment:
    is_outlier = step.change > limit
    rises = is_outlier & (step.change > _GROWTH * segment.level)
    is_reward = jnp.arange(len(is_outlier))[:, None] == len(is_outlier) - 1
    is_final_bonus = is_reward & step.terminated
    grows = rises & (segment.level > 0) & ~is_final_bonus
    explodes = grows & (step.change > jnp.maximum(_EXPLOSIVE, _WILD * limit))
    gap, longest = segment.waited + 1, jnp.maximum(segment.longest_gap, 2)
    has_outlier = is_outlier.any(axis=0)
    is_open = has_outlier | (segment.length > 0)
    return Segment(
        level=jnp.where(rises, step.change, segment.level),
        waited=jnp.where(rises | (segment.level == 0), 0, gap),
        longest_gap=jnp.where(grows, jnp.maximum(longest, gap), segment.longest_gap),
        credit=jnp.where(grows & (gap <= longest + longest // 8), 2, segment.credit - grows),
        has_exploded=segment.has_exploded | explodes.any(axis=0),
        growth_steps=segment.growth_steps + grows.any(axis=0),
        length=segment.length + is_open,
        since_outlier=jnp.where(has_outlier, 0, segment.since_outlier + is_open),
    )


def _has_calmed(segment: Segment) -> jax.Array:
    """An oscillation that grows is calm for a while at each turn."""
    patience = _CALM_STEPS * jnp.minimum(1 + segment.growth_steps, 4)
    return (segment.since_outlier >= patience) & ~segment.has_exploded


def _growing(segment: Segment, slight: jax.Array) -> jax.Array:
    """For each feature, whether it grows at a steady pace, and its next growth step is not overdue.

    Under exponential growth the gaps between growth steps repeat, even if it oscillates. Under a
    constant force each gap is longer than the last.
    """
    longest = segment.longest_gap
    is_due = (segment.waited < longest + longest // 4) & (longest <= _LONGEST_GAP)
    is_fast = (longest <= 2) & (segment.growth_steps >= segment.length - 1)
    return (segment.credit > 0) & is_due & (is_fast | (segment.level > slight))


def _is_runaway(segment: Segment, step: Changes, slight: jax.Array) -> jax.Array:
    # A rare success also ends its episode with growing values, and would never be learned.
    wild = jnp.where(step.truncated, 0, jnp.where(segment.growth_steps >= 4, _ORDINARY, _WILD))
    is_wild = (_growing(segment, slight) & (segment.level > wild)).any(axis=0)
    return step.fault | ((step.truncated | step.terminated) & (is_wild | segment.has_exploded))
