import os

# These programs are tiny, so compiling them dominates. Child processes inherit the settings.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("WANDB_MODE", "offline")

import hypothesis
import jax
import pytest

from surefoot.core.garbage import rare_full_collections
from surefoot.train.runtime import use_compilation_cache
from surefoot.upstream import xla

OLDER_EMITTERS = "--xla_cpu_use_fusion_emitters=false"  # They compile three times faster.
if OLDER_EMITTERS not in xla.flags_in_force() and xla.accepts([OLDER_EMITTERS]):
    os.environ["XLA_FLAGS"] = " ".join([*xla.flags_in_force(), OLDER_EMITTERS])
use_compilation_cache()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def quicker_tracing():
    with rare_full_collections():
        yield


@pytest.fixture(params=["jax", "warp"], scope="module")
def impl(request):
    return request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """Each compiled program holds memory maps, of which a process has only so many."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    def refuse(*_):
        pytest.fail("A test tried to download Menagerie.")

    monkeypatch.setattr("mujoco_playground._src.mjx_env._clone_with_progress", refuse)
