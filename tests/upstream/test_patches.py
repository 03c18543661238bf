"""The list of patches is whole."""

import gc
import importlib
import pkgutil

import surefoot
from surefoot.upstream.patches import PATCHES
from surefoot.upstream.patching import TracePatch


def test_every_function_that_is_swapped_for_a_trace_is_listed():
    for package in ("physics", "upstream", "wrappers", "diagnose"):
        for module in pkgutil.iter_modules([f"{surefoot.__path__[0]}/{package}"]):
            importlib.import_module(f"surefoot.{package}.{module.name}")
    patches = [x for x in gc.get_objects() if type(x) is TracePatch]
    names = {name for patch in patches for _, name, _ in patch._targets}
    listed = " ".join(patch.target for patch in PATCHES)
    assert len(names) > 15
    assert not [x for x in names if f"`{x}`" not in listed and f".{x}`" not in listed]
