"""Brax's APG has Go1 imitate a trot, on a CPU and with no download."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "apg",
            "env": "Go1Trot",
            "randomization": "off",
            "policy_updates": 320,
            "num_envs": 16,
            "horizon_length": 16,
            "learning_rate": 3e-3,
            "schedule_decay": 0.993,
            "episode_length": 500,
            "num_evals": 5,
            "num_eval_envs": 16,
            "network_factory": {"hidden_layer_sizes": (64, 64)},
        }
    )
