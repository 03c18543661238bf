"""Finds the step at which a blow-up began."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from mujoco import mjx

from surefoot.core.env import State, physics_of
from surefoot.faults.detection import normalized_parts
from surefoot.faults.records import FaultRecord

CALM = 20.0  # A speed that ordinary motion reaches.
FAST = 100.0
_STILL = 1e-3
_RATES = (1.5, 1.1, 1.01)  # A blow-up often ends much faster than it began.
_DIP = 3  # An oscillation can hide its growth for this many steps.
_DECADE, _DECADE_GROWTH = 10, 2.5  # A steady acceleration at most doubles a speed twice running.


class Onset(NamedTuple):
    start: int  # The index of the last size before the growth.
    rate: float


@dataclasses.dataclass(frozen=True)
class Growth:
    """How a blow-up grew.

    Attributes:
        of: "qvel", or "obs" for an env that has none.
        steps: how many steps it grew for, the failing one included.
        first_step: the first of those, counted from 1 in the episode.
        rate: its typical factor for each step.
        start: the largest magnitude before it.
        seen_in: the "record", or where that has too short a history, a "replay" of the episode.
        may_be_earlier: it was under way at the first step that is known.
    """

    of: str
    steps: int
    first_step: int
    rate: float
    start: float
    seen_in: Literal["record", "replay"]
    may_be_earlier: bool = False

    def __str__(self) -> str:
        when = f"step {self.first_step} of the episode"
        if self.steps == 1 and not self.may_be_earlier:
            return f"The growth began in that very step, {when}, from {self.start:.3g}."
        how = f"|{self.of}| grew {self.rate:.3g} times a step, from {self.start:.3g}"
        if self.may_be_earlier:
            return (
                f"The growth began before {when}, where the record begins: {how}. For earlier "
                "steps, raise faults.history, or FaultRecorder's history."
            )
        when += f", and took {self.steps} steps"
        if self.seen_in == "replay":
            return f"By a replay of the episode, the growth began at about {when}: {how}."
        return f"The growth began at {when}: {how}."


def size_of(state: State) -> float:
    """The largest speed, or the largest observation of an env without speeds."""
    physics = physics_of(state)
    watched = [physics.qvel] if isinstance(physics, mjx.Data) else normalized_parts(state.obs)
    leaves = [np.asarray(x, float).ravel() for x in watched]
    return float(np.abs(np.concatenate([[0.0], *leaves])).max())


def find(sizes: Sequence[float]) -> Onset:
    """Where the geometric growth that ends a series begins. Without any, at its last step."""
    known = np.asarray(sizes)
    if not np.isfinite(known[-1]):
        known = known[:-1]
    padded = np.pad(np.maximum(known, _STILL), (_DIP - 1, 0), "edge")
    gains = np.diff(np.log(np.lib.stride_tricks.sliding_window_view(padded, _DIP).max(axis=1)))
    start, rate = len(gains), 1.0
    for least in _RATES:
        start = _extended(gains, start, np.log(least))
        if start < len(gains):
            rate = float(np.exp(np.median(gains[start:])))
            if known[start] <= CALM and rate >= least**2:
                break
    return Onset(min(start, len(sizes) - 2), rate)


def _extended(gains: np.ndarray, start: int, least: float) -> int:
    """Goes back from `start` for as long as the steps gain `least` on average."""
    lead = 0.0
    for index in reversed(range(start)):
        lead += gains[index] - least
        if lead > 0:
            start, lead = index, 0.0
        elif lead < -(_DIP - 0.5) * least:
            break
    return start


def goes_on(sizes: Sequence[float]) -> bool:
    """Whether a series ends in a growth that is geometric, though too slow to be a fault yet."""
    if len(sizes) <= 2 * _DECADE:
        return False
    first, middle, last = (max(sizes[: len(sizes) - i * _DECADE][-_DIP:]) for i in (2, 1, 0))
    return last > FAST and last > _DECADE_GROWTH * middle > _DECADE_GROWTH**2 * first


def of_fault(
    record: FaultRecord, step: Sequence[float], episode: Sequence[float] | None
) -> Growth | None:
    """Returns None for a bad value that did not grow.

    Args:
        record: the fault.
        step: the sizes before and after its step.
        episode: those of a replay from the episode's start, if that has a fault too.
    """
    name = "qvel" if "physics/qacc_warmstart" in record.arrays else "obs"
    past = [np.abs(row).max() for row in record.history.get("qvel", ())]
    sizes, last = [*past, *step], record.age + 1
    start, rate = find(sizes)
    steps = len(sizes) - 1 - start
    if steps == 1 and not step[1] > step[0] and step[0] <= FAST:
        return None
    is_cut = start == 0 and steps < last and (steps > 1 or step[0] > CALM)
    if is_cut and episode is not None:
        replayed = find(episode)
        if (length := min(len(episode) - 1 - replayed.start, last)) > steps:
            return Growth(
                name, length, last + 1 - length, replayed.rate, episode[replayed.start], "replay"
            )
    if rate == 1 and not np.isfinite(step[1]):
        return None
    return Growth(name, steps, last + 1 - steps, rate, float(sizes[start]), "record", is_cut)
