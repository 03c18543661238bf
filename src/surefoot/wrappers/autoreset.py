"""Restarts the envs that are done.

Inside an unroll, the fields that the physics derives wait for the next step. That mostly overwrites
them unread, and XLA then drops the copy.
"""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx

from surefoot.core.env import (
    Env,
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
)
from surefoot.core.trees import PyTree, map_named
from surefoot.faults import glitches, penalties
from surefoot.faults import runaways as runaway_filter
from surefoot.faults.events import Alarm
from surefoot.physics.worlds import filled_from, per_world, restricted, rows, select
from surefoot.upstream import acting, envs, mjx_fields, normalizers, trainers, xla
from surefoot.upstream.contract import regularized
from surefoot.wrappers import kept_info
from surefoot.wrappers.base import Wrapper
from surefoot.wrappers.batch import Batch
from surefoot.wrappers.episode import Episode
from surefoot.wrappers.kept_info import FAULTS_IN_A_ROW, FIRST_VALUES
from surefoot.wrappers.monitor import EVENTS, Monitor
from surefoot.wrappers.pool import MakeStarts, Pool, refill, take, with_evidence, with_substitutes
from surefoot.wrappers.terminate import FAULT

Starts = Literal["fresh", "cached"]
Refill = Literal["auto", "step", "unroll"]

POOL = InfoKey("autoreset", Lifetime.ENV)  # With the slot that each env has just taken, or -1.
UNROLL = InfoKey("autoreset_unroll", Lifetime.ENV)
REUSED = InfoKey("reused_starts", Lifetime.ENV)
FIRST_KEY = InfoKey("first_start_key", Lifetime.ENV)

