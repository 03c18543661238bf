"""APG on a twelve-jointed body whose CG solver stops long before it converges."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "apg",
            "env": "Starfish",
            "policy_updates": 100,
            "horizon_length": 25,
            "num_envs": 16,
            "learning_rate": 3e-3,
            "schedule_decay": 0.99,
            "num_evals": 5,
            "num_eval_envs": 32,
        }
    )
