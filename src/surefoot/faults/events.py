"""How faults and overflows get from compiled code to the host."""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.errors import SurefootWarning
from surefoot.core.trees import is_float
from surefoot.faults.detection import Fault
from surefoot.physics.worlds import rows, select
from surefoot.upstream import patches

RECORDS = 10  # The most envs whose inputs one buffer holds.
_MANY = 8  # Fewer envs may all fault by chance, but not twice in a row.


class Incident(NamedTuple):
    """A step with a fault or an overflow, on one device.

    Attributes:
        fault: each env's `Fault` mask.
        overflow: each env's overflow mask.
        episodes: those that ended on this device since its last incident, this step's included.
        advice: with the first overflow, the buffer sizes that would be enough.
    """

    fault: np.ndarray
    overflow: np.ndarray
    episodes: int
    advice: str | None

    @property
    def steps(self) -> Sequence["Incident"]:
        """The steps that it stands for: itself alone."""
        return (self,)


class StepEvents(NamedTuple):
    """What happened to each env in one step."""

    fault: jax.Array
    overflow: jax.Array
    episodes: jax.Array  # Those that it has ended since the last incident.
    demand: dict[str, jax.Array]  # Of Warp's buffers. Empty on other backends.
    inputs: dict[str, jax.Array]  # What a fault record holds. Empty if none are saved.


class Offender(NamedTuple):
    """An env that had an incident, on the host."""

    env_index: int
    fault: int
    overflow: int
    inputs: dict[str, np.ndarray]


