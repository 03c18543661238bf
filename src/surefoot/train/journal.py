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

    def __init__(
        self,
        folder: Path,
        config: ConfigDict,
        env_config: dict[str, Any],
        last: checkpoints.Checkpoint | None,
    ) -> None:
        self._folder, self._config, self._env_config = folder, config, env_config
        self._own: list[checkpoints.Checkpoint] = []
        self._lines = run_folder.read_metrics(folder)
        self._sinks = sinks.open_sinks(folder, config)
        if last is None:  # A resumed run keeps its old config until the new one has worked.
            run_folder.write_config(folder, config.to_dict(), env_config)
        valid = sum(line["step"] <= (last.step if last else -1) for line in self._lines)
        if valid < len(self._lines):
            copy = run_folder.set_aside_metrics(folder, self._lines, valid)
            del self._lines[valid:]
            message = f"The log ran past the last checkpoint. It was cut, and is whole in {copy}."
            warnings.warn(message, SurefootWarning, stacklevel=1)
        # The checkpoint is written first and carries its log line, in case of a kill in between.
        if last and last.header["metrics"] and last.step > self._last_logged_step:
            self._log(last.header["metrics"])

    def __exit__(self, *_: object) -> None:
        for sink in self._sinks:
            sink.close()

    @property
    def _last_logged_step(self) -> int:
        return self._lines[-1]["step"] if self._lines else -1

    def record(self, params: dict[str, Any], header: dict[str, Any]) -> None:
        """Saves a checkpoint and, if it was evaluated, its log line."""
        header = header | {"config": self._config.to_dict()}
        self._own.append(checkpoints.save(self._folder, params, header))
        if len(self._own) == 1:
            run_folder.write_config(self._folder, self._config.to_dict(), self._env_config)
        if header["metrics"]:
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
