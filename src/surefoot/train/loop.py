"""The training loop. Every process runs it, and they decide together when to save and to stop."""

import dataclasses
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from surefoot.algorithms.base import Trainer, TrainState
from surefoot.core.errors import SurefootError
from surefoot.faults import runaways
from surefoot.runs import log_keys
from surefoot.train import devices
from surefoot.train.fault_counter import FaultCounter, sources_in
from surefoot.train.progress import CompileClock
from surefoot.train.reporter import Reporter, Snapshot
from surefoot.train.schedule import Schedule
from surefoot.train.signals import StopRequest
from surefoot.wrappers import autoreset, episode_statistics


class Status(NamedTuple):
    """Of all processes together."""

    signal: int  # That asks for a stop, or 0.
    fault_share: float  # 0 while it is within `faults.max_share`.
    counts: dict[str, int]
    episodes: int
    episode_sums: dict[str, float]


class Outcome(NamedTuple):
    message: str
    signal: int  # That any process got, or 0.


@dataclasses.dataclass
class Loop:
    schedule: Schedule
    counter: FaultCounter
    stop_request: StopRequest
    clock: CompileClock
    reporter: Reporter | None  # Only process 0 has one.

    def run(self, trainer: Trainer, is_resumed: bool) -> Outcome:
        """Trains until the budget is spent or something stops it, and says which."""
        schedule, reporter = self.schedule, self.reporter
        step, (state, epoch, lower) = schedule.first_step, trainer
        del trainer  # APG does not donate its first state, which would stay in memory.
        if is_resumed:
            self.counter.clear()  # Of the steps that Brax takes to start, which were replaced.
        status, reached = self._status(0, {}), False
        if not is_resumed:
            evaluate = schedule.evaluates_first and not status.signal
            with ThreadPoolExecutor(1) as compiler:  # A failure shows again at the first epoch.
                if evaluate and lower and _compiles_beside_evaluation():
                    compiler.submit(lower(state).compile)
                reached = self._report(state, step, status, evaluate=evaluate, save=True, log=False)

        while not (schedule.is_over(step) or reached or status.signal):
            began = time.monotonic() - self.clock.seconds
            state, metrics = epoch(devices.placed(state), step)
            means = {name: float(np.mean(x)) for name, x in jax.device_get(metrics).items()}
            seconds = max(time.monotonic() - self.clock.seconds - began, 1e-6)
            before, step = step, schedule.after_epoch(step)

            envs, episodes, sums = episode_statistics.pop_episode_sums(state.envs)
            envs, filtered = runaways.pop_counts(envs)
            self.counter.on_filtered(**filtered)
            envs, reused = autoreset.pop_reused_starts(envs)
            self.counter.on_reused(reused)
            state, status = state._replace(envs=envs), self._status(episodes, sums)
            if reporter:
                reporter.note_epoch(means, schedule.steps_per_epoch, seconds)
            evaluate = schedule.evaluates(before, step) or status.fault_share > 0
            save = evaluate or status.signal != 0
            log = save or schedule.logs_episodes(before, step)
            reached = self._report(state, step, status, evaluate=evaluate, save=save, log=log)
            if status.fault_share:
                raise self._too_many_faults(step, status)

        message = f"Finished at step {step:,}."
        if reached:
            message = f"Reached the target return at step {step:,}."
        elif status.signal:
            message = f"Stopped at step {step:,}, with everything saved. --resume goes on."
        return Outcome(message, status.signal)

    def _status(self, episodes: int, sums: Mapping[str, float]) -> Status:
        jax.effects_barrier()  # The devices report faults from their own threads.
        own = {**self.counter.counts, **sums}
        row = [self.stop_request.number, self.counter.excess, episodes, *own.values()]
        rows = devices.from_all_processes(np.array(row, np.float64))
        total = dict(zip(own, rows[:, 3:].sum(axis=0).tolist(), strict=True))
        return Status(
            signal=int(rows[:, 0].max()),
            fault_share=float(rows[:, 1].max()),
            counts={name: int(total[name]) for name in log_keys.COUNTERS},
            episodes=int(rows[:, 2].sum()),
            episode_sums={name: total[name] for name in sums},
        )

    def _report(
        self, state: TrainState, step: int, status: Status, *, evaluate: bool, save: bool, log: bool
    ) -> bool:
        """Returns whether the target return was reached."""
        snapshot = None
        if save:
            snapshot = Snapshot(state.learner, devices.gathered_rollout_state(state), evaluate)
        reached, failed = False, True
        try:
            if self.reporter:
                self.reporter.statistics.add_episodes(status.episodes, status.episode_sums)
                if log:
                    self.reporter.log_episodes(step)
                reached = self.reporter.report(step, status.counts, snapshot)
            failed = False
        finally:  # The other processes must hear of a failure, or they would wait for ever.
            rows = devices.from_all_processes(np.array([reached, failed]))
        if rows[:, 1].any():
            raise SurefootError("Process 0 failed; its output says why.")
        return bool(rows[:, 0].any())

    def _too_many_faults(self, step: int, status: Status) -> SurefootError:
        return SurefootError(
            f"Stopped at step {step:,}: {status.fault_share:.0%} of recent episodes ended in a "
            f"fault, above faults.max_share={self.counter.max_share}. Bad values were in: "
            f"{sources_in(status.counts)}. `surefoot explain` on this run finds the cause."
        )


def _compiles_beside_evaluation() -> bool:
    """A GPU times kernels as it compiles, so it must be idle, and hosts must compile in step."""
    return jax.default_backend() == "cpu" and jax.process_count() == 1
