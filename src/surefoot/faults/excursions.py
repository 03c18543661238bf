"""Finds the rows of an unroll that lead up to a blow-up, by comparing each env with the others.

It looks at how much each feature changes in a step, so a value may be large and steady. An
excursion begins where a change is far above the usual. It is kept if it calms down or stops
growing, and condemned if it ends in a fault, or is still growing when the view of it ends.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_FAR = 4  # Times the usual peak change.
_CLIMB = 1.3  # Times the change at the last climb.
_CALM_STEPS = 4  # That close an excursion.
_LONGEST_GAP = 8  # In steps between climbs, on average: growth of 3% a step.
_ORDINARY = 1.0  # A flag that flips, or a first reward, may be rare but is no blow-up.
_WILD = 100.0
_SAMPLE = 64  # The envs that stand for the batch: sorting is most of the cost.


class Rows(NamedTuple):
    """Each leads with a time axis and an env axis."""

    change: jax.Array  # Of each feature. The last is the reward: the change of the return.
    fault: jax.Array
    terminated: jax.Array
    truncated: jax.Array


class Excursion(NamedTuple):
    """Each env's open excursion, or zeros."""

    level: jax.Array  # Each feature's change at its last climb, or when it first went far.
    height: jax.Array  # The largest change that was a climb.
    climbs: jax.Array
    length: jax.Array
    since_climb: jax.Array
    since_far: jax.Array


class History(NamedTuple):
    """What one unroll hands to the next. Every leaf leads with the env axis."""

    last_change: jax.Array
    peak: jax.Array  # Each feature's largest change that proved healthy in this env.
    excursion: Excursion


class Verdict(NamedTuple):
    left_out: jax.Array
    opens: jax.Array  # An excursion begins here: the row's own observation is still healthy.
    terminates: jax.Array  # The row's excursion ends in a termination, within this unroll.
    ends_runaway: jax.Array  # The last row of an episode that ran away.


def blank(envs: int, features: int) -> History:
    def per_feature() -> jax.Array:
        return jnp.zeros((envs, features), jnp.float32)

    counts = (jnp.zeros(envs, jnp.int32) for _ in range(4))
    excursion = Excursion(per_feature(), jnp.zeros(envs, jnp.float32), *counts)
    return History(per_feature(), per_feature(), excursion)


def judge(history: History, rows: Rows, values: jax.Array) -> tuple[History, Verdict]:
    """`values` holds each env's features before the first row."""
    usual, spread = _usual_sizes(history, rows, values)
    # A new command is a rare jump too, but stays among the values that other envs have.
    limit = jnp.maximum(jnp.maximum(_FAR * usual, spread) + 1e-6, history.peak)
    limit = limit.at[:, -1].max(_ORDINARY)

    def follow(
        carry: tuple[Excursion, jax.Array], row: Rows
    ) -> tuple[tuple[Excursion, jax.Array], tuple[jax.Array, ...]]:
        excursion, peak = carry
        now = _advanced(excursion, row, far=row.change > limit)
        is_open = now.length > 0
        is_condemned = is_open & _is_condemned(now, row)
        closes = row.terminated | row.truncated | (now.since_far >= _CALM_STEPS)
        healthy = jnp.where(is_open[:, None], jnp.where(closes[:, None], now.level, 0), row.change)
        # A runaway's first steps passed as healthy, and must not raise the limit for the next.
        peak = jnp.where(
            is_condemned[:, None], jnp.minimum(peak, usual), jnp.maximum(peak, healthy)
        )
        after = jax.tree.map(lambda x: jnp.where(closes, 0, x.T).T, now)
        return (after, peak), (now.length, closes, is_condemned)

    (excursion, peak), (length, closes, condemned) = jax.lax.scan(
        follow, (history.excursion, history.peak), rows
    )
    steps = len(length)
    is_suspect = _is_growing(excursion)
    if steps > 1:  # A learner that sees one step at a time would never see any rare jump.
        is_leap = (excursion.level > jnp.maximum(_FAR * limit, _ORDINARY)).any(axis=-1)
        is_suspect |= (excursion.length == 1) & is_leap
    fate = condemned.at[-1].set(condemned[-1] | is_suspect)
    leads_in = (length == 0) & _is_outgrown(rows, limit)
    start = _next_row(~leads_in)
    is_inside = (length > 0) | (jnp.take_along_axis(length, start, 0) == 1)
    continues = jnp.concatenate([history.excursion.length[None] > 0, (is_inside & ~closes)[:-1]])
    end = _next_row(closes)
    verdict = Verdict(
        left_out=is_inside & jnp.take_along_axis(fate, end, 0),
        opens=is_inside & ~continues,
        terminates=jnp.take_along_axis(rows.terminated, end, 0),
        ends_runaway=condemned,
    )
    return History(_ongoing(rows)[-1], peak, excursion), verdict


