"""The envs of a run: built from its config, or handed over as objects, and then wrapped."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from surefoot.config import sizes, wrappers
from surefoot.config.resolution import randomizer_of
from surefoot.core.env import Env, Observation, Shapes
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.core.recipe import Recipe
from surefoot.envs import recipes
from surefoot.envs.loading import default_impl
from surefoot.envs.objects import NO_OBJECTS, Objects
from surefoot.physics.precision import matmul_precision
from surefoot.wrappers import Bounds, wrap
from surefoot.wrappers.in_c import on_backend
from surefoot.wrappers.velocity_tracking import MeasureTracking, ShapeReward


def recipe(config: ConfigDict, num_envs: int) -> Recipe:
    """For `num_envs` envs on one device."""
    if config.faults.inject.growth and not config.faults.inject.rate:
        raise SurefootError("faults.inject.growth does nothing until faults.inject.rate is set.")
    return Recipe(
        env=config.env,
        impl=default_impl() if config.impl == "auto" else config.impl,
        placeholder_meshes=config.placeholder_meshes,
        assets=config.assets,
        num_envs=num_envs,
        largest_batch=max(sizes.envs_per_device(config), config.num_eval_envs),
        overrides=config.env_overrides.to_dict(),
        physics=config.physics.to_dict(),
        wrappers=wrappers.listed(config),
        inject=config.faults.inject.to_dict(),
    )


def single(recipe: Recipe, env: Env | None) -> Env:
    """The env that was handed over, or else the one that is named, with the recipe's additions."""
    if env is None:
        return on_backend(recipes.build(recipe))
    env = recipes.with_additions(env, recipe)
    return on_backend(env, "c") if recipe["impl"] == "c" else env


def observation_types(env: Env, precision: str = "default") -> Observation:
    with matmul_precision(precision):  # As later, so that JAX's inner traces are reused.
        return jax.eval_shape(lambda: env.reset(jax.random.PRNGKey(0))).obs


def shapes_of(obs: Observation) -> Shapes:
    return jax.tree.map(lambda leaf: leaf.shape, obs)


def is_integer(obs: Observation, config: ConfigDict) -> bool:
    """Of the entry that the policy reads, if it reads any but images."""
    own = obs.get(config.network_factory.policy_obs_key) if isinstance(obs, Mapping) else obs
    return own is not None and not jnp.issubdtype(own.dtype, jnp.floating)


def guard_options(config: ConfigDict) -> Settings:
    """The arguments of `TerminateOnFault`."""
    return {
        "bounds": Bounds(**config.faults.bounds),
        "on_fault": config.faults.on_fault,
        "runaways": config.faults.runaways,
        "end_on_overflow": config.faults.end_on_overflow,
    }


def task_options(config: ConfigDict, own: Objects = NO_OBJECTS) -> Settings:
    """The arguments of `wrap` that training, evaluation and `check` share."""
    keys = ("action_repeat", "keep", "precision", "recompute")
    options = guard_options(config) | {key: config[key] for key in keys}
    if config.randomization != "off":
        options["randomization_fn"] = randomizer_of(config, own)
        options["randomize"] = config.randomization
    return options


def shaping_options(config: ConfigDict) -> Settings:
    """The arguments of `ShapeReward`, which counts one env's steps."""
    options = config.shaping.to_dict()
    return options | {name: options[name] / config.num_envs for name in ("steps", "speed_steps")}


def for_training(env: Env, config: ConfigDict, own: Objects, **options: Any) -> Env:
    options |= task_options(config, own)
    if config.shaping.steps:
        env = ShapeReward(env, **shaping_options(config))
    return wrap(env, config.train_episode_length, starts=config.starts, **options)


def for_evaluation(env: Env, config: ConfigDict, own: Objects, **options: Any) -> Env:
    options |= task_options(config, own)
    env = MeasureTracking(env)
    # Only each env's first episode counts, so later starts need not be made.
    return wrap(env, config.episode_length, starts="cached", metrics_by_source=True, **options)
