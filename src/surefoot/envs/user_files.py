"""Forwards to the new names, until its importers have switched."""

from surefoot.core.python_files import absolute_name, find_class, is_file_name

__all__ = ["absolute_name", "find_class", "is_file_name"]
