"""Restarts the envs that are done."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from surefoot.errors import SurefootError, require_choice, suggest
from surefoot.physics.precision import is_float
from surefoot.physics.worlds import filled_from, per_world, rows, select
from surefoot.upstream import envs
from surefoot.upstream.sharding import varying_like
from surefoot.wrappers.base import Wrapper
from surefoot.wrappers.batch import Batch, curriculum_of
from surefoot.wrappers.starts import Stock, from_cache, from_queue, from_spares
from surefoot.wrappers.state import BOOKS, State, physics_of, with_info, with_physics, without

Starts = Literal["fresh", "cached"]

_OWN = "autoreset"
_RESET_STREAM = 0x2E5E7123  # Far from the small numbers that `jax.random.split` folds in.
# The evidence about a bad start, which stays with it when a healthy one stands in.
_PROVENANCE = ("start_fault", "start_key")


class AutoReset(Wrapper):
    """Gives each done env a new start: its physics, its observation and its `info`.

    `reward`, `done`, `metrics` and the episode's books still describe the step that ended, and
    `info["final_obs"]` holds the observation from before the reset.

    Args:
        env: a batched env. A single one is put in `Batch`.
        keep: `info` keys that survive a reset, beside any in the env's own `keep` attribute. If
            the env defines `reset_from(rng, kept)`, that makes every start after the first.
        starts: "fresh" makes a new start for every episode. "cached" replays each env's first.
    """

    def __init__(self, env: Any, keep: Iterable[str] = (), starts: Starts = "fresh") -> None:
        super().__init__(env if envs.is_batched(env) else Batch(env))
        envs.refuse_fixed_batch(env)
        require_choice("starts", starts, get_args(Starts))
        self._keep = tuple(dict.fromkeys(_names(keep) + _names(getattr(env, "keep", ()))))
        self._batch = next((x for x in envs.layers(self.env) if isinstance(x, Batch)), None)
        self._fixed = self._batch.fixed_keys if self._batch else ()
        self._has_curriculum = starts == "fresh" and curriculum_of(env) is not None
        if self._has_curriculum and not (self._keep and self._batch):
            raise SurefootError(
                "The env defines reset_from, which needs surefoot.Batch and the `info` keys that "
                'it continues from. Name them, as in keep=("level",).'
            )
        self._supply: Callable[..., tuple[Stock, jax.Array]] = from_queue
        if starts == "cached":
            self._supply = from_cache
        elif self._has_curriculum or self._fixed:
            self._supply = functools.partial(from_spares, ahead=not self._has_curriculum)

    def reset(self, rng: jax.Array) -> State:
        state = super().reset(rng)
        for key in self._keep:
            if key not in state.info:
                raise SurefootError(
                    f"keep names {key!r}, which the env's reset does not put in `info`. "
                    + suggest(key, state.info)
                )
        size = len(state.done)
        starts, slots = self._start_of(state), jnp.arange(size, dtype=jnp.int32)
        if "start_fault" in state.info:
            state = self._restarted(state, starts, state.info["start_fault"] != 0, slots)
            starts = rows(starts, _healthy(starts, slots))  # A cache must not replay a bad one.
        starts = jax.tree.map(jnp.copy, starts)  # Brax donates both the state and the stock.
        # The stock begins used up, so that `reset` is traced and compiled here only once.
        keys = jax.vmap(lambda key: jax.random.fold_in(key, _RESET_STREAM))(rng)
        stock = Stock(starts, keys, used=jnp.ones(size, bool))
        own = (stock, jnp.full(size, -1, jnp.int32))
        state = with_info(state, final_obs=jax.tree.map(jnp.copy, state.obs), **{_OWN: own})
        return varying_like(state, rng)

    def step(self, state: State, action: jax.Array) -> State:
        stock, last_slots = state.info[_OWN]
        state = state.replace(info=without(state.info, {_OWN, "final_obs"}))
        ended = super().step(_as_the_env_expects(state, stock.starts, last_slots), action)

        done = ended.done != 0
        carried = self._fixed + (self._keep if self._has_curriculum else ())
        draw = functools.partial(self._draw, {key: ended.info[key] for key in carried})
        stock, slots = self._supply(stock, done, draw)
        state = self._restarted(ended, stock.starts, done, slots)
        own = (stock, jnp.where(done, slots, -1))
        return with_info(state, final_obs=ended.obs, **{_OWN: own})

    def _draw(self, carried: dict[str, Any], keys: jax.Array, index: jax.Array | None) -> Any:
        with contextlib.ExitStack() as stack:
            if self._batch and index is not None:
                carried = jax.lax.stop_gradient(rows(carried, index))
                stack.enter_context(self._batch.carrying(carried))
            return varying_like(self._start_of(super().reset(keys)), keys)

    def _start_of(self, state: State) -> dict[str, Any]:
        """The part of a freshly reset state that is worth storing. No gradient flows into it."""
        start = {
            "physics": physics_of(state),
            "obs": state.obs,
            "info": without(state.info, BOOKS | set(self._fixed)),
            "reward": state.reward,
            "metrics": state.metrics,
        }
        return jax.lax.stop_gradient(per_world(start))

    def _restarted(self, state: State, starts: Any, done: jax.Array, slots: jax.Array) -> State:
        start = rows(starts, slots)
        spoiled = jnp.zeros_like(done)
        if "start_fault" in starts["info"]:
            # A bad start must not be simulated. A healthy one stands in, for a single step that
            # ends with the fault of the bad one.
            drawn = start["info"]
            spoiled = drawn["start_fault"] != 0
            start = rows(starts, _healthy(starts, slots))
            start["info"] |= {key: drawn[key] for key in _PROVENANCE if key in drawn}

        info = {key: state.info[key] for key in start["info"]}
        current = (physics_of(state), state.obs, info)
        fresh = filled_from((start["physics"], start["obs"], start["info"]), current)
        physics, obs, new_info = select(done, fresh, current)
        for key in set(self._keep) & set(info):
            kept = jax.tree.map(_unless_nan, jax.lax.stop_gradient(info[key]), new_info[key])
            kept = select(done, kept, info[key])
            is_hooks = self._has_curriculum and self._batch and key in self._batch.hook_keys
            new_info[key] = select(spoiled, kept, new_info[key]) if is_hooks else kept
        return with_physics(state, physics).replace(obs=obs, info=state.info | new_info)


def _healthy(starts: Any, slots: jax.Array) -> jax.Array:
    """Redirects the slots of bad starts to a good one."""
    faults = starts["info"]["start_fault"]
    return jnp.where(rows(faults, slots) != 0, jnp.argmin(faults), slots)


def _as_the_env_expects(state: State, starts: Any, slots: jax.Array) -> State:
    """Finishes the last step's resets, in the fields that had to describe the ended episode.

    Most envs overwrite their reward and metrics without reading them, and XLA then drops this.
    """
    restarted = slots >= 0
    current = (state.reward, {key: state.metrics[key] for key in starts["metrics"]})
    fresh = filled_from(rows((starts["reward"], starts["metrics"]), slots), current)
    reward, metrics = select(restarted, fresh, current)
    cleared = {
        key: select(restarted, jnp.zeros_like(state.info[key]), state.info[key])
        for key in ("steps", "time_out")
        if key in state.info
    }
    return with_info(state, **cleared).replace(
        reward=reward, done=jnp.zeros_like(state.done), metrics=state.metrics | metrics
    )


def _unless_nan(leaf: jax.Array, fallback: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(leaf), fallback, leaf) if is_float(leaf) else leaf


def _names(keep: Iterable[str]) -> tuple[str, ...]:
    return (keep,) if isinstance(keep, str) else tuple(keep)
