"""Watches over a run between Brax's epochs: it evaluates, saves, reports and stops."""

import collections
import contextlib
import math
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from surefoot.errors import SurefootError, SurefootWarning
from surefoot.train import checkpoints, ledger
from surefoot.train.journal import Journal
from surefoot.train.progress import CompileClock, Progress

_MAX_UPDATES_PER_EPOCH = 8


class Schedule(NamedTuple):
    """A run in short epochs, because only between epochs can Brax report or be stopped."""

    first_step: int
    total_steps: int
    steps_per_update: int
    num_evals: int

    @property
    def intervals(self) -> int:
        return max(self.num_evals - 1, 1)

    @property
    def updates_per_epoch(self) -> int:
        updates = math.ceil(self.total_steps / self.steps_per_update)
        longest = min(max(updates // (2 * self.intervals), 1), _MAX_UPDATES_PER_EPOCH)
        between_evals = math.ceil(updates / self.intervals)
        lengths = range(longest, longest // 2, -1)
        return min(lengths, key=lambda length: (-updates % length, -between_evals % length))

    @property
    def steps_per_epoch(self) -> int:
        return self.updates_per_epoch * self.steps_per_update

    @property
    def epochs(self) -> int:
        return max(math.ceil((self.total_steps - self.first_step) / self.steps_per_epoch), 0)

    def evaluates_at(self, step: int) -> bool:
        if step == 0:
            return self.num_evals > 1
        before = (step - self.steps_per_epoch) * self.intervals // self.total_steps
        return step * self.intervals // self.total_steps > before


class Stop(Exception):
    """Leaves Brax's loop, which has no other way out. The message says why."""


class Supervisor:
    """Brax calls `after_epoch`, inside the `watching` block.

    Attributes:
        evaluator: Brax's, set once the networks exist. Only process 0 uses it.
        header: what each checkpoint needs to rebuild the policy.
    """

    def __init__(
        self,
        config: ConfigDict,
        schedule: Schedule,
        counts: ledger.Ledger,
        journal: Journal | None,
        resumed: checkpoints.Checkpoint | None,
    ) -> None:
        self.evaluator: Any = None
        self.header: dict[str, Any] = {}
        self.step = schedule.first_step
        self._config, self._schedule = config, schedule
        self._ledger, self._journal = counts, journal
        self._is_resumed = resumed is not None
        self._earlier = collections.Counter(resumed.header["totals"] if resumed else {})
        self._interrupted = self._warned_of_zero_gradient = False
        self._clock = CompileClock()
        self._progress: Progress | None = None
        self._walltime = 0.0
        self._mark = (time.monotonic(), 0.0)
        self._epochs: list[dict[str, float]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._clock)
            if self._journal:
                self._progress = Progress(self.step, self._schedule.total_steps)
                stack.callback(self._progress.close)
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            yield

    def after_epoch(self, params: Any, metrics: dict[str, Any]) -> None:
        """Runs on every process; `params` is None on all but the first."""
        if params is not None and not metrics:
            self._before_training(params)
            return
        jax.effects_barrier()
        self.step += self._schedule.steps_per_epoch
        self._note_epoch(metrics)
        own = [self._interrupted, round(1e4 * self._ledger.excess), *self._ledger.counts.values()]
        rows = _from_all_processes(own)
        interrupted, excess = bool(rows[:, 0].any()), rows[:, 1].max() / 1e4
        counts = dict(zip(ledger.COUNTERS, rows[:, 2:].sum(axis=0).tolist(), strict=True))

        reached, failed = False, True
        try:
            if params is not None:
                evaluate = bool(excess) or self._schedule.evaluates_at(self.step)
                reached = self._report(params, counts, evaluate=evaluate, save=interrupted)
            failed = False
        finally:  # The other processes must hear of a failure, or they would wait for ever.
            reached, failed = _from_all_processes([reached, failed]).max(axis=0).tolist()
        if failed:
            raise SurefootError("Process 0 failed; its output says why.")
        if excess:
            raise SurefootError(
                f"Stopped at step {self.step:,}: {excess:.0%} of recent episodes ended in a fault, "
                f"above faults.max_share={self._config.faults.max_share}. Bad values were in: "
                f"{ledger.sources_in(counts)}. `surefoot explain` on this run finds the cause."
            )
        self._stop_if(reached, interrupted)
        self._mark = (time.monotonic(), self._clock.seconds)

    def _stop_if(self, reached: bool, interrupted: bool) -> None:
        if reached:
            raise Stop(f"Reached the target return at step {self.step:,}.")
        if interrupted:
            raise Stop(f"Stopped at step {self.step:,}, with the policy saved. --resume goes on.")

    def _before_training(self, params: Any) -> None:
        reached = False
        if not self._is_resumed:
            evaluate = self._schedule.evaluates_at(0) and not self._interrupted
            reached = self._report(params, dict(self._ledger.counts), evaluate=evaluate, save=True)
        if jax.process_count() == 1:  # Other processes are already in their first epoch.
            self._stop_if(reached, self._interrupted)
        self._mark = (time.monotonic(), self._clock.seconds)

    def _note_epoch(self, metrics: dict[str, Any]) -> None:
        compiling = self._clock.seconds - self._mark[1]
        seconds = max(time.monotonic() - self._mark[0] - compiling, 1e-6)
        self._walltime += seconds
        self._epochs.append({k: float(v) for k, v in metrics.items()} | {"seconds": seconds})
        if self._epochs[-1].get("training/grad_norm") == 0 and not self._warned_of_zero_gradient:
            self._warned_of_zero_gradient = True
            warnings.warn(
                "The gradient is exactly zero, so the policy cannot learn. The reward is constant "
                "or a step function of the actions, or every env's gradient is being dropped.",
                SurefootWarning,
                stacklevel=1,
            )

    def _report(self, params: Any, counts: dict[str, int], *, evaluate: bool, save: bool) -> bool:
        """Returns whether the target return was reached."""
        assert self._journal and self._progress
        line: dict[str, Any] = {"step": self.step, **self._training_metrics()}
        if evaluate or save:
            params = jax.device_get(params)
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
                raise SurefootError(
                    f"The parameters are not finite at step {self.step:,}, though every input was. "
                    "Lower learning_rate or reward_scaling. The last checkpoint is from before."
                )
        if evaluate:
            results = self.evaluator.run_evaluation(params, {})
            unused = [k for k, v in results.items() if "episode_fault/" in k and v == 0]
            line |= {k: float(v) for k, v in results.items() if k not in unused}
            self._epochs.clear()
        timing = {"training/walltime": self._walltime, "training/compile_time": self._clock.seconds}
        totals = {k: v + self._earlier[k] for k, v in (counts | timing).items()}
        line |= {k: v for k, v in totals.items() if v or k in (ledger.FAULTS, *timing)}
        if evaluate or save:
            header = {"step": self.step, "metrics": line if evaluate else None, "totals": totals}
            parts = dict(zip(("normalizer", "policy", "value"), params, strict=False))
            self._journal.record(parts, self.header | header)
        self._progress.show(line)
        target = self._config.target_return
        return target is not None and line.get(checkpoints.RETURN, -math.inf) >= target

    def _training_metrics(self) -> dict[str, float]:
        """Means since the last evaluation."""
        if not self._epochs:
            return {}
        means = {key: float(np.mean([e[key] for e in self._epochs])) for key in self._epochs[0]}
        speed = self._schedule.steps_per_epoch / means.pop("seconds")
        return means | {"training/sps": speed}

    def _on_signal(self, number: int, _frame: Any) -> None:
        if self._interrupted and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._interrupted = True


def _from_all_processes(values: list[Any]) -> np.ndarray:
    """One row for each process."""
    row = np.array(values, np.int64)
    if jax.process_count() == 1:
        return row[None]
    return multihost_utils.process_allgather(row.astype(np.uint32)).astype(np.int64)
