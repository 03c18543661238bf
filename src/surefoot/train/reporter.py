"""What happens between epochs: counting faults, evaluating, saving, logging, showing progress."""

import collections
import dataclasses
import math
import sys
import threading
import time
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from surefoot.algorithms import networks
from surefoot.algorithms.base import Algorithm
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.core.trees import PyTree, named_leaves
from surefoot.runs import checkpoints, logs
from surefoot.runs.checkpoints import RolloutState
from surefoot.runs.logs import Line
from surefoot.runs.scores import reaches_target
from surefoot.runs.writer import RunWriter
from surefoot.train import devices
from surefoot.train.evaluator import Evaluator
from surefoot.wrappers import Fault, Incident

Sums = dict[str, list[float]]  # A sum and its weight, by name.
_RARE_COUNTS = {
    logs.RUNAWAYS: "runaways",
    logs.LEFT_OUT: "transitions masked",
    logs.OVERFLOWS: "overflows",
    logs.REUSED_STARTS: "reused starts",
    logs.DROPPED: "dropped gradients",
}


class Status(NamedTuple):
    """Of all processes together, after an epoch."""

    signal: int  # That asks for a stop, or 0.
    fault_fraction: float  # 0 while it is within `faults.max_share`.
    counts: dict[str, int]  # Since these processes began.
    episodes: int  # That ended in the epoch.
    episode_sums: dict[str, float]


class Progress:
    """A bar on a terminal; otherwise a plain line for each evaluation, and one a minute."""

    def __init__(self, first_step: int, total_steps: int) -> None:
        self._first_step, self._total = first_step, total_steps
        self._scores: list[str] = []
        self._began = self._printed = time.monotonic()
        self._paced_from: tuple[float, int] | None = None
        self._bar = tqdm(
            total=total_steps,
            initial=first_step,
            file=sys.stdout,
            disable=not sys.stdout.isatty(),
            unit_scale=True,
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}",
        )

    def show(self, line: Line) -> None:
        now, step = time.monotonic(), int(line["step"])
        if is_evaluation := logs.RETURN in line:
            self._scores = _scores_in(line)
        parts = [*self._times(now, step), *self._scores]  # A narrow terminal cuts the end off.
        if logs.TRAINING_RETURN in line and not is_evaluation:
            parts.append(f"training return {line[logs.TRAINING_RETURN]:.1f}")
        if logs.TERRAIN_LEVEL in line:
            parts.append(f"terrain level {line[logs.TERRAIN_LEVEL]:.2f}")
        parts.append(f"faults {line[logs.FAULTS]}")
        parts += [f"{label} {line[name]}" for name, label in _RARE_COUNTS.items() if line.get(name)]
        if logs.SPEED in line:
            parts.append(f"{line[logs.SPEED]:,.0f} steps/s")
        parts.append(f"compile {line[logs.COMPILE_TIME]:.0f} s")
        if not self._bar.disable:
            self._bar.n = min(step, self._total)
            self._bar.set_postfix_str(", ".join(parts))
        elif is_evaluation or now - self._printed > 60:
            self._printed = now
            print(f"step {step:,}/{self._total:,}: {', '.join(parts)}", flush=True)

    def show_untrained(self, line: Line) -> None:
        self._bar.write(f"step 0/{self._total:,}: {', '.join(_scores_in(line))}", sys.stdout)

    def close(self) -> None:
        self._bar.close()

    def _times(self, now: float, step: int) -> list[str]:
        """The pace is that since the first epoch, which has the evaluations but no compiling."""
        so_far = f"{tqdm.format_interval(now - self._began)} so far"
        if step == self._first_step:
            return ["compiling", so_far]
        since, first = self._paced_from = self._paced_from or (now, step)
        if step == first:
            return [so_far]
        left = max(self._total - step, 0) * (now - since) / (step - first)
        return [so_far, f"{tqdm.format_interval(left)} left"]


