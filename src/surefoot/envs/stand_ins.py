"""Forwards to the new names, until its importers have switched."""

from surefoot.envs.assets import as_collision_shapes

__all__ = ["as_collision_shapes"]
