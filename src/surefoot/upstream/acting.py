"""A hook on the two functions through which Brax's trainers collect transitions.

PPO calls `acting.generate_unroll`, and SAC `acting.actor_step`. The hook lasts for the process,
because they call these after `wrap` has returned. It tells Surefoot's env where an unroll begins
and ends, filters its transitions, and leaves every other env alone.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp

from surefoot.core.env import Env, State, without
from surefoot.core.errors import SurefootError
from surefoot.upstream import envs
from surefoot.upstream.patching import assigned, hook_in_place

if TYPE_CHECKING:
    from brax.training.types import Transition

Collected = tuple[State, "Transition"]
_Collect = Callable[..., Collected]
_FIRST_EPISODES = "surefoot_scores_first_episodes"
_in_evaluator = contextvars.ContextVar("in_evaluator", default=False)


class Filter(NamedTuple):
    applies_to: Callable[[State], bool]
    fields: tuple[str, ...]  # The entries of each step's `info` that it needs.
    run: Callable[[State, Transition], Collected]  # On transitions with a time axis.


class Unrolling(Protocol):
    """An env that can do work before and after an unroll, in place of in each step."""

    def unrolls_through(self, outer: Sequence[Env], state: State) -> bool: ...

    def begin_unroll(self, state: State, steps: int, *, only_first_episodes: bool) -> State: ...

    def running_counts(self, state: State) -> tuple[str, ...]: ...

    def end_unroll(self, state: State) -> State: ...


class _InUnroll(NamedTuple):
    """Marks the env on its way from `generate_unroll` to `actor_step`, which then does nothing."""

    env: Env

    def step(self, state: State, action: jax.Array) -> State:
        return self.env.step(state, action)


def install(rule: Filter) -> None:
    # These take seconds, which importing Surefoot must not.
    from brax.envs.wrappers.training import EvalWrapper
    from brax.training import acting

    hook_in_place(acting, "generate_unroll", functools.partial(_unroll, rule))
    hook_in_place(acting, "actor_step", functools.partial(_one_step, rule))
    hook_in_place(EvalWrapper, "reset", _reset_for_evaluation)
    hook_in_place(acting.Evaluator, "__init__", _make_evaluator)


def score_first_episodes(env: Env) -> None:
    """States that nothing counts after an env's first end, in the unrolls of this `EvalWrapper`."""
    vars(env)[_FIRST_EPISODES] = True


def _make_evaluator(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """It keeps its `EvalWrapper` in a closure, but resets it here."""
    with assigned(_in_evaluator, True):
        init(*args, **kwargs)


def _unroll(rule: Filter, collect: _Collect, *args: Any, **kwargs: Any) -> Collected:
    given = inspect.signature(collect).bind(*args, **kwargs).arguments
    asked = tuple(given.get("extra_fields", ()))
    if is_evaluation := _FIRST_EPISODES in envs.attributes_of(given["env"]):
        given["unroll_length"] = _whole_episode(given["env"], given["unroll_length"])
    if (env := _unrolling(given["env"], given["env_state"])) is None:
        return _filtered(rule, collect, given)
    first = env.begin_unroll(
        given["env_state"], given["unroll_length"], only_first_episodes=is_evaluation
    )
    counts = env.running_counts(first) if "episode_metrics" in asked else ()
    added = [field for field in counts if field not in asked]
    changed = {"env_state": first, "extra_fields": (*asked, *added)}
    last, transitions = _filtered(rule, collect, given | changed)
    reported = transitions.extras["state_extras"]
    for name in counts:  # Brax logs its mean over the steps that end an episode.
        gains = jnp.diff(reported[name], axis=0, prepend=first.info[name][None])
        reported["episode_metrics"].setdefault(name, gains.astype(jnp.float32))
    extras = transitions.extras | {"state_extras": without(reported, added)}
    return env.end_unroll(last), transitions._replace(extras=extras)


def _reset_for_evaluation(reset: Callable[..., State], env: Env, rng: jax.Array) -> State:
    if any(envs.attributes_of(layer).get("staggers") for layer in envs.layers(env)):
        raise SurefootError(
            "Brax is evaluating an env with stagger=True, which would cut its episodes short. "
            "Wrap the training and evaluation envs apart: "
            "`ppo.train(**surefoot.staggered(env, episode_length), ...)`."
        )
    if _in_evaluator.get():
        score_first_episodes(env)
    return reset(env, rng)


def _whole_episode(env: Env, actions: int) -> int:
    """Where `action_repeat` does not divide the time limit, Brax stops one action short of it."""
    for layer in envs.layers(env):
        if hasattr(type(layer), "actions_per_episode"):
            own = envs.attributes_of(layer)
            whole, rest = divmod(own["episode_length"], own["action_repeat"])
            return actions + (actions == whole and rest > 0)
    return actions


def _unrolling(env: Env, state: State) -> Unrolling | None:
    outer: list[Env] = []
    for layer in envs.layers(env):
        if hasattr(type(layer), "unrolls_through"):
            found = cast(Unrolling, layer)
            return found if found.unrolls_through(outer, state) else None
        outer.append(layer)
    return None


def _filtered(rule: Filter, collect: _Collect, given: dict[str, Any]) -> Collected:
    asked = tuple(given.get("extra_fields", ()))
    # Only a learner asks for `truncation`, and nothing else could tell it to skip a transition.
    is_learner = "truncation" in asked and not isinstance(given["env"], _InUnroll)
    if not (is_learner and rule.applies_to(given["env_state"])):
        return collect(**given)
    added = [field for field in rule.fields if field not in asked]
    changed = {"env": _InUnroll(given["env"]), "extra_fields": (*asked, *added)}
    state, transitions = rule.run(*collect(**given | changed))
    reported = without(transitions.extras["state_extras"], added)
    return state, transitions._replace(extras=transitions.extras | {"state_extras": reported})


def _one_step(rule: Filter, collect: _Collect, *args: Any, **kwargs: Any) -> Collected:
    def run(state: State, transition: Transition) -> Collected:
        state, unroll = rule.run(state, jax.tree.map(lambda x: x[None], transition))
        return state, jax.tree.map(lambda x: x[0], unroll)

    given = inspect.signature(collect).bind(*args, **kwargs).arguments
    return _filtered(rule._replace(run=run), collect, given)
