"""Forwards to the new names, until its importers have switched."""

from surefoot.core.env import Env
from surefoot.core.nested import Settings
from surefoot.envs.catalogue import parents_of


def of_name(name: str, overrides: Settings) -> str | None:
    return next(iter(parents_of(name, overrides)), None)


def of_object(env: Env) -> str | None:
    return next(iter(parents_of(env, {})), None)


__all__ = ["of_name", "of_object"]
