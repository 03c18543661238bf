"""Brax's env registry."""

from surefoot.core.env import Env
from surefoot.upstream.patching import find, private

_REGISTRY = "brax.envs:_envs"


def names() -> list[str]:
    """Leaves out the swimmer, which refuses the `mjx` backend."""
    return [name for name in find(_REGISTRY) or () if name != "swimmer"]


def class_named(name: str) -> type[Env]:
    return private(_REGISTRY, "loading Brax's envs by name")[name]
