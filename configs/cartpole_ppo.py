"""PPO on CartpoleBalance, sized for a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "env": "CartpoleBalance",
            "num_timesteps": 1_500_000,
            "episode_length": 1000,
            "train_episode_length": 500,
            "num_evals": 7,
            "num_eval_envs": 64,
            "num_envs": 256,
            "batch_size": 32,
            "num_minibatches": 8,
            "unroll_length": 32,
            "num_updates_per_batch": 4,
            "learning_rate": 1e-3,
            "discounting": 0.985,
            "entropy_cost": 1e-2,
            "clipping_epsilon": 0.2,
            "max_grad_norm": 1.0,
            "reward_scaling": 1.0,
            "network_factory": {
                "policy_hidden_layer_sizes": (32, 32),
                "value_hidden_layer_sizes": (64, 64),
            },
        }
    )
