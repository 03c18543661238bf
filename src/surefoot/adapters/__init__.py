"""Stateful vector envs over `wrap`, for trainers whose loop is in Python.

Each loads on first use, so that one works without the other's library.
"""

import importlib
from typing import TYPE_CHECKING

from surefoot.core.errors import optional

if TYPE_CHECKING:
    from surefoot.adapters.gymnasium_env import GymnasiumEnv
    from surefoot.adapters.rsl_rl_env import RslRlEnv
    from surefoot.adapters.stateful import StatefulEnv, Step

__all__ = ["GymnasiumEnv", "RslRlEnv", "StatefulEnv", "Step"]

_HOMES = {
    "GymnasiumEnv": "gymnasium_env",
    "RslRlEnv": "rsl_rl_env",
    "StatefulEnv": "stateful",
    "Step": "stateful",
}
_EXTRAS = {"GymnasiumEnv": ("gymnasium", "gymnasium"), "RslRlEnv": ("rsl_rl.env", "rsl")}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _EXTRAS:
        optional(*_EXTRAS[name])
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
