"""A hook on the two functions through which Brax's trainers collect transitions.

PPO calls `acting.generate_unroll`, and SAC `acting.actor_step`. The hook lasts for the process,
because they call these after `wrap` has returned. It leaves every other env's transitions alone.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from surefoot.core.env import Env, State
from surefoot.core.state import without

if TYPE_CHECKING:
    from brax.training.types import Transition

Collected = tuple[State, "Transition"]
_Collect = Callable[..., Collected]
_INSTALLING = threading.Lock()


class Filter(NamedTuple):
    applies_to: Callable[[State], bool]
    fields: tuple[str, ...]  # The entries of each step's `info` that it needs.
    run: Callable[[State, Transition], Collected]  # On transitions with a time axis.


class _InUnroll(NamedTuple):
    """Marks the env on its way from `generate_unroll` to `actor_step`, which then does nothing."""

    env: Env

    def step(self, state: State, action: jax.Array) -> State:
        return self.env.step(state, action)


def install(rule: Filter) -> None:
    from brax.training import acting  # It takes seconds, which importing Surefoot must not.

    with _INSTALLING:
        for name, run in (("generate_unroll", rule.run), ("actor_step", _on_one_step(rule))):
            collect = getattr(acting, name)
            if not hasattr(collect, "surefoot_hook"):
                setattr(acting, name, _hooked(collect, rule._replace(run=run)))


def _hooked(collect: _Collect, rule: Filter) -> _Collect:
    @functools.wraps(collect)
    def hooked(*args: Any, **kwargs: Any) -> Collected:
        given = inspect.signature(collect).bind(*args, **kwargs).arguments
        asked = tuple(given.get("extra_fields", ()))
        # Only a learner asks for `truncation`, and nothing else could tell it to skip a row.
        is_learner = "truncation" in asked and not isinstance(given["env"], _InUnroll)
        if not (is_learner and rule.applies_to(given["env_state"])):
            return collect(*args, **kwargs)
        added = [field for field in rule.fields if field not in asked]
        changed = {"env": _InUnroll(given["env"]), "extra_fields": (*asked, *added)}
        state, transitions = rule.run(*collect(**given | changed))
        reported = without(transitions.extras["state_extras"], added)
        return state, transitions._replace(extras=transitions.extras | {"state_extras": reported})

    vars(hooked)["surefoot_hook"] = True
    return hooked


def _on_one_step(rule: Filter) -> Callable[[State, Transition], Collected]:
    def run(state: State, transition: Transition) -> Collected:
        state, unroll = rule.run(state, jax.tree.map(lambda x: x[None], transition))
        return state, jax.tree.map(lambda x: x[0], unroll)

    return run
