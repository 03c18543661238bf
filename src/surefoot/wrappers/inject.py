"""Plants faults, to test a training pipeline."""

import math
import numbers

import jax
import jax.numpy as jnp

from surefoot.core.env import Env, InfoKey, Lifetime, State, physics_of, with_info, with_physics
from surefoot.core.errors import SurefootError, require_choice, require_count
from surefoot.core.trees import PyTree, is_float
from surefoot.upstream import envs
from surefoot.wrappers.base import SingleEnvWrapper

_READ_BY_PHYSICS = ("qpos", "qvel", "act")
_WRITTEN_BY_PHYSICS = ("qacc", "qacc_warmstart", "sensordata")
SOURCES = ("action", *_READ_BY_PHYSICS, *_WRITTEN_BY_PHYSICS, "obs", "reward", "metrics")

_INJECTION_STREAM = 0x1A7EC7ED  # Far from the small numbers that `jax.random.split` folds in.


class InjectFaults(SingleEnvWrapper, builtin=True):
    """Plants a bad value in a fraction of the episodes. It goes inside the wrappers under test.

    Args:
        env: a single env.
        rate: the fraction of episodes that get a fault, from 0 to 1.
        source: where the value goes. An "action" is spoiled beneath the guard, so it shows as the
            controls and physics that it spoils.
        value: the value to plant.
        within: the fault falls on a random one of the episode's first `within` steps, so an
            episode that ends sooner can escape it.
        growth: plant no value, but multiply the source by this factor at every step from then on,
            as an unstable simulation does.
    """

    def __init__(
        self,
        env: Env,
        rate: float,
        source: str = "qvel",
        value: float = math.nan,
        within: int = 100,
        *,
        growth: float | None = None,
    ) -> None:
        super().__init__(env)
        if not 0 <= rate <= 1:
            raise SurefootError(f"rate is a fraction of episodes, from 0 to 1; got {rate!r}.")
        require_choice("source", source, SOURCES)
        require_count("within", within)
        if growth is not None:
            _require_growing(growth, value)
        self._growth = growth
        self._rate, self._source, self._value, self._within = rate, source, value, within
        # Around another, it needs a countdown and random numbers of its own.
        self._depth = sum(isinstance(layer, InjectFaults) for layer in envs.layers(env))
        self._countdown = "steps_to_fault" + (f"_{self._depth}" if self._depth else "")
        self.declare_info(InfoKey(self._countdown, Lifetime.EPISODE))
        planted = {"value": value} if growth is None else {"growth": growth}
        self.surefoot_spec = {
            "inject": {"rate": rate, "source": source, "within": within, **planted}
        }

    def reset(self, rng: jax.Array) -> State:
        # It has its own stream, so that the env's starts are those that it makes unwrapped.
        chosen, when = jax.random.split(jax.random.fold_in(rng, _INJECTION_STREAM + self._depth))
        step = jax.random.randint(when, (), 1, self._within + 1, jnp.int32)
        countdown = jnp.where(jax.random.bernoulli(chosen, self._rate), step, 0)
        state = super().reset(rng)
        self._refuse_envs_own(state)
        return with_info(state, **{self._countdown: countdown})

    def step(self, state: State, action: jax.Array) -> State:
        # It is 1 on the step of the fault and 0 where none is to come. Growth goes on below 0.
        countdown = state.info[self._countdown]
        if self._source == "action":
            action = self._spoiled(action, countdown)
        elif self._source in _READ_BY_PHYSICS:
            state = self._with_spoiled_physics(state, countdown)
        state = super().step(state, action)
        if self._source in _WRITTEN_BY_PHYSICS:
            state = self._with_spoiled_physics(state, countdown)
        elif self._source in ("obs", "reward", "metrics"):
            state = state.replace(
                **{self._source: self._spoiled(getattr(state, self._source), countdown)}
            )
        after_due = 0 if self._growth is None else -1
        left = jnp.where(countdown == 1, after_due, countdown - (countdown != 0))
        return with_info(state, **{self._countdown: left})

    def _with_spoiled_physics(self, state: State, countdown: jax.Array) -> State:
        data = physics_of(state)
        field = self._spoiled(getattr(data, self._source, None), countdown)
        return with_physics(state, data.replace(**{self._source: field}))

    def _spoiled(self, tree: PyTree, countdown: jax.Array) -> PyTree:
        if not any(is_float(leaf) and leaf.size for leaf in jax.tree.leaves(tree)):
            raise SurefootError(f"This env has no {self._source} to spoil. Choose another source.")

        def spoil(leaf: jax.Array) -> jax.Array:
            if self._growth is None:
                return jnp.where(countdown == 1, self._value, leaf)
            steps = jnp.where(countdown < 0, 1 - countdown, countdown == 1)
            if self._source in _READ_BY_PHYSICS:  # It holds the earlier factors already.
                steps = jnp.minimum(steps, 1)
            return (leaf * float(self._growth) ** steps).astype(leaf.dtype)

        return jax.tree.map(lambda x: spoil(x) if is_float(x) else x, tree)


def _require_growing(growth: object, value: float) -> None:
    if not (isinstance(growth, numbers.Real) and 1 < float(growth) < math.inf):
        raise SurefootError(f"growth is a factor for each step, above 1; got {growth!r}.")
    if not math.isnan(value):
        raise SurefootError("growth multiplies the source, and plants no value. Leave one out.")
