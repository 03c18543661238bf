"""Forwards to the new names, until its importers have switched."""

from surefoot.faults.env_spec import AddedWrapper, EnvSpec

Recipe = EnvSpec
Snapshot = EnvSpec

__all__ = ["AddedWrapper", "Recipe", "Snapshot"]
