"""Keeps an unroll's incidents on the device, with no branch, until it ends."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.trees import PyTree, is_float
from surefoot.faults.incidents import Incident
from surefoot.physics.worlds import rows, select

Facts = dict[str, PyTree]  # What `Monitor` knows of one step.


class Column(NamedTuple):
    name: str
    shape: tuple[int, ...]  # For one env.
    dtype: str


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Suspects:
    """The inputs of the first few envs that had an incident. Rows past `count` are empty.

    There is one table for each dtype, because each costs a GPU a kernel on every step.
    """

    count: jax.Array
    who: jax.Array  # Each one's index, fault mask and overflow mask.
    tables: dict[str, jax.Array]
    columns: tuple[Column, ...] = dataclasses.field(metadata={"static": True})

    def has_room_for(self, evidence: dict[str, jax.Array]) -> bool:
        """The room was made before any action was seen, for a vector of floats."""
        return all(
            name in evidence
            and evidence[name].shape[1:] == shape
            and is_float(evidence[name]) == is_float(self.tables[dtype])
            for name, shape, dtype in self.columns
        )

    def with_step(self, facts: Facts) -> Self:
        """Adds the envs with a fault, and the busiest of the first step that only overflowed."""
        fault, overflow, room = facts["fault"], facts["overflow"], len(self.who)
        faults_so_far = jnp.cumsum(fault != 0, dtype=jnp.int32)
        rank, faults = jnp.arange(room) - self.count, faults_so_far[-1]
        index = (faults_so_far <= rank[:, None]).sum(axis=1, dtype=jnp.int32)  # With no sort.
        found = faults
        if facts["demand"]:  # Only Warp overflows.
            load = jnp.where(fault == 0, load_of(facts), 0)
            index = jnp.where(rank < faults, index, jnp.argmax(load).astype(jnp.int32))
            found += load.any() & ~self.who[:, 2].any()

        def table(dtype: str) -> jax.Array:
            own = [rows(facts["evidence"][x.name], index) for x in self.columns if x.dtype == dtype]
            return jnp.concatenate([x.reshape(room, -1).astype(dtype) for x in own], axis=1)

        who = jnp.stack([index, *rows((fault, overflow), index)], axis=1)
        new = (who, {dtype: table(dtype) for dtype in self.tables})
        who, tables = select((rank >= 0) & (rank < found), new, (self.who, self.tables))
        return type(self)(jnp.minimum(self.count + found, room), who, tables, self.columns)

    def reports(self, num_envs: int) -> Iterator[Facts]:
        """On the host. Each is for `FaultRecorder.save`, as if of a step of its own."""
        for row, (index, fault, overflow) in enumerate(self.who[: self.count]):
            evidence, ends = {}, dict.fromkeys(self.tables, 0)
            for name, shape, dtype in self.columns:
                start, ends[dtype] = ends[dtype], ends[dtype] + math.prod(shape)
                evidence[name] = self.tables[dtype][row, start : ends[dtype]].reshape(1, *shape)
            is_its = np.arange(num_envs) == index
            masks = {"fault": is_its * fault, "overflow": is_its * overflow}
            yield masks | {"index": [index], "evidence": evidence}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeldReports:
    """The masks have a row for each step, or one for all where nobody listens."""

    step: jax.Array
    masks: jax.Array  # By row: each env's fault, and each env's overflow.
    episodes: jax.Array
    demand: dict[str, jax.Array]  # The peak, over the steps that overflowed.
    suspects: Suspects | None
    step_by_step: bool = dataclasses.field(metadata={"static": True})

    @property
    def fault(self) -> jax.Array:
        return self.masks[:, 0]

    @property
    def overflow(self) -> jax.Array:
        return self.masks[:, 1]

    def has_room_for(self, facts: Facts) -> bool:
        return self.suspects is None or self.suspects.has_room_for(facts["evidence"])

    def with_step(self, facts: Facts) -> Self:
        row = jnp.minimum(self.step, len(self.masks) - 1)
        masks = jnp.stack([facts["fault"], facts["overflow"]])
        masks |= jax.lax.dynamic_index_in_dim(self.masks, row, keepdims=False)
        ended = facts["episodes"].sum(dtype=jnp.int32)

        def peak(old: jax.Array, new: jax.Array) -> jax.Array:
            return jnp.maximum(old, jnp.where(facts["overflow"].any(), new.max(), 0))

        return dataclasses.replace(
            self,
            step=self.step + 1,
            masks=jax.lax.dynamic_update_index_in_dim(self.masks, masks, row, 0),
            episodes=jax.lax.dynamic_update_index_in_dim(self.episodes, ended, row, 0),
            demand=jax.tree.map(peak, self.demand, facts["demand"]),
            suspects=self.suspects and self.suspects.with_step(facts),
        )

    def incidents(self, advice: str | None) -> list[Incident]:
        """On the host. The advice goes with the first overflow."""
        fault, overflow = np.asarray(self.fault), np.asarray(self.overflow)
        first = np.argmax(overflow.any(axis=1))
        return [
            Incident(fault[t], overflow[t], int(self.episodes[t]), advice if t == first else None)
            for t in np.flatnonzero(np.any(self.masks, axis=(1, 2)))
        ]


def blank(facts: Facts, steps: int, room: int, step_by_step: bool) -> HeldReports:
    """Only the shapes of `facts` count. There is `room` for that many envs' evidence."""

    def zeros(*shape: int) -> jax.Array:
        return jnp.zeros(shape, jnp.int32)

    suspects = None
    if "evidence" in facts:
        columns = tuple(Column(k, x.shape[1:], x.dtype.name) for k, x in facts["evidence"].items())
        tables = {
            dtype: jnp.zeros(
                (room, sum(math.prod(x.shape) for x in columns if x.dtype == dtype)), dtype
            )
            for dtype in sorted({x.dtype for x in columns})
        }
        suspects = Suspects(zeros(), zeros(room, 3), tables, columns)
    masks = zeros(steps, 2, *facts["fault"].shape)
    demand = {name: zeros() for name in facts["demand"]}
    return HeldReports(zeros(), masks, zeros(steps), demand, suspects, step_by_step)


def load_of(facts: Facts) -> jax.Array:
    """A full contact buffer marks every env, so the busiest is the one worth a record."""
    return jnp.where(facts["overflow"] != 0, 1 + facts["demand"].get("rows", 0), 0)
