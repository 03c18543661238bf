"""Settings of the whole process, and its connection to the other processes of a run."""

import contextlib
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

from surefoot.config import keys
from surefoot.core.errors import SurefootError, SurefootWarning, one_line
from surefoot.core.nested import Settings
from surefoot.physics import c_worlds
from surefoot.upstream import patches, warp, xla

TICK_SECONDS = 30.0
_ticking: list[threading.Event] = []


class Cluster(NamedTuple):
    """The first arguments of `jax.distributed.initialize`. Slurm and Open MPI 4 need none."""

    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None


@contextlib.contextmanager
def configured(settings: Settings, trains: bool = False) -> Iterator[None]:
    """Applies the dotted settings that concern the process, before the config is resolved.

    JAX's own are put back after the block, so that one run's do not reach the next.
    """
    fix, deterministic, cache = (
        keys.SHARED[name].checked(name, settings.get(name, keys.SHARED[name].default))
        for name in ("xla.autotuner_fix", "xla.deterministic", "xla.cache")
    )
    if late := xla.add_flags(xla.gpu_flags(fix, deterministic)):
        message = f"Too late for {' '.join(late)}: JAX has started. Put them in XLA_FLAGS instead."
        if trains:
            raise SurefootError(message)
        warnings.warn(message, SurefootWarning, stacklevel=1)
    options: dict[str, object] = _cache_options() if cache else {"enable_compilation_cache": False}
    if fix != "off":
        options["default_matmul_precision"] = "highest"
    if settings.get("precision") == "float64":
        options["enable_x64"] = True
    # Warp allocates outside XLA's pool, which would otherwise take three quarters of the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    warp.hide_kernel_log()
    xla.note_cores(c_worlds.thread_count())
    before = xla.set_jax_options(options)
    try:
        with contextlib.nullcontext() if trains else ticking("compiling and running"):
            yield
    finally:
        xla.set_jax_options(before)


def use_compilation_cache() -> None:
    """For the rest of the process."""
    xla.set_jax_options(_cache_options())


def _cache_options() -> dict[str, object]:
    patches.cache_programs_with_callbacks()
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = xla.jax_option("compilation_cache_dir") or str(home / "surefoot" / "xla")
    # Start-up runs hundreds of tiny programs, and together they are not tiny.
    return {"compilation_cache_dir": folder, "persistent_cache_min_compile_time_secs": 0}


@contextlib.contextmanager
def ticking(doing: str) -> Iterator[None]:
    """Says now and then what a long block is doing. One step can take minutes to compile."""
    began, ended = time.monotonic(), threading.Event()

    def tick() -> None:
        while not ended.wait(TICK_SECONDS):
            so_far = tqdm.format_interval(time.monotonic() - began)
            tqdm.write(f"surefoot: {doing}, {so_far} so far", sys.stderr)

    threading.Thread(target=tick, daemon=True).start()
    _ticking.append(ended)
    try:
        yield
    finally:
        _ticking.remove(ended)
        ended.set()


def stop_ticking() -> None:
    """For a command that is ready, and now runs until it is stopped."""
    for ended in _ticking:
        ended.set()


def narrowed_seed(seed: int) -> int:
    """JAX takes 31 bits. Its last bits alone would make a large seed's run that of a small one."""
    return seed if seed < 2**31 else int(np.random.SeedSequence(seed).generate_state(1)[0]) >> 1


def join(cluster: Cluster) -> None:
    """Connects to the run's other processes, if there are any."""
    tasks = {os.environ.get(x, "1") for x in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")}
    if cluster != Cluster() and None in cluster and tasks == {"1"}:
        raise SurefootError("--coordinator, --num-processes and --process-id go together.")
    if (cluster != Cluster() or tasks != {"1"}) and not jax.distributed.is_initialized():
        _initialize(cluster)
    if not jax.distributed.is_initialized() or jax.process_count() == 1:
        return
    patches.place_models_locally()  # A user's env file may build its model as it is imported.
    # On jax 0.12, an all-reduce between CPUs never returns if one process compiled its program and
    # another loaded it. Only process 0 writes to the cache, so a second run would hang.
    if jax.default_backend() == "cpu":
        xla.set_jax_options({"enable_compilation_cache": False})
    # Collectives connect at their first use, and give up after as little as 30 s. By the first
    # update, compiling and evaluation have put the processes further apart than that.
    total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(jax.local_device_count()))
    total.block_until_ready()
    multihost_utils.sync_global_devices("joined")


def _initialize(cluster: Cluster) -> None:
    if cluster.coordinator is not None and not re.fullmatch(r".+:\d+", cluster.coordinator):
        raise SurefootError(f"--coordinator takes HOST:PORT; got {cluster.coordinator!r}.")
    if xla.backend_has_started():
        raise SurefootError(
            "JAX started before it could join the other processes. Make no arrays while the "
            "config file is imported. Before `fit`, call jax.distributed.initialize() first of all."
        )
    # That service swallows a SIGTERM that comes before our own handler is in place.
    xla.set_jax_options({"enable_preemption_service": False})
    # Under Open MPI 5, JAX 0.12 would ask for mpi4py even where it has been told everything.
    is_open_mpi_5 = (
        "OMPI_COMM_WORLD_SIZE" in os.environ and "OMPI_MCA_orte_hnp_uri" not in os.environ
    )
    detection = "deactivate" if is_open_mpi_5 and None not in cluster else None
    try:
        # A process that fails alone waits this long for the others, and then ends them.
        jax.distributed.initialize(
            *cluster, cluster_detection_method=detection, shutdown_timeout_seconds=30
        )
    except (ValueError, RuntimeError) as error:
        raise SurefootError(
            f"JAX cannot join the other processes ({one_line(error)}). Give them all --coordinator "
            "HOST:PORT, a free port on process 0's host, --num-processes, and a --process-id that "
            "counts from 0."
        ) from error
