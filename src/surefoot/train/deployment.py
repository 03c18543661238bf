"""What a robot's controller must know in order to run a policy, as checkpoints record it."""

import math

from ml_collections import ConfigDict

from surefoot.core.env import Env
from surefoot.core.nested import Settings
from surefoot.envs import actuation, added_wrappers
from surefoot.upstream import envs
from surefoot.wrappers import ActionDelay, InjectFaults, ObservationDelay, ObservationHistory
from surefoot.wrappers.in_c import InC


def describe(env: Env, config: ConfigDict, obs_key: str | None) -> Settings:
    """`env` is single, with the config's wrappers. `obs_key` is None for a flat observation."""
    env = env.env if isinstance(env, InC) else env
    bare, _ = added_wrappers.peeled(env.env if isinstance(env, InjectFaults) else env)
    facts = actuation.describe(bare)
    if config.action_repeat > 1:
        facts["action_repeat"] = config.action_repeat
        if "control_period" in facts:
            facts["control_period"] = round(facts["control_period"] * config.action_repeat, 9)

    layers = list(envs.layers(env))
    delays = {
        "action_delay": [x.steps for x in layers if isinstance(x, ActionDelay)],
        "observation_delay": [
            x.steps for x in layers if isinstance(x, ObservationDelay) and x.affects(obs_key)
        ],
    }
    for name, ranges in delays.items():
        if any(ends := [sum(end) for end in zip(*ranges, strict=True)]):
            facts[name] = ends
    stacks = (x for x in layers if isinstance(x, ObservationHistory) and x.affects(obs_key))
    if (length := math.prod(x.length for x in stacks)) > 1:
        facts["observation_history"] = length
    return facts