def _next_row(holds: jax.Array) -> jax.Array:
    """For each row, the first from it on in which something holds, or else the last."""
    steps = len(holds)
    return jax.lax.cummin(jnp.where(holds, jnp.arange(steps)[:, None], steps - 1), reverse=True)


def _is_outgrown(rows: Rows, limit: jax.Array) -> jax.Array:
    """Marks the first steps of growth, which are above the usual but not yet far."""
    size = (rows.change / limit).max(axis=-1)
    next_size = jnp.concatenate([size[1:], jnp.zeros_like(size[:1])])
    return (size > 1 / _FAR) & (next_size > size) & ~(rows.terminated | rows.truncated)


def _usual_sizes(history: History, rows: Rows, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each feature's usual peak change, and the range of its values in the middle half of envs.

    A peak is usual if one env in ten has it in this unroll, or half have it, ever or right now.
    """
    rows = jax.tree.map(lambda x: x[:, :_SAMPLE], rows)
    before = jnp.concatenate([history.last_change[None, :_SAMPLE], _ongoing(rows)[:-1]])
    # Changes that the next step outgrew don't count, so many envs may be blowing up at once.
    is_settled = (rows.change <= _CLIMB * before) & ~rows.fault[..., None]
    recent = jnp.where(is_settled, before, 0).max(axis=0)
    samples = jnp.stack([recent, history.peak[:_SAMPLE], rows.change[0], values[:_SAMPLE]])
    recent, ever, now, values = jnp.sort(samples, axis=1, stable=False)
    last = len(recent) - 1
    usual = jnp.maximum(recent[9 * last // 10], jnp.maximum(ever, now)[last // 2])
    return usual, values[3 * last // 4] - values[last // 4]


def _ongoing(rows: Rows) -> jax.Array:
    """The changes that have a next step to be compared with."""
    return jnp.where((rows.terminated | rows.truncated)[..., None], 0, rows.change)


def _advanced(excursion: Excursion, row: Rows, far: jax.Array) -> Excursion:
    rises = far & (row.change > _CLIMB * excursion.level)
    climbing = rises & (excursion.level > 0)
    climbing = climbing.at[:, -1].set(
        climbing[:, -1] & ~row.terminated
    )  # A final bonus or penalty.
    is_far, climbs = far.any(axis=-1), climbing.any(axis=-1)
    is_open = is_far | (excursion.length > 0)
    return Excursion(
        level=jnp.where(rises, row.change, excursion.level),
        height=jnp.maximum(excursion.height, jnp.where(climbing, row.change, 0).max(axis=-1)),
        climbs=excursion.climbs + climbs,
        length=excursion.length + is_open,
        since_climb=jnp.where(climbs, 0, excursion.since_climb + is_open),
        since_far=jnp.where(is_far, 0, excursion.since_far + is_open),
    )


def _is_growing(excursion: Excursion) -> jax.Array:
    """Whether it has climbed often, and the next climb is not overdue."""
    climbs, waited = excursion.climbs, excursion.since_climb
    span = excursion.length - 1 - waited
    return (climbs > 0) & (span <= _LONGEST_GAP * climbs) & (waited * climbs <= span)


def _is_condemned(excursion: Excursion, row: Rows) -> jax.Array:
    # A rare success also ends its episode with growing values, and would never be learned.
    is_wild = excursion.height > jnp.where(excursion.climbs >= 4, _ORDINARY, _WILD)
    return row.fault | (_is_growing(excursion) & (row.truncated | (row.terminated & is_wild)))
