"""Brax's env registry."""

from typing import Any


def registered() -> dict[str, Any]:
    """Leaves out the swimmer, which refuses the `mjx` backend."""
    from brax import envs

    return {name: cls for name, cls in envs._envs.items() if name != "swimmer"}
