"""Forwards to the new names, until its importers have switched."""

from surefoot.config.layering import CODE_KEYS as KEYS
from surefoot.config.layering import Move, require_known

__all__ = ["KEYS", "Move", "require_known"]
