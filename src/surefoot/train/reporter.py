"""Process 0's work between epochs: it evaluates, saves, logs and shows the progress."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from surefoot.algorithms import networks
from surefoot.algorithms.base import Algorithm
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.core.trees import PyTree, named_leaves
from surefoot.runs import checkpoints
from surefoot.runs.log_keys import Line
from surefoot.runs.rollout_state import RolloutState
from surefoot.runs.scores import reaches_target
from surefoot.runs.writer import RunWriter
from surefoot.train import devices
from surefoot.train.evaluator import Evaluator
from surefoot.train.progress import CompileClock, Progress
from surefoot.train.statistics import TrainingStatistics


class Snapshot(NamedTuple):
    """A state to save."""

    learner: PyTree
    rollout_state: RolloutState
    evaluate: bool


@dataclasses.dataclass
class Reporter:
    algorithm: Algorithm
    config: ConfigDict
    header: checkpoints.Header  # With what every checkpoint of this run has in common.
    evaluator: Evaluator
    writer: RunWriter
    progress: Progress
    clock: CompileClock
    statistics: TrainingStatistics
    _has_warned: bool = False

    def note_epoch(self, metrics: Mapping[str, float], steps: int, seconds: float) -> None:
        self.statistics.add_epoch(metrics, steps, seconds)
        if metrics.get("grad_norm") == 0 and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "The gradient is exactly zero, so the policy cannot learn. The reward is constant "
                "or a step function of the actions, or every env's gradient is being dropped.",
                SurefootWarning,
                stacklevel=1,
            )

    def log_episodes(self, step: int) -> None:
        if line := self.statistics.take_episodes_line(step):
            self.writer.log_episodes(line)

    def report(self, step: int, counts: Mapping[str, int], snapshot: Snapshot | None) -> bool:
        """Returns whether the target return was reached."""
        learner = snapshot and devices.first_replica(snapshot.learner)
        scores: Line = {}
        if snapshot:
            params = self.algorithm.params(learner)
            _require_finite(params, step, self.config)
            scores = self._scores(params, step) if snapshot.evaluate else {}
        totals = self.statistics.totals(counts, self.clock.seconds)
        line = self.statistics.line(step, totals) | scores
        if snapshot:
            if scores:
                self.statistics.since_evaluation = {}
            header = dataclasses.replace(
                self.header,
                step=step,
                metrics=line if scores else None,
                totals=totals,
                since_evaluation=dict(self.statistics.since_evaluation),
            )
            arrays = named_leaves(params | {checkpoints.LEARNER: learner})
            host_arrays = {name: np.asarray(leaf) for name, leaf in arrays.items()}
            own_files = self.algorithm.own_files(self.config, header.obs_shapes, learner, step)
            self.writer.save(header, host_arrays, snapshot.rollout_state, own_files)
        self.writer.send()
        self.progress.show(line)
        return reaches_target(scores, self.header.config)

    def _scores(self, params: networks.Params, step: int) -> Line:
        # The key follows from the step alone, so a resumed run is scored on the same starts.
        key = np.random.SeedSequence([self.config.seed, step]).generate_state(1)[0] >> 1
        own = networks.policy_params(self.config, params)
        return self.evaluator.summary(own, jax.random.PRNGKey(int(key)))


def _require_finite(params: networks.Params, step: int, config: ConfigDict) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
        keys = [x for x in ("learning_rate", "reward_scaling", "max_cotangent_norm") if x in config]
        raise SurefootError(
            f"The parameters are not finite at step {step:,}, though every input was. Lower "
            f"{' or '.join(keys)}. The last checkpoint is from before."
        )