class _Column(NamedTuple):
    name: str
    shape: tuple[int, ...]  # For one env.
    dtype: str


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EventBuffer:
    """Collects the steps of an unroll, or a single one, on the device and with no branch."""

    step: jax.Array
    masks: jax.Array  # By step, or one row for all: each env's fault, and each env's overflow.
    episodes: jax.Array  # By step.
    demand: dict[str, jax.Array]  # The peak, over the steps that overflowed.
    count: jax.Array  # Of the offenders.
    offenders: jax.Array  # Each one's index, fault mask and overflow mask.
    tables: dict[str, jax.Array]  # Their inputs, in one table for each dtype: each costs a kernel.
    columns: tuple[_Column, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def init(cls, events: StepEvents, steps: int) -> Self:
        """An empty one. Only the shapes of `events` count."""

        def zeros(*shape: int, dtype: str = "int32") -> jax.Array:
            return jnp.zeros(shape, dtype)

        columns = tuple(_Column(k, x.shape[1:], x.dtype.name) for k, x in events.inputs.items())
        widths = dict.fromkeys(sorted({x.dtype for x in columns}), 0)
        for _, shape, dtype in columns:
            widths[dtype] += math.prod(shape)
        return cls(
            step=zeros(),
            masks=zeros(steps, 2, *events.fault.shape),
            episodes=zeros(steps),
            demand={name: zeros() for name in events.demand},
            count=zeros(),
            offenders=zeros(RECORDS, 3),
            tables={dtype: zeros(RECORDS, width, dtype=dtype) for dtype, width in widths.items()},
            columns=columns,
        )

    @property
    def fault(self) -> jax.Array:
        return self.masks[:, 0]

    @property
    def overflow(self) -> jax.Array:
        return self.masks[:, 1]

    def fits(self, events: StepEvents) -> bool:
        """An unroll's buffer is made before any action is seen, for a vector of floats."""
        return all(
            name in events.inputs
            and events.inputs[name].shape[1:] == shape
            and is_float(events.inputs[name]) == is_float(self.tables[dtype])
            for name, shape, dtype in self.columns
        )

    def add(self, events: StepEvents) -> Self:
        row = jnp.minimum(self.step, len(self.masks) - 1)
        masks = jnp.stack([events.fault, events.overflow])
        masks |= jax.lax.dynamic_index_in_dim(self.masks, row, keepdims=False)
        ended = events.episodes.sum(dtype=jnp.int32)

        def peak(old: jax.Array, new: jax.Array) -> jax.Array:
            return jnp.maximum(old, jnp.where(events.overflow.any(), new.max(), 0))

        return dataclasses.replace(
            self._with_offenders(events) if self.columns else self,
            step=self.step + 1,
            masks=jax.lax.dynamic_update_index_in_dim(self.masks, masks, row, 0),
            episodes=jax.lax.dynamic_update_index_in_dim(self.episodes, ended, row, 0),
            demand=jax.tree.map(peak, self.demand, events.demand),
        )

    def incidents(self, advice: str | None) -> list[Incident]:
        """On the host. The advice goes with the first overflow."""
        fault, overflow = np.asarray(self.fault), np.asarray(self.overflow)
        first = np.argmax(overflow.any(axis=1))
        return [
            Incident(fault[t], overflow[t], int(self.episodes[t]), advice if t == first else None)
            for t in np.flatnonzero(np.any(self.masks, axis=(1, 2)))
        ]

    def recorded(self) -> Iterator[Offender]:
        """On the host."""
        for row, (index, fault, overflow) in enumerate(self.offenders[: self.count].tolist()):
            inputs, ends = {}, dict.fromkeys(self.tables, 0)
            for name, shape, dtype in self.columns:
                start, ends[dtype] = ends[dtype], ends[dtype] + math.prod(shape)
                inputs[name] = np.reshape(self.tables[dtype][row, start : ends[dtype]], shape)
            yield Offender(index, fault, overflow, inputs)

    def _with_offenders(self, events: StepEvents) -> Self:
        """Adds the envs with a fault, and the busiest of the first step that only overflowed."""
        faults_so_far = jnp.cumsum(events.fault != 0, dtype=jnp.int32)
        rank, found = jnp.arange(RECORDS) - self.count, faults_so_far[-1]
        index = (faults_so_far <= rank[:, None]).sum(axis=1, dtype=jnp.int32)  # With no sort.
        if events.demand:  # A full contact buffer marks every env.
            only_overflowed = (events.overflow != 0) & (events.fault == 0)
            load = jnp.where(only_overflowed, 1 + events.demand["rows"], 0)
            index = jnp.where(rank < found, index, jnp.argmax(load).astype(jnp.int32))
            found += load.any() & ~self.offenders[:, 2].any()

        def table(dtype: str) -> jax.Array:
            own = [rows(events.inputs[x.name], index) for x in self.columns if x.dtype == dtype]
            return jnp.concatenate([x.reshape(RECORDS, -1).astype(dtype) for x in own], axis=1)

        offenders = jnp.stack([index, *rows((events.fault, events.overflow), index)], axis=1)
        new = (offenders, {dtype: table(dtype) for dtype in self.tables})
        offenders, tables = select((rank >= 0) & (rank < found), new, (self.offenders, self.tables))
        count = jnp.minimum(self.count + found, RECORDS)
        return dataclasses.replace(self, count=count, offenders=offenders, tables=tables)


class Alarm:
    """Warns when all envs fault at once, where no listener would be told.

    Its callback is pure. With an effect, every call of a step would leave JAX's fast path.
    """

    def __init__(self) -> None:
        self._has_rung = False
        patches.cache_programs_with_callbacks()

    @staticmethod
    def cause(fault: jax.Array, before: jax.Array) -> jax.Array:
        """Each env's mask if this step calls for the alarm, and otherwise zeros."""
        return jnp.where(fault.all() & (before.all() | (len(fault) >= _MANY)), fault, 0)

    def ring(self, cause: jax.Array, carrier: jax.Array) -> jax.Array:
        """Returns `carrier`, of integers or flags, as it is. It warns only if that is used."""
        no = jnp.zeros_like(cause.any())

        def call() -> jax.Array:
            return no | jax.pure_callback(self._warn, no, cause, vmap_method="sequential")

        return carrier | jax.lax.cond(cause.any(), call, lambda: no)

    def _warn(self, cause: np.ndarray) -> np.bool_:
        if (mask := np.bitwise_or.reduce(np.asarray(cause))) and not self._has_rung:
            self._has_rung = True
            warnings.warn(
                f"Every one of {len(cause)} envs had a fault in the same step "
                f"({', '.join(Fault.names(mask))}). While that goes on, nothing is learned. "
                "`surefoot check` finds the cause.",
                SurefootWarning,
                stacklevel=1,
            )
        return np.False_
