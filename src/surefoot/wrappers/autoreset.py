"""Restarts the envs that are done."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from numbers import Integral
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx

from surefoot.core.env import (
    Env,
    Info,
    InfoKey,
    Lifetime,
    State,
    physics_of,
    with_info,
    with_physics,
    without,
    without_info,
)
from surefoot.core.errors import (
    SurefootError,
    SurefootWarning,
    require_choice,
    require_count,
    suggest,
    warn_of,
)
from surefoot.core.trees import PyTree, is_float, is_key, map_named
from surefoot.faults import outliers
from surefoot.faults import runaways as runaway_filter
from surefoot.faults.detection import Bounds, Fault
from surefoot.faults.recorder import recorded_fields
from surefoot.physics.c_backend import CPhysics
from surefoot.physics.reads import Fields, fields_read, is_public
from surefoot.physics.worlds import filled_from, per_world, restricted, rows, select
from surefoot.upstream import acting, callers, envs, jaxprs, normalizers, patches, xla
from surefoot.upstream.contract import regularized
from surefoot.upstream.envs import Traits, traits_of
from surefoot.upstream.xla import varying_like
from surefoot.wrappers.base import HostCall, Wrapper
from surefoot.wrappers.batch import Batch
from surefoot.wrappers.episode import Episode
from surefoot.wrappers.monitor import HELD, Monitor
from surefoot.wrappers.terminate import FAULT

_MANY = 8  # Fewer envs may all fault by chance, but not twice in a row.


class Alarm:
    """Its callback is pure. With an effect, every call of a step would leave JAX's fast path."""

    def __init__(self) -> None:
        self._has_rung = False
        patches.cache_programs_with_callbacks()

    def carried_by(self, flags: jax.Array, fault: jax.Array, before: jax.Array) -> jax.Array:
        """Returns `flags` as they are. The warning is given only if they are used.

        Args:
            flags: any booleans.
            fault: each env's mask in this step.
            before: the same for the step before.
        """
        is_due = fault.all() & (before.all() | (len(fault) >= _MANY))
        no = jnp.zeros_like(is_due)

        def ring() -> jax.Array:
            return no | jax.pure_callback(self._ring, no, is_due, fault, vmap_method="sequential")

        return flags | jax.lax.cond(is_due, ring, lambda: no)

    def _ring(self, is_due: np.ndarray, fault: np.ndarray) -> np.bool_:
        if np.asarray(is_due) and not self._has_rung:
            self._has_rung = True
            sources = ", ".join(Fault.names(np.bitwise_or.reduce(np.asarray(fault))))
            warnings.warn(
                f"Every one of {len(fault)} envs had a fault in the same step ({sources}). While "
                "that goes on, nothing is learned. `surefoot check` finds the cause.",
                SurefootWarning,
                stacklevel=1,
            )
        return np.False_


