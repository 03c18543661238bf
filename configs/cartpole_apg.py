"""APG on CartpoleBalance, sized for a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "apg",
            "env": "CartpoleBalance",
            "episode_length": 1000,
            "train_episode_length": 250,
            "policy_updates": 200,
            "horizon_length": 125,
            "num_envs": 32,
            "learning_rate": 2e-3,
            "schedule_decay": 0.99,
            "num_evals": 6,
            "num_eval_envs": 64,
        }
    )
