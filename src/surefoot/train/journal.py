"""Everything that a run writes as it goes: checkpoints, the log, curves and sinks."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from surefoot.errors import SurefootError, SurefootWarning, one_line
from surefoot.train import checkpoints, curves, run_folder, sinks


class Journal(contextlib.AbstractContextManager["Journal"]):
    """Writes one run. Only process 0 has one, and it holds the run's lock."""

    def __init__(self, folder: Path, config: ConfigDict, last: checkpoints.Checkpoint | None):
        self._folder = folder
        self._config = config
        self._own: list[checkpoints.Checkpoint] = []
        self._lines = run_folder.read_metrics(folder)
        self._sinks = sinks.open_sinks(folder, config)
        # The checkpoint is written first and carries its log line, in case of a kill in between.
        if last and last.header["metrics"] and last.step > self.last_logged_step:
            self._log(last.header["metrics"])

    def __exit__(self, *_: object) -> None:
        for sink in self._sinks:
            sink.close()

    @property
    def last_logged_step(self) -> int:
        return self._lines[-1]["step"] if self._lines else -1

    def record(self, params: dict[str, Any], header: dict[str, Any]) -> None:
        """Saves a checkpoint and, if it was evaluated, its log line."""
        header = header | {"config": self._config.to_dict()}
        self._own.append(checkpoints.save(self._folder, params, header))
        if header["metrics"] and header["step"] > self.last_logged_step:
            self._log(header["metrics"])
        # What earlier processes left is never removed.
        best = max(self._own, key=lambda checkpoint: (checkpoint.score, checkpoint.step))
        for checkpoint in self._own[: -self._config.keep_checkpoints]:
            if checkpoint is not best:
                checkpoints.remove(checkpoint)
                self._own.remove(checkpoint)

    def _log(self, line: dict[str, Any]) -> None:
        try:
            run_folder.append_metrics(self._folder, line)
        except OSError as error:
            raise SurefootError(
                f"Could not write to {self._folder / run_folder.METRICS} ({one_line(error)}). "
                "Nothing is lost: make room on the disk, then go on with --resume."
            ) from error
        self._lines.append(line)
        for sink in self._sinks:
            sink.write(line)
        if len(self._lines) > 1:  # One point is no curve, and start-up is spared the import.
            self._draw()

    def _draw(self) -> None:
        try:
            curves.draw({self._folder.name: self._lines}, self._folder / "curves.png")
        except (SurefootError, OSError) as error:  # A picture is not worth a run.
            warnings.warn(f"No curves.png: {error}", SurefootWarning, stacklevel=1)
