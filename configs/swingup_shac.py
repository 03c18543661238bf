"""SHAC swings up Playground's own cartpole, sized for a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "shac",
            "env": "CartpoleSwingup",
            "num_timesteps": 614_400,
            "decay_steps": 614_400,
            "entropy_cost": 0.01,
            "train_episode_length": 400,
            "num_evals": 6,
            "num_eval_envs": 32,
        }
    )
