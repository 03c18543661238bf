"""One training run. Every process runs the loop, and they decide together when to save and stop."""

import contextlib
import dataclasses
import functools
import math
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Self

import jax
import numpy as np
from ml_collections import ConfigDict

from surefoot.algorithms.base import Algorithm, Budget, Trainer, TrainState
from surefoot.core import nested
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.envs.objects import Objects
from surefoot.faults import runaways
from surefoot.runs import checkpoints, logs, run_folder, scores
from surefoot.runs.checkpoints import Checkpoint
from surefoot.runs.writer import RunWriter
from surefoot.train import devices, environments, resuming, runtime
from surefoot.train.reporter import FaultCounter, Progress, Reporter, Status
from surefoot.train.setup import Setup
from surefoot.upstream import envs
from surefoot.wrappers import autoreset, episode_statistics

_LOGS_PER_EVALUATION = 10


@devices.exhaustion_explained("num_envs, num_eval_envs or the batch's sizes")
def train(
    algorithm: Algorithm,
    config: ConfigDict,
    folder: Path,
    resume: bool,
    own: Objects,
    earlier: Setup | None,
    from_source: Settings,
    asked: Settings,
) -> tuple[int, Setup]:
    """Returns the signal that stopped the run or 0, and its setup.

    Args:
        earlier: the setup of a run of another seed, so that this one need not compile.
        from_source: what `--config` said, which the checkpoints keep for a resume to compare with.
        asked: what the user set this time.
    """
    is_writer = jax.process_index() == 0
    if is_writer and not resume:
        run_folder.require_free(folder)
    with contextlib.ExitStack() as stack:
        compiling = stack.enter_context(contextlib.ExitStack())
        compiling.enter_context(runtime.ticking("compiling"))
        last = checkpoints.latest(folder) if resume else None
        before = environments.for_resuming(last, config, asked) if last else {}
        source = last or (checkpoints.to_start_from(config.init_from) if config.init_from else None)
        setup = earlier and earlier.moved_to(config, folder, before, source)
        setup = setup or Setup(algorithm, config, own, folder, before, source)

        if is_writer:
            stack.enter_context(run_folder.writing(folder, resume))
        last = resuming.latest_checkpoint(folder) if resume else None  # Again, under the lock.
        params = resuming.starting_params(
            algorithm, config, last, setup.abstract_params, setup.interface
        )
        schedule = Schedule(algorithm.budget(config), config.num_evals, last.step if last else 0)
        conclusion = _already_done(algorithm, config, schedule, last)
        if is_writer:
            env_config = nested.unflatten(nested.flatten(envs.config_of(setup.env)))
            writer = stack.enter_context(RunWriter(folder, config, env_config, last, setup.files))
            changed = resuming.changes(algorithm, config, last) if last else {}
            print(conclusion or setup.describe(folder, schedule.first_step, changed), flush=True)
        if conclusion:
            return 0, setup

        stop, reporter = stack.enter_context(StopRequest()), None
        if is_writer:
            headers = setup.header(config, folder, last, from_source), last.header if last else None
            progress = Progress(schedule.first_step, schedule.budget.total_steps)
            stack.callback(progress.close)
            reporter = Reporter(algorithm, config, *headers, setup.evaluator, writer, progress)
        only_at_stops = algorithm.saves_replay_only_at_stops
        loop = Loop(schedule, setup.counter, stop, reporter, compiling.close, only_at_stops)
        conclusion, stopped_by = loop.run(
            setup.start(config, schedule.updates_per_epoch, last, params),
            is_new=not last,
            is_trained=config.init_from is not None,
        )
    if is_writer:
        print(f"{conclusion} The run is in {folder}", flush=True)
        if better := checkpoints.better_than_latest(folder):
            print(better, flush=True)
    return stopped_by or stop.number, setup


