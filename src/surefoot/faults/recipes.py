"""Forwards to the new names, until its importers have switched."""

from surefoot.faults.env_spec import spec_of as recipe_of

__all__ = ["recipe_of"]
