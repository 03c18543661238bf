"""What `AutoReset` keeps in the state between `begin_unroll` and `end_unroll`."""

import dataclasses
from typing import Literal

import jax
import numpy as np

from surefoot.core.env import State
from surefoot.core.info import InfoKey, Lifetime
from surefoot.core.state import with_info
from surefoot.physics.reads import Fields

Refill = Literal["auto", "step", "unroll"]

UNROLL = InfoKey("autoreset_unroll", Lifetime.ENV)
REUSED = InfoKey("reused_starts", Lifetime.ENV)
AWAITS = InfoKey("awaits_start", Lifetime.ENV)  # It has reused its own, since the unroll began.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Unroll:
    """It is part of the state's structure, so no trace of a step is taken for the other kind.

    Attributes:
        restores: the fields of the physics that a step gives a new episode. None is all.
        starts: where they come from. Only "refilled" needs a branch.
    """

    restores: Fields | None = None
    starts: Literal["refilled", "stocked", "replayed"] = "refilled"


def branches_are_dear() -> bool:
    """At every branch, a GPU waits for the host."""
    return jax.default_backend() == "gpu"


def drained(state: State) -> tuple[State, int]:
    """Returns the state with its count of reused starts at zero, and that count."""
    counts = state.info[REUSED.name]
    if total := int(np.asarray(counts).sum()):
        zeros = jax.device_put(np.zeros(counts.shape, counts.dtype), counts.sharding)
        state = with_info(state, **{REUSED.name: zeros})
    return state, total
