"""The wrappers. Each works alone, and `wrap` stacks them."""

from surefoot.faults.detection import Bounds, Fault
from surefoot.faults.events import Incident
from surefoot.faults.recorder import FaultRecorder
from surefoot.wrappers.autoreset import AutoReset
from surefoot.wrappers.base import Wrapper
from surefoot.wrappers.batch import Batch
from surefoot.wrappers.differentiable import Differentiable
from surefoot.wrappers.episode import Episode
from surefoot.wrappers.inject import InjectFaults
from surefoot.wrappers.monitor import Monitor
from surefoot.wrappers.overflow import ReportOverflow
from surefoot.wrappers.precision import Precision
from surefoot.wrappers.sanitize import Sanitize
from surefoot.wrappers.sim_to_real import (
    ActionDelay,
    ObservationDelay,
    ObservationHistory,
    ObservationNoise,
    Pushes,
)
from surefoot.wrappers.stack import staggered, wrap
from surefoot.wrappers.terminate import TerminateOnFault
from surefoot.wrappers.tune import TunePhysics

__all__ = [
    "ActionDelay",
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
    "ObservationDelay",
    "ObservationHistory",
    "ObservationNoise",
    "Precision",
    "Pushes",
    "ReportOverflow",
    "Sanitize",
    "TerminateOnFault",
    "TunePhysics",
    "Wrapper",
    "staggered",
    "wrap",
]