class Reporter:
    """Process 0's part. A log's line has means since its last one, and totals over the whole run.

    Args:
        header: what all of the run's checkpoints have in common.
        resumed: the header of the checkpoint that the run goes on from.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        config: ConfigDict,
        header: checkpoints.Header,
        resumed: checkpoints.Header | None,
        evaluator: Evaluator,
        writer: RunWriter,
        progress: Progress,
    ) -> None:
        self._algorithm, self._config, self._header = algorithm, config, header
        self._evaluator, self._writer, self._progress = evaluator, writer, progress
        self._since_evaluation: Sums = dict(resumed.since_evaluation) if resumed else {}
        self._since_logged: Sums = {}
        self._earlier = collections.Counter(resumed.totals if resumed else {})
        self._began, self._compile_time, self._walltime = time.monotonic(), 0.0, 0.0
        self._first_speed: Line = {}
        self._unreported: Line = {}
        self._has_warned = False
        self._untrained: networks.Params | None = None

    def score_later(self, learner: PyTree) -> None:
        """Puts off the line of step 0 until training is under way, also in a resumed run."""
        if first := self._writer.unscored_start():
            self._untrained = first.fill(self._algorithm.params(devices.first_replica(learner)))

    def note_epoch(self, metrics: Mapping[str, float], steps: int, seconds: float) -> None:
        _add(self._since_evaluation, {f"training/{k}": v for k, v in metrics.items()}, weight=1)
        if self._first_speed:
            self._walltime += seconds
            _add(self._since_evaluation, {logs.SPEED: steps}, weight=seconds)
        else:  # The first epoch compiles, so its speed serves only until there is another.
            self._compile_time = time.monotonic() - self._began
            self._first_speed = {logs.SPEED: steps / seconds}
            if self._untrained:
                self._evaluator.compile_ahead(networks.policy_params(self._config, self._untrained))
        if metrics.get("grad_norm") == 0 and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "The gradient is exactly zero, so the policy cannot learn. The reward is constant "
                "or a step function of the actions, or every env's gradient is being dropped.",
                SurefootWarning,
                stacklevel=1,
            )

    def note_episodes(self, step: int, status: Status, log: bool) -> None:
        sums = {f"episode/{name}": x for name, x in status.episode_sums.items()}
        for window in (self._since_evaluation, self._since_logged) if status.episodes else ():
            _add(window, sums, weight=status.episodes)
        if log and self._since_logged:
            self._writer.log_episodes({"step": step} | _means(self._since_logged))
            self._since_logged = {}

    def evaluate(self, step: int, learner: PyTree) -> bool:
        """Scores it for the next `report`. Returns whether the target return was reached."""
        self._log_untrained()
        params = self._algorithm.params(devices.first_replica(learner))
        _require_finite(params, step, self._config)
        self._unreported = self._scores(params)
        return reaches_target(self._unreported, self._header.config)

    def report(
        self,
        step: int,
        counts: Mapping[str, int],
        learner: PyTree,
        rollout_state: RolloutState | None,
    ) -> None:
        """Saves if it is given a rollout state."""
        scores, self._unreported = self._unreported, {}
        # Weights & Biases takes steps only in their order, so its live curves would wait for this.
        is_ready = not self._evaluator.is_compiling or self._config.log.wandb_project
        if is_ready and not rollout_state:
            self._log_untrained()
        if rollout_state:
            learner = devices.first_replica(learner)
            params = self._algorithm.params(learner)
            _require_finite(params, step, self._config)
        times = {
            logs.WALLTIME: self._walltime,
            logs.COMPILE_TIME: self._compile_time or time.monotonic() - self._began,
        }
        totals = {name: x + self._earlier[name] for name, x in {**counts, **times}.items()}
        shown = {name: x for name, x in totals.items() if x or name in (logs.FAULTS, *times)}
        line = {"step": step} | self._first_speed | _means(self._since_evaluation) | shown | scores
        if scores:
            self._since_evaluation = {}
        if rollout_state:
            header = dataclasses.replace(
                self._header,
                step=step,
                metrics=line if scores else None,
                totals=totals,
                since_evaluation=dict(self._since_evaluation),
            )
            leaves = named_leaves(params | {checkpoints.LEARNER: learner})
            arrays = {name: np.asarray(leaf) for name, leaf in leaves.items()}
            own_files = self._algorithm.own_files(self._config, header.obs_shapes, learner, step)
            self._writer.save(header, arrays, rollout_state, own_files)
        self._writer.send()
        self._progress.show(line)

    def _log_untrained(self) -> None:
        if self._untrained:
            first = {"step": 0, logs.FAULTS: 0, logs.WALLTIME: 0.0}
            first |= {logs.COMPILE_TIME: self._compile_time} | self._scores(self._untrained)
            self._writer.log_evaluation(first)
            self._progress.show_untrained(first)
            self._untrained = None

    def _scores(self, params: networks.Params) -> Line:
        # The same starts, commands and terrain every time, so that only the policy differs.
        key = np.random.SeedSequence([self._config.seed, 0]).generate_state(1)[0] >> 1
        own = networks.policy_params(self._config, params)
        return self._evaluator.summary(own, jax.random.PRNGKey(int(key)))


class FaultCounter:
    """One process's counts. Devices report to it from their own threads.

    Attributes:
        counts: by the names in `COUNTERS`.
        excess: the highest fraction of recent episodes with a fault, once past `max_share`.
    """

    def __init__(self, num_envs: int, max_share: float) -> None:
        self.counts = dict.fromkeys(logs.COUNTERS, 0)
        self.excess = 0.0
        # At least one episode for each env: at first, the faulty ones are all that have ended.
        self._window = max(num_envs, 100)
        self.max_share = max_share
        self._recent: collections.deque[tuple[int, int]] = collections.deque()
        self._episodes = self._faults = 0
        self._has_advised = False
        self._lock = threading.Lock()

    def clear(self) -> None:
        jax.effects_barrier()
        self.counts, self.excess = dict.fromkeys(logs.COUNTERS, 0), 0.0
        self._recent.clear()
        self._episodes = self._faults = 0

    def on_incident(self, incident: Incident) -> None:
        self.advise(incident)
        masks = incident.fault[incident.fault != 0]
        with self._lock:
            self.counts[logs.FAULTS] += len(masks)
            self.counts[logs.OVERFLOWS] += int(np.count_nonzero(incident.overflow))
            for name, source in logs.FAULT_SOURCES.items():
                self.counts[name] += int(np.count_nonzero(masks & int(source)))
            # A full contact buffer ends every env's episode, and once is not too often.
            cut = int(np.count_nonzero(masks == int(Fault.OVERFLOW)))
            forgiven = max(cut - math.ceil(self.max_share * self._window / 2), 0)
            self._note(incident.episodes - forgiven, len(masks) - forgiven)

    def advise(self, incident: Incident) -> None:
        """Passes on the run's first advice about an overflow, from training or evaluation."""
        with self._lock:
            is_first = bool(incident.advice) and not self._has_advised
            self._has_advised |= is_first
        if is_first:
            hint = "Sizes go in the config's `physics` section."
            warnings.warn(f"{incident.advice} {hint}", SurefootWarning, stacklevel=1)

    def add(self, name: str, count: int) -> None:
        with self._lock:
            self.counts[name] += count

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
        fraction = self._faults / max(self._episodes, self._window)
        if fraction > self.max_share:
            self.excess = max(self.excess, fraction)


def _scores_in(line: Line) -> list[str]:
    scores = [f"return {line[logs.RETURN]:.1f}"]
    if logs.TRACKING_ERROR in line:
        scores.append(f"tracking error {line[logs.TRACKING_ERROR]:.2f}")
    return scores


def _require_finite(params: networks.Params, step: int, config: ConfigDict) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
        keys = [x for x in ("learning_rate", "reward_scaling", "max_cotangent_norm") if x in config]
        raise SurefootError(
            f"The parameters are not finite at step {step:,}, though every input was. Lower "
            f"{' or '.join(keys)}. The last checkpoint is from before."
        )


def _add(window: Sums, sums: Mapping[str, float], weight: float) -> None:
    for name, value in sums.items():
        total, total_weight = window.get(name, (0, 0))
        window[name] = [total + value, total_weight + weight]


def _means(window: Sums) -> Line:
    means = {name: total / weight for name, (total, weight) in window.items()}
    if logs.TRAINING_RETURN in window:
        means[logs.EPISODES] = window[logs.TRAINING_RETURN][1]
    return means
