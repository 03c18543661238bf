"""What a listener is told about faults and overflows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Incident(NamedTuple):
    """A step, or under `refill="unroll"` an unroll, with a fault or an overflow on one device."""

    fault: np.ndarray  # Each env's `Fault` mask.
    overflow: np.ndarray  # Each env's overflow mask.
    episodes: int  # Episodes that ended on this device since its last incident, these included.
    advice: str | None  # With the first overflow: the sizes that would be enough.

    @property
    def steps(self) -> Sequence["Incident"]:
        """One for each step that had any. Count with these: an unroll's masks are their union."""
        return (self,)


class _OfUnroll(Incident):
    steps: Sequence[Incident] = ()


def merged(steps: Sequence[Incident]) -> Incident:
    faults, overflows, episodes, advice = zip(*steps, strict=True)
    fault, overflow = np.bitwise_or.reduce(faults), np.bitwise_or.reduce(overflows)
    incident = _OfUnroll(fault, overflow, sum(episodes), next(filter(None, advice), None))
    incident.steps = tuple(steps)
    return incident
