"""Process-wide settings, which must be made before JAX's backend starts."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from surefoot.config.keys import PROCESS
from surefoot.core.errors import SurefootError, SurefootWarning, one_line
from surefoot.core.nested import Settings
from surefoot.train import heartbeat, launchers
from surefoot.upstream import patches, warp, xla

_TRITON_ANY = "--xla_gpu_triton_gemm_any"
_FIX_FLAGS = {
    "no_triton_any": f"{_TRITON_ANY}=false",
    "no_triton": "--xla_gpu_enable_triton_gemm=false",
    "no_autotune": "--xla_gpu_autotune_level=0",
}
_DETERMINISM_FLAGS = (
    "--xla_gpu_deterministic_ops=true",
    "--xla_gpu_exclude_nondeterministic_ops=true",
)


class Cluster(NamedTuple):
    """Explicit `jax.distributed` settings. Slurm needs none, and Open MPI only the first."""

    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None


@contextlib.contextmanager
def configured(settings: Settings, refuse_late_flags: bool = False) -> Iterator[None]:
    """Applies the dotted settings that concern the process, before the config is resolved.

    JAX's own are put back after the block, so that one run's do not reach the next.
    """
    own = {
        name: key.checked(name, settings.get(name, key.default)) for name, key in PROCESS.items()
    }
    fixes = xla.AUTOTUNER_FIXES[1 : xla.AUTOTUNER_FIXES.index(own["xla.autotuner_fix"]) + 1]
    flags = [_FIX_FLAGS[fix] for fix in fixes if fix in _FIX_FLAGS]
    add_xla_flags([*flags, *_DETERMINISM_FLAGS * own["xla.deterministic"]], refuse_late_flags)
    options: dict[str, object]
    options = _cache_options() if own["xla.cache"] else {"enable_compilation_cache": False}
    if fixes:
        options["default_matmul_precision"] = "highest"
    if settings.get("precision") == "float64":
        options["enable_x64"] = True
    # Warp allocates outside XLA's pool, which would otherwise take three quarters of the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    warp.hide_kernel_log()
    before = xla.set_jax_options(options)
    try:
        with heartbeat.beating():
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


def add_xla_flags(flags: list[str], refuse_if_late: bool = False) -> None:
    """Adds to XLA_FLAGS. The user's own stay, except the one that a fix exists to turn off."""
    present = xla.flags_in_force()
    flags = [flag for flag in flags if flag not in present]
    if flags and xla.backend_has_started():
        message = f"Too late for {' '.join(flags)}: JAX has started. Put them in XLA_FLAGS instead."
        if refuse_if_late:
            raise SurefootError(message)
        _warn(message)
        return
    for flag in flags:
        own = [other for other in present if xla.flag_name(other) == xla.flag_name(flag)]
        if own and xla.flag_name(flag) != _TRITON_ANY:
            _warn(f"Keeping your {own[-1]} in XLA_FLAGS instead of {flag}.")
        elif not xla.accepts([flag]):
            _warn(f"Leaving out {flag}, which this jaxlib does not know.")
        else:
            if own:
                _warn(f"Replacing your {own[-1]} with {flag}, as xla.autotuner_fix asks.")
            present = [other for other in present if other not in own] + [flag]
            os.environ["XLA_FLAGS"] = " ".join(present)


def join(cluster: Cluster) -> None:
    """Connects to the run's other processes, if there are any."""
    given = [value is not None for value in cluster]
    launched = launchers.is_one_of_several()
    if jax.distributed.is_initialized():
        _compile_alike()
        return
    if not (any(given) or launched):
        return
    if not (all(given) or launched):
        raise SurefootError("--coordinator, --num-processes and --process-id go together.")
    if all(given) and not 0 <= (cluster.process_id or 0) < (cluster.num_processes or 0):
        raise SurefootError("--process-id counts from 0 and must be below --num-processes.")
    if cluster.coordinator is not None and not re.fullmatch(r".+:\d+", cluster.coordinator):
        raise SurefootError(f"--coordinator takes HOST:PORT; got {cluster.coordinator!r}.")
    if xla.backend_has_started():
        raise SurefootError(
            "JAX started before it could join the other processes. Make no arrays while the "
            "config file is imported. Before `fit`, call jax.distributed.initialize() first of all."
        )
    # That service swallows a SIGTERM that comes before our own handler is in place.
    xla.set_jax_options({"enable_preemption_service": False})
    _initialize(cluster)
    patches.place_models_locally()  # A user's env file may build its model as it is imported.
    _compile_alike()
    if jax.process_count() > 1:
        # Collectives connect at their first use, and give up after as little as 30 s. By the first
        # update, compiling and evaluation have put the processes further apart than that.
        total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(jax.local_device_count()))
        total.block_until_ready()
        multihost_utils.sync_global_devices("joined")


def _initialize(cluster: Cluster) -> None:
    found = launchers.placement()
    if idle := launchers.idle_gpus():
        _warn(
            f"{idle} of this node's GPUs stay idle, because tasks that share a node get one each. "
            "Start one task for each node or for each GPU, or set JAX_LOCAL_DEVICE_IDS."
        )
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            found.num_processes if cluster.num_processes is None else cluster.num_processes,
            found.process_id if cluster.process_id is None else cluster.process_id,
            local_device_ids=found.local_device_ids,
            # A process that fails alone waits this long for the others, and then ends them.
            shutdown_timeout_seconds=30,
        )
    except (ValueError, RuntimeError) as error:
        # Under Open MPI 5, later releases of JAX ask for mpi4py to find the coordinator.
        if isinstance(error, RuntimeError) and "mpi4py" not in str(error):
            raise
        raise SurefootError(
            f"JAX cannot find this launcher's other processes ({one_line(error)}). Give them all "
            "--coordinator HOST:PORT, a free port on process 0's host, or set "
            "JAX_COORDINATOR_ADDRESS. Open MPI needs no more; others also need --num-processes "
            "and --process-id."
        ) from error


def _compile_alike() -> None:
    """On jax 0.12, an all-reduce between CPUs never returns if one process compiled its program
    and another loaded it. Only process 0 writes to the cache, so a second run would hang.
    """
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        xla.set_jax_options({"enable_compilation_cache": False})


def _warn(message: str) -> None:
    warnings.warn(message, SurefootWarning, stacklevel=1)
