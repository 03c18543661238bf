"""JAX's settings as this thread sees them. They are attributes made at run time."""

from typing import Any

import jax


def current(name: str) -> Any:
    return getattr(jax.config, f"jax_{name}")
