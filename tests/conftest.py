import os
import tempfile
from importlib.metadata import version
from pathlib import Path

# These programs are tiny, so compiling them dominates. Child processes inherit the settings.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# The older emitters compile three times faster, and the loop simplifier takes a fifth of the rest.
_OLDER_EMITTERS = "--xla_cpu_use_fusion_emitters=false " * version("jaxlib").startswith("0.10.")
os.environ.setdefault(
    "XLA_FLAGS", f"{_OLDER_EMITTERS}--xla_disable_hlo_passes=simplify-while-loops"
)
os.environ.setdefault("WANDB_MODE", "offline")

os.environ["XDG_STATE_HOME"] = (_STATE := tempfile.TemporaryDirectory()).name  # Trusted files.

from surefoot.core.garbage import rare_full_collections  # noqa: E402

with rare_full_collections():
    import hypothesis
    import jax
    import pytest
    from commands import quicken

    from surefoot.train.runtime import use_compilation_cache

quicken()
use_compilation_cache()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "e2e":
            item.add_marker(pytest.mark.slow)
    # Idle workers take tests from the end of the queue, and would compile these fixtures again.
    items.sort(key=lambda item: item.path.name != "test_faults.py")


@pytest.fixture(autouse=True, scope="session")
def quicker_tracing():
    with rare_full_collections():
        yield


@pytest.fixture(params=["jax", "warp"], scope="module")
def impl(request):
    return request.param


@pytest.fixture(params=["jax", "warp", "c"], scope="module")
def any_impl(request):
    return request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def release_programs():
    """Each compiled program holds memory maps, of which Linux gives a process some 65,000."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    def refuse(*_):
        pytest.fail("A test tried to download Menagerie.")

    monkeypatch.setattr("mujoco_playground._src.mjx_env._clone_with_progress", refuse)
