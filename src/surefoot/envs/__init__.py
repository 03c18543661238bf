"""Envs by name: Playground's, Brax's, Surefoot's reference envs, and your own."""

from surefoot.core.description import Description
from surefoot.envs.catalogue import Entry, catalogue, randomizer
from surefoot.envs.joystick import Joystick
from surefoot.envs.legged import Legged
from surefoot.envs.loading import load
from surefoot.envs.reference import ReferenceEnv

__all__ = [
    "Description",
    "Entry",
    "Joystick",
    "Legged",
    "ReferenceEnv",
    "catalogue",
    "load",
    "randomizer",
]
