"""SAC on CartpoleBalance, sized for a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    # What is left out comes from Playground's tuned settings for this env.
    return ConfigDict(
        {
            "algorithm": "sac",
            "env": "CartpoleBalance",
            "num_timesteps": 400_000,
            "episode_length": 1000,
            "action_repeat": 4,
            "discounting": 0.97,
            "num_evals": 6,
            "num_eval_envs": 64,
            "num_envs": 32,
            "batch_size": 128,
            "min_replay_size": 2048,
            "max_replay_size": 131_072,
            "network_factory": {"hidden_layer_sizes": (64, 64)},
        }
    )