@dataclasses.dataclass
class Loop:
    schedule: "Schedule"
    counter: FaultCounter
    stop: "StopRequest"
    reporter: Reporter | None  # Only process 0 has one.
    on_compiled: Callable[[], None]
    saves_replay_only_at_stops: bool

    def run(self, trainer: Trainer, is_new: bool, is_trained: bool) -> tuple[str, int]:
        """Trains until the budget is spent or something stops it. Returns why, and any signal."""
        schedule = self.schedule
        step, (state, epoch) = schedule.first_step, trainer
        del trainer  # APG does not donate its first state, which would stay in memory.
        status, reached = self._exchange(0, {}), False
        if is_new:
            evaluate = schedule.evaluates_first and is_trained and not status.signal
            reached = self._report(state, step, status, evaluate=evaluate, save=True, log=False)
        if self.reporter and schedule.evaluates_first:
            self.reporter.score_later(state.learner)

        while step < schedule.last_step and not (reached or status.signal):
            began = time.perf_counter()
            state, metrics = epoch(devices.placed(state), step)
            means = {name: float(np.mean(x)) for name, x in jax.device_get(metrics).items()}
            seconds = time.perf_counter() - began
            if self.reporter:
                self.reporter.note_epoch(means, schedule.steps_per_epoch, seconds)
            self.on_compiled()

            before, step = step, schedule.after_epoch(step)
            state, status = self._pop_counts(state)
            evaluate = schedule.evaluates(before, step) or status.fault_fraction > 0
            save = evaluate or status.signal != 0
            log = save or schedule.logs_episodes(before, step)
            with runtime.ticking("evaluating") if evaluate else contextlib.nullcontext():
                reached = self._report(state, step, status, evaluate=evaluate, save=save, log=log)
            if status.fault_fraction:
                raise self._too_many_faults(step, status)

        conclusion = f"Finished at step {step:,}."
        if reached:
            conclusion = f"Reached the target return at step {step:,}."
        elif status.signal:
            conclusion = f"Stopped at step {step:,}, with everything saved. --resume goes on."
        return conclusion, status.signal

    def _pop_counts(self, state: TrainState) -> tuple[TrainState, Status]:
        """Empties the sums that the envs keep on the device."""
        envs, episodes, sums = episode_statistics.pop_episode_sums(state.envs)
        envs, filtered = runaways.pop_counts(envs)
        envs, reused = autoreset.pop_reused_starts(envs)
        for name, count in (filtered | {"reused_starts": reused}).items():
            self.counter.add(f"training/{name}", count)
        return state._replace(envs=envs), self._exchange(episodes, sums)

    def _exchange(self, episodes: int, sums: dict[str, float]) -> Status:
        jax.effects_barrier()  # The devices report faults from their own threads.
        own = {**self.counter.counts, **sums}
        row = [self.stop.number, self.counter.excess, episodes, *own.values()]
        rows = devices.from_all_processes(np.array(row, np.float64))
        total = dict(zip(own, rows[:, 3:].sum(axis=0).tolist(), strict=True))
        return Status(
            signal=int(rows[:, 0].max()),
            fault_fraction=float(rows[:, 1].max()),
            counts={name: int(total[name]) for name in logs.COUNTERS},
            episodes=int(rows[:, 2].sum()),
            episode_sums={name: total[name] for name in sums},
        )

    def _report(
        self, state: TrainState, step: int, status: Status, *, evaluate: bool, save: bool, log: bool
    ) -> bool:
        """Returns whether the target return was reached."""

        def score(reporter: Reporter) -> bool:
            reporter.note_episodes(step, status, log)
            return evaluate and reporter.evaluate(step, state.learner)

        reached = self._by_reporter(score)
        stops = reached or status.signal or status.fault_fraction or step >= self.schedule.last_step
        if self.saves_replay_only_at_stops and not stops:
            state = state._replace(replay=None)
        gathered = devices.gathered_rollout_state(state) if save else None
        self._by_reporter(lambda x: x.report(step, status.counts, state.learner, gathered))
        return reached

    def _by_reporter(self, task: Callable[[Reporter], bool | None]) -> bool:
        """Process 0 does it, and every process gets the answer."""
        answer, failed = False, True
        try:
            answer = bool(self.reporter and task(self.reporter))
            failed = False
        finally:  # The other processes must hear of a failure, or they would wait for ever.
            rows = devices.from_all_processes(np.array([answer, failed]))
        if rows[:, 1].any():
            raise SurefootError("Process 0 failed; its output says why.")
        return bool(rows[:, 0].any())

    def _too_many_faults(self, step: int, status: Status) -> SurefootError:
        names = sorted(logs.FAULT_SOURCES, key=lambda name: -status.counts[name])
        found = [f"{x.rpartition('/')[2]} ({status.counts[x]})" for x in names if status.counts[x]]
        return SurefootError(
            f"Stopped at step {step:,}: {status.fault_fraction:.0%} of recent episodes ended in a "
            f"fault, above faults.max_share={self.counter.max_share}. Bad values were in: "
            f"{', '.join(found)}. `surefoot explain` on this run finds the cause. If it is the "
            "policy's actions, a higher faults.max_share lets it learn to avoid them."
        )


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Divides a run into epochs, and says after which of them to evaluate or to log.

    Epochs are short, because only between them can a run report or be stopped.
    """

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


class StopRequest(contextlib.ExitStack):
    """Turns Ctrl-C and SIGTERM into a stop after the epoch. A second Ctrl-C stops at once.

    Attributes:
        number: the signal that arrived, or 0.
    """

    number = 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, self._on_signal)
                self.callback(
                    signal.signal, number, signal.SIG_DFL if previous is None else previous
                )
        return self

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if self.number and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number


def _already_done(
    algorithm: Algorithm, config: ConfigDict, schedule: Schedule, last: Checkpoint | None
) -> str | None:
    if schedule.first_step >= schedule.budget.total_steps:
        limit = algorithm.budget_key
    elif (
        last
        and scores.is_same_task(last.header.config, config.to_dict())
        and scores.reaches_target(last.header.metrics, config.to_dict())
    ):
        limit = "target_return"
    else:
        return None
    changed = [x for x in resuming.changes(algorithm, config, last) if x != limit] if last else []
    unsaved = f" Until then, {', '.join(changed)} will stay as before." if changed else ""
    return f"The run is complete at step {schedule.first_step:,}. Raise {limit} to go on.{unsaved}"
