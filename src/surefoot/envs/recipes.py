"""Builds an env from a recipe: the plain data in a run's config or in a fault record."""

from surefoot.core.env import Env
from surefoot.core.errors import SurefootError
from surefoot.core.recipe import Additions, Recipe
from surefoot.envs.loading import load
from surefoot.upstream import envs
from surefoot.wrappers import InjectFaults, TunePhysics


def build(recipe: Recipe) -> Env:
    """Returns the single env, with its physics settings and injected faults."""
    if recipe["env"] is None:
        raise SurefootError("its class is defined in a script or a notebook")
    env = load(
        recipe["env"],
        recipe.get("impl"),
        recipe.get("placeholder_meshes", False),
        assets=recipe.get("assets"),
        num_envs=recipe.get("num_envs"),
        **recipe.get("overrides", {}),
    )
    return with_additions(env, recipe)


def with_additions(env: Env, additions: Additions) -> Env:
    """Wraps an env in what a config adds to it, and notes that for its fault records."""
    bare = env
    physics = {key: x for key, x in additions.get("physics", {}).items() if x is not None}
    num_envs, largest = additions.get("num_envs"), additions.get("largest_batch")
    if physics or envs.uses_warp(env):
        env = TunePhysics(env, num_envs=num_envs, largest_batch=largest, **physics)
    if (inject := additions.get("inject", {})).get("rate"):
        env = InjectFaults(env, **inject)
    if env is not bare:
        vars(env)["surefoot_recipe"]["added_by_config"] = Additions(
            physics=physics, inject=inject, num_envs=num_envs, largest_batch=largest
        )
    return env
