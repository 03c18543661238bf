"""The `surefoot` command."""

from surefoot.cli.parser import main

__all__ = ["main"]
