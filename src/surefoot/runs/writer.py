"""Everything that a run writes as it goes: checkpoints, logs, curves, TensorBoard and W&B."""

import collections
import contextlib
import time
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from surefoot.core import storage
from surefoot.core.errors import SurefootError, SurefootWarning, one_line, optional
from surefoot.core.nested import Settings
from surefoot.runs import checkpoints, logs, plots, run_folder
from surefoot.runs.checkpoints import Checkpoint, RolloutState
from surefoot.runs.logs import Line

_SECONDS_BETWEEN_DRAWINGS = 60  # One takes most of a second, in which nothing trains.


class RunWriter(contextlib.AbstractContextManager["RunWriter"]):
    """Writes one run, inside `run_folder.writing`. Only process 0 has one."""

    def __init__(
        self,
        folder: Path,
        config: ConfigDict,
        env_config: Settings,
        resumed: Checkpoint | None,
        files: Mapping[str, bytes],
    ) -> None:
        self._folder, self._config, self._env_config = folder, config, env_config
        self._resumed, self._files = resumed, files
        self._own: list[Checkpoint] = []
        self._drawn_at, self._has_news = time.monotonic(), False
        self._unsent: dict[float, Line] = collections.defaultdict(dict)  # By step.
        if resumed is None:  # A resumed run keeps its old config until the new one has worked.
            run_folder.write_config(folder, config.to_dict(), env_config)
        self._evaluations = self._cut_logs(resumed.step if resumed else -1)
        # The checkpoint is written first and carries its log line, in case of a kill in between.
        logged = self._evaluations[-1]["step"] if self._evaluations else -1
        if resumed and resumed.header.metrics and resumed.step > logged:
            self.log_evaluation(resumed.header.metrics)
        self._sinks: list[_TensorBoard | _WeightsAndBiases] = []
        if config.log.tensorboard:
            self._sinks.append(_TensorBoard(folder))
        if config.log.wandb_project:
            self._sinks.append(_WeightsAndBiases(folder, config))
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
        self._unsent[line["step"]] |= line

    def send(self) -> None:
        """Gives the sinks all of one step together: Weights & Biases takes each step only once."""
        for step in sorted(self._unsent):
            line = self._unsent.pop(step)
            for sink in self._sinks:
                sink.write(line)

    def unscored_start(self) -> Checkpoint | None:
        """The checkpoint of step 0, while the log is empty."""
        first = checkpoints.folders_in(self._folder)[0]
        return None if self._evaluations or int(first.name) else checkpoints.read(first)

    def save(
        self,
        header: checkpoints.Header,
        arrays: Mapping[str, np.ndarray],
        state: RolloutState,
        own_files: Mapping[str, bytes] | None = None,
    ) -> None:
        """Saves a checkpoint and, if it was evaluated, its log line."""
        if not self._own:  # Over any that is there, which may be damaged.
            for name, contents in self._files.items():
                run_folder.write(self._folder / name, contents)
        self._own.append(checkpoints.save(self._folder, header, arrays, state, own_files))
        if len(self._own) == 1:
            run_folder.write_config(self._folder, self._config.to_dict(), self._env_config)
        if header.metrics:
            self.log_evaluation(header.metrics)
        self._prune()

    def _prune(self) -> None:
        # The one that was resumed stays whole, so that a mistaken resume can be undone exactly.
        whole = {self._own[-1].step, self._resumed and self._resumed.step}
        for folder in checkpoints.folders_in(self._folder):
            if int(folder.name) not in whole:
                checkpoints.remove(folder, only_state=True)
        # What earlier processes saved is never removed.
        self._own = [x for x in self._own[:-1] if x.path.exists()] + self._own[-1:]
        best = checkpoints.best_of(self._own)
        for checkpoint in self._own[: -self._config.keep_checkpoints]:
            if checkpoint is not best:
                checkpoints.remove(checkpoint.path)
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

    def log_evaluation(self, line: Line) -> None:
        self._append(run_folder.METRICS, line)
        self._evaluations.append(line)
        # The sinks get the training episodes from their own log, in finer steps.
        scores = {k: v for k, v in line.items() if not k.startswith("episode/")}
        self._unsent[line["step"]] |= scores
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
            groups = {self._folder.name: [self._evaluations]}
            plots.draw_groups(groups, plots.PANELS, self._folder / "curves.png")
        except (SurefootError, OSError) as error:  # A picture is not worth a run.
            warnings.warn(f"No curves.png: {error}", SurefootWarning, stacklevel=1)


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        writer = optional("tensorboardX", "tensorboard").SummaryWriter
        self._writer = writer(str(folder.absolute() / run_folder.TENSORBOARD))

    def write(self, line: Line) -> None:
        for name, value in line.items():
            if name != "step":
                self._writer.add_scalar(name, value, line["step"])
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, folder: Path, config: ConfigDict) -> None:
        wandb = optional("wandb", "wandb")
        identity = folder / run_folder.WANDB_ID  # So that a resumed run goes on in the same charts.
        if not identity.exists():
            storage.write_atomically(identity, uuid.uuid4().hex.encode())
        try:
            self._run = wandb.init(
                project=config.log.wandb_project,
                name=folder.name,
                id=identity.read_text(),
                resume="allow",
                dir=str(folder),
                config=config.to_dict(),
            )
        except wandb.Error as error:
            raise SurefootError(
                f"Weights & Biases did not start ({one_line(error)}). Run `wandb login`, or set "
                "WANDB_MODE=offline."
            ) from error

    def write(self, line: Line) -> None:
        values = {name: value for name, value in line.items() if name != "step"}
        self._run.log(values, step=line["step"], commit=True)  # Or it waits for the next step.

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
