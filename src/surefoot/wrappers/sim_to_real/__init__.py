"""Wrappers of a single env that make it more like hardware. They go inside `wrap`."""

from surefoot.wrappers.sim_to_real.delays import ActionDelay, ObservationDelay
from surefoot.wrappers.sim_to_real.history import ObservationHistory
from surefoot.wrappers.sim_to_real.noise import ObservationNoise
from surefoot.wrappers.sim_to_real.pushes import Pushes

WRAPPERS = {
    cls.__name__: cls
    for cls in (ActionDelay, ObservationDelay, ObservationHistory, ObservationNoise, Pushes)
}

__all__ = ["ActionDelay", "ObservationDelay", "ObservationHistory", "ObservationNoise", "Pushes"]
