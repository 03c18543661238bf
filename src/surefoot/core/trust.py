"""Forwards to the new names, until its importers have switched."""

from surefoot.core.python_files import shown, trust

__all__ = ["shown", "trust"]
