"""Forwards to the new names, until its importers have switched."""

from surefoot.train.environments import (
    Recorded,
    for_resuming,
    record,
    recorded_in,
    single,
    single_for_evaluation,
)

__all__ = ["Recorded", "for_resuming", "record", "recorded_in", "single", "single_for_evaluation"]
