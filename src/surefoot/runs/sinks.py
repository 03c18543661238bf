"""Optional copies of the log, in TensorBoard and in Weights & Biases."""

import uuid
from pathlib import Path
from typing import Protocol

from ml_collections import ConfigDict

from surefoot.core import storage
from surefoot.core.errors import SurefootError, one_line, optional
from surefoot.runs.log_keys import Line
from surefoot.runs.run_folder import TENSORBOARD, WANDB_ID


class Sink(Protocol):
    def write(self, line: Line) -> None: ...

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        writer = optional("tensorboardX", "tensorboard").SummaryWriter
        self._writer = writer(str(folder.absolute() / TENSORBOARD))

    def write(self, line: Line) -> None:
        for name, value in line.items():
            if name != "step" and value is not None:
                self._writer.add_scalar(name, value, line["step"])
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, folder: Path, config: ConfigDict) -> None:
        wandb = optional("wandb", "wandb")
        identity = folder / WANDB_ID  # So that a resumed run goes on in the same charts.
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


def open_sinks(folder: Path, config: ConfigDict) -> list[Sink]:
    opened: list[Sink] = [TensorBoard(folder)] if config.log.tensorboard else []
    return opened + ([WeightsAndBiases(folder, config)] if config.log.wandb_project else [])
