"""SHAC on Playground's own CheetahRun, sized for a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "shac",
            "env": "CheetahRun",
            "num_timesteps": 1_024_000,
            "decay_steps": 1_024_000,
            "num_evals": 11,
            "num_eval_envs": 16,
        }
    )
