"""Every patch of another library, with its reason. Those that work around a bug are made here."""

import functools
import inspect
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from surefoot.core.trees import PyTree
from surefoot.upstream.patching import find, private
from surefoot.upstream.xla import Device


class Patch(NamedTuple):
    target: str
    lasts: str
    reason: str


_PROCESS, _TRACE = "The process", "While an env is traced"

PATCHES = (
    Patch(
        "`jax.device_put_replicated`",
        _PROCESS,
        "JAX 0.10 removed it, and Brax's trainers call it.",
    ),
    Patch(
        "Brax's `acting.generate_unroll` and `actor_step`",
        _PROCESS,
        "To refill the pool and report around an unroll, and to filter its transitions.",
    ),
    Patch(
        "Brax's `running_statistics.update`",
        _PROCESS,
        "It loses the variance of features far from zero, and mishandles constants and integers. "
        "Only trainers on a Surefoot env see the change.",
    ),
    Patch(
        "`jax` in the modules of Brax's trainers",
        _PROCESS,
        "Their `jit` and `pmap` show which program an env is traced for, tell the discounting "
        "that sizes a fault's penalty, and give the commands Brax's own epoch.",
    ),
    Patch(
        "PPO's `adaptive_kl_learning_rate`",
        "While the commands trace an epoch",
        "It aims for a constant, and `desired_kl_decay` lowers that as a run ends.",
    ),
    Patch(
        "Brax's `train` functions, and `EvalWrapper.reset`",
        _PROCESS,
        "To refuse a `randomization_fn` that Brax would ignore, and to refuse evaluating staggered "
        "episodes.",
    ),
    Patch(
        "Brax's `Evaluator.__init__`",
        _PROCESS,
        "To know its rollout, which scores only first episodes and so needs no new starts.",
    ),
    Patch(
        "JAX's `compile_or_get_cached`, `get_cache_key`, `_cache_write` and "
        "`get_executable_and_time`",
        _PROCESS,
        "JAX 0.10 does not cache programs that can call the host. It would crash on loading one, "
        "so they get keys that it never asks for.",
    ),
    Patch(
        "JAX's table of backends",
        _PROCESS,
        "Calls to the host need the CPU's, which `JAX_PLATFORMS=cuda` leaves out.",
    ),
    Patch(
        "`jp` in two of Playground's manipulation envs",
        _PROCESS,
        "They call `clip` with argument names that JAX removed.",
    ),
    Patch(
        "The `reset` of Playground's Aero hand",
        _PROCESS,
        "It makes its data for JAX, whatever the backend.",
    ),
    Patch(
        "MJX's `_resolve_impl_and_device`",
        _PROCESS,
        "In a run of several processes, it chooses a device that only the first can reach.",
    ),
    Patch(
        "Warp's `FfiCallable.__call__`",
        _PROCESS,
        "A model's mask of sensor types may not fit in the int32 that JAX makes of it.",
    ),
    Patch(
        "MJX-Warp's `render` and `refit_bvh`",
        _PROCESS,
        "They take one batch size, and evaluation and refills have their own.",
    ),
    Patch(
        "`mjx.step`, `forward`, `make_data` and `put_model`, and Playground's `step`",
        _TRACE,
        "To run C MuJoCo in their place, to split substeps, to delay actions, and to see that a "
        "randomized model reaches the physics.",
    ),
    Patch(
        "MJX's `_make_data_jax` and `_make_data_warp`",
        _TRACE,
        "To size Warp's buffers for the batch, and the inertia matrix for a randomized model.",
    ),
    Patch(
        "MJX's `make_constraint`, `_efc_contact_pyramidal`, `forward` and `ray`",
        _TRACE,
        "On JAX they part from C MuJoCo at low friction, for forces that the XML lacks, and for "
        "rays at cylinders and height fields.",
    ),
    Patch(
        "MJX's `solve`",
        _TRACE,
        "Its loop has no reverse-mode derivative, so the solution is differentiated instead.",
    ),
    Patch(
        "MJX's `quat_integrate`, `quat_sub`, `quat_to_axis_angle`, `safe_div`, `transmission`, "
        "`collision`, `_cylinder`, `_kbi` and `_ray_quad`",
        _TRACE,
        "Their derivatives are NaN or wrong at some poses.",
    ),
    Patch("`jnp.dot`", _TRACE, "MJX's convex collisions pin it to TF32."),
    Patch("`dot_general_p.bind`", "While `check` compares precisions", "To emulate TF32 on a CPU."),
    Patch(
        "Playground's `MENAGERIE_PATH`, and a constructor's default arguments",
        "While an env is built",
        "To load meshes from another folder, and to keep an env from changing a shared config.",
    ),
    Patch(
        "The precision of MuJoCo's XML writer",
        "While a robot is packed",
        "At its six digits the kept robot would be another, and a flat plate's inertia invalid.",
    ),
    Patch(
        "`serve` in websockets",
        "While `play` starts its server",
        "Viser accepts a connection from any page, and has no option against that.",
    ),
    Patch(
        "MuJoCo's `GLContext`",
        "While a renderer is made",
        "MuJoCo chooses it at import, and without a display it must be OSMesa's.",
    ),
)

# Where each cause is, and the text that shows it.
_CAUSES = {
    "MJX models on each process's own device": (
        "mujoco.mjx._src.io:_resolve_device",
        "jax.devices()[0]",
    ),
    "large sensor masks on Warp": ("warp._src.jax.ffi:FfiCallable", "call(*args, call_id"),
    "float32 in MJX's convex collisions": ("mujoco.mjx._src.collision_convex", "Precision.HIGH)"),
    "derivatives of rotations at zero": (
        "mujoco.mjx._src.math:quat_integrate",
        "normalize_with_norm",
    ),
}


