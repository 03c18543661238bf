"""Counts a run's faults, and notices when there are too many."""

import collections
import math
import threading
import warnings

import jax
import numpy as np

from surefoot.core.errors import SurefootWarning
from surefoot.runs.log_keys import (
    COUNTERS,
    DROPPED,
    FAULT_SOURCES,
    FAULTS,
    LEFT_OUT,
    OVERFLOWS,
    REUSED_STARTS,
    RUNAWAYS,
)
from surefoot.wrappers import Fault, Incident

_MIN_WINDOW = 100


class FaultCounter:
    """One process's counts. Devices report to it from their own threads.

    Attributes:
        counts: by the names in `COUNTERS`.
        excess: the highest share of recent episodes that ended in a fault, once past `max_share`.
    """

    def __init__(self, num_envs: int, max_share: float) -> None:
        self.counts = dict.fromkeys(COUNTERS, 0)
        self.excess = 0.0
        # At least one episode for each env: at first, the faulty ones are all that have ended.
        self._window = max(num_envs, _MIN_WINDOW)
        self.max_share = max_share
        self._recent: collections.deque[tuple[int, int]] = collections.deque()
        self._episodes = self._faults = 0
        self._has_advised = False
        self._lock = threading.Lock()

    def clear(self) -> None:
        jax.effects_barrier()
        self.counts, self.excess = dict.fromkeys(COUNTERS, 0), 0.0
        self._recent.clear()
        self._episodes = self._faults = 0

    def on_incident(self, incident: Incident) -> None:
        self.advise(incident)
        by_step = [step.fault[step.fault != 0] for step in incident.steps]
        masks = np.concatenate(by_step)
        with self._lock:
            self.counts[FAULTS] += len(masks)
            for name, source in FAULT_SOURCES.items():
                self.counts[name] += int(np.count_nonzero(masks & int(source)))
            for step, faults in zip(incident.steps, by_step, strict=True):
                self.counts[OVERFLOWS] += int(np.count_nonzero(step.overflow))
                # A full contact buffer ends every env's episode, and once is not too often.
                cut = int(np.count_nonzero(faults == int(Fault.OVERFLOW)))
                forgiven = max(cut - math.ceil(self.max_share * self._window / 2), 0)
                self._note(step.episodes - forgiven, len(faults) - forgiven)

    def advise(self, incident: Incident) -> None:
        """Passes on the run's first advice about an overflow, from training or evaluation."""
        with self._lock:
            is_first = bool(incident.advice) and not self._has_advised
            self._has_advised |= is_first
        if is_first:
            hint = "Sizes go in the config's `physics` section."
            warnings.warn(f"{incident.advice} {hint}", SurefootWarning, stacklevel=1)

    def on_dropped(self, envs: int) -> None:
        with self._lock:
            self.counts[DROPPED] += envs

    def on_filtered(self, left_out: int = 0, runaways: int = 0) -> None:
        with self._lock:
            self.counts[LEFT_OUT] += left_out
            self.counts[RUNAWAYS] += runaways

    def on_reused(self, starts: int) -> None:
        with self._lock:
            self.counts[REUSED_STARTS] += starts

    def _note(self, episodes: int, faults: int) -> None:
        if not episodes:
            return
        self._recent.append((episodes, faults))
        self._episodes += episodes
        self._faults += faults
        while self._episodes - self._recent[0][0] >= self._window:
            old_episodes, old_faults = self._recent.popleft()
            self._episodes -= old_episodes
            self._faults -= old_faults
        share = self._faults / max(self._episodes, self._window)
        if share > self.max_share:
            self.excess = max(self.excess, share)


def sources_in(counts: dict[str, int]) -> str:
    """Such as "qvel (12), obs (3)"."""
    found = [(name.rpartition("/")[2], counts[name]) for name in FAULT_SOURCES]
    return ", ".join(f"{name} ({n})" for name, n in sorted(found, key=lambda x: -x[1]) if n)
