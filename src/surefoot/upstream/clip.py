"""Two of Playground's manipulation envs call `jnp.clip` with argument names that JAX removed."""

import inspect
import sys

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class _NumpyWithOldNames:
    def __getattr__(self, name: str) -> object:
        return getattr(jnp, name)

    @staticmethod
    def clip(x: ArrayLike, *args: ArrayLike, **limits: ArrayLike) -> jax.Array:
        return jnp.clip(x, *args, **{name.removeprefix("a_"): v for name, v in limits.items()})


def is_needed() -> bool:
    return "a_max" not in inspect.signature(jnp.clip).parameters


def repair(env_class: type) -> None:
    """Lasts for the process, and touches only the modules of Playground's own classes."""
    for cls in env_class.__mro__:
        if cls.__module__.startswith("mujoco_playground._src.manipulation.") and is_needed():
            module = sys.modules[cls.__module__]
            if "a_max=" in inspect.getsource(module):
                vars(module)["jp"] = _NumpyWithOldNames()
