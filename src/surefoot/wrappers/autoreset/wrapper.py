"""Restarts the envs that are done."""

import dataclasses
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Literal, get_args

import jax
import jax.numpy as jnp

from surefoot.core.env import Env, State
from surefoot.core.errors import SurefootError, require_choice, require_count, suggest
from surefoot.core.info import InfoKey, Lifetime
from surefoot.core.state import physics_of, with_info, with_physics, without, without_info
from surefoot.core.trees import PyTree
from surefoot.faults import outliers
from surefoot.faults import runaways as runaway_filter
from surefoot.physics.c_backend import CPhysics
from surefoot.physics.worlds import filled_from, restricted, rows
from surefoot.upstream import acting, callers, envs, normalizers, xla
from surefoot.upstream.contract import regularized
from surefoot.upstream.sharding import varying_like
from surefoot.upstream.traits import traits_of
from surefoot.wrappers.autoreset import rare_work, stored, trainer_settings, unrolls
from surefoot.wrappers.autoreset.alarm import Alarm
from surefoot.wrappers.autoreset.bad_starts import stand_ins, with_evidence, without_repeated_fault
from surefoot.wrappers.autoreset.kept import FAULTS_IN_A_ROW, FIRST_VALUES, first_entries, mended
from surefoot.wrappers.autoreset.restarts import (
    as_the_env_expects,
    restarted,
    start_of,
    with_own_keys,
)
from surefoot.wrappers.autoreset.starts import Cache, Draw, PerEnv, Pool, Queue
from surefoot.wrappers.autoreset.unrolls import AWAITS, REUSED, UNROLL, Refill, Unroll
from surefoot.wrappers.base import HostCall, Wrapper
from surefoot.wrappers.batch import Batch
from surefoot.wrappers.episode import Episode
from surefoot.wrappers.monitor import HELD, Monitor
from surefoot.wrappers.terminate import FAULT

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
        trainer_settings.check(is_randomized, self._refill == "unroll")
        for key in self._keep:
            if key not in state.info:
                raise SurefootError(
                    f"keep names {key!r}, which the env's reset does not put in `info`. "
                    + suggest(key, state.info)
                )
        size = len(state.done)
        starts = varying_like(start_of(state, self._traits), rng)
        needed = stored.needed_by(self._single_env, state)
        starts["physics"] = stored.only(starts["physics"], needed, and_public=True)
        if "start_fault" in state.info:
            drawn, starts = starts, stand_ins(starts)  # A cache must not replay the fault.
            is_bad = state.info["start_fault"] != 0
            state = self._restarted(state, with_evidence(starts, drawn, self._traits), is_bad)
            state = with_physics(state, stored.without_nans(starts["physics"], physics_of(state)))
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
        starts = pool.starts | {"physics": stored.only(pool.starts["physics"], unroll.restores)}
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
        unroll = Unroll(stored.needed_by(self._single_env, state))
        is_deferred = self._refill == "unroll" or (
            self._refill == "auto"
            and unrolls.branches_are_dear()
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
            trainer_settings.warn(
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
            rest = rows(stored.all_but(starts, restores), last_slots)
            physics = stored.restored(is_new, rest, physics_of(state))
            state = with_physics(state, stored.without_nans(starts, physics))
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
            trainer_settings.warn(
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

            refilling = rare_work.Refilling(lambda pool: supply.is_short(pool, done), refill)
        # In an unroll, nobody sees the scratch until `end_unroll` has cleared it.
        scratch = None if unroll.restores else stored.scratch(pool.starts["physics"], physics)
        fault = ended.info[FAULT.name] if FAULT in self._traits.info_keys else None
        pool, scratch = rare_work.attend(pool, refilling, report, scratch, fault)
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
