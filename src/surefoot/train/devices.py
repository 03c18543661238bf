"""Moves a state between the devices, the host and other processes, and checks that it fits."""

import contextlib
import math
import os
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from surefoot.algorithms.base import TrainState
from surefoot.core.env import Env
from surefoot.core.errors import SurefootError, one_line
from surefoot.core.trees import PyTree, T, named_leaves, storable
from surefoot.runs.checkpoints import RolloutState
from surefoot.upstream.patches import pmap_sharding

_CHUNK_BYTES = 2**26  # Every process holds one such chunk from each of the others on its device.
_HOST_BYTES = (
    os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else math.inf
)


def placed(tree: T) -> T:
    """Shards a tree as `pmap` shards its results. Any other input makes it compile again."""
    sharding = pmap_sharding(jax.local_devices()[: len(jax.tree.leaves(tree)[0])])

    def place(leaf: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
        is_placed = isinstance(leaf, jax.Array) and leaf.sharding == sharding
        return leaf if is_placed else jax.device_put(leaf, sharding)

    return jax.tree.map(place, tree)


def first_replica(tree: T) -> T:
    """One device's copy, on the host and without the device axis."""
    return jax.tree.map(lambda leaf: np.array(leaf)[0], tree)


def replicated(tree: T, like: PyTree) -> T:
    """Undoes `first_replica`."""
    return placed(
        jax.tree.map(lambda x, y: np.broadcast_to(np.asarray(x, y.dtype), y.shape), tree, like)
    )


def gathered_rollout_state(state: TrainState) -> RolloutState:
    """Every process must call this. Only process 0 gets the others' part."""
    leaves = named_leaves(state._replace(learner=None))
    own = RolloutState.pack({name: np.asarray(storable(x)) for name, x in leaves.items()})
    if jax.process_count() == 1:
        return own
    (contents,) = own.by_process
    if (from_all_processes(np.array([len(contents)])) != len(contents)).any():
        raise SurefootError("The processes' envs differ in size. Give them all the same config.")
    chunks = []
    for start in range(0, len(contents), _CHUNK_BYTES):
        chunk = from_all_processes(contents[start : start + _CHUNK_BYTES])
        chunks += [chunk] if jax.process_index() == 0 else []
    return own._replace(by_process=list(np.concatenate(chunks, axis=1))) if chunks else own


def from_all_processes(values: np.ndarray) -> np.ndarray:
    """One row for each process. It travels as bytes, because JAX would narrow 64-bit numbers."""
    if jax.process_count() == 1:
        return values[None]
    rows = multihost_utils.process_allgather(values.view(np.uint8))
    return np.ascontiguousarray(rows).view(values.dtype)


def require_room(needed: float, what: str, keys: str) -> None:
    """On a CPU the system would end the process without a word, after minutes of compiling."""
    available = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _HOST_BYTES)
    if needed > available:
        raise SurefootError(
            f"{what} would take {needed / 2**30:,.0f} GiB or more, and the limit is the device's "
            f"memory, {available / 2**30:,.0f} GiB. Lower {keys}."
        )


def require_room_to_save(replay_bytes: int, size: int) -> None:
    """Saving packs a buffer, reads it back and compares the two, all in the host's memory."""
    if 4 * replay_bytes > _HOST_BYTES:
        raise SurefootError(
            f"The replay buffer would take {replay_bytes / 2**30:,.1f} GiB, and four times that "
            f"while it is saved. The host has {_HOST_BYTES / 2**30:,.0f} GiB. Set max_replay_size "
            f"well below {int(size * _HOST_BYTES / (4 * replay_bytes))}."
        )


def require_room_for_envs(env: Env, count: int, keys: str, history: int = 0) -> None:
    """`env` is batched, and `keys` names the settings that decide its size."""
    if count * (1 + history) >= 2**16:  # Fewer states are not worth a trace.
        state = jax.eval_shape(env.reset, jax.ShapeDtypeStruct((count, 2), np.uint32))
        require_room(bytes_of(state), f"The state of {count:,} envs", keys)


def bytes_of(tree: PyTree) -> int:
    leaves = map(jax.typeof, jax.tree.leaves(tree))
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)


@contextlib.contextmanager
def exhaustion_explained(keys: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        message = f"The device ran out of memory ({one_line(error)}). Lower {keys}."
        raise SurefootError(message) from error
