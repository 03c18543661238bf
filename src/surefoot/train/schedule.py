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
        """Where it can, a length that ends on the budget and on each evaluation."""
        updates = self._updates_by(self.budget.total_steps)
        longest = min(max(updates // (2 * self._intervals), 1), self.budget.max_updates_per_epoch)
        between_evals = math.ceil(updates / self._intervals)
        lengths = range(longest, longest // 2, -1)
        length = min(lengths, key=lambda n: (-updates % n, -between_evals % n))
        done = self._updates_by(self.first_step)
        if done % length == 0:
            return length
        # The run was made longer, and its old epochs do not line up with these.
        return next(n for n in range(length, 0, -1) if (updates - done) % n == 0)

    @property
    def steps_per_epoch(self) -> int:
        return self.updates_per_epoch * self.budget.steps_per_update

    def is_over(self, step: int) -> bool:
        return step >= self.budget.total_steps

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

    def _updates_by(self, step: int) -> int:
        return -(-max(step - self.budget.warmup_steps, 0) // self.budget.steps_per_update)

    def _crosses(self, before: int, after: int, parts: int) -> bool:
        total = self.budget.total_steps
        return after * parts // total > before * parts // total
