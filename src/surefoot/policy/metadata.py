"""The metadata of an exported policy."""

import json
import warnings

from surefoot import algorithms
from surefoot.config.resolution import settle_from_env
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.core.nested import Settings
from surefoot.envs.objects import NO_OBJECTS
from surefoot.policy import settings as evaluation_settings
from surefoot.policy.loading import Policy
from surefoot.train import deployment, recorded_envs, runtime

_OF_THE_ENV = ("env", "env_overrides", "placeholder_meshes", "assets", "action_repeat", "wrappers")


def of(policy: Policy, overrides: Settings) -> dict[str, str]:
    """Text stays as it is, and the rest is JSON. `overrides` change the run's env."""
    own = {"obs_key": policy.obs_key or "", "step": policy.step}
    sizes = {"obs_size": policy.obs_size, "action_size": policy.action_size}
    facts = own | sizes | _of_env(policy, overrides)
    return {name: x if isinstance(x, str) else json.dumps(x) for name, x in facts.items()}


def _of_env(policy: Policy, overrides: Settings) -> Settings:
    for name in overrides:
        if name.partition(".")[0] not in _OF_THE_ENV:
            raise SurefootError(
                f"{name} does nothing in an export. Remove it. The keys that describe the env are "
                f"{', '.join(_OF_THE_ENV)}."
            )
        if name.startswith("wrappers") and policy.checkpoint.header.deployment is not None:
            raise SurefootError(f"The metadata gives the wrappers of training. Remove {name}.")
    if overrides:
        return _described(policy, overrides)
    if (recorded := policy.checkpoint.header.deployment) is not None:
        return recorded
    try:
        return _described(policy, {})
    except SurefootError as error:
        message = f"The metadata will say nothing of the robot. {error}"
        warnings.warn(message, SurefootWarning, stacklevel=1)
        return {}


def _described(policy: Policy, overrides: Settings) -> Settings:
    checkpoint, algorithm = policy.checkpoint, algorithms.named(policy.config.algorithm)
    unused = {"eval_env": None, "randomization": "off", "randomization_fn": None}
    settings = evaluation_settings.layered(checkpoint, overrides | unused, NO_OBJECTS)
    with runtime.configured(settings):
        config = evaluation_settings.resolved(
            algorithm, checkpoint, settings, overrides, NO_OBJECTS
        )
        env = recorded_envs.single_for_evaluation(
            config, NO_OBJECTS, recorded_envs.recorded_in(checkpoint)
        )
        settle_from_env(config, env)
        policy.require_fit(env, config)
        return deployment.describe(env, config, policy.obs_key)