_RESET_STREAM = 0x2E5E7123  # Far from the small numbers that `jax.random.split` folds in.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Unroll:
    """In the state from `begin_unroll` to `end_unroll`, so each kind of step has its own trace."""

    alarm: jax.Array  # The faults of the steps in which every env had one.
    starts: Literal["prefilled", "in_step", "replayed"] = dataclasses.field(
        metadata={"static": True}
    )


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
        runaways: have Brax's PPO and SAC mask the steps that precede a blow-up. That needs
            `TerminateOnFault` and `Episode` inside.
        refill: make starts and report incidents around each "unroll", or in the "step" that needs
            it. "auto" is "unroll", unless that is longer than an episode. Outside an unroll, a step
            always does both itself.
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
        super().__init__(env if envs.traits_of(env).is_batched else Batch(env))
        envs.refuse_fixed_batch(env)
        require_choice("starts", starts, get_args(Starts))
        require_choice("refill", refill, get_args(Refill))
        acting.install(runaway_filter.FILTER)
        normalizers.install(glitches.among)
        trainers.install()

        inner = list(envs.layers(self.env))
        self._batch = next((x for x in inner if isinstance(x, Batch)), None)
        self._episode = next((x for x in inner if isinstance(x, Episode)), None)
        self._monitors = [x for x in inner if isinstance(x, Monitor)]
        self._refill, self._is_cached = refill, starts == "cached"
        self._keep = tuple(dict.fromkeys(_names(keep) + _names(envs.kept_by(env))))
        self._has_curriculum = starts == "fresh" and self._traits.curriculum is not None
        if self._has_curriculum and not (self._keep and self._batch):
            raise SurefootError(
                "The env defines reset_from, which needs surefoot.Batch and the `info` keys that "
                'it continues from. Name them, as in keep=("level",).'
            )
        # The `info` entries from which an env's next start is made.
        self._carried = (self._batch.fixed_keys if self._batch else ()) + (
            self._keep if self._has_curriculum else ()
        )
        self._is_shared = not (self._is_cached or self._carried)
        # Noise and delays are drawn with a start, so a cached one is made again from its key.
        is_noisy = any(getattr(type(x), "draws_at_reset", False) for x in inner)
        self._redraws = self._is_cached and is_noisy and self._batch is not None
        self._makes_starts = self._redraws or not self._is_cached

        self._is_guarded = FAULT in self._traits.info_keys
        self._filters = runaways and self._is_guarded
        episodes_own = [x for x in self._keep if x not in self._traits.outliving_reset]
        self._rolled_back = tuple(episodes_own) if self._is_guarded else ()
        is_heard = any(x.has_listener for x in self._monitors)
        self._alarm = Alarm() if self._is_guarded and not is_heard else None

        self.declare_info(POOL, UNROLL, REUSED, InfoKey("final_obs", Lifetime.STEP))
        if self._is_guarded:
            self.declare_info(penalties.WORST_COST)
        if self._filters:
            self.declare_info(runaway_filter.MEMORY)
        if self._rolled_back:
            self.declare_info(FIRST_VALUES, FAULTS_IN_A_ROW)
        if self._redraws:
            self.declare_info(FIRST_KEY)

    def reset(self, rng: jax.Array) -> State:
        earlier = trainers.state_being_reset()  # Under PPO's `num_resets_per_eval`.
        kept = {key: earlier.info[key] for key in self._keep} if earlier else {}
        if kept and self._batch and self._has_curriculum:
            with self._batch.carrying(kept):
                state = super().reset(rng)
            kept = without(kept, self._batch.hook_keys)
        else:
            state = super().reset(rng)
        self._refuse_envs_own(state)
        for key in (x for x in self._keep if x not in state.info):
            raise SurefootError(
                f"keep names {key!r}, which the env's reset does not put in `info`. "
                + suggest(key, state.info)
            )

        size = len(state.done)
        drawn = self._start_of(state, rng)
        starts = with_substitutes(drawn)  # A cache must not replay the fault.
        if self._is_guarded:
            first = with_evidence(starts, drawn, self._traits.identifying_start)
            state = self._restart(state, first, state.info["start_fault"] != 0, _any_field)
        starts = jax.tree.map(jnp.copy, starts)  # Brax donates both the state and the pool.
        keys = jax.vmap(lambda key: jax.random.fold_in(key, _RESET_STREAM))(rng)
        own = {
            # The pool begins used up, so that this program has the env's `reset` only once.
            POOL.name: (Pool(starts, keys, jnp.ones(size, bool)), jnp.full(size, -1, jnp.int32)),
            REUSED.name: jnp.zeros(size, jnp.int32),
            "final_obs": jax.tree.map(jnp.copy, state.obs),
        }
        if self._is_guarded:
            own[penalties.WORST_COST.name] = penalties.init(state)
        if self._filters:
            actions = getattr(self, "action_size", None)  # Only SAC needs it, as a number.
            actions = int(actions) if isinstance(actions, Integral) else 0
            own[runaway_filter.MEMORY.name] = runaway_filter.init(state, actions)
        if self._rolled_back:
            own |= kept_info.init(state, self._rolled_back)
            kept |= {FIRST_VALUES.name: earlier.info[FIRST_VALUES.name]} if earlier else {}
        if self._redraws:
            own[FIRST_KEY.name] = jnp.copy(rng)
        state = xla.varying_like(with_info(state, **own | kept), rng)
        trainers.note_reset(state)
        return state

    def step(self, state: State, action: jax.Array) -> State:
        if self._refill == "unroll" and trainers.trainer_at_work() not in (None, "ppo"):
            _warn(
                'This trainer does not collect in unrolls, as PPO does, so with refill="unroll" '
                'its starts are still made in the step. Pass refill="auto".'
            )
        state = self._finish_resets(state)
        own = {key: state.info[key] for key in self._new_keys if key in state.info}
        before = without_info(state, "final_obs", *own)
        ended = super().step(before, action)
        if self._rolled_back:
            ended, own[FAULTS_IN_A_ROW.name] = kept_info.roll_back(before, ended, own)
        done = xla.computed_once(ended.done != 0)

        pool, unroll = state.info[POOL.name][0], own.get(UNROLL.name)
        mode = unroll.starts if unroll else "in_step"
        if self._makes_starts and mode == "in_step":
            pool = self._refill_in_step(pool, done, state, ended)
        slots, is_reused = None, None
        if self._makes_starts and mode != "replayed":
            turn = own[REUSED.name].sum(dtype=jnp.int32) if mode == "prefilled" else None
            pool, slots, is_reused = take(pool, done, shared=self._is_shared, turn=turn)
        starts = pool.starts if slots is None else rows(pool.starts, slots)
        if self._is_cached:
            starts = self._with_running_keys(starts, ended)
        new = self._restart(ended, starts, done, self._fields_at_once(state))

        if is_reused is not None and mode == "prefilled":
            own[REUSED.name] += is_reused
            if self._is_guarded:  # A bad start is one fault, however often it is given.
                new = with_info(new, start_fault=jnp.where(is_reused, 0, new.info["start_fault"]))
        if self._alarm and unroll:
            faults = Alarm.cause(ended.info[FAULT.name], before.info[FAULT.name])
            own[UNROLL.name] = dataclasses.replace(unroll, alarm=unroll.alarm | faults)
        taken = jnp.arange(len(done), dtype=jnp.int32) if slots is None else slots
        own |= {POOL.name: (pool, jnp.where(done, taken, -1)), "final_obs": ended.obs}
        return with_info(new, **own)

    def begin_unroll(self, state: State, steps: int, *, only_first_episodes: bool = False) -> State:
        """Prepares for at most `steps` calls of `step`, with no branch and no call to the host.

        `end_unroll` must follow. Until then, the physics of an env that has just restarted holds
        its new state and sensors, and the ended episode's poses, contacts and forces.

        Args:
            state: of this env, from `reset`, `step` or `end_unroll`.
            steps: the length of the unroll.
            only_first_episodes: nothing counts after an env's first end, so no starts are made.
        """
        require_count("steps", steps, minimum=0)
        if UNROLL.name in state.info:
            raise SurefootError("This state is already in an unroll. Call end_unroll first.")
        state = self._finish_resets(state)  # Before their slots are refilled.
        pool, slots = state.info[POOL.name]
        state = with_info(state, **{POOL.name: (pool, jnp.full_like(slots, -1))})
        # Time limits alone would end more episodes than there are starts.
        is_long = self._episode is not None and steps > self._episode.actions_per_episode
        outlasts_pool = is_long and self._makes_starts and not only_first_episodes
        is_deferred = self._refill == "unroll" or (self._refill == "auto" and not outlasts_pool)

        unroll = _Unroll(
            xla.varying_like(jnp.zeros_like(state.done, jnp.int32), state.done), "in_step"
        )
        if only_first_episodes:
            unroll = dataclasses.replace(unroll, starts="replayed")
        elif is_deferred and self._makes_starts and not self._has_curriculum:
            unroll = dataclasses.replace(unroll, starts="prefilled")
            state = self._prefill(state, steps)
        if is_deferred and isinstance(self.env, Monitor) and envs.is_builtin(self.env):
            state = self.env.begin_buffering(state, steps, pool.starts["info"])
        if self._refill == "unroll" and self._monitors and EVENTS.name not in state.info:
            _warn(
                'Despite refill="unroll", incidents are reported from the step. To wait, they need '
                "Monitor directly inside AutoReset, for records an integer action_size, and for "
                "on_incident at most 2**24 steps times envs."
            )
        return with_info(state, **{UNROLL.name: unroll})

    def end_unroll(self, state: State) -> State:
        """Completes the physics of the envs that the last step restarted, and reports incidents."""
        if UNROLL.name not in state.info:
            raise SurefootError("end_unroll needs a state that went through begin_unroll.")
        state = self.with_whole_physics(state)
        if self._alarm:
            fault = self._alarm.ring(state.info[UNROLL.name].alarm, state.info[FAULT.name])
            state = with_info(state, **{FAULT.name: fault})
        state = without_info(state, UNROLL.name)
        return self.env.send_events(state) if isinstance(self.env, Monitor) else state

    def with_whole_physics(self, state: State) -> State:
        """Inside an unroll, completes the physics of the envs that the last step restarted."""
        (pool, slots), at_once = state.info[POOL.name], self._fields_at_once(state)
        waiting = _only(pool.starts["physics"], lambda name: not at_once(name))
        starts = rows(waiting, slots) if self._is_shared else waiting
        return with_physics(state, _restored(physics_of(state), starts, slots >= 0))

    def unrolls_through(self, outer: Sequence[Env], state: State) -> bool:
        """Whether Brax's unroll may use `begin_unroll`, with these layers around this one."""
        if POOL.name not in state.info or UNROLL.name in state.info or state.done.ndim != 1:
            return False
        # It may read the physics after a reset, or step more than once.
        unknown = [type(x).__name__ for x in outer if not envs.only_keeps_books(x)]
        unknown += [] if envs.is_builtin(self) else [type(self).__name__]
        if unknown and self._refill == "unroll":
            _warn(
                f'{unknown[0]} is outside surefoot.wrap, so with refill="unroll" starts are still '
                'made in the step. Put that wrapper inside, or pass refill="auto".'
            )
        return not unknown

    def running_counts(self, state: State) -> tuple[str, ...]:
        """The `info` entries that count what happens in this unroll, for Brax to log."""
        return (REUSED.name,) if state.info[UNROLL.name].starts == "prefilled" else ()

    def _prefill(self, state: State, steps: int) -> State:
        pool, slots = state.info[POOL.name]
        times_out = jnp.zeros_like(pool.used)
        if self._episode:
            times_out = self._episode.times_out_within(state, steps)
        make = self._maker(state)
        pool = refill(pool, times_out, make, shared=self._is_shared, prefill=True)
        return with_info(state, **{POOL.name: (pool, slots)})

    def _refill_in_step(self, pool: Pool, done: jax.Array, before: State, ended: State) -> Pool:
        def with_alarm(pool: Pool) -> Pool:  # When all envs end, the pool is short.
            if self._alarm is None:
                return pool
            faults = Alarm.cause(ended.info[FAULT.name], before.info[FAULT.name])
            return pool._replace(used=self._alarm.ring(faults, pool.used))

        make = self._maker(with_info(before, **ended.info))
        options = {"shared": self._is_shared, "only_needed": self._has_curriculum}
        return refill(pool, done, make, **options, on_refill=with_alarm)

    def _maker(self, state: State) -> MakeStarts:
        # Outside the refill's loop, through which no gradient can pass.
        carried = jax.lax.stop_gradient({key: state.info[key] for key in self._carried})

        def make(rng: jax.Array, slots: jax.Array, spares: PyTree) -> PyTree:
            env = self.env
            if self._batch:
                view = self._batch.continuing_from(rows(carried, slots))
                if self._redraws:
                    view, rng = view.disturbed_by(rng), rows(state.info[FIRST_KEY.name], slots)
                env = envs.with_layer(env, self._batch, view)
            new = regularized(env.reset(rng)) if self._shields else env.reset(rng)
            drawn = self._start_of(new, rng)
            starts = with_substitutes(drawn, spares)
            return with_evidence(starts, drawn, self._traits.identifying_start)

        return make

    def _start_of(self, state: State, rng: jax.Array) -> dict[str, PyTree]:
        """The part of a freshly reset state that a new episode takes. No gradient flows into it."""
        start = {
            "physics": physics_of(state),
            "obs": state.obs,
            "info": without(state.info, self._traits.outliving_reset),
            "reward": state.reward,
            "metrics": state.metrics,
        }
        return xla.varying_like(jax.lax.stop_gradient(per_world(start)), rng)

    def _with_running_keys(self, starts: PyTree, state: State) -> PyTree:
        """A cached start goes on with the env's random keys, or it would replay its noise too."""
        cached = without(starts["info"], self._traits.identifying_start)
        current = per_world({key: state.info[key] for key in cached})
        info = jax.tree.map(lambda x, y: y if kept_info.is_random_key(x) else x, cached, current)
        return starts | {"info": starts["info"] | info}

    def _fields_at_once(self, state: State) -> Callable[[str], bool]:
        """Which fields of the physics a step gives a new episode before it returns."""
        can_wait = UNROLL.name in state.info and isinstance(physics_of(state), mjx.Data)
        return mjx_fields.is_state_or_sensor if can_wait else _any_field

    def _restart(
        self, state: State, starts: PyTree, done: jax.Array, fields: Callable[[str], bool]
    ) -> State:
        """The first part of a reset. Kept entries stay, unless a curriculum's hook has set them."""
        info = {key: state.info[key] for key in starts["info"]}
        fresh = filled_from((starts["obs"], starts["info"]), (state.obs, info))
        obs, new_info = select(done, fresh, (state.obs, info))
        is_bad = starts["info"].get("start_fault", 0) != 0
        hook_keys = self._batch.hook_keys if self._batch and self._has_curriculum else ()
        for key in sorted(set(self._keep) & set(info)):
            kept = select(done, kept_info.unless_nan(info[key], new_info[key]), info[key])
            new_info[key] = select(is_bad, kept, new_info[key]) if key in hook_keys else kept
        physics = _restored(physics_of(state), _only(starts["physics"], fields), done)
        return with_physics(state, physics).replace(obs=obs, info=state.info | new_info)

    def _finish_resets(self, state: State) -> State:
        """The second part: what had to describe the ended episode, and the rest of the physics."""
        pool, slots = state.info[POOL.name]
        is_new = slots >= 0
        current = (state.reward, {key: state.metrics[key] for key in pool.starts["metrics"]})
        fresh = rows((pool.starts["reward"], pool.starts["metrics"]), slots)
        reward, metrics = select(is_new, filled_from(fresh, current), current)
        cleared = {
            key: select(is_new, jnp.zeros_like(state.info[key]), state.info[key])
            for key in sorted(self._traits.restarting_at_zero)
            if key in state.info
        }
        return with_info(self.with_whole_physics(state), **cleared).replace(
            reward=reward, done=jnp.zeros_like(state.done), metrics=state.metrics | metrics
        )


def pop_reused_starts(state: State) -> tuple[State, int]:
    """Returns the state with its count of reused starts at zero, and that count."""
    counts = state.info[REUSED.name]
    if total := int(np.asarray(counts).sum()):
        zeros = jax.device_put(np.zeros(counts.shape, counts.dtype), counts.sharding)
        state = with_info(state, **{REUSED.name: zeros})
    return state, total


def _restored(physics: PyTree, starts: PyTree, done: jax.Array) -> PyTree:
    """Gives the worlds that are done the fields that `starts` has."""
    return filled_from(select(done, starts, restricted(per_world(physics), starts)), physics)


def _only(physics: PyTree, fields: Callable[[str], bool]) -> PyTree:
    return map_named(lambda name, leaf: leaf if fields(name) else None, physics)


def _any_field(_name: str) -> bool:
    return True


def _names(keep: Iterable[str]) -> tuple[str, ...]:
    return (keep,) if isinstance(keep, str) else tuple(keep)


def _warn(message: str) -> None:
    warnings.warn(message, SurefootWarning, stacklevel=1)
