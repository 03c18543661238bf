"""The clock and the totals of an episode."""

import math

import jax
import jax.numpy as jnp

from surefoot.core.env import Env, InfoKey, Lifetime, State, with_info, without
from surefoot.core.errors import SurefootError, require_count
from surefoot.core.trees import PyTree
from surefoot.physics.worlds import select
from surefoot.upstream import envs
from surefoot.upstream.contract import writes_info
from surefoot.wrappers.base import SingleEnvWrapper

_STAGGER_STREAM = 0x57A66E12  # Far from the small numbers that `jax.random.split` folds in.
LONGEST = 2**31 - 1  # The most steps that the clock can count.
_FLOAT_CLOCK = 2**24  # Brax's clock is a float32, which stops here.
# While an env resets: how many of its steps each action will last.
steps_per_action = jax.make_user_context(1)
_Repeating = tuple[State, PyTree, jax.Array]  # The state, the sums, and whether it has ended.


class Episode(SingleEnvWrapper, builtin=True):
    """Limits an episode's length, repeats actions and keeps Brax's totals in `info`.

    Args:
        env: a single env.
        episode_length: the time limit, in steps of `env`. At most 2**31 - 1. By default, that in
            the env's config, or else 1,000.
        action_repeat: steps of `env` for each action. Rewards and metrics are summed over them,
            and they stop where the episode ends. By default, the env's own too, or else 1.
        stagger: cut the first episode at a random time, so that a batch of envs covers every phase
            of the task. The cut is a truncation, and is not logged as an episode. For training
            envs only.
    """

    def __init__(
        self,
        env: Env,
        episode_length: int | None = None,
        action_repeat: int | None = None,
        *,
        stagger: bool = False,
    ) -> None:
        super().__init__(env)
        # Around another `Episode`, each needs entries of its own, and that one repeats the actions.
        self._depth = sum(isinstance(layer, Episode) for layer in envs.layers(env))
        if episode_length is None:
            episode_length = _of_env(env, "episode_length", 1000)
        if action_repeat is None:
            action_repeat = 1 if self._depth else _of_env(env, "action_repeat", 1)
        require_count("episode_length", episode_length)
        require_count("action_repeat", action_repeat)
        if episode_length > LONGEST:
            raise SurefootError(
                f"episode_length can be at most {LONGEST:,}; got {episode_length:,}."
            )
        self.episode_length = episode_length
        self.action_repeat = action_repeat
        self.staggers = stagger
        self._envs_steps, self._substep_metrics, self._stagger_limit = (
            name + (f"_{self._depth}" if self._depth else "")
            for name in ("envs_own_steps", "substep_metrics", "stagger_limit")
        )
        # The rest of what it sets are Brax's own keys.
        self.declare_info(InfoKey(self._envs_steps, Lifetime.EPISODE))
        if action_repeat > 1:
            self.declare_info(InfoKey(self._substep_metrics, Lifetime.EPISODE))
        if stagger:
            self.declare_info(InfoKey(self._stagger_limit, Lifetime.ENV))

    def reset(self, rng: jax.Array) -> State:
        with steps_per_action(steps_per_action.value * self.action_repeat):
            state = super().reset(rng)
        self._refuse_envs_metrics(state, ("sum_reward", "length"))
        self._refuse_envs_own(state, *() if self._depth else ("episode_done", "episode_metrics"))
        totals = without(state.metrics, {"reward"})
        totals |= {"sum_reward": state.reward, "length": state.done}
        entries = dict.fromkeys(("steps", "truncation", "episode_done"), state.done)
        entries = jax.tree.map(jnp.zeros_like, entries | {"episode_metrics": totals})
        if self.episode_length > _FLOAT_CLOCK:
            entries["steps"] = entries["steps"].astype(jnp.int32)
        if "steps" in state.info:
            entries[self._envs_steps] = state.info["steps"]
        if self.action_repeat > 1:
            entries[self._substep_metrics] = jax.tree.map(jnp.copy, state.metrics)
        if self.staggers:
            entries[self._stagger_limit] = self._first_time_limit(rng)
        return with_info(state, **entries)

    def step(self, state: State, action: jax.Array) -> State:
        if self.action_repeat == 1:
            return self._step_once(state, action)

        def repeat(carry: _Repeating, _: None) -> tuple[_Repeating, None]:
            state, sums, ended = carry
            new = self._step_once(state, action)
            sums = select(ended, sums, jax.tree.map(jnp.add, sums, (new.reward, new.metrics)))
            if "overflow" in new.info:
                new = with_info(new, overflow=new.info["overflow"] | state.info["overflow"])
            return (select(ended, state, new), sums, ended | (new.done != 0)), None

        # The env gets back its own last metrics, not their sums.
        own_metrics = state.info[self._substep_metrics]
        state = state.replace(metrics=state.metrics | own_metrics)
        if "overflow" in state.info:
            state = with_info(state, overflow=jnp.zeros_like(state.info["overflow"]))
        sums = jax.tree.map(jnp.zeros_like, (state.reward, state.metrics))
        start = (state, sums, jnp.zeros_like(state.done, bool))
        (state, (reward, metrics), _), _ = jax.lax.scan(repeat, start, length=self.action_repeat)
        own_metrics = {key: state.metrics[key] for key in own_metrics}
        state = with_info(state, **{self._substep_metrics: own_metrics})
        return state.replace(reward=reward, metrics=metrics)

    @property
    def actions_per_episode(self) -> int:
        return -(-self.episode_length // self.action_repeat)

    def times_out_within(self, state: State, actions: int) -> jax.Array:
        """Whether a running episode, or each of a batch, reaches its limit by then."""
        limit = state.info[self._stagger_limit] if self.staggers else self.episode_length
        return limit - state.info["steps"] <= min(actions * self.action_repeat, LONGEST)

    def elapsed(self, state: State) -> jax.Array:
        """How many actions of its time limit each env of a batch has used up.

        The state is `AutoReset`'s, so an env that is done has its whole next episode ahead.
        """
        limit = state.info[self._stagger_limit] if self.staggers else self.episode_length
        steps = jnp.where(state.done != 0, 0, state.info["steps"]).astype(jnp.int32)
        return self.actions_per_episode + (steps - limit) // self.action_repeat

    def with_elapsed(self, state: State, actions: jax.Array) -> State:
        """Moves the running episodes' time limits. Their clocks and totals stay true."""
        if not self.staggers:
            raise SurefootError("To move the time limits, wrap the env with stagger=True.")
        shift = (self.elapsed(state) - actions) * self.action_repeat
        return with_info(state, **{self._stagger_limit: state.info[self._stagger_limit] + shift})

    def unstaggered(self, state: State) -> State:
        limits = jnp.full_like(state.info[self._stagger_limit], self.episode_length)
        return with_info(state, **{self._stagger_limit: limits})

    def _step_once(self, state: State, action: jax.Array) -> State:
        info = state.info
        state = with_info(state, truncation=jnp.zeros_like(info["truncation"]))
        if self._envs_steps in info and self._env_counts_steps(state, action):
            new = super().step(with_info(state, steps=info[self._envs_steps]), action)
            new = with_info(new, **{self._envs_steps: new.info["steps"]})
        else:
            new = super().step(state, action)

        steps = info["steps"] + 1
        limit = info[self._stagger_limit] if self.staggers else self.episode_length
        ended = new.done != 0
        timed_out = ~ended & (steps >= limit)
        done = ended | timed_out
        gains = new.metrics | {"sum_reward": new.reward, "length": 1}
        # Cleared with `where`: 0 * NaN is NaN, so a product would never recover.
        totals = jax.tree.map(
            lambda total, gain: jnp.where(info["steps"] == 0, 0, total) + gain,
            info["episode_metrics"],
            {key: gains[key] for key in info["episode_metrics"]},
        )
        truncated = timed_out | (ended & (new.info["truncation"] != 0))
        cut_short = timed_out & (steps < self.episode_length)
        entries = {
            "steps": steps,
            "truncation": truncated.astype(info["truncation"].dtype),
            "episode_done": (done & ~cut_short).astype(info["episode_done"].dtype),
            "episode_metrics": totals,
        }
        if self.staggers:
            entries[self._stagger_limit] = jnp.where(done, self.episode_length, limit)
        return with_info(new, **entries).replace(done=done.astype(new.done.dtype))

    def _env_counts_steps(self, state: State, action: jax.Array) -> bool:
        """An env that only reads `info["steps"]` wants the episode's clock there."""
        own = with_info(state, steps=state.info[self._envs_steps])
        return bool(self._depth) or writes_info(envs.users_part(self.env), own, action, "steps")

    def _first_time_limit(self, rng: jax.Array) -> jax.Array:
        key = jax.random.fold_in(rng, _STAGGER_STREAM)
        actions = jax.random.randint(key, (), 1, self.actions_per_episode + 1, jnp.int32)
        return jnp.minimum(self.action_repeat * actions, self.episode_length)


def _of_env(env: Env, key: str, default: int) -> int:
    value = envs.config_of(env).get(key) or default
    return int(value) if isinstance(value, float) and math.isfinite(value) else value
