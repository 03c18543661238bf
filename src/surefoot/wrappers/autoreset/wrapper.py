"""Restarts the envs that are done."""

import functools
import warnings
from collections.abc import Iterable
from numbers import Integral
from typing import Literal, get_args

import jax
import jax.numpy as jnp

from surefoot.core.env import Env, Info, State
from surefoot.core.errors import SurefootError, SurefootWarning, require_choice, suggest
from surefoot.core.info import InfoKey, Lifetime
from surefoot.core.state import physics_of, with_info, with_physics, without, without_info
from surefoot.core.trees import PyTree, is_float
from surefoot.faults import runaways as runaway_filter
from surefoot.physics.worlds import filled_from, per_world, rows, select
from surefoot.upstream import callers, envs, xla
from surefoot.upstream.contract import regularized
from surefoot.upstream.sharding import varying_like
from surefoot.upstream.traits import traits_of
from surefoot.wrappers.autoreset.kept import FAULTS_IN_A_ROW, FIRST_VALUES, first_entries, mended
from surefoot.wrappers.autoreset.starts import Cache, Draw, PerEnv, Pool, Queue, Slots
from surefoot.wrappers.base import HostCall, Wrapper
from surefoot.wrappers.batch import Batch
from surefoot.wrappers.terminate import FAULT

Starts = Literal["fresh", "cached"]

_OWN = "autoreset"
_RESET_STREAM = 0x2E5E7123  # Far from the small numbers that `jax.random.split` folds in.


