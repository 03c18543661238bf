"""Which upstream faults this installation has. Each is found by looking for its cause."""

import inspect

import mujoco_playground  # noqa: F401  A run needs it, so it must import.
from brax.training import acting
from brax.training.agents.ppo import train  # noqa: F401
from mujoco.mjx._src import collision_convex, io, math
from warp._src.jax.ffi import FfiCallable

from surefoot.upstream import callback_cache, clip, replicate


def needed() -> dict[str, bool]:
    def has(owner: object, text: str) -> bool:
        return text in inspect.getsource(owner)  # type: ignore[arg-type]

    return {
        "jax.device_put_replicated, for Brax's trainers": replicate.is_missing(),
        "one compilation of Brax's evaluator": has(acting.Evaluator, "_eval_state_to_donate"),
        "caching of programs with host callbacks": callback_cache.is_needed(),
        "MJX models on each process's own device": has(io._resolve_device, "jax.devices()[0]"),
        "large sensor masks on Warp": has(FfiCallable, "call(*args, call_id"),
        "jnp.clip's old argument names, for two manipulation envs": clip.is_needed(),
        "float32 in MJX's convex collisions": has(collision_convex, "Precision.HIGH)"),
        "derivatives of rotations at zero": has(math.quat_integrate, "normalize_with_norm"),
    }
