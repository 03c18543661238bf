"""SHAC swings up Playground's own cartpole, sized for a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "shac",
            "env": "CartpoleSwingup",
            "num_timesteps": 512_000,
            "decay_steps": 512_000,
            "num_evals": 6,
            "num_eval_envs": 32,
        }
    )
