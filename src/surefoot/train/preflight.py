"""Runs `check` on the env of a config, as that config would wrap it."""

import math
from typing import Any

from surefoot.diagnose import checks
from surefoot.diagnose.findings import Report
from surefoot.envs import recipes
from surefoot.train import config as configs
from surefoot.train import environments


def check_config(settings: dict[str, Any], num_envs: int, **options: Any) -> Report:
    config = configs.resolve(settings.get("algorithm", "ppo"), settings, check_sizes=False)
    recipe = configs.recipe(config, num_envs)
    for section in (recipe["physics"], recipe["overrides"]):
        if isinstance(section.get("naconmax"), int):  # The smaller batch gets only its share.
            section["naconmax"] = math.ceil(
                section["naconmax"] * num_envs / recipe["largest_batch"]
            )
    env = recipes.build(recipe)
    configs.settle_from_env(config, env)
    return checks.check(env, num_envs=num_envs, **options, **environments.task_options(config))
