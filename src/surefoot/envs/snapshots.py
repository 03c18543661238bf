"""Forwards to the new names, until its importers have switched."""

from surefoot.faults.env_spec import plain

__all__ = ["plain"]
