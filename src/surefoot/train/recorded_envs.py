"""Builds a run's envs as they were in training, whatever their files' defaults are by now."""

from typing import Literal

from ml_collections import ConfigDict

from surefoot.config.resolution import randomizer_of
from surefoot.core import nested, strict_json
from surefoot.core.env import Env
from surefoot.core.recipe import Recipe, Snapshot
from surefoot.envs import objects, snapshots, source_files
from surefoot.envs.objects import Objects
from surefoot.runs import checkpoints, run_folder
from surefoot.runs.checkpoints import Checkpoint
from surefoot.train import environments

Role = Literal["env", "eval_env"]
Recorded = dict[str, Snapshot]  # By role.


def record(config: ConfigDict, own: Objects, env: Env, eval_env: Env) -> Recorded:
    """For the checkpoints of a run that has these single envs."""
    randomizer = None if config.randomization == "off" else randomizer_of(config, own)
    of_randomizer = source_files.of_code([getattr(randomizer, "func", randomizer)])
    recorded = {}
    for role, single in {"env": env, "eval_env": eval_env}.items():
        if config[role]:
            snapshot = recorded[role] = snapshots.take(single)
            snapshot["env"] = config[role]
            snapshot["sources"] = of_randomizer | (snapshot["sources"] or {})
            if not objects.is_label(config[role]):
                snapshot["overrides"] = config.env_overrides.to_dict()
    return recorded


def recorded_in(checkpoint: Checkpoint) -> Recorded:
    return checkpoint.header.snapshots or _from_env_config(checkpoint)


def for_resuming(checkpoint: Checkpoint, config: ConfigDict) -> Recorded:
    """A resumed run's env is the same env, also if it is now named in a copy of its file."""
    recorded = {role: snapshot.copy() for role, snapshot in recorded_in(checkpoint).items()}
    for role, snapshot in recorded.items():
        if objects.short_name(config.get(role) or "") == objects.short_name(snapshot["env"]):
            snapshot["env"] = config[role]
    return recorded


def single(recipe: Recipe, env: Env | None, recorded: Recorded) -> Env:
    """As in `environments`. An object cannot be set back, so its differences are only named."""
    name = recipe["env"] or ""
    before = next((x for x in recorded.values() if snapshots.describes(x, name)), None)
    if before and env is None:
        recipe = recipe | {"snapshot": before}
    elif before and env is not None:
        now, meant = snapshots.take(env), (objects.loaded_recipe(env) or {}).get("overrides", {})
        snapshots.warn(before, now, snapshots.differences(before, now, meant), restored=())
    return environments.single(recipe, env)


def single_for_evaluation(config: ConfigDict, own: Objects, recorded: Recorded) -> Env:
    role: Role = "eval_env" if config.eval_env else "env"
    env = own.eval_env if config.eval_env else own.env
    if env is None:
        objects.refuse(config[role], role)
    recipe = environments.recipe(config, config.num_eval_envs) | {"env": config[role]}
    if role == "eval_env" and env is not None:  # It is scored on the backend that it was built for.
        recipe["impl"] = None
    its_own_first = dict(sorted(recorded.items(), key=lambda item: item[0] != role))
    return single(recipe, env, its_own_first)


def _from_env_config(checkpoint: Checkpoint) -> Recorded:
    """An older run has only this file, which goes with its latest checkpoint."""
    try:
        settings = strict_json.decoded((checkpoint.run / run_folder.ENV_CONFIG).read_bytes())
        config = checkpoints.find(checkpoint.run).header.config
    except (OSError, ValueError):
        return {}
    if not isinstance(settings, dict):
        return {}
    overrides, flat = config.get("env_overrides", {}), nested.flatten(settings)
    return {"env": Snapshot(env=config["env"], overrides=overrides, settings=flat, sources=None)}
