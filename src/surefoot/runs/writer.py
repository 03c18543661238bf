"""Everything that a run writes as it goes: checkpoints, logs, curves and sinks."""

import contextlib
import time
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.core.nested import Settings
from surefoot.runs import checkpoints, curves, logs, run_folder, sinks
from surefoot.runs.checkpoints import Checkpoint
from surefoot.runs.log_keys import Line
from surefoot.runs.rollout_state import RolloutState

_SECONDS_BETWEEN_DRAWINGS = 60  # One takes most of a second, in which nothing trains.


class RunWriter(contextlib.AbstractContextManager["RunWriter"]):
    """Writes one run, inside `run_folder.writing`. Only process 0 has one."""

    def __init__(
        self, folder: Path, config: ConfigDict, env_config: Settings, resumed: Checkpoint | None
    ) -> None:
        self._folder, self._config, self._env_config = folder, config, env_config
        self._resumed = resumed
        self._own: list[Checkpoint] = []
        self._drawn_at, self._has_news = time.monotonic(), False
        self._unsent: Line = {}
        if resumed is None:  # A resumed run keeps its old config until the new one has worked.
            run_folder.write_config(folder, config.to_dict(), env_config)
        self._evaluations = self._cut_logs(resumed.step if resumed else -1)
        # The checkpoint is written first and carries its log line, in case of a kill in between.
        logged = self._evaluations[-1]["step"] if self._evaluations else -1
        if resumed and resumed.header.metrics and resumed.step > logged:
            self._log_evaluation(resumed.header.metrics)
        self._sinks = sinks.open_sinks(folder, config)
        self.send()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            self.send()
            self._draw()
        finally:
            for sink in self._sinks:
                sink.close(failed=error_type is not None)

    def log_episodes(self, line: Line) -> None:
        self._append(run_folder.EPISODES, line)
        self._unsent |= line

    def send(self) -> None:
        """Gives the sinks all of one step together: Weights & Biases takes each step only once."""
        line, self._unsent = self._unsent, {}
        for sink in self._sinks if line else ():
            sink.write(line)

    def save(
        self,
        header: checkpoints.Header,
        arrays: Mapping[str, np.ndarray],
        state: RolloutState,
        own_files: Mapping[str, bytes] | None = None,
    ) -> None:
        """Saves a checkpoint and, if it was evaluated, its log line."""
        self._own.append(checkpoints.save(self._folder, header, arrays, state, own_files))
        if len(self._own) == 1:
            run_folder.write_config(self._folder, self._config.to_dict(), self._env_config)
        if header.metrics:
            self._log_evaluation(header.metrics)
        self._prune()

    def _prune(self) -> None:
        # The one that was resumed stays whole, so that a mistaken resume can be undone exactly.
        whole = {self._own[-1].step, self._resumed and self._resumed.step}
        for folder in checkpoints.folders_in(self._folder):
            if int(folder.name) not in whole:
                checkpoints.remove_rollout_state(folder)
        # What earlier processes saved is never removed.
        self._own = [x for x in self._own[:-1] if x.path.exists()] + self._own[-1:]
        best = checkpoints.best_of(self._own)
        for checkpoint in self._own[: -self._config.keep_checkpoints]:
            if checkpoint is not best:
                checkpoints.remove(checkpoint)
                self._own.remove(checkpoint)

    def _cut_logs(self, step: int) -> list[Line]:
        """Cuts both logs back to `step`, and returns the evaluations that are left."""
        metrics, episodes = self._folder / run_folder.METRICS, self._folder / run_folder.EPISODES
        lines = {path: logs.read(path) for path in (metrics, episodes)}
        kept = {path: [x for x in log if x["step"] <= step] for path, log in lines.items()}
        # Episodes always run past the checkpoint after a kill, and are then simply logged again.
        if len(kept[metrics]) < len(lines[metrics]):
            copy, *_ = [logs.set_aside(path) for path in lines if path.exists()]
            message = f"The log ran past the last checkpoint. It was cut, and is whole in {copy}."
            warnings.warn(message, SurefootWarning, stacklevel=1)
        for path in lines:
            logs.cut(path, step)
        return kept[metrics]

    def _log_evaluation(self, line: Line) -> None:
        self._append(run_folder.METRICS, line)
        self._evaluations.append(line)
        # The sinks get the training episodes from their own log, in finer steps.
        self._unsent |= {k: v for k, v in line.items() if not k.startswith("episode/")}
        self._has_news = len(self._evaluations) > 1  # One point is no curve.
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_DRAWINGS:
            self._draw()

    def _append(self, name: str, line: Line) -> None:
        try:
            logs.append(self._folder / name, line)
        except OSError as error:
            raise run_folder.write_failure(f"to {self._folder / name}", error) from error

    def _draw(self) -> None:
        if not self._has_news:
            return
        self._drawn_at, self._has_news = time.monotonic(), False
        try:
            curves.draw({self._folder.name: self._evaluations}, self._folder / "curves.png")
        except (SurefootError, OSError) as error:  # A picture is not worth a run.
            warnings.warn(f"No curves.png: {error}", SurefootWarning, stacklevel=1)
