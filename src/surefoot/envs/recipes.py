"""Builds an env from a recipe: the plain data in a run's config or in a fault record."""

from typing import Any

from surefoot.envs.loading import load
from surefoot.upstream import envs
from surefoot.wrappers import InjectFaults, TunePhysics


def build(recipe: dict[str, Any]) -> Any:
    """Returns the single env, with its physics settings and injected faults."""
    env = load(
        recipe["env"],
        recipe.get("impl"),
        recipe.get("placeholder_meshes", False),
        assets=recipe.get("assets"),
        num_envs=recipe.get("num_envs"),
        **recipe.get("overrides", {}),
    )
    physics = {key: value for key, value in recipe.get("physics", {}).items() if value is not None}
    if physics or envs.uses_warp(env):
        batches = {key: recipe.get(key) for key in ("num_envs", "largest_batch")}
        env = TunePhysics(env, **batches, **physics)
    if recipe.get("inject", {}).get("rate"):
        env = InjectFaults(env, **recipe["inject"])
    return env
