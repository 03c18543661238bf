"""Keeps an unroll's incidents on the device, with no branch, until it ends."""

import dataclasses
from collections.abc import Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.trees import PyTree, is_float
from surefoot.faults.incidents import Incident
from surefoot.physics.worlds import rows, select

Facts = dict[str, PyTree]  # What `Monitor` knows of one step.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Suspects:
    """The inputs of the first few envs that had an incident. Rows past `count` are empty."""

    count: jax.Array
    index: jax.Array
    fault: jax.Array
    overflow: jax.Array
    evidence: dict[str, jax.Array]

    def with_step(self, facts: Facts) -> Self:
        """Adds the envs with a fault, and the busiest of the first step that only overflowed."""
        fault, overflow, room = facts["fault"], facts["overflow"], len(self.index)
        adds_overflow = ((overflow != 0) & (fault == 0)).any() & ~self.overflow.any()
        order = most_telling(facts, min(room, len(fault)))
        found = (fault != 0).sum(dtype=jnp.int32) + adds_overflow
        rank = jnp.arange(room) - self.count
        index = rows(order, rank)
        evidence = {k: facts["evidence"][k].astype(x.dtype) for k, x in self.evidence.items()}
        new = (index, *rows((fault, overflow, evidence), index))
        old = (self.index, self.fault, self.overflow, self.evidence)
        kept = select((rank >= 0) & (rank < found), new, old)
        return type(self)(jnp.minimum(self.count + found, room), *kept)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeldReports:
    """The masks have a row for each step, or one for all where nobody listens."""

    step: jax.Array
    fault: jax.Array
    overflow: jax.Array
    episodes: jax.Array
    demand: dict[str, jax.Array]  # The peak, over the steps that overflowed.
    suspects: Suspects | None
    step_by_step: bool = dataclasses.field(metadata={"static": True})

    def has_room_for(self, facts: Facts) -> bool:
        """The room was made before any action was seen, for a vector of floats."""
        given, room = facts.get("evidence", {}), self.suspects.evidence if self.suspects else {}
        return all(
            name in given
            and given[name].shape[1:] == x.shape[1:]
            and is_float(given[name]) == is_float(x)
            for name, x in room.items()
        )

    def with_step(self, facts: Facts) -> Self:
        row = jnp.minimum(self.step, len(self.fault) - 1)

        def noted(log: jax.Array, new: jax.Array) -> jax.Array:
            old = jax.lax.dynamic_index_in_dim(log, row, keepdims=False)
            return jax.lax.dynamic_update_index_in_dim(log, old | new, row, 0)

        def peak(old: jax.Array, new: jax.Array) -> jax.Array:
            return jnp.maximum(old, jnp.where(facts["overflow"].any(), new.max(), 0))

        ended = facts["episodes"].sum(dtype=jnp.int32)
        return dataclasses.replace(
            self,
            step=self.step + 1,
            fault=noted(self.fault, facts["fault"]),
            overflow=noted(self.overflow, facts["overflow"]),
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
            for t in np.flatnonzero((fault | overflow).any(axis=1))
        ]

    def suspects_one_by_one(self) -> Iterator[Facts]:
        """On the host. Each is a report for `FaultRecorder.save`, as if of a step of its own."""
        if (found := self.suspects) is None:
            return
        for row in range(found.count):
            is_its = np.arange(self.fault.shape[1]) == found.index[row]
            yield {
                "index": found.index[row : row + 1],
                "fault": is_its * found.fault[row],
                "overflow": is_its * found.overflow[row],
                "evidence": {name: x[row : row + 1] for name, x in found.evidence.items()},
            }


def blank(facts: Facts, steps: int, room: int, step_by_step: bool) -> HeldReports:
    """Only the shapes of `facts` count. There is `room` for that many envs' evidence."""

    def zeros(*shape: int) -> jax.Array:
        return jnp.zeros(shape, jnp.int32)

    suspects, envs = None, facts["fault"].shape[0]
    if "evidence" in facts:
        evidence = {
            k: jnp.zeros((room, *x.shape[1:]), x.dtype) for k, x in facts["evidence"].items()
        }
        suspects = Suspects(zeros(), zeros(room), zeros(room), zeros(room), evidence)
    demand = {name: zeros() for name in facts["demand"]}
    masks = (zeros(steps, envs), zeros(steps, envs))
    return HeldReports(zeros(), *masks, zeros(steps), demand, suspects, step_by_step)


def most_telling(facts: Facts, count: int) -> jax.Array:
    """The envs with a fault, and then those that overflowed."""
    # A full contact buffer marks every env, so the busiest is the one worth keeping.
    load = jnp.where(facts["overflow"] != 0, 1 + facts["demand"].get("rows", 0), 0)
    interest = jnp.where(facts["fault"] != 0, jnp.iinfo(jnp.int32).max, load)
    return jax.lax.top_k(interest, count)[1]