def stand_ins(starts: PyTree) -> PyTree:
    """Puts a healthy start in the place of each bad one, if there is a healthy one.

    In a loop, XLA does this in place, and only if a start is bad. A gather would copy them all.
    """
    faults = starts["info"]["start_fault"]
    healthy = rows(starts, jnp.argmin(faults))

    def replace(carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        pending, old = carry
        new = jax.tree.map(lambda row, x: jnp.broadcast_to(row, x.shape), healthy, old)
        return ~pending, select(faults, new, old)

    first = (faults.any(), varying_like(starts, faults))
    return xla.rare_loop(lambda carry: carry[0], replace, first)[1]


def with_evidence(healthy: PyTree, drawn: PyTree, traits: Traits) -> PyTree:
    """Makes each stand-in take one step, which ends with the fault of the start it replaced."""
    evidence = {k: v for k, v in drawn["info"].items() if k in traits.identifying_start}
    return healthy | {"info": healthy["info"] | evidence}


def without_repeated_fault(state: State, is_reused: jax.Array | bool) -> State:
    """A bad start is one fault. Given again, its stand-in runs on like any other used start."""
    if "start_fault" not in state.info:
        return state
    return with_info(state, start_fault=jnp.where(is_reused, 0, state.info["start_fault"]))


FIRST_VALUES = InfoKey("first_kept_values", Lifetime.ENV)
FAULTS_IN_A_ROW = InfoKey("faults_in_a_row", Lifetime.ENV)

_STUCK = 8  # Faults in a row, which chance does not explain.


def first_entries(state: State, keys: tuple[str, ...]) -> Info:
    kept = jax.lax.stop_gradient(per_world({key: state.info[key] for key in keys}))
    return {
        FIRST_VALUES.name: jax.tree.map(jnp.copy, kept),
        FAULTS_IN_A_ROW.name: jnp.zeros(state.done.shape, jnp.int32),
    }


def mended(before: State, after: State, own: Info) -> tuple[State, jax.Array]:
    """Mends the kept entries after a step, and counts the faults in a row that they may cause.

    A fault takes them back to before its step. But an infinity may have got in a step earlier,
    unnoticed, and would then end every episode, so that goes back to its first value. So does a
    huge value once it has met two faults in a row, and any value of an env that is stuck.
    """
    fault, first = after.info["fault"], own[FIRST_VALUES.name]
    is_unexplained = (fault != 0) & (fault & int(Fault.ACTION | Fault.RESET) == 0)
    in_a_row = jnp.where(is_unexplained, own[FAULTS_IN_A_ROW.name] + 1, 0)

    def safe(new: jax.Array, old: jax.Array, start: jax.Array) -> jax.Array:
        if is_random_key(new):  # Taken back, it would draw the same fault again.
            return new
        if is_float(old):
            is_huge = select(in_a_row > 1, jnp.abs(old) > Bounds.obs, jnp.zeros(old.shape, bool))
            old = jnp.where(~jnp.isfinite(old) | is_huge, start, old)
        return select(in_a_row >= _STUCK, start, old)

    new, old = ({key: state.info[key] for key in first} for state in (after, before))
    restored = jax.tree.map(safe, per_world(new), per_world(old), first)
    return with_info(after, **select(fault != 0, filled_from(restored, new), new)), in_a_row


def is_random_key(leaf: jax.Array) -> bool:
    return is_key(leaf) or (leaf.dtype == jnp.uint32 and leaf.ndim > 1 and leaf.shape[-1] in (2, 4))


# Resets the envs at the given indices (None for starts that suit any env), with a key for each.
Draw = Callable[[jax.Array, jax.Array | None], PyTree]
Slots = jax.Array | None  # The slot that each env takes, or None for its own.
_LONG_LOOP = 10


class Pool(NamedTuple):
    """Starts that were made ahead. Every leaf leads with the env axis, so it shards with them."""

    starts: PyTree
    keys: jax.Array  # The source of each slot's next start.
    used: jax.Array  # Whether the slot's start has been handed out.


Mend = Callable[[Pool], Pool]  # Deals with the bad starts among new ones.


class Taken(NamedTuple):
    pool: Pool  # What is left.
    slots: Slots
    is_reused: jax.Array | bool  # For each env: whether it got a start that another episode had.


class Cache:
    """Every env replays its first start."""

    def take(self, pool: Pool, done: jax.Array, turn: jax.Array | None = None) -> Taken:
        return Taken(pool, None, False)


class Queue:
    """Done envs take the next unused starts. The used ones are always at the front."""

    def is_short(self, pool: Pool, done: jax.Array) -> jax.Array:
        return (pool.used.astype(jnp.int32) + done).sum() > len(done)

    def refill(self, pool: Pool, done: jax.Array, draw: Draw) -> Pool:
        keys, reset_keys = _split(pool.keys)
        return Pool(draw(reset_keys, None), keys, jnp.zeros_like(pool.used))

    def stocked(self, pool: Pool, will_end: jax.Array, draw: Draw, mend: Mend) -> Pool:
        """Has a start for each env that `will_end`, and for three quarters of the envs besides.

        A quarter is made at a time, which throws none away and needs little memory. But a small
        batch takes a GPU as long as a large one, so dear ones are all made when a quarter is left.
        """
        size = len(pool.used)
        width = size if _is_dear(draw, pool.keys, None) else _sub_batch(size, 4)
        slack = 3 * size // 4 if width == size else size // 4
        is_busy = pool.used.sum() >= 2 * width
        tolerated = jnp.where(is_busy, 0, jnp.maximum(slack - will_end.sum(), 0))

        def refill_last(pool: Pool) -> Pool:
            first = jnp.maximum(pool.used.sum(dtype=jnp.int32) - width, 0)
            keys, reset_keys = _split(jax.lax.dynamic_slice_in_dim(pool.keys, first, width))
            made = Pool(draw(reset_keys, None), keys, jnp.zeros(width, bool))
            return mend(
                jax.tree.map(
                    lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, first, 0),
                    pool,
                    made,
                )
            )

        return xla.rare_loop(lambda pool: pool.used.sum() > tolerated, refill_last, pool)

    def take(self, pool: Pool, done: jax.Array, turn: jax.Array | None = None) -> Taken:
        """With `turn`, the pool may run out. Used starts then go round, from that one on."""
        size = len(done)
        ends = pool.used.sum(dtype=jnp.int32) + jnp.cumsum(done, dtype=jnp.int32)
        left = pool._replace(used=jnp.arange(size) < ends[-1])
        if turn is None:
            return Taken(left, ends - 1, False)
        is_reused = done & (ends > size)
        return Taken(left, jnp.where(is_reused, (ends - 1 + turn) % size, ends - 1), is_reused)


