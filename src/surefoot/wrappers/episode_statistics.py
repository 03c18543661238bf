"""Sums up finished episodes on the device, so that logging them needs no call to the host."""

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.env import Env, InfoKey, Lifetime, State, with_info, without_info
from surefoot.wrappers.base import Wrapper

_SUMS = "episode_sums"


class EpisodeStatistics(Wrapper, builtin=True):
    """Adds each whole episode's `info["episode_metrics"]` to sums that `pop_episode_sums` empties.

    As in Brax, a metric named `*_per_step` is first divided by the episode's length. An episode
    that staggering cut, or whose clock did not start at 0, is left out.

    Args:
        env: the result of `wrap`.
    """

    only_keeps_books = True

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.declare_info(InfoKey(_SUMS, Lifetime.ENV))

    def reset(self, rng: jax.Array) -> State:
        state = super().reset(rng)
        self._refuse_envs_own(state)
        self._refuse_envs_metrics(state, ["count"])  # The log has the episodes' own by that name.
        return with_info(state, **{_SUMS: jnp.zeros_like(_row(state))})

    def step(self, state: State, action: jax.Array) -> State:
        new = super().step(without_info(state, _SUMS), action)
        return with_info(new, **{_SUMS: state.info[_SUMS] + finished(new)})


def finished(state: State) -> jax.Array:
    """A row for each env: 1 and the totals in the order of `names`, if a whole episode ended."""
    info = state.info
    is_whole = (info["episode_done"] != 0) & (info["episode_metrics"]["length"] == info["steps"])
    return jnp.where(is_whole[..., None], jax.lax.stop_gradient(_row(state)), 0)


def names(state: State) -> list[str]:
    return sorted(state.info["episode_metrics"])


def pop_episode_sums(state: State) -> tuple[State, int, dict[str, float]]:
    """Returns the state with its sums at zero, the number of episodes, and their sums by name."""
    rows = np.asarray(state.info[_SUMS])
    count, *sums = rows.reshape(-1, rows.shape[-1]).sum(axis=0, dtype=np.float64).tolist()
    if count:
        empty = jax.device_put(np.zeros_like(rows), state.info[_SUMS].sharding)
        state = with_info(state, **{_SUMS: empty})
    return state, int(count), dict(zip(names(state), sums, strict=True))


def _row(state: State) -> jax.Array:
    """For each env, a count of 1 and then its totals. In one array, they cost one operation."""
    totals = state.info["episode_metrics"]
    length = jnp.maximum(totals["length"], 1)
    columns = [jnp.ones_like(length)]
    for name in names(state):
        # A metric may be an array, or a dict of them. Brax reports the mean of its elements.
        parts = [x.reshape(*length.shape, -1) for x in jax.tree.leaves(totals[name])]
        total = jnp.concatenate(parts, axis=-1).mean(axis=-1)
        columns.append(total / length if name.endswith("per_step") else total)
    return jnp.stack(columns, axis=-1)
