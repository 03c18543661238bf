"""Forwards to the new names, until its importers have switched."""

from surefoot.envs.building import build, with_additions, without_repeats

__all__ = ["build", "with_additions", "without_repeats"]
