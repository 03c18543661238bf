"""FastSAC on CartpoleBalance, sized for a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "fastsac",
            "env": "CartpoleBalance",
            "num_timesteps": 409_600,
            "decay_steps": 409_600,
            "final_rate_share": 0.1,
            "episode_length": 1000,
            "train_episode_length": 200,
            "num_evals": 5,
            "num_eval_envs": 64,
            "num_envs": 64,
            "batch_size": 128,
            "n_steps": 5,
            "discounting": 0.98,
            "max_replay_size": 131_072,
            "network_factory": {
                "policy_hidden_layer_sizes": (64, 64),
                "value_hidden_layer_sizes": (64, 64),
            },
        }
    )
