"""SHAC on Playground's own CheetahRun, sized for a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "shac",
            "env": "CheetahRun",
            "num_timesteps": 1_966_080,
            "decay_steps": 1_966_080,
            "num_envs": 64,
            "horizon_length": 16,
            "learning_rate": 1.5e-3,
            "entropy_cost": 0.02,
            "num_evals": 11,
            "num_eval_envs": 32,
        }
    )