class AutoReset(Wrapper, builtin=True):
    """Gives each done env a new start: its physics, its observation and its `info`.

    `reward`, `done`, `metrics` and the episode's totals still describe the step that ended, and
    `info["final_obs"]` holds the observation from before the reset.

    Args:
        env: a batched env. A single one is put in `Batch`.
        keep: `info` keys that survive a reset, beside any in the env's own `keep` attribute. If
            the env defines `reset_from(rng, kept)`, that makes every start after the first.
        starts: "fresh" makes a new start for every episode. "cached" replays each env's first.
        runaways: have Brax's PPO and SAC leave out the steps that lead up to a blow-up. That needs
            `TerminateOnFault` and `Episode` inside.
    """

    def __init__(
        self, env: Env, keep: Iterable[str] = (), starts: Starts = "fresh", *, runaways: bool = True
    ) -> None:
        super().__init__(env if traits_of(env).is_batched else Batch(env))
        envs.refuse_fixed_batch(env)
        self.declare_info(InfoKey(_OWN, Lifetime.ENV), InfoKey("final_obs", Lifetime.STEP))
        require_choice("starts", starts, get_args(Starts))
        self._keep = tuple(dict.fromkeys(_names(keep) + _names(envs.kept_by(env))))
        is_guarded = FAULT in self._traits.info_keys
        self._filters = runaways and is_guarded
        if self._filters:
            self.declare_info(runaway_filter.MEMORY)
            runaway_filter.filter_braxs_collection()
        self._mended = tuple(x for x in self._keep if x not in self._traits.outliving_reset)
        self._mends = is_guarded and bool(self._mended)
        if self._mends:
            self.declare_info(FIRST_VALUES, FAULTS_IN_A_ROW)
        self._batch = next((x for x in envs.layers(self.env) if isinstance(x, Batch)), None)
        self._fixed = self._batch.fixed_keys if self._batch else ()
        self._has_curriculum = starts == "fresh" and self._traits.curriculum is not None
        if self._has_curriculum and not (self._keep and self._batch):
            raise SurefootError(
                "The env defines reset_from, which needs surefoot.Batch and the `info` keys that "
                'it continues from. Name them, as in keep=("level",).'
            )
        self._supply: Cache | Queue | PerEnv = Queue()
        if starts == "cached":
            self._supply = Cache()
        elif self._has_curriculum or self._fixed:
            self._supply = PerEnv(ahead=not self._has_curriculum)

    def reset(self, rng: jax.Array) -> State:
        state = super().reset(rng)
        self._refuse_envs_own(state)
        self._warn_of_trainer_settings()
        for key in self._keep:
            if key not in state.info:
                raise SurefootError(
                    f"keep names {key!r}, which the env's reset does not put in `info`. "
                    + suggest(key, state.info)
                )
        size = len(state.done)
        starts = varying_like(self._start_of(state), rng)
        if "start_fault" in state.info:
            drawn, starts = starts, _stand_ins(starts)  # A cache must not replay the fault.
            is_bad = state.info["start_fault"] != 0
            state = self._restarted(state, self._with_evidence(starts, drawn), is_bad, None)
        starts = jax.tree.map(jnp.copy, starts)  # Brax donates both the state and the pool.
        # The pool begins used up, so that `reset` is traced and compiled here only once.
        keys = jax.vmap(lambda key: jax.random.fold_in(key, _RESET_STREAM))(rng)
        pool = Pool(starts, keys, used=jnp.ones(size, bool))
        own = (pool, jnp.full(size, -1, jnp.int32))
        state = with_info(state, final_obs=jax.tree.map(jnp.copy, state.obs), **{_OWN: own})
        if self._filters:
            actions = getattr(self, "action_size", None)  # Only SAC needs it, as a number.
            memory = runaway_filter.blank(
                state, int(actions) if isinstance(actions, Integral) else 0
            )
            state = with_info(state, **{runaway_filter.MEMORY.name: memory})
        if self._mends:
            state = with_info(state, **first_entries(state, self._mended))
        return varying_like(state, rng)

    def step(self, state: State, action: jax.Array) -> State:
        pool, last_slots = state.info[_OWN]
        carried_over = {key: state.info[key] for key in self._new_keys if key in state.info}
        state = without_info(state, _OWN, "final_obs", *carried_over)
        state = self._as_the_env_expects(state, pool.starts, last_slots)
        if isinstance(self.env, Wrapper) and not self._shields:
            ended, report = self.env.step_unreported(state, action)
        else:
            ended, report = super().step(state, action), None
        if self._mends:
            ended, carried_over[FAULTS_IN_A_ROW.name] = mended(state, ended, carried_over)

        done = xla.computed_once(ended.done != 0)
        carried = self._fixed + (self._keep if self._has_curriculum else ())
        # Outside the refill's loop, through which no gradient can pass.
        draw = functools.partial(
            self._draw, jax.lax.stop_gradient({k: ended.info[k] for k in carried})
        )
        pool, slots = self._supply.take(self._refilled(pool, done, draw, report), done)
        state = self._restarted(ended, pool.starts, done, slots)
        taken = jnp.arange(len(done), dtype=jnp.int32) if slots is None else slots
        own = (pool, jnp.where(done, taken, -1))
        return with_info(state, **carried_over | {"final_obs": ended.obs, _OWN: own})

    def _warn_of_trainer_settings(self) -> None:
        """Some arguments of Brax's `train` undo, or never reach, what the env was wrapped for."""
        given = callers.trainer_arguments()
        if self._keep and given.get("num_resets_per_eval"):
            _warn(
                f"num_resets_per_eval={given['num_resets_per_eval']} starts every env anew, and "
                f"with it the kept {', '.join(map(repr, self._keep))}. Pass num_resets_per_eval=0: "
                "every episode already starts fresh."
            )
        is_randomized = self._batch and self._batch.is_randomized
        if given.get("randomization_fn") and not (given.get("wrap_env", True) or is_randomized):
            _warn(
                "Brax ignores randomization_fn for an env that is already wrapped, so nothing is "
                "randomized. Pass it to surefoot.staggered or surefoot.wrap instead."
            )

    def _refilled(self, pool: Pool, done: jax.Array, draw: Draw, report: HostCall | None) -> Pool:
        """Refills the pool if it is short, and sends the report if it is due.

        A GPU stalls at every branch, so both hide behind one. The branches are loops, because
        `lax.cond` becomes "always" under an outer `vmap`.
        """
        supply = self._supply
        if isinstance(supply, Cache):
            if report:
                report.send()
            return pool

        def refill(pool: Pool) -> Pool:
            pool = supply.refill(pool, done, draw)
            if "start_fault" not in pool.starts["info"]:
                return pool
            return pool._replace(starts=self._with_evidence(_stand_ins(pool.starts), pool.starts))

        def refilled(pool: Pool) -> Pool:
            return xla.rare_loop(lambda pool: supply.is_short(pool, done), refill, pool)

        if report is None:
            return refilled(pool)

        def attend(carry: tuple[jax.Array, Pool]) -> tuple[jax.Array, Pool]:
            report.send()
            return ~carry[0], refilled(carry[1])

        pending = report.due | supply.is_short(pool, done)
        return xla.rare_loop(lambda carry: carry[0], attend, (pending, pool))[1]

    def _draw(self, carried: Info, keys: jax.Array, index: jax.Array | None) -> PyTree:
        env = self.env
        if self._batch and index is not None:
            env = envs.with_layer(
                env, self._batch, self._batch.continuing_from(rows(carried, index))
            )
        state = regularized(env.reset(keys)) if self._shields else env.reset(keys)
        return varying_like(self._start_of(state), keys)

    def _start_of(self, state: State) -> dict[str, PyTree]:
        """The part of a freshly reset state that is worth storing. No gradient flows into it."""
        start = {
            "physics": physics_of(state),
            "obs": state.obs,
            "info": without(state.info, self._traits.outliving_reset),
            "reward": state.reward,
            "metrics": state.metrics,
        }
        return jax.lax.stop_gradient(per_world(start))

    def _restarted(self, state: State, starts: PyTree, done: jax.Array, slots: Slots) -> State:
        start = starts if slots is None else rows(starts, slots)
        info = {key: state.info[key] for key in start["info"]}
        current = (physics_of(state), state.obs, info)
        fresh = filled_from((start["physics"], start["obs"], start["info"]), current)
        physics, obs, new_info = select(done, fresh, current)
        spoiled = start["info"].get("start_fault", 0) != 0
        for key in sorted(set(self._keep) & set(info)):
            kept = jax.tree.map(_unless_nan, jax.lax.stop_gradient(info[key]), new_info[key])
            kept = select(done, kept, info[key])
            is_hooks = self._has_curriculum and self._batch and key in self._batch.hook_keys
            new_info[key] = select(spoiled, kept, new_info[key]) if is_hooks else kept
        return with_physics(state, physics).replace(obs=obs, info=state.info | new_info)

    def _with_evidence(self, healthy: PyTree, drawn: PyTree) -> PyTree:
        """Makes each stand-in take one step, which ends with the fault of the start it replaced."""
        evidence = {k: v for k, v in drawn["info"].items() if k in self._traits.identifying_start}
        return healthy | {"info": healthy["info"] | evidence}

    def _as_the_env_expects(self, state: State, starts: PyTree, slots: jax.Array) -> State:
        """Finishes the last step's resets, in the fields that had to describe the ended episode.

        Most envs overwrite their reward and metrics without reading them, and XLA then drops this.
        """
        restarted = slots >= 0
        current = (state.reward, {key: state.metrics[key] for key in starts["metrics"]})
        fresh = filled_from(rows((starts["reward"], starts["metrics"]), slots), current)
        reward, metrics = select(restarted, fresh, current)
        cleared = {
            key: select(restarted, jnp.zeros_like(state.info[key]), state.info[key])
            for key in sorted(self._traits.restarting_at_zero)
            if key in state.info
        }
        return with_info(state, **cleared).replace(
            reward=reward, done=jnp.zeros_like(state.done), metrics=state.metrics | metrics
        )


def _stand_ins(starts: PyTree) -> PyTree:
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


def _unless_nan(leaf: jax.Array, fallback: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(leaf), fallback, leaf) if is_float(leaf) else leaf


def _warn(message: str) -> None:
    warnings.warn(message, SurefootWarning, stacklevel=1)


def _names(keep: Iterable[str]) -> tuple[str, ...]:
    return (keep,) if isinstance(keep, str) else tuple(keep)
