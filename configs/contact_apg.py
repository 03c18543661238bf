"""APG through contact and friction: pushing a puck to a goal."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "apg",
            "env": "PushPuck",
            "policy_updates": 200,
            "horizon_length": 50,
            "num_envs": 32,
            "learning_rate": 3e-3,
            "schedule_decay": 0.985,
            "normalize_observations": False,
            "num_evals": 6,
            "num_eval_envs": 128,
        }
    )
