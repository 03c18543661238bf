"""Forwards to `sources.py` and `schema.py`."""

from surefoot.config.schema import FITS_FLOAT32
from surefoot.config.sources import MAX_BYTES, require_small

__all__ = ["MAX_BYTES", "require_small", "require_within"]


def require_within(_name: str, value: float, subject: str) -> None:
    FITS_FLOAT32.require(subject, value)
