"""Divides a run into epochs, and says after which of them to evaluate or to log."""

import dataclasses
import functools
import math

from surefoot.algorithms.base import Budget

_LOGS_PER_EVALUATION = 10


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Epochs are short, because only between them can a run report or be stopped."""

    budget: Budget
    num_evals: int
    first_step: int = 0

    @functools.cached_property
    def updates_per_epoch(self) -> int:
        """A run that was made longer may need shorter epochs, to end where an unbroken one does."""
        usual, left = self._usual_length, self._updates - self._updates_by(self.first_step)
        shortest = max(self.budget.max_updates_per_epoch // 8, 1)  # Or the host would set the pace.
        return next((n for n in range(usual, shortest - 1, -1) if left % n == 0), usual)

    @property
    def last_step(self) -> int:
        """The budget, rounded up to whole epochs."""
        return self.budget.warmup_steps + self._updates * self.budget.steps_per_update

    @property
    def steps_per_epoch(self) -> int:
        return self.updates_per_epoch * self.budget.steps_per_update

    def is_over(self, step: int) -> bool:
        return step >= self.last_step

    def after_epoch(self, step: int) -> int:
        return max(step, self.budget.warmup_steps) + self.steps_per_epoch

    @property
    def evaluates_first(self) -> bool:
        return self.num_evals > 1

    def evaluates(self, before: int, after: int) -> bool:
        """Whether to evaluate after the epoch between these steps."""
        return self._crosses(before, after, self._intervals)

    def logs_episodes(self, before: int, after: int) -> bool:
        return self._crosses(before, after, self._intervals * _LOGS_PER_EVALUATION)

    @property
    def _intervals(self) -> int:
        return max(self.num_evals - 1, 1)

    @functools.cached_property
    def _usual_length(self) -> int:
        """Where there is one, a length that ends on the budget and on each evaluation."""
        updates = self._updates_by(self.budget.total_steps)
        longest = min(max(updates // (2 * self._intervals), 1), self.budget.max_updates_per_epoch)
        between_evals = math.ceil(updates / self._intervals)
        lengths = range(longest, longest // 2, -1)
        return min(lengths, key=lambda n: (-updates % n, -between_evals % n))

    @property
    def _updates(self) -> int:
        epochs = math.ceil(self._updates_by(self.budget.total_steps) / self._usual_length)
        return epochs * self._usual_length

    def _updates_by(self, step: int) -> int:
        return -(-max(step - self.budget.warmup_steps, 0) // self.budget.steps_per_update)

    def _crosses(self, before: int, after: int, parts: int) -> bool:
        return after * parts // self.last_step > before * parts // self.last_step
