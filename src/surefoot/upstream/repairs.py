"""Which upstream faults this installation has. Each is found by looking for its cause."""

import inspect

import mujoco_playground  # noqa: F401  A run needs it, so it must import.
from brax.training.agents.ppo import train  # noqa: F401

from surefoot.upstream import callback_cache, clip, replicate
from surefoot.upstream.private import find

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

    def has(path: str, text: str) -> bool | None:
        owner = find(path)
        return None if owner is None else text in inspect.getsource(owner)

    return {
        "jax.device_put_replicated, for Brax's trainers": replicate.is_missing(),
        "caching of programs with host callbacks": callback_cache.is_needed(),
        "jnp.clip's old argument names, for two manipulation envs": clip.is_needed(),
    } | {name: has(*cause) for name, cause in _CAUSES.items()}
