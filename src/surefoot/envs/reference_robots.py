"""Surefoot's variants of Playground's robots, which load with no download."""

import importlib

from surefoot.envs.constructors import Builder

# They lean on Playground's insides, so each is imported only when it is named.
MODULES = {"Go1Gait": "surefoot.envs.go1_gait", "Go1Trot": "surefoot.envs.go1_trot"}


def class_named(name: str) -> Builder:
    return getattr(importlib.import_module(MODULES[name]), name)


def derives_from_one(cls: Builder) -> bool:
    return any(base.__module__ in MODULES.values() for base in getattr(cls, "__mro__", ()))
