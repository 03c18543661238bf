"""Gives Orbax and Playground a name for a folder that they read as it is written.

Both go through etils, which takes a whole path for a glob pattern and `gs:/` for a bucket.
TensorStore also splits a path at backslashes, and refuses `.__lock` and bytes that are not UTF-8.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

_MISREAD = re.compile(r"[*?[\\\ud800-\udfff]|..:(/|$)|\.__lock")


@contextlib.contextmanager
def plainly_named(folder: Path) -> Iterator[Path]:
    """Yields the folder's absolute path, or else a link to it that lasts for the block."""
    folder = folder.absolute()
    if not _MISREAD.search(folder.as_posix()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "folder")
        link.symlink_to(folder, target_is_directory=True)
        yield link
