"""Refuses sizes that cannot fit a device, before anything is allocated or compiled."""

import contextlib
import math
import os
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from surefoot.algorithms.base import Budget
from surefoot.algorithms.networks import Params
from surefoot.config import sizes
from surefoot.core.env import Env
from surefoot.core.errors import SurefootError, one_line
from surefoot.core.trees import PyTree

_WORTH_A_TRACE = 2**16  # Fewer copies of a state than this are not measured.


def require_room_for_envs(env: Env, count: int, keys: str, history: int = 0) -> None:
    """`env` is batched, and `keys` names the settings that decide its size."""
    if count * (1 + history) >= _WORTH_A_TRACE:
        state = jax.eval_shape(env.reset, jax.ShapeDtypeStruct((count, 2), jnp.uint32))
        _require_room(_bytes(state), f"The state of {count:,} envs", keys)


def require_room_for_learning(
    config: ConfigDict, budget: Budget, params: Params, obs_size: int
) -> None:
    """These are lower bounds, so nothing that could run is refused."""
    _require_room(_bytes(params), "The networks' parameters", "the layer sizes")
    batch = budget.steps_per_update // config.action_repeat
    batch = max(batch, config.get("batch_size", 1) * config.get("grad_updates_per_step", 1))
    transition = 4 * (obs_size + 2) / sizes.device_count(config)  # With an action and a reward.
    _require_room(batch * transition, f"A batch of {batch:,} transitions", "the batch's sizes")
    replay = config.get("max_replay_size", 0)
    _require_room(replay * transition, "The replay buffer", "max_replay_size")


@contextlib.contextmanager
def exhaustion_explained(keys: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        message = f"The device ran out of memory ({one_line(error)}). Lower {keys}."
        raise SurefootError(message) from error


def _require_room(needed: float, what: str, keys: str) -> None:
    if needed > (available := _device_bytes()):
        raise SurefootError(
            f"{what} would take {needed / 2**30:,.0f} GiB or more, and the limit is the device's "
            f"memory, {available / 2**30:,.0f} GiB. Lower {keys}."
        )


def _device_bytes() -> float:
    if stats := jax.local_devices()[0].memory_stats():
        return stats.get("bytes_limit", math.inf)
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _bytes(tree: PyTree) -> int:
    leaves = map(jax.typeof, jax.tree.leaves(tree))
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
