"""The config of an evaluation: the run's own, with changes that are applied or refused."""

import dataclasses

from ml_collections import ConfigDict

from surefoot.algorithms.base import Algorithm
from surefoot.config import keys, layering, resolution, stored_code, wrappers
from surefoot.config.schema import Needs, Schema
from surefoot.core import nested
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.envs.objects import Objects
from surefoot.runs.checkpoints import Checkpoint
from surefoot.train import resuming
from surefoot.upstream import envs

# Of the keys that all algorithms share. Each algorithm's own are all of this kind.
_ONLY_FOR_TRAINING = (
    *("starts", "train_episode_length", "num_evals", "target_return", "init_from"),
    *("keep_checkpoints", "faults.max_share", "faults.records", "faults.history"),
    *("log.tensorboard", "log.wandb_project", *keys.SHAPING),
)
_INSTEAD = {"num_envs": "num_eval_envs", "train_episode_length": "episode_length"}


def layered(checkpoint: Checkpoint, overrides: Settings, own: Objects) -> Settings:
    """Float64 and Warp give way to each other, and the run's `eval_env` to an env that is given."""
    trained = nested.flatten(checkpoint.header.config) | {"deterministic_eval": True}
    if overrides.get("precision") == "float64" and trained["impl"] != "c":
        trained["impl"] = "jax"
    if own.env is not None:  # An env that is handed over says where it runs.
        trained["impl"] = envs.impl_of(own.env)
    if overrides.get("impl", trained["impl"]) == "c":
        trained |= dict.fromkeys(resolution.OF_WARP)
    if overrides.get("impl") == "warp" and trained["precision"] == "float64":
        trained["precision"] = "float32"
    if "env" in overrides or own.env is not None:
        trained["eval_env"] = None
    else:
        require_env(checkpoint)
    settings = layering.layered(trained, overrides, own)
    stored_code.require_known(settings, overrides | layering.keys_of(own), checkpoint.move)
    return settings


def require_env(checkpoint: Checkpoint) -> None:
    if not checkpoint.header.config["env"]:
        raise SurefootError(
            f"Brax does not save which env {checkpoint.path} is for. Name it, as in "
            "--config.env=Go1JoystickFlatTerrain, or from Python pass it as `env`."
        )


def resolved(
    algorithm: Algorithm, checkpoint: Checkpoint, settings: Settings, given: Settings, own: Objects
) -> ConfigDict:
    """`settings` come from `layered`, and `given` are the user's changes among them."""
    config = resolution.resolve(_for_evaluation(algorithm.schema), settings, own)
    algorithm.settle(config)
    wrappers.refuse_idle(config, given)
    resuming.require_same_networks(algorithm, config, checkpoint)
    for name in resuming.changes(algorithm, config, checkpoint):
        if name in given and not _is_applied(name):
            cure = f"Set {_INSTEAD[name]} instead" if name in _INSTEAD else "Remove it"
            raise SurefootError(f"{name} is only for training, and does nothing here. {cure}.")
    return config


def _is_applied(name: str) -> bool:
    return name in keys.SHARED and name not in _ONLY_FOR_TRAINING


def _for_evaluation(schema: Schema) -> Schema:
    """It needs no gradients, and takes whatever numbers the run was trained with."""
    loose = schema.without_ranges([name for name in schema.keys if not _is_applied(name)])
    return dataclasses.replace(loose, needs=Needs())