class PerEnv:
    """Every env gets starts made for it alone, in sub-batches.

    With `ahead`, a sub-batch is filled up with envs that are still running, so that few resets are
    wasted. Without it, only done envs are reset, for starts that depend on how the episode went.
    """

    def __init__(self, *, ahead: bool) -> None:
        self._ahead = ahead

    def is_short(self, pool: Pool, done: jax.Array) -> jax.Array:
        return (pool.used & done).any()

    def refill(self, pool: Pool, done: jax.Array, draw: Draw) -> Pool:
        size = len(done)
        width = _sub_batch(size, 4 if self._ahead else 16)
        urgency = pool.used.astype(jnp.int32) + (pool.used & done)
        index = jax.lax.top_k(urgency, width)[1]
        keys, reset_keys = _split(rows(pool.keys, index))
        made = Pool(draw(reset_keys, index), keys, jnp.zeros(width, bool))
        # Padding is dropped, so that an env's starts do not depend on when the others end.
        target = jnp.where(urgency[index] >= (1 if self._ahead else 2), index, size)
        return jax.tree.map(lambda old, new: old.at[target].set(new, mode="drop"), pool, made)

    def stocked(self, pool: Pool, will_end: jax.Array, draw: Draw, mend: Mend) -> Pool:
        """Has a start for every env, since none can borrow another's.

        Dear starts wait for a whole sub-batch, unless their env `will_end` in this unroll.
        """
        size = len(pool.used)
        width = _sub_batch(size, 4)
        fewest = width if _is_dear(draw, pool.keys, jnp.arange(size, dtype=jnp.int32)) else 1
        return xla.rare_loop(
            lambda pool: self.is_short(pool, will_end) | (pool.used.sum() >= fewest),
            lambda pool: mend(self.refill(pool, will_end, draw)),
            pool,
        )

    def take(self, pool: Pool, done: jax.Array, turn: jax.Array | None = None) -> Taken:
        is_reused = False if turn is None else pool.used & done
        return Taken(pool._replace(used=pool.used | done), None, is_reused)


def _is_dear(draw: Draw, keys: jax.Array, index: jax.Array | None) -> bool:
    """Whether a reset loops for long, as one does that lets the physics settle."""
    width = _sub_batch(len(keys), 4)  # As in most refills, which can then reuse the trace.
    program = jax.make_jaxpr(draw)(*jax.tree.map(lambda x: x[:width], (keys, index)))
    written, run = jaxprs.operations(program)
    return run > _LONG_LOOP * written


