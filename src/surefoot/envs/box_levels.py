"""A curriculum on the falling box."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from mujoco_playground import State

from surefoot.core.nested import Settings
from surefoot.envs.box_drop import BoxDrop


class BoxLevels(BoxDrop):
    """Catch a box that is thrown down harder at each level.

    An env that lasts `promote_after` seconds moves up a level, and one that does not moves down.
    """

    keep = ("level", "airtime")
    defaults: ClassVar[Settings] = BoxDrop.defaults | {
        "promote_after": 1.0,
        "max_level": 5,
        "speed_per_level": 0.25,
    }

    def reset(self, rng: jax.Array) -> State:
        return self._start_at(rng, jnp.zeros((), jnp.int32))

    def reset_from(self, rng: jax.Array, kept: dict[str, jax.Array]) -> State:
        """Makes the next start from the `keep` entries that the last episode ended with."""
        change = jnp.where(kept["airtime"] >= self._config.promote_after, 1, -1)
        return self._start_at(rng, jnp.clip(kept["level"] + change, 0, self._config.max_level))

    def step(self, state: State, action: jax.Array) -> State:
        state = super().step(state, action)
        return state.replace(
            info=state.info | {"airtime": state.data.time},
            metrics=state.metrics | {"level_per_step": state.info["level"].astype(float)},
        )

    def _start_at(self, rng: jax.Array, level: jax.Array) -> State:
        speed = self._config.speed_per_level * level
        data = self._data_at(self._random_pose(rng), jnp.zeros(6).at[2].set(-speed))
        state = self._start(data, self._observe(data), level=level, airtime=jnp.zeros(()))
        return state.replace(metrics={"level_per_step": jnp.zeros(())})
