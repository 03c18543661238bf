"""Orbax for one process's NumPy arrays, in a folder of any name.

Its `CheckpointManager` would not do for a run: it checks no digests, deletes in place, and commits
only folders of its own.
"""

import contextlib
import io
import logging
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from surefoot.core.trees import PyTree
from surefoot.upstream.patching import replaced

# Orbax takes a whole path for a glob pattern, and `gs:/` for a bucket. TensorStore also splits a
# path at backslashes, and refuses `.__lock` and bytes that are not UTF-8.
_MISREAD = re.compile(r"[*?[\\\ud800-\udfff]|..:(/|$)|\.__lock")


def save(folder: Path, tree: PyTree) -> None:
    with _quietly(), _plainly_named(folder.parent) as parent, _checkpointer() as checkpointer:
        checkpointer.save(parent / folder.name, args=ocp.args.PyTreeSave(tree))
    for marker in folder.glob("commit_success.txt"):
        marker.write_text("")  # It names the folder, whose path is about to change.


def load(folder: Path) -> PyTree:
    """Into NumPy arrays, whichever devices they were saved from."""
    with _plainly_named(folder) as readable, _checkpointer() as checkpointer:
        leaves = checkpointer.metadata(readable).item_metadata
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), leaves)
        return checkpointer.restore(readable, ocp.args.PyTreeRestore(restore_args=as_numpy))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """On a full disk, each array's thread logs a traceback of the error that is also raised."""
    with contextlib.ExitStack() as stack:
        for name in ("absl", "asyncio"):
            stack.enter_context(replaced(logging.getLogger(name), "disabled", True))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        try:
            yield
        except (OSError, ValueError):
            time.sleep(1)  # The other writes fail a moment later, and nothing can wait for them.
            raise


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Yields the folder's absolute path, or else a link to it that lasts for the block."""
    folder = folder.absolute()
    if not _MISREAD.search(folder.as_posix()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "folder")
        link.symlink_to(folder, target_is_directory=True)
        yield link


def _checkpointer() -> ocp.Checkpointer:
    """One that does not wait for the run's other processes."""
    options = ocp.options.MultiprocessingOptions()
    if jax.process_count() > 1:
        own = jax.process_index()
        options = ocp.options.MultiprocessingOptions(own, {own}, f"surefoot{own}")
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)