def _sub_batch(size: int, parts: int) -> int:
    return min(size, max(4, size // parts))


def _split(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    pairs = jax.vmap(jax.random.split)(keys)
    return pairs[:, 0], pairs[:, 1]


def needed_by(env: Env | None, state: State) -> Fields | None:
    """The fields of the batch `state` that a single `env` needs for its step. None is all."""
    if env is None or not isinstance(data := physics_of(state), mjx.Data):
        return None
    if not isinstance(getattr(env, "action_size", None), Integral):
        return None
    found = []

    def analyze(state: State) -> None:
        action = jnp.zeros(env.action_size, state.reward.dtype)
        found.append(fields_read(lambda state: env.step(state, action), state))

    try:
        jax.eval_shape(jax.vmap(analyze), state)
    except SurefootError:  # The real step raises it too.
        return None
    except Exception as error:
        warn_of(error, "The env cannot step on a vector of floats, so resets copy all its physics")
        return None
    return found[0] | recorded_fields(data)


def only(physics: PyTree, fields: Fields | None, *, and_public: bool = False) -> PyTree:
    """Leaves the other fields out of a `per_world` tree."""
    if fields is None:
        return physics
    return map_named(
        lambda name, leaf: leaf if name in fields or (and_public and is_public(name)) else None,
        physics,
    )


def all_but(physics: PyTree, fields: Fields) -> PyTree:
    return map_named(lambda name, leaf: None if name in fields else leaf, physics)


def restored(done: jax.Array, start: PyTree, physics: PyTree) -> PyTree:
    """Gives the worlds that are done the fields that `start` has."""
    return filled_from(select(done, start, restricted(per_world(physics), start)), physics)


def scratch_of(start: PyTree, physics: PyTree) -> PyTree:
    """The floats of `physics` that `start` lacks, which a fault may leave NaN."""

    def unstored(leaf: jax.Array, stored: jax.Array | None) -> jax.Array | None:
        return leaf if stored is None and is_float(leaf) else None

    return jax.tree.map(unstored, per_world(physics), start)


def finite(scratch: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), scratch)


def without_nans(start: PyTree, physics: PyTree) -> PyTree:
    return filled_from(finite(scratch_of(start, physics)), physics)


_Carry = tuple[jax.Array, Pool | None, PyTree]


class Refilling(NamedTuple):
    is_short: Callable[[Pool], jax.Array]
    refill: Callable[[Pool], Pool]


def attend(
    pool: Pool,
    refilling: Refilling | None,
    report: HostCall | None,
    scratch: PyTree,
    fault: jax.Array | None,
) -> tuple[Pool, PyTree]:
    """Returns the pool, no longer short, and the scratch, finite. It adds no branch for that."""

    def refilled(pool: Pool) -> Pool:
        return xla.rare_loop(*refilling, pool) if refilling else pool

    needs = [refilling.is_short(pool)] if refilling else []
    needs += [report.due] if report else []
    # Looking at all of the scratch in every step would cost a cartpole a twentieth of its time.
    waits = False
    if needs and fault is not None and jax.tree.leaves(scratch):
        waits, needs = True, [*needs, fault.any()]
    if len(needs) < 2:
        if report:
            report.send()
        return refilled(pool), finite(scratch)

    def work(carry: _Carry) -> _Carry:
        pending, pool, scratch = carry
        if report:
            report.send()
        return ~pending, pool and refilled(pool), finite(scratch)

    carried = jax.lax.stop_gradient((pool if refilling else None, scratch if waits else None))
    first = (jnp.stack(needs).any(), *carried)
    _, full, cleared = xla.rare_loop(lambda carry: carry[0], work, first)
    return full or pool, _with_gradient_of(scratch, cleared) if waits else finite(scratch)


@jax.custom_jvp
def _with_gradient_of(scratch: PyTree, cleared: PyTree) -> PyTree:
    """Returns `cleared`, which came through a loop that no gradient can pass."""
    return cleared


_with_gradient_of.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def start_of(state: State, traits: Traits) -> dict[str, PyTree]:
    """The part of a freshly reset state that a new episode takes. No gradient flows into it."""
    start = {
        "physics": physics_of(state),
        "obs": state.obs,
        "info": without(state.info, traits.outliving_reset),
        "reward": state.reward,
        "metrics": state.metrics,
    }
    return jax.lax.stop_gradient(per_world(start))


def restarted(
    state: State, start: PyTree, done: jax.Array, keep: Collection[str], hook_keys: Collection[str]
) -> State:
    """Gives each env that is done its row of `start`, but for the `info` entries in `keep`.

    Those among them that a curriculum's hook has set come from the start, unless that is bad.
    """
    physics = restored(done, start["physics"], physics_of(state))
    info = {key: state.info[key] for key in start["info"]}
    fresh = filled_from((start["obs"], start["info"]), (state.obs, info))
    obs, new_info = select(done, fresh, (state.obs, info))
    spoiled = start["info"].get("start_fault", 0) != 0
    for key in sorted(set(keep) & set(info)):
        kept = jax.tree.map(_unless_nan, jax.lax.stop_gradient(info[key]), new_info[key])
        kept = select(done, kept, info[key])
        new_info[key] = select(spoiled, kept, new_info[key]) if key in hook_keys else kept
    return with_physics(state, physics).replace(obs=obs, info=state.info | new_info)


def with_own_keys(start: PyTree, state: State, traits: Traits) -> PyTree:
    """A replayed start goes on with the env's random keys, or it would replay its noise too."""
    own = without(start["info"], traits.identifying_start)
    current = per_world({key: state.info[key] for key in own})
    info = jax.tree.map(lambda old, new: new if is_random_key(old) else old, own, current)
    return start | {"info": start["info"] | info}


def as_the_env_expects(state: State, starts: PyTree, slots: jax.Array, traits: Traits) -> State:
    """Finishes the last step's resets, in the fields that had to describe the ended episode.

    Most envs overwrite their reward and metrics without reading them, and XLA then drops this.
    """
    is_new = slots >= 0
    current = (state.reward, {key: state.metrics[key] for key in starts["metrics"]})
    fresh = filled_from(rows((starts["reward"], starts["metrics"]), slots), current)
    reward, metrics = select(is_new, fresh, current)
    cleared = {
        key: select(is_new, jnp.zeros_like(state.info[key]), state.info[key])
        for key in sorted(traits.restarting_at_zero)
        if key in state.info
    }
    return with_info(state, **cleared).replace(
        reward=reward, done=jnp.zeros_like(state.done), metrics=state.metrics | metrics
    )


def _unless_nan(leaf: jax.Array, fallback: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(leaf), fallback, leaf) if is_float(leaf) else leaf


def check(is_randomized: bool, wants_unrolls: bool) -> None:
    given = callers.trainer_arguments()
    if given.get("randomization_fn") and not (given.get("wrap_env", True) or is_randomized):
        raise SurefootError(
            "Brax ignores randomization_fn for an env that is already wrapped, so nothing would be "
            "randomized. Pass it to surefoot.wrap instead."
        )
    if wants_unrolls and "env" in given and "unroll_length" not in given:
        warn(
            'This trainer does not collect in unrolls, as PPO does, so with refill="unroll" its '
            'starts are still made in the step. Pass refill="auto".'
        )


def warn(message: str) -> None:
    warnings.warn(message, SurefootWarning, stacklevel=1)


Refill = Literal["auto", "step", "unroll"]

UNROLL = InfoKey("autoreset_unroll", Lifetime.ENV)
REUSED = InfoKey("reused_starts", Lifetime.ENV)
AWAITS = InfoKey("awaits_start", Lifetime.ENV)  # It has reused its own, since the unroll began.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Unroll:
    """It is part of the state's structure, so no trace of a step is taken for the other kind.

    Attributes:
        restores: the fields of the physics that a step gives a new episode. None is all.
        starts: where they come from. Only "refilled" needs a branch.
    """

    restores: Fields | None = None
    starts: Literal["refilled", "stocked", "replayed"] = "refilled"


def branches_are_dear() -> bool:
    """At every branch, a GPU waits for the host."""
    return jax.default_backend() == "gpu"


def pop_reused_starts(state: State) -> tuple[State, int]:
    """Returns the state with its count of reused starts at zero, and that count."""
    counts = state.info[REUSED.name]
    if total := int(np.asarray(counts).sum()):
        zeros = jax.device_put(np.zeros(counts.shape, counts.dtype), counts.sharding)
        state = with_info(state, **{REUSED.name: zeros})
    return state, total


Starts = Literal["fresh", "cached"]

_OWN = "autoreset"
FIRST_KEY = InfoKey("first_start_key", Lifetime.ENV)
_RESET_STREAM = 0x2E5E7123  # Far from the small numbers that `jax.random.split` folds in.


class AutoReset(Wrapper, builtin=True):
    """Gives each done env a new start: its physics, its observation and its `info`.

    `reward`, `done`, `metrics` and the episode's totals still describe the step that ended, and
    `info["final_obs"]` holds the observation from before the reset.

    Args:
        env: a batched env. A single one is put in `Batch`.
        keep: `info` keys that survive a reset, beside any in the env's own `keep` attribute. If
            the env defines `reset_from(rng, kept)`, that makes every start after the first.
        starts: "fresh" makes a new start for every episode. "cached" replays each env's first,
            with new noise, delays and pushes.
        runaways: have Brax's PPO and SAC leave out the steps that lead up to a blow-up. That needs
            `TerminateOnFault` and `Episode` inside.
        refill: make starts and report incidents in the "step" that needs it, or before and after
            each "unroll" of Brax's. "auto" is "unroll" on a GPU. Outside an unroll, a step always
            does both itself.
    """

    def __init__(
        self,
        env: Env,
        keep: Iterable[str] = (),
        starts: Starts = "fresh",
        *,
        runaways: bool = True,
        refill: Refill = "auto",
    ) -> None:
        super().__init__(env if traits_of(env).is_batched else Batch(env))
        envs.refuse_fixed_batch(env)
        self.declare_info(InfoKey(_OWN, Lifetime.ENV), InfoKey("final_obs", Lifetime.STEP))
        self.declare_info(UNROLL, REUSED)
        require_choice("starts", starts, get_args(Starts))
        require_choice("refill", refill, get_args(Refill))
        self._refill = refill
        acting.install(runaway_filter.FILTER)
        normalizers.install(outliers.among)
        self._keep = tuple(dict.fromkeys(_names(keep) + _names(envs.kept_by(env))))
        is_guarded = FAULT in self._traits.info_keys
        self._filters = runaways and is_guarded
        if self._filters:
            self.declare_info(runaway_filter.MEMORY)
        self._mended = tuple(x for x in self._keep if x not in self._traits.outliving_reset)
        self._mends = is_guarded and bool(self._mended)
        if self._mends:
            self.declare_info(FIRST_VALUES, FAULTS_IN_A_ROW)
        inner = list(envs.layers(self.env))
        self._batch = next((x for x in inner if isinstance(x, Batch)), None)
        self._episode = next((x for x in inner if isinstance(x, Episode)), None)
        self._is_monitored = any(isinstance(x, Monitor) for x in inner)
        self._monitor = env if isinstance(env, Monitor) and envs.is_builtin(env) else None
        # What one env's step reads is all that is read, unless another wrapper sees the batch.
        batch = self._monitor.env if self._monitor else self.env
        self._single_env = batch.env if batch is self._batch and envs.is_builtin(batch) else None
        self._fixed = self._batch.fixed_keys if self._batch else ()
        self._has_curriculum = starts == "fresh" and self._traits.curriculum is not None
        if self._has_curriculum and not (self._keep and self._batch):
            raise SurefootError(
                "The env defines reset_from, which needs surefoot.Batch and the `info` keys that "
                'it continues from. Name them, as in keep=("level",).'
            )
        is_heard = any(isinstance(x, Monitor) and x.has_listener for x in inner)
        self._alarm = Alarm() if is_guarded and not is_heard else None
        self._is_cached = starts == "cached"
        # Their draws are part of a start, so that is made again, from the env's first key.
        is_disturbed = any(getattr(type(x), "draws_at_reset", False) for x in inner)
        self._redraws = self._is_cached and is_disturbed and self._batch is not None
        if self._redraws:
            self.declare_info(FIRST_KEY)
        self._supply: Cache | Queue | PerEnv = Queue()
        if self._is_cached and not self._redraws:
            self._supply = Cache()
        elif self._has_curriculum or self._fixed or self._redraws:
            self._supply = PerEnv(ahead=not self._has_curriculum)
            self.declare_info(AWAITS)

    def reset(self, rng: jax.Array) -> State:
        earlier = callers.state_being_reset()
        kept = {key: earlier.info[key] for key in self._keep} if earlier else {}
        if kept and self._batch and self._has_curriculum:
            with self._batch.carrying(kept):
                state = super().reset(rng)
            kept = without(kept, self._batch.hook_keys)
        else:
            state = super().reset(rng)
        self._refuse_envs_own(state)
        is_randomized = bool(self._batch and self._batch.is_randomized)
        check(is_randomized, self._refill == "unroll")
        for key in self._keep:
            if key not in state.info:
                raise SurefootError(
                    f"keep names {key!r}, which the env's reset does not put in `info`. "
                    + suggest(key, state.info)
                )
        size = len(state.done)
        starts = varying_like(start_of(state, self._traits), rng)
        needed = needed_by(self._single_env, state)
        starts["physics"] = only(starts["physics"], needed, and_public=True)
        if "start_fault" in state.info:
            drawn, starts = starts, stand_ins(starts)  # A cache must not replay the fault.
            is_bad = state.info["start_fault"] != 0
            state = self._restarted(state, with_evidence(starts, drawn, self._traits), is_bad)
            state = with_physics(state, without_nans(starts["physics"], physics_of(state)))
        starts = jax.tree.map(jnp.copy, starts)  # Brax donates both the state and the pool.
        # The pool begins used up, so that `reset` is traced and compiled here only once.
        keys = jax.vmap(lambda key: jax.random.fold_in(key, _RESET_STREAM))(rng)
        pool = Pool(starts, keys, used=jnp.ones(size, bool))
        own = (pool, jnp.full(size, -1, jnp.int32))
        state = with_info(state, final_obs=jax.tree.map(jnp.copy, state.obs), **{_OWN: own})
        state = with_info(state, **{REUSED.name: jnp.zeros(size, jnp.int32)})
        if isinstance(self._supply, PerEnv):
            state = with_info(state, **{AWAITS.name: jnp.zeros(size, bool)})
        if self._filters:
            actions = getattr(self, "action_size", None)  # Only SAC needs it, as a number.
            memory = runaway_filter.blank(
                state, int(actions) if isinstance(actions, Integral) else 0
            )
            state = with_info(state, **{runaway_filter.MEMORY.name: memory})
        if self._mends:
            state = with_info(state, **first_entries(state, self._mended))
            kept |= {FIRST_VALUES.name: earlier.info[FIRST_VALUES.name]} if earlier else {}
        if self._redraws:
            state = with_info(state, **{FIRST_KEY.name: jnp.copy(rng)})
        return varying_like(with_info(state, **kept), rng)

    def step(self, state: State, action: jax.Array) -> State:
        pool, last_slots = state.info[_OWN]
        unroll: Unroll = state.info.get(UNROLL.name, Unroll())
        carried_over = {key: state.info[key] for key in self._new_keys if key in state.info}
        state = without_info(state, _OWN, "final_obs", *carried_over)
        state = as_the_env_expects(state, pool.starts, last_slots, self._traits)
        if isinstance(self.env, Wrapper) and not self._shields:
            ended, report = self.env.step_unreported(state, action)
        else:
            ended, report = super().step(state, action), None
        if self._mends:
            ended, carried_over[FAULTS_IN_A_ROW.name] = mended(state, ended, carried_over)

        done = xla.computed_once(ended.done != 0)
        before = with_info(state, **carried_over)
        ended, pool = self._attended(before, ended, pool, done, report, unroll)
        supply = Cache() if unroll.starts == "replayed" else self._supply
        is_stocked = unroll.starts == "stocked"
        turn = carried_over[REUSED.name].sum(dtype=jnp.int32) if is_stocked else None
        pool, slots, is_reused = supply.take(pool, done, turn)
        starts = pool.starts | {"physics": only(pool.starts["physics"], unroll.restores)}
        if self._is_cached:
            starts = with_own_keys(starts, ended, self._traits)
        state = self._restarted(ended, starts if slots is None else rows(starts, slots), done)
        if is_stocked:
            carried_over[REUSED.name] += is_reused
            if AWAITS.name in carried_over:
                carried_over[AWAITS.name] |= is_reused
            state = without_repeated_fault(state, is_reused)
        taken = jnp.arange(len(done), dtype=jnp.int32) if slots is None else slots
        own = (pool, jnp.where(done, taken, -1))
        return with_info(state, **carried_over | {"final_obs": ended.obs, _OWN: own})

    def begin_unroll(self, state: State, steps: int, *, only_first_episodes: bool = False) -> State:
        """Prepares for at most `steps` calls of `step`, which `end_unroll` must follow.

        Until then, a restarted env's physics holds only what its next step reads. Under
        `refill="unroll"`, those steps have no branch and no call to the host.

        Args:
            state: of this env, from `reset`, `step` or `end_unroll`.
            steps: the length of the unroll.
            only_first_episodes: nothing counts after an env's first end, so no starts are made.
        """
        require_count("steps", steps, minimum=0)
        if UNROLL.name in state.info:
            raise SurefootError("This state is already in an unroll. Call end_unroll first.")
        unroll = Unroll(needed_by(self._single_env, state))
        is_deferred = self._refill == "unroll" or (
            self._refill == "auto"
            and branches_are_dear()
            and (only_first_episodes or not self._outlasts_the_pool(steps))
        )
        if only_first_episodes:
            unroll = dataclasses.replace(unroll, starts="replayed")
        elif is_deferred and not (isinstance(self._supply, Cache) or self._has_curriculum):
            unroll = dataclasses.replace(unroll, starts="stocked")
            state = self._stocked(self._supply, state, steps)
        if is_deferred and self._monitor:
            keys = state.info[_OWN][0].starts["info"]
            # A listener that did not ask for unrolls hears of each step, as it does on a CPU.
            state = self._monitor.hold_reports(state, steps, keys, self._refill == "auto")
        if self._refill == "unroll" and self._is_monitored and HELD.name not in state.info:
            warn(
                'Despite refill="unroll", incidents are reported from the step. To wait, they need '
                "Monitor directly inside AutoReset, for records an integer action_size, and for "
                "on_incident at most 2**24 steps times envs."
            )
        return with_info(state, **{UNROLL.name: unroll})

    def end_unroll(self, state: State, *, recompute: bool = False) -> State:
        """Completes the physics of the envs that the last step restarted, and reports incidents.

        Args:
            state: from the unroll's last step.
            recompute: in C, derive the fields of `Data` that the env does not read from the final
                state. No step then has to fetch them, and they do not lag a substep behind.
        """
        if UNROLL.name not in state.info:
            raise SurefootError("end_unroll needs a state that went through begin_unroll.")
        if (restores := state.info[UNROLL.name].restores) is not None:
            pool, last_slots = state.info[_OWN]
            starts, is_new = pool.starts["physics"], last_slots >= 0
            rest = rows(all_but(starts, restores), last_slots)
            physics = restored(is_new, rest, physics_of(state))
            state = with_physics(state, without_nans(starts, physics))
            if recompute and self._batch and isinstance(c := envs.c_physics_of(self), CPhysics):
                state = self._batch.map_physics(lambda m, d: c.recomputed(m, d, restores), state)
        is_refilled = state.info[UNROLL.name].starts == "refilled"
        if self._alarm and (isinstance(self._supply, Cache) or not is_refilled):
            fault = state.info[FAULT.name]
            has_rung = self._alarm.carried_by(jnp.zeros_like(fault, bool), fault, 0 * fault)
            state = with_info(state, **{FAULT.name: fault | has_rung})
        state = without_info(state, UNROLL.name)
        return self._monitor.send_reports(state) if self._monitor else state

    def unrolls_through(self, outer: Sequence[Env], state: State) -> bool:
        """Whether Brax's unroll may use `begin_unroll`, with these layers around this one."""
        if _OWN not in state.info or UNROLL.name in state.info or state.done.ndim != 1:
            return False
        # It may read the physics after a reset, or step more than once.
        unknown = [type(x).__name__ for x in outer if not envs.only_keeps_books(x)]
        unknown += [] if envs.is_builtin(self) else [type(self).__name__]
        if unknown and self._refill == "unroll":
            warn(
                f'{unknown[0]} is outside surefoot.wrap, so with refill="unroll" starts are still '
                'made in the step. Put that wrapper inside, or pass refill="auto".'
            )
        return not unknown

    def running_counts(self, state: State) -> tuple[str, ...]:
        """The `info` entries that count what happens in this unroll, for Brax to log."""
        return (REUSED.name,) if state.info[UNROLL.name].starts == "stocked" else ()

    def _outlasts_the_pool(self, steps: int) -> bool:
        """Whether time limits alone would end more episodes than there are starts."""
        if self._episode is None or isinstance(self._supply, Cache):
            return False
        return steps > self._episode.actions_per_episode

    def _stocked(self, supply: Queue | PerEnv, state: State, steps: int) -> State:
        pool, last_slots = state.info[_OWN]
        state = as_the_env_expects(state, pool.starts, last_slots, self._traits)  # Before they go.
        will_end = nobody = jnp.zeros_like(pool.used)
        if self._episode:
            will_end = self._episode.times_out_within(state, steps)
        if AWAITS.name in state.info:  # Or a start that ends at once would be replayed for long.
            will_end |= state.info[AWAITS.name]
            state = with_info(state, **{AWAITS.name: varying_like(nobody, will_end)})
        pool = supply.stocked(pool, will_end, self._drawing(state, pool), self._mended_pool)
        return with_info(state, **{_OWN: (pool, jnp.full_like(last_slots, -1))})

    def _attended(
        self,
        before: State,
        ended: State,
        pool: Pool,
        done: jax.Array,
        report: HostCall | None,
        unroll: Unroll,
    ) -> tuple[State, Pool]:
        supply, physics, refilling = self._supply, physics_of(ended), None
        if unroll.starts == "refilled" and not isinstance(supply, Cache):
            draw = self._drawing(with_info(before, **ended.info), pool)

            def refill(pool: Pool) -> Pool:
                pool = self._mended_pool(supply.refill(pool, done, draw))
                if self._alarm is None:
                    return pool
                # When all envs end, the pool is short. So the alarm needs no branch in the step.
                faults = (ended.info[FAULT.name], before.info[FAULT.name])
                return pool._replace(used=self._alarm.carried_by(pool.used, *faults))

            refilling = Refilling(lambda pool: supply.is_short(pool, done), refill)
        # In an unroll, nobody sees the scratch until `end_unroll` has cleared it.
        scratch = None if unroll.restores else scratch_of(pool.starts["physics"], physics)
        fault = ended.info[FAULT.name] if FAULT in self._traits.info_keys else None
        pool, scratch = attend(pool, refilling, report, scratch, fault)
        if scratch is not None:
            ended = with_physics(ended, filled_from(scratch, physics))
        return ended, pool

    def _drawing(self, state: State, pool: Pool) -> Draw:
        keys = self._fixed + (self._keep if self._has_curriculum else ())
        # Outside the refill's loop, through which no gradient can pass.
        carried = jax.lax.stop_gradient({key: state.info[key] for key in keys})

        def draw(rng: jax.Array, index: jax.Array | None) -> PyTree:
            env = self.env
            if self._batch and (index is not None or self._single_env is not None):
                view = self._batch.continuing_from({} if index is None else rows(carried, index))
                if self._redraws and index is not None:
                    view, rng = view.disturbed_by(rng), rows(state.info[FIRST_KEY.name], index)
                env = envs.with_layer(env, self._batch, view)
            new = regularized(env.reset(rng)) if self._shields else env.reset(rng)
            start = start_of(new, self._traits)
            start["physics"] = restricted(start["physics"], pool.starts["physics"])
            return varying_like(start, rng)

        return draw

    def _mended_pool(self, pool: Pool) -> Pool:
        if "start_fault" not in pool.starts["info"]:
            return pool
        return pool._replace(
            starts=with_evidence(stand_ins(pool.starts), pool.starts, self._traits)
        )

    def _restarted(self, state: State, start: PyTree, done: jax.Array) -> State:
        hook_keys = self._batch.hook_keys if self._batch and self._has_curriculum else ()
        return restarted(state, start, done, self._keep, hook_keys)


def _names(keep: Iterable[str]) -> tuple[str, ...]:
    return (keep,) if isinstance(keep, str) else tuple(keep)
