"""JAX's settings, without their `jax_` prefix. They are attributes made at run time."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache


def current(name: str) -> Any:
    """As this thread sees it."""
    return getattr(jax.config, f"jax_{name}")


def update(options: Mapping[str, object]) -> dict[str, object]:
    """Sets them for all threads, and returns the old values of those that changed."""
    before = {name: current(name) for name, value in options.items() if current(name) != value}
    for name in before:
        jax.config.update(f"jax_{name}", options[name])
    if any("compilation_cache" in name for name in before):
        compilation_cache.reset_cache()  # JAX reads these once, at its first compilation.
    return before
