"""Finds the rows of an unroll that lead up to a blow-up, by comparing each env with the others.

It looks at how much each feature changes in a step, so a value may be large and steady. An
excursion begins where a change is far above the usual. It is kept if it calms down or stops
growing, and condemned if it ends in a fault, or is still growing when the view of it ends.
"""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

T = TypeVar("T")

_FAR = 4  # Times the usual peak change.
_CLIMB = 1.3  # Times the change at the last climb.
_CALM_STEPS = 4  # That close an excursion; up to four times as many once it has climbed.
_LONGEST_GAP = 32  # In steps between climbs: growth of 1% a step.
_ORDINARY = 1.0  # A flag that flips, or a first reward, may be rare but is no blow-up.
_WILD = 1e3
_EXPLOSIVE = 1e4  # What climbs past this, and wildly past its limit, has blown up for good.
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
    waited: jax.Array  # Each feature's steps since then.
    longest_gap: jax.Array  # Each feature's, between its climbs.
    credit: jax.Array  # Each feature's: 2 after a climb that kept pace, and 1 less after others.
    has_exploded: jax.Array
    climbs: jax.Array
    length: jax.Array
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


_Progress = tuple[Excursion, jax.Array]  # With the env's healthy peaks.


def init(envs: int, features: int) -> History:
    def per_feature(dtype: DTypeLike = jnp.float32) -> jax.Array:
        return jnp.zeros((envs, features), dtype)

    waited, gap, credit = (per_feature(jnp.int32) for _ in range(3))
    counts = (jnp.zeros(envs, jnp.int32) for _ in range(3))
    excursion = Excursion(per_feature(), waited, gap, credit, jnp.zeros(envs, bool), *counts)
    return History(per_feature(), per_feature(), excursion)


def judge(history: History, rows: Rows, values: jax.Array) -> tuple[History, Verdict]:
    """`values` holds each env's features before the first row."""
    usual, spread = _usual_sizes(history, rows, values)
    # A new command is a rare jump too, but stays among the values that other envs have.
    limit = jnp.maximum(jnp.maximum(_FAR * usual, spread) + 1e-6, history.peak)
    limit = limit.at[:, -1].max(_ORDINARY)
    if len(rows.change) == 1:  # For one step, a branch would cost a GPU more than it saves.
        return _examined(history, rows, limit, usual)
    peak = rows.change.max(axis=0)

    def all_calm(*_: object) -> tuple[History, Verdict]:
        after = History(_ongoing(rows)[-1], jnp.maximum(history.peak, peak), history.excursion)
        return after, Verdict(*(jnp.zeros_like(rows.fault) for _ in Verdict._fields))

    is_calm = (peak <= limit).all() & (history.excursion.length == 0).all()
    return jax.lax.cond(is_calm, all_calm, _examined, history, rows, limit, usual)


def _examined(
    history: History, rows: Rows, limit: jax.Array, usual: jax.Array
) -> tuple[History, Verdict]:
    # A pole that begins to fall grows steadily too, but by less than other features always change.
    slight = jnp.minimum(_ORDINARY, _FAR * usual[:-1].max(initial=0))
    (excursion, peak), (length, closes, condemned) = jax.lax.scan(
        functools.partial(_follow, limit.T, usual[:, None], slight),
        _transposed((history.excursion, history.peak)),
        rows._replace(change=rows.change.swapaxes(1, 2)),
    )
    steps = len(length)
    is_suspect = _growing(excursion, slight).any(axis=0) | excursion.has_exploded
    if steps > 1:  # A learner that sees one step at a time would never see any rare jump.
        is_leap = (excursion.level > jnp.maximum(_FAR * limit.T, _ORDINARY)).any(axis=0)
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
    return History(_ongoing(rows)[-1], *_transposed((peak, excursion))), verdict


def _follow(
    limit: jax.Array, usual: jax.Array, slight: jax.Array, progress: _Progress, row: Rows
) -> tuple[_Progress, tuple[jax.Array, ...]]:
    """Gives the row's place in its excursion, and whether it closes it, and condemns it.

    Here, and in the functions that it calls, the envs come last, so that a CPU can vectorize.
    """
    excursion, peak = progress
    now = _advanced(excursion, row, limit)
    is_open = now.length > 0
    is_condemned = is_open & _is_condemned(now, row, slight)
    closes = row.terminated | row.truncated | _has_calmed(now)
    healthy = jnp.where(is_open, jnp.where(closes, now.level, 0), row.change)
    # A runaway's first steps passed as healthy, and must not raise the limit for the next.
    peak = jnp.where(is_condemned, jnp.minimum(peak, usual), jnp.maximum(peak, healthy))
    after = jax.tree.map(lambda x: jnp.where(closes, jnp.zeros_like(x), x), now)
    return (after, peak), (now.length, closes, is_condemned)


def _transposed(tree: T) -> T:
    return jax.tree.map(jnp.transpose, tree)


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


def _advanced(excursion: Excursion, row: Rows, limit: jax.Array) -> Excursion:
    far = row.change > limit
    rises = far & (row.change > _CLIMB * excursion.level)
    is_reward = jnp.arange(len(far))[:, None] == len(far) - 1
    is_final_bonus = is_reward & row.terminated
    climbs = rises & (excursion.level > 0) & ~is_final_bonus
    explodes = climbs & (row.change > jnp.maximum(_EXPLOSIVE, _WILD * limit))
    gap, longest = excursion.waited + 1, jnp.maximum(excursion.longest_gap, 2)
    is_far = far.any(axis=0)
    is_open = is_far | (excursion.length > 0)
    return Excursion(
        level=jnp.where(rises, row.change, excursion.level),
        waited=jnp.where(rises | (excursion.level == 0), 0, gap),
        longest_gap=jnp.where(climbs, jnp.maximum(longest, gap), excursion.longest_gap),
        credit=jnp.where(climbs & (gap <= longest + longest // 8), 2, excursion.credit - climbs),
        has_exploded=excursion.has_exploded | explodes.any(axis=0),
        climbs=excursion.climbs + climbs.any(axis=0),
        length=excursion.length + is_open,
        since_far=jnp.where(is_far, 0, excursion.since_far + is_open),
    )


def _has_calmed(excursion: Excursion) -> jax.Array:
    """An oscillation that grows is calm for a while at each turn."""
    patience = _CALM_STEPS * jnp.minimum(1 + excursion.climbs, 4)
    return (excursion.since_far >= patience) & ~excursion.has_exploded


def _growing(excursion: Excursion, slight: jax.Array) -> jax.Array:
    """For each feature, whether it climbs at a steady pace, and its next climb is not overdue.

    Under exponential growth the gaps between climbs repeat, even if it oscillates. Under a
    constant force each gap is longer than the last.
    """
    longest = excursion.longest_gap
    is_due = (excursion.waited < longest + longest // 4) & (longest <= _LONGEST_GAP)
    is_fast = (longest <= 2) & (excursion.climbs >= excursion.length - 1)
    return (excursion.credit > 0) & is_due & (is_fast | (excursion.level > slight))


def _is_condemned(excursion: Excursion, row: Rows, slight: jax.Array) -> jax.Array:
    # A rare success also ends its episode with growing values, and would never be learned.
    wild = jnp.where(row.truncated, 0, jnp.where(excursion.climbs >= 4, _ORDINARY, _WILD))
    is_wild = (_growing(excursion, slight) & (excursion.level > wild)).any(axis=0)
    return row.fault | ((row.truncated | row.terminated) & (is_wild | excursion.has_exploded))
