"""MuJoCo writes the numbers of an XML to six digits, and only its C library can be told more."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from surefoot.upstream.patching import private

_ALL_DIGITS = 17  # Of a float64.


@contextlib.contextmanager
def all_digits() -> Iterator[None]:
    """For what this thread writes in the block."""
    # Windows finds a loaded library by its name. Elsewhere, a module that links to it will do.
    module = private("mujoco._specs", "packing a robot")
    library = ctypes.CDLL("mujoco.dll" if os.name == "nt" else module.__file__)
    usual = library._mjPRIVATE__get_xml_precision()
    library._mjPRIVATE__set_xml_precision(_ALL_DIGITS)
    try:
        yield
    finally:
        library._mjPRIVATE__set_xml_precision(usual)
