"""The latest observations, side by side."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from surefoot.core.env import Env, State
from surefoot.core.errors import require_count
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

    An episode begins with copies of its first observation.

    Args:
        env: a single env.
        length: how many, the newest included.
        keys: the entries of a dict observation to stack: "state" and "pixels/*" by default.
    """

    memory_name = "past_observations"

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
        return self._stacked(state, jax.tree.map(lambda x: filled_queue(x, self.length), first))

    def step(self, state: State, action: jax.Array) -> State:
        queues = state.info[self._memory]["queues"]
        state = super().step(showing(state, {key: x[-1] for key, x in queues.items()}), action)
        return self._stacked(state, jax.tree.map(enqueued, queues, self._chosen(state.obs)))

    def _stacked(self, state: State, queues: Entries) -> State:
        joined = {
            key: jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1) for key, x in queues.items()
        }
        return self._remembering(showing(state, joined), queues=queues)

    def _longer(self, size: Size) -> Size:
        if isinstance(size, tuple | list):
            return (*size[:-1], size[-1] * self.length)
        return size * self.length
