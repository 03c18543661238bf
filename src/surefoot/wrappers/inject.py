"""Plants faults, to test a training pipeline."""

import math

import jax
import jax.numpy as jnp

from surefoot.core.env import Env, State
from surefoot.core.errors import SurefootError, require_choice, require_count
from surefoot.core.info import InfoKey, Lifetime
from surefoot.core.state import physics_of, with_info, with_physics
from surefoot.core.trees import PyTree, is_float
from surefoot.wrappers.base import SingleEnvWrapper

_READ_BY_PHYSICS = ("qpos", "qvel", "act")
_WRITTEN_BY_PHYSICS = ("qacc", "qacc_warmstart", "sensordata")
SOURCES = ("action", *_READ_BY_PHYSICS, *_WRITTEN_BY_PHYSICS, "obs", "reward", "metrics")

_INJECTION_STREAM = 0x1A7EC7ED  # Far from the small numbers that `jax.random.split` folds in.


class InjectFaults(SingleEnvWrapper, builtin=True):
    """Plants a bad value in a share of the episodes. It goes inside the wrappers under test.

    Args:
        env: a single env.
        rate: the share of episodes that get a fault, from 0 to 1.
        source: where the value goes. An "action" is spoiled beneath the guard, so it shows as the
            controls and physics that it spoils.
        value: the value to plant.
        within: the fault falls on a random one of the episode's first `within` steps, so an
            episode that ends sooner can escape it.
    """

    def __init__(
        self,
        env: Env,
        rate: float,
        source: str = "qvel",
        value: float = math.nan,
        within: int = 100,
    ) -> None:
        super().__init__(env)
        if not 0 <= rate <= 1:
            raise SurefootError(f"rate is a share of episodes, from 0 to 1; got {rate!r}.")
        require_choice("source", source, SOURCES)
        require_count("within", within)
        self._rate, self._source, self._value, self._within = rate, source, value, within
        self.declare_info(InfoKey("steps_to_fault", Lifetime.EPISODE))
        self.surefoot_recipe = {
            "inject": {"rate": rate, "source": source, "value": value, "within": within}
        }

    def reset(self, rng: jax.Array) -> State:
        # It has its own stream, so that the env's starts are those that it makes unwrapped.
        chosen, when = jax.random.split(jax.random.fold_in(rng, _INJECTION_STREAM))
        step = jax.random.randint(when, (), 1, self._within + 1, jnp.int32)
        countdown = jnp.where(jax.random.bernoulli(chosen, self._rate), step, 0)
        return with_info(super().reset(rng), steps_to_fault=countdown)

    def step(self, state: State, action: jax.Array) -> State:
        countdown = state.info["steps_to_fault"]
        due = countdown == 1
        if self._source == "action":
            action = self._spoiled(action, due)
        elif self._source in _READ_BY_PHYSICS:
            state = self._with_spoiled_physics(state, due)
        state = super().step(state, action)
        if self._source in _WRITTEN_BY_PHYSICS:
            state = self._with_spoiled_physics(state, due)
        elif self._source in ("obs", "reward", "metrics"):
            state = state.replace(
                **{self._source: self._spoiled(getattr(state, self._source), due)}
            )
        return with_info(state, steps_to_fault=jnp.maximum(countdown - 1, 0))

    def _with_spoiled_physics(self, state: State, due: jax.Array) -> State:
        data = physics_of(state)
        field = self._spoiled(getattr(data, self._source, None), due)
        return with_physics(state, data.replace(**{self._source: field}))

    def _spoiled(self, tree: PyTree, due: jax.Array) -> PyTree:
        if not any(is_float(leaf) and leaf.size for leaf in jax.tree.leaves(tree)):
            raise SurefootError(f"This env has no {self._source} to spoil. Choose another source.")
        return jax.tree.map(lambda x: jnp.where(due, self._value, x) if is_float(x) else x, tree)
