"""Builds an env from a recipe: the plain data in a run's config or in a fault record."""

import contextlib

from surefoot.core.env import Env
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.core.recipe import AddedWrapper, Additions, Recipe, Snapshot
from surefoot.envs import added_wrappers, snapshots
from surefoot.envs.loading import load
from surefoot.upstream import envs
from surefoot.wrappers import InjectFaults, TunePhysics


def build(recipe: Recipe) -> Env:
    """Returns the single env, with its physics settings, wrappers and injected faults."""
    if (name := recipe["env"]) is None:
        raise SurefootError("its class is defined in a script or a notebook")
    env = _load(name, recipe, recipe.get("overrides", {}))
    if (before := recipe.get("snapshot")) and snapshots.describes(before, name):
        env = _as_recorded(env, name, recipe, before)
    return with_additions(env, recipe)


def _load(name: str, recipe: Recipe, overrides: Settings) -> Env:
    options = (recipe.get("impl"), recipe.get("placeholder_meshes", False))
    return load(
        name, *options, assets=recipe.get("assets"), num_envs=recipe.get("num_envs"), **overrides
    )


def _as_recorded(env: Env, name: str, recipe: Recipe, before: Snapshot) -> Env:
    """Builds the env again with the defaults that it had, if they have changed, and says so."""
    overrides = recipe.get("overrides", {})
    now = snapshots.take(env)
    found = snapshots.differences(before, now, overrides)
    if found and snapshots.plain(overrides) != snapshots.plain(before["overrides"]):
        # Some may only follow from the other overrides, such as a gain that is twice a mass.
        with contextlib.suppress(SurefootError):
            alike = snapshots.take(_load(name, recipe, before["overrides"]))
            found = snapshots.differences(before, alike, overrides)

    restored: Settings = {}
    for keys in [list(found), *([key] for key in found if len(found) > 1)]:
        if restored.keys() >= set(keys):
            continue
        values = restored | {key: found[key][0] for key in keys}
        with contextlib.suppress(ValueError, TypeError):  # Its constructor does not take them.
            rebuilt = _load(name, recipe, overrides | values)
            left = snapshots.differences(before, snapshots.take(rebuilt), overrides)
            if not left.keys() & values.keys():
                env, restored = rebuilt, values
    snapshots.warn(before, now, found, restored)
    return env


def with_additions(env: Env, additions: Additions) -> Env:
    """Wraps an env in what a config adds to it, and notes that for its fault records."""
    bare = env
    physics = {key: x for key, x in additions.get("physics", {}).items() if x is not None}
    num_envs, largest = additions.get("num_envs"), additions.get("largest_batch")
    if physics or envs.uses_warp(env):
        env = TunePhysics(env, num_envs=num_envs, largest_batch=largest, **physics)
    env = added_wrappers.around(env, wrappers := additions.get("wrappers", []))
    if (inject := additions.get("inject", {})).get("rate"):
        env = InjectFaults(env, **inject)
    if env is not bare:
        vars(env)["surefoot_recipe"]["added_by_config"] = Additions(
            physics=physics,
            wrappers=wrappers,
            inject=inject,
            num_envs=num_envs,
            largest_batch=largest,
        )
    return env


def without_repeats(env: Env, additions: Additions) -> tuple[Env, list[AddedWrapper]]:
    """Splits an env as `fit` was given it, whose outer sim-to-real wrappers became config keys.

    Returns the env inside those, and the wrappers of `additions` with those in place of their like.
    """
    inner, given = added_wrappers.peeled(env)
    listed = additions.get("wrappers", [])
    names = {added["name"] for added in listed}
    merged = [added for added in given if added["name"] not in names]
    for added in listed:
        merged += [x for x in given if x["name"] == added["name"]] or [added]
    return inner, merged
