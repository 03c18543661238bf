"""Orbax for one process's NumPy arrays, without waiting for the run's other processes."""

from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp


def save_arrays(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    with _checkpointer() as checkpointer:
        checkpointer.save(folder.absolute(), args=ocp.args.PyTreeSave(arrays))
    for marker in folder.glob("commit_success.txt"):
        marker.write_text("")  # It names the folder, whose path is about to change.


def load_arrays(folder: Path) -> dict[str, np.ndarray]:
    with _checkpointer() as checkpointer:
        return checkpointer.restore(folder.absolute())


def _checkpointer() -> ocp.Checkpointer:
    options = ocp.options.MultiprocessingOptions()
    if jax.process_count() > 1:
        own = jax.process_index()
        options = ocp.options.MultiprocessingOptions(own, {own}, f"surefoot{own}")
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)
