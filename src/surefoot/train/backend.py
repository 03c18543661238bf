"""Forwards to the new names, until its importers have switched."""

from surefoot.train.environments import is_faster_in_c, on_fastest

__all__ = ["is_faster_in_c", "on_fastest"]
