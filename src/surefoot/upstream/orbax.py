"""Orbax for one process's NumPy arrays, without waiting for the run's other processes."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from surefoot.core.trees import PyTree
from surefoot.upstream.paths import plainly_named

_MANIFEST, _PROCESS_0 = "manifest.ocdbt", "ocdbt.process_0"


def save_arrays(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    with plainly_named(folder.parent) as parent, _checkpointer() as checkpointer:
        checkpointer.save(parent / folder.name, args=ocp.args.PyTreeSave(arrays))
    for marker in folder.glob("commit_success.txt"):
        marker.write_text("")  # It names the folder, whose path is about to change.


def load_arrays(folder: Path) -> dict[str, np.ndarray]:
    is_unmerged = (folder / _PROCESS_0).exists() and not (folder / _MANIFEST).exists()
    view = _as_if_merged(folder) if is_unmerged else plainly_named(folder)
    with view as readable, _checkpointer() as checkpointer:
        return checkpointer.restore(readable)


def load_tree(folder: Path) -> PyTree:
    """Into NumPy arrays, whichever devices they were saved from."""
    with plainly_named(folder) as readable, _checkpointer() as checkpointer:
        leaves = checkpointer.metadata(readable).item_metadata
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), leaves)
        return checkpointer.restore(readable, ocp.args.PyTreeRestore(restore_args=as_numpy))


@contextlib.contextmanager
def _as_if_merged(folder: Path) -> Iterator[Path]:
    """Release 0.1.0 let Orbax glob a name like `net[64,64]`, so it found no store to merge.

    The arrays are whole in the store of the one process that wrote them.
    """
    with tempfile.TemporaryDirectory() as scratch:
        for path in (*folder.iterdir(), *(folder / _PROCESS_0).iterdir()):
            Path(scratch, path.name).symlink_to(path.absolute())
        yield Path(scratch)


def _checkpointer() -> ocp.Checkpointer:
    options = ocp.options.MultiprocessingOptions()
    if jax.process_count() > 1:
        own = jax.process_index()
        options = ocp.options.MultiprocessingOptions(own, {own}, f"surefoot{own}")
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)
