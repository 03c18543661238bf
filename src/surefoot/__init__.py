"""Env wrappers that make MJX, MJX-Warp and Playground safe to train on with Brax.

    ppo.train(env, wrap_env_fn=surefoot.wrap, ...)

Names load on first use, so importing the package changes nothing and costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot import envs, wrappers
    from surefoot.diagnose.checks import check
    from surefoot.diagnose.explanation import explain
    from surefoot.diagnose.provenance import explain_gradient
    from surefoot.errors import SurefootError, SurefootWarning
    from surefoot.physics.implicit import step
    from surefoot.physics.worlds import select
    from surefoot.train.policy import load_policy
    from surefoot.wrappers import (
        AutoReset,
        Batch,
        Bounds,
        Differentiable,
        Episode,
        Fault,
        FaultRecorder,
        Incident,
        InjectFaults,
        Monitor,
        Precision,
        ReportOverflow,
        Sanitize,
        TerminateOnFault,
        TunePhysics,
        Wrapper,
        staggered,
        wrap,
    )

__all__ = [
    "AutoReset",
    "Batch",
    "Bounds",
    "Differentiable",
    "Episode",
    "Fault",
    "FaultRecorder",
    "Incident",
    "InjectFaults",
    "Monitor",
    "Precision",
    "ReportOverflow",
    "Sanitize",
    "SurefootError",
    "SurefootWarning",
    "TerminateOnFault",
    "TunePhysics",
    "Wrapper",
    "check",
    "envs",
    "explain",
    "explain_gradient",
    "load_policy",
    "select",
    "staggered",
    "step",
    "wrap",
    "wrappers",
]

# Every other name is in `surefoot.wrappers`.
_HOMES = {
    "SurefootError": "surefoot.errors",
    "SurefootWarning": "surefoot.errors",
    "check": "surefoot.diagnose.checks",
    "explain": "surefoot.diagnose.explanation",
    "explain_gradient": "surefoot.diagnose.provenance",
    "load_policy": "surefoot.train.policy",
    "select": "surefoot.physics.worlds",
    "step": "surefoot.physics.implicit",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
    if name in ("envs", "wrappers"):
        return importlib.import_module(f"surefoot.{name}")
    return getattr(importlib.import_module(_HOMES.get(name, "surefoot.wrappers")), name)


def __dir__() -> list[str]:
    return __all__
