"""What "auto" comes to in the keys that follow the device and the robot."""

import jax

from surefoot.config.schema import AUTO
from surefoot.core.env import Env
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.envs import loading
from surefoot.upstream import envs

_OF_THE_ENV = ("num_timesteps", "wrappers.push_strength")
# A CPU gains nothing from more envs. A GPU runs three times as fast with its own number, and then
# needs more samples.
_ENVS_ON_A_CPU, _ENVS_ON_A_GPU, _MORE_SAMPLES = 256, 1024, 1.5
_TRAINING_PER_EVALUATION, _MOST_EVALUATIONS = 3, 11


def sized(values: Settings, env: Env | None) -> Settings:
    """The dotted `values`, with numbers for those. `env` is the user's own object, if any."""
    values = dict(values)
    if values["num_envs"] == AUTO:
        values["num_envs"] = _ENVS_ON_A_CPU if jax.default_backend() == "cpu" else _ENVS_ON_A_GPU
    if values.get("batch_size") == AUTO:  # An unroll of each env.
        unrolls = max(values["num_envs"], _ENVS_ON_A_CPU)
        values["batch_size"] = max(unrolls // values["num_minibatches"], 1)
    if left := [key for key in _OF_THE_ENV if values.get(key) == AUTO]:
        suited = dict(envs.description_of(env or _built(values)).suited)
        if not suited:
            raise SurefootError(f"{left[0]}=auto is for a `Legged` env. Give it a number.")
        if values["num_envs"] >= _ENVS_ON_A_GPU:
            suited["num_timesteps"] = int(suited["num_timesteps"] * _MORE_SAMPLES)
        values |= {key: suited[key] for key in left}
    if values["num_evals"] == AUTO:
        # On a GPU, an evaluation takes as long as an episode of all the training envs.
        steps = values["num_envs"] * (values["episode_length"] or 1000)
        intervals = values.get("num_timesteps", 0) // (_TRAINING_PER_EVALUATION * steps)
        values["num_evals"] = min(1 + max(intervals, 1), _MOST_EVALUATIONS)
    return values


def _built(values: Settings) -> Env:
    files = (values["placeholder_meshes"], values["assets"])
    return loading.construct(values["env"], "c", *files, None, values["env_overrides"])
