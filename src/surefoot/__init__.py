"""Env wrappers that make MJX, MJX-Warp and Playground safe to train on with Brax.

    ppo.train(env, wrap_env_fn=surefoot.wrap, ...)

Names load on first use, so importing the package patches nothing and costs nothing.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from surefoot import adapters, envs, wrappers
    from surefoot.core.env import Env, InfoKey, Lifetime, State
    from surefoot.core.errors import SurefootError, SurefootWarning
    from surefoot.core.terms import ObservationTerm, observe
    from surefoot.core.trusted import trust
    from surefoot.diagnose.checks import check
    from surefoot.diagnose.explanation import explain
    from surefoot.diagnose.provenance import explain_gradient
    from surefoot.faults.runaways import leave_out_runaways
    from surefoot.physics.implicit import step
    from surefoot.physics.worlds import select
    from surefoot.policy.evaluation import evaluate
    from surefoot.policy.loading import load_policy
    from surefoot.train.launch import fit
    from surefoot.wrappers import (
        ActionDelay,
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
        ObservationDelay,
        ObservationHistory,
        ObservationNoise,
        Precision,
        Pushes,
        ReportOverflow,
        Sanitize,
        TerminateOnFault,
        TunePhysics,
        Wrapper,
        staggered,
        wrap,
    )

__all__ = [
    "ActionDelay",
    "AutoReset",
    "Batch",
    "Bounds",
    "Differentiable",
    "Env",
    "Episode",
    "Fault",
    "FaultRecorder",
    "Incident",
    "InfoKey",
    "InjectFaults",
    "Lifetime",
    "Monitor",
    "ObservationDelay",
    "ObservationHistory",
    "ObservationNoise",
    "ObservationTerm",
    "Precision",
    "Pushes",
    "ReportOverflow",
    "Sanitize",
    "State",
    "SurefootError",
    "SurefootWarning",
    "TerminateOnFault",
    "TunePhysics",
    "Wrapper",
    "adapters",
    "check",
    "envs",
    "evaluate",
    "explain",
    "explain_gradient",
    "fit",
    "leave_out_runaways",
    "load_policy",
    "observe",
    "select",
    "staggered",
    "step",
    "trust",
    "wrap",
    "wrappers",
]

# Every other name is in `surefoot.wrappers`.
_HOMES = {
    "Env": "surefoot.core.env",
    "InfoKey": "surefoot.core.env",
    "Lifetime": "surefoot.core.env",
    "ObservationTerm": "surefoot.core.terms",
    "State": "surefoot.core.env",
    "SurefootError": "surefoot.core.errors",
    "SurefootWarning": "surefoot.core.errors",
    "check": "surefoot.diagnose.checks",
    "evaluate": "surefoot.policy.evaluation",
    "explain": "surefoot.diagnose.explanation",
    "explain_gradient": "surefoot.diagnose.provenance",
    "fit": "surefoot.train.launch",
    "leave_out_runaways": "surefoot.faults.runaways",
    "load_policy": "surefoot.policy.loading",
    "observe": "surefoot.core.terms",
    "select": "surefoot.physics.worlds",
    "step": "surefoot.physics.implicit",
    "trust": "surefoot.core.trusted",
}


def __getattr__(name: str) -> object:
    if name in ("adapters", "envs", "wrappers"):
        return importlib.import_module(f"surefoot.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "surefoot.wrappers")), name)


def __dir__() -> list[str]:
    return __all__
