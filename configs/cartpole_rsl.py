"""RSL-RL's PPO on CartpoleBalance, sized for a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "rsl",
            "env": "CartpoleBalance",
            "max_iterations": 140,
            "episode_length": 1000,
            "train_episode_length": 500,
            "num_evals": 6,
            "num_eval_envs": 64,
            "num_envs": 256,
            "num_steps_per_env": 64,
            "lam": 0.98,
            # Returns near 100 are far beyond what a critic can follow in steps of clip_param.
            "use_clipped_value_loss": False,
            "entropy_coef": 0.001,
            "network_factory": {
                "policy_hidden_layer_sizes": (32, 32),
                "value_hidden_layer_sizes": (64, 64),
                "init_noise_std": 0.4,
            },
        }
    )
