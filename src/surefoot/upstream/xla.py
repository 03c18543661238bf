"""XLA's flags, JAX's options, and ways around XLA's optimizer.

Flags count only before the backend starts, and an unknown one kills the process.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import jaxlib
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import ArrayLike

from surefoot.upstream.patching import private

_AUTOTUNER_FLAGS = {
    "no_triton_any": "--xla_gpu_triton_gemm_any=false",
    "no_triton": "--xla_gpu_enable_triton_gemm=false",
    "no_autotune": "--xla_gpu_autotune_level=0",
}
# For "results do not match the reference", mildest first. Each includes those before it.
AUTOTUNER_FIXES = ("off", "float32", *_AUTOTUNER_FLAGS)
_DETERMINISM_FLAGS = [
    "--xla_gpu_deterministic_ops=true",
    "--xla_gpu_exclude_nondeterministic_ops=true",
]
T = TypeVar("T")
Device: TypeAlias = jax.Device  # type: ignore[name-defined]


def backend_has_started() -> bool:
    return private("jax._src.xla_bridge:backends_are_initialized", "XLA flags and several hosts")()


def keep_cpu_backend() -> None:
    """Calls to the host need it, and `JAX_PLATFORMS=cuda` leaves it out."""
    platforms = jax_option("platforms")
    if platforms and "cpu" not in platforms.split(","):
        bridge = private("jax._src.xla_bridge", "calls to the host")
        if "cpu" not in (started := bridge.backends()):
            started["cpu"] = bridge._init_backend("cpu")


def cpu_threads(cores: int) -> int:
    """The size of XLA's pool of threads, in a process that may use `cores`."""
    stated = (os.environ.get(name, "") for name in ("PJRT_NPROC", "NPROC"))
    return next((max(int(text), 1) for text in stated if text.isdecimal()), cores)


def note_cores(count: int) -> None:
    """XLA would count all of the host's, also under a CPU quota."""
    if not backend_has_started():
        os.environ.setdefault("NPROC", str(count))


def prefer_cpu_threads(count: int) -> None:
    """XLA splits a large sum over its pool, so the rounding follows the pool's size."""
    if not backend_has_started():
        os.environ.setdefault("PJRT_NPROC", str(count))


def gpu_flags(autotuner_fix: str, deterministic: bool) -> list[str]:
    fixes = AUTOTUNER_FIXES[: AUTOTUNER_FIXES.index(autotuner_fix) + 1]
    flags = [_AUTOTUNER_FLAGS[fix] for fix in fixes if fix in _AUTOTUNER_FLAGS]
    return flags + _DETERMINISM_FLAGS if deterministic else flags


def add_flags(flags: list[str]) -> list[str]:
    """Appends them to XLA_FLAGS, where the last of a name wins. Returns those that are too late."""
    present = os.environ.get("XLA_FLAGS", "").split()
    missing = [flag for flag in flags if flag not in present]
    if not missing or backend_has_started():
        return missing
    os.environ["XLA_FLAGS"] = " ".join(present + missing)
    return []


def prefer_quick_cpu_compiler() -> None:
    """Each of these halves the time to compile. That was on jaxlib 0.10; 0.12 lacks the first."""
    skipped = ("loop_unrolling", "slp_vectorizer")
    flags = {
        "--xla_cpu_use_fusion_emitters": "false",
        "--xla_backend_extra_options": ",".join(f"xla_cpu_disable_{x}=1" for x in skipped),
    }
    if jaxlib.__version__.startswith("0.10."):
        stated = os.environ.get("XLA_FLAGS", "")
        add_flags([f"{flag}={value}" for flag, value in flags.items() if flag not in stated])


def has_tf32(device: Device) -> bool:
    """Whether the device's default float32 matmul keeps only 10 bits: Ampere and later GPUs."""
    capability = str(getattr(device, "compute_capability", "0"))
    major = capability.partition(".")[0]
    return device.platform == "gpu" and major.isdigit() and int(major) >= 8


def computed_once(flags: jax.Array) -> jax.Array:
    """Returns boolean `flags`, which XLA would otherwise work out anew wherever they are used.

    XLA does not copy a square root into its consumers. On a CPU it ignores `optimization_barrier`.
    """
    return jax.lax.sqrt(flags.astype("float32")) != 0


def rare_loop(cond: Callable[[T], jax.Array], body: Callable[[T], T], carry: T) -> T:
    """A `while_loop` that costs nothing when it does not run.

    XLA would move whatever does not depend on `carry` ahead of the loop, where it always runs.
    """
    return set_xla_metadata(
        jax.lax.while_loop(cond, body, carry), _xla_disable_loop_instr_hoisting=True
    )


def jax_option(name: str) -> Any:
    """As this thread sees it."""
    return getattr(jax.config, f"jax_{name}")


def set_jax_options(options: Mapping[str, object]) -> dict[str, object]:
    """Sets them for all threads, and returns the old values of those that changed."""
    before = {
        name: jax_option(name) for name, value in options.items() if jax_option(name) != value
    }
    for name in before:
        jax.config.update(f"jax_{name}", options[name])
    if any("compilation_cache" in name for name in before):
        compilation_cache.reset_cache()  # JAX reads these once, at its first compilation.
    return before


def varying_like(tree: T, reference: ArrayLike) -> T:
    """Marks constants as varying, as `reference` does, so that a loop can carry them."""
    axes = _varying_axes(reference)
    if not axes:
        return tree

    def mark(leaf: jax.Array) -> jax.Array:
        missing = tuple(axes - _varying_axes(leaf))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree)


def _varying_axes(value: ArrayLike) -> frozenset[str]:
    return jax.typeof(value).manual_axis_type.varying
