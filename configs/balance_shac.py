"""SHAC balances Playground's own cartpole, sized for a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "shac",
            "env": "CartpoleBalance",
            "num_timesteps": 204_800,
            "decay_steps": 204_800,
            "num_evals": 6,
            "num_eval_envs": 32,
        }
    )
