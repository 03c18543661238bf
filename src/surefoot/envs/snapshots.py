"""Notes what an env is made of, and says how a later one differs."""

import json
import math
import warnings
from collections.abc import Collection
from pathlib import Path

from surefoot.core import nested
from surefoot.core.env import Env
from surefoot.core.errors import SurefootWarning
from surefoot.core.nested import Settings
from surefoot.core.recipe import Snapshot
from surefoot.envs import objects, source_files
from surefoot.upstream import envs

Differences = dict[str, tuple[object, object]]  # The recorded value and today's, by key.
# The backend, and Warp's buffers.
_NOT_OF_THE_TASK = ("impl", "naconmax", "naccdmax", "njmax", "vision_config.nworld")


def take(env: Env) -> Snapshot:
    """Of any env as it is now. Only `load` knows the constructor's arguments."""
    loaded = (objects.loaded_recipe(env) or {}).get("snapshot")
    settings = plain(nested.flatten(envs.config_of(env)))
    return Snapshot(
        env=objects.env_label(env),
        overrides={},
        settings=(loaded["settings"] if loaded else {}) | settings,
        sources=source_files.of_env(env) | ((loaded and loaded["sources"]) or {}),
    )


def plain(settings: Settings) -> Settings:
    """As JSON would give them back, without those that it cannot hold."""
    found = {}
    for key, value in settings.items():
        try:
            found[key] = json.loads(json.dumps(value, default=lambda array: array.tolist()))
        except (AttributeError, TypeError, ValueError):
            continue
    return found


def describes(snapshot: Snapshot, name: str) -> bool:
    """Whether it is of the env with this name or label. Its file may have moved, or be a copy."""
    before = snapshot["env"]
    if before == name or objects.short_name(before) != objects.short_name(name):
        return before == name
    file, other = (Path(x.rpartition(":")[0]) for x in (before, name))
    return objects.is_label(name) or file.name == other.name or not file.is_file()


def differences(before: Snapshot, now: Snapshot, overrides: Settings) -> Differences:
    """Leaves out what `overrides` sets, because that is meant."""
    meant = {*_NOT_OF_THE_TASK, *_keys_set_by(overrides)}
    pairs = {
        key: (value, now["settings"][key])
        for key, value in before["settings"].items()
        if key in now["settings"] and key not in meant
    }
    is_exact = before["sources"] is not None
    return {k: x for k, x in pairs.items() if _differ(*x) and (is_exact or not _was_lossy(*x))}


def _keys_set_by(overrides: Settings) -> set[str]:
    """A constructor's argument may be a dict, and is then one setting."""
    return {part for key in nested.flatten(overrides) for part in (key, key.partition(".")[0])}


def warn(before: Snapshot, now: Snapshot, found: Differences, restored: Collection[str]) -> None:
    name = objects.short_name(before["env"])
    if own := [key for key in found if key in restored]:
        _warn(
            f"The defaults of {name} have changed: {_listed(found, own)}. Using the recorded "
            f"values. To take a new one, set it, as in env_overrides.{own[0]}={found[own[0]][1]!r}."
        )
    if others := [key for key in found if key not in restored]:
        _warn(
            f"{name} differs from the recorded env: {_listed(found, others)}. Surefoot cannot set "
            "that back, so results may differ."
        )
    if files := source_files.changed(before["sources"] or {}, now["sources"] or {}):
        _warn(
            f"The source of {name} has changed since it was recorded: {', '.join(files)}. Results "
            "may differ."
        )


def _differ(before: object, now: object) -> bool:
    return before != now and repr(before) != repr(now)  # NaN is unequal to itself.


def _was_lossy(before: object, now: object) -> bool:
    """Older runs' `env_config.json` has text for an array, and null for an infinity."""
    if before is None:
        return isinstance(now, float) and not math.isfinite(now)
    return isinstance(before, str) and not isinstance(now, str | None)


def _listed(found: Differences, keys: list[str]) -> str:
    return "; ".join("{} was {!r} and is now {!r}".format(key, *found[key]) for key in keys)


def _warn(message: str) -> None:
    warnings.warn(message, SurefootWarning, stacklevel=1)
