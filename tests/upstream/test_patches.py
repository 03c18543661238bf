"""The list of patches is whole, and none reaches another process."""

import gc
import importlib
import pkgutil

import pytest
from commands import Fresh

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


@pytest.mark.slow
@pytest.mark.newest
def test_a_program_that_we_cached_does_not_crash_a_plain_jax(tmp_path):
    plain = "import jax; f = jax.jit(lambda x: jax.pure_callback(lambda y: 2 * y, x, x)); "
    plain += "assert f(jax.numpy.ones(())) == 2"
    ours = "from surefoot.upstream import patches; patches.cache_programs_with_callbacks(); "
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    for code in (ours + plain, plain, ours + plain):
        Fresh([], ["-c", code], **cache).finish()
        assert list(tmp_path.glob("jit__lambda*"))
