"""Brax's env registry."""

from typing import Any


def registered() -> dict[str, Any]:
    from brax import envs

    return dict(envs._envs)
