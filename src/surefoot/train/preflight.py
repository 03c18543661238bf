"""Runs `check` on the env of a config, as that config would wrap it."""

import math
from typing import Any

from ml_collections import ConfigDict

from surefoot import algorithms
from surefoot.config import limits
from surefoot.config.resolution import settle_from_env
from surefoot.core.env import Env
from surefoot.core.nested import Settings
from surefoot.diagnose import checks
from surefoot.diagnose.findings import Report
from surefoot.envs.objects import NO_OBJECTS
from surefoot.train import backend, environments, seeds


def check_config(settings: Settings, num_envs: int, **options: Any) -> Report:
    limits.require_within("num_envs", num_envs, "--num-envs")
    limits.require_within("episode_length", options.get("steps", 0), "--steps")
    if several := seeds.listed(settings.get("seed")):
        settings = settings | {"seed": several[0]}
    config = algorithms.named(settings.get("algorithm", "ppo")).resolve(settings, trains=False)
    (env,), _ = backend.on_fastest(lambda: [_built(config, num_envs)], config, NO_OBJECTS)
    settle_from_env(config, env)
    return checks.check(env, num_envs=num_envs, **options, **environments.task_options(config))


def _built(config: ConfigDict, num_envs: int) -> Env:
    recipe = environments.recipe(config, num_envs)
    for section in (recipe["physics"], recipe["overrides"]):
        if isinstance(section.get("naconmax"), int):  # The smaller batch gets only its share.
            share = section["naconmax"] * num_envs / (recipe["largest_batch"] or num_envs)
            section["naconmax"] = math.ceil(share)
    return environments.single(recipe, None)