def needed() -> dict[str, bool | None]:
    """None where the code to repair has moved, so that there is no telling."""
    import mujoco_playground  # noqa: F401  A run needs it, so it must import.
    from brax.training.agents.ppo import train  # noqa: F401

    def has(path: str, text: str) -> bool | None:
        owner = find(path)
        return None if owner is None else text in inspect.getsource(owner)

    return {
        "jax.device_put_replicated, for Brax's trainers": lacks_device_put_replicated(),
        "caching of programs with host callbacks": skips_programs_with_callbacks(),
        "jnp.clip's old argument names, for two manipulation envs": lacks_clip_names(),
    } | {name: has(*cause) for name, cause in _CAUSES.items()}


def lacks_device_put_replicated() -> bool:
    return getattr(jax, "device_put_replicated", _replicate) is _replicate


def restore_device_put_replicated() -> None:
    """Lasts for the process: Brax calls the function after `wrap` has returned."""
    if lacks_device_put_replicated():
        vars(jax)["device_put_replicated"] = _replicate


def pmap_sharding(devices: Sequence[Device]) -> jax.NamedSharding:
    """That of the results of Brax's `pmap`. An input with any other makes it compile twice."""
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("i",)), jax.P("i"))


def _replicate(tree: PyTree, devices: Sequence[Device]) -> PyTree:
    sharding = pmap_sharding(devices)

    def stack(leaf: ArrayLike) -> jax.Array:
        array = np.asarray(leaf)
        return jax.device_put(np.broadcast_to(array, (len(devices), *array.shape)), sharding)

    return jax.tree.map(stack, tree)


class _NumpyWithOldNames:
    def __getattr__(self, name: str) -> object:
        return getattr(jnp, name)

    @staticmethod
    def clip(x: ArrayLike, *args: ArrayLike, **limits: ArrayLike) -> jax.Array:
        return jnp.clip(x, *args, **{name.removeprefix("a_"): v for name, v in limits.items()})


def lacks_clip_names() -> bool:
    return "a_max" not in inspect.signature(jnp.clip).parameters


def restore_clip_names(env_class: type) -> None:
    """Lasts for the process, and touches only the modules of Playground's own classes."""
    for cls in env_class.__mro__:
        if cls.__module__.startswith("mujoco_playground._src.manipulation.") and lacks_clip_names():
            module = sys.modules[cls.__module__]
            if "a_max=" in inspect.getsource(module):
                vars(module)["jp"] = _NumpyWithOldNames()


_READ = "jax._src.compilation_cache:get_executable_and_time"
_PURPOSE = "its compilation cache, which xla.cache=false turns off"


def skips_programs_with_callbacks() -> bool:
    read = find(_READ)
    return read is not None and "host_callbacks" not in inspect.signature(read).parameters


@functools.cache
def cache_programs_with_callbacks() -> None:
    """Lasts for the process."""
    if not skips_programs_with_callbacks():
        return
    read = private(_READ, _PURPOSE)
    write = private("jax._src.compiler:_cache_write", _PURPOSE)
    compile_or_load = private("jax._src.compiler:compile_or_get_cached", _PURPOSE)
    make_key = private("jax._src.compilation_cache:get_cache_key", _PURPOSE)
    compiling = threading.local()

    def noting_callbacks(*args: Any, **kwargs: Any) -> object:
        arguments = inspect.signature(compile_or_load).bind(*args, **kwargs).arguments
        compiling.callbacks = list(arguments["host_callbacks"])
        try:
            return compile_or_load(*args, **kwargs)
        finally:
            compiling.callbacks = []

    def own_key(*args: object, **kwargs: object) -> str:
        key = make_key(*args, **kwargs)
        return f"{key}-surefoot" if getattr(compiling, "callbacks", []) else key

    def write_anyway(*args: object) -> None:
        *others, _callbacks = args
        write(*others, ())

    def read_with_callbacks(key: str, options: object, backend: object, devices: object) -> object:
        callbacks = getattr(compiling, "callbacks", [])
        return read(key, options, _Attaching(backend, callbacks) if callbacks else backend, devices)

    vars(inspect.getmodule(read)).update(
        get_executable_and_time=read_with_callbacks, get_cache_key=own_key
    )
    vars(inspect.getmodule(write)).update(
        compile_or_get_cached=noting_callbacks, _cache_write=write_anyway
    )


class _Attaching:
    def __init__(self, backend: Any, callbacks: list[object]) -> None:
        self._backend, self._callbacks = backend, callbacks

    def __getattr__(self, name: str) -> object:
        return getattr(self._backend, name)

    def deserialize_executable(self, *args: object) -> object:
        return self._backend.deserialize_executable(*args, self._callbacks)


def place_models_locally() -> None:
    if jax.process_count() == 1:
        return
    resolve = private("mujoco.mjx._src.io:_resolve_impl_and_device", "runs of several processes")
    if hasattr(resolve, "__wrapped__"):
        return

    @functools.wraps(resolve)
    def resolve_locally(*args: Any, **kwargs: Any) -> tuple[object, object]:
        impl, device = resolve(*args, **kwargs)
        if device.process_index != jax.process_index():
            device = jax.local_devices(backend=device.platform)[0]
        return impl, device

    vars(inspect.getmodule(resolve)).update(_resolve_impl_and_device=resolve_locally)
