"""`AutoReset`, and the pool of starts that it draws from."""

from surefoot.wrappers.autoreset.unrolls import Refill
from surefoot.wrappers.autoreset.wrapper import AutoReset, Starts

__all__ = ["AutoReset", "Refill", "Starts"]
