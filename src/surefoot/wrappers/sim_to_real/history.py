"""The latest observations, side by side."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from surefoot.core.env import Env, State
from surefoot.core.errors import require_count
from surefoot.wrappers.episode import steps_per_action
from surefoot.wrappers.sim_to_real.base import (
    Entries,
    Keys,
    ObservationWrapper,
    enqueued,
    filled_queue,
    showing,
    steps_range,
)

Size = int | tuple[int, ...]


class ObservationHistory(ObservationWrapper):
    """Joins the latest observations along their last axis, the oldest first.

    An episode begins with copies of its first observation. There is one for each action, also
    where an action lasts several steps.

    Args:
        env: a single env.
        length: how many, the newest included.
        keys: the entries of a dict observation to stack: "state" and "pixels/*" by default.
    """

    memory_name = "past_observations"
    draws_at_reset = False

    def __init__(self, env: Env, length: int, keys: Keys = None) -> None:
        require_count("The observation history", length)
        self.length, _ = steps_range("The observation history", length)
        super().__init__(env, keys, length=self.length)

    @property
    def observation_size(self) -> Size | Mapping[str, Size]:
        sizes = self.env.observation_size  # type: ignore[attr-defined]
        if not isinstance(sizes, Mapping):
            return self._longer(sizes)
        return {key: self._longer(x) if self.affects(key) else x for key, x in sizes.items()}

    def reset(self, rng: jax.Array) -> State:
        state = self._start(rng)
        first = self._chosen(state.obs)
        queues = jax.tree.map(lambda x: filled_queue(x, self.length), first)
        if (period := steps_per_action.value) == 1:
            return self._stacked(state, queues)
        return self._stacked(state, queues, phase=jnp.int32(0), period=jnp.int32(period))

    def step(self, state: State, action: jax.Array) -> State:
        memory = state.info[self._memory]
        queues = memory["queues"]
        state = super().step(showing(state, {key: x[-1] for key, x in queues.items()}), action)
        newest = self._chosen(state.obs)
        if "phase" not in memory:
            return self._stacked(state, jax.tree.map(enqueued, queues, newest))
        phase, period = memory["phase"], memory["period"]

        def updated(queue: jax.Array, value: jax.Array) -> jax.Array:
            return jnp.where(phase == 0, enqueued(queue, value), queue.at[-1].set(value))

        queues = jax.tree.map(updated, queues, newest)
        return self._stacked(state, queues, phase=(phase + 1) % period, period=period)

    def _stacked(self, state: State, queues: Entries, **clock: jax.Array) -> State:
        joined = {
            key: jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1) for key, x in queues.items()
        }
        return self._remembering(showing(state, joined), queues=queues, **clock)

    def _longer(self, size: Size) -> Size:
        if isinstance(size, tuple | list):
            return (*size[:-1], size[-1] * self.length)
        return size * self.length
