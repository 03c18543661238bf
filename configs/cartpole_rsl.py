"""RSL-RL's PPO on CartpoleBalance, sized for a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "rsl",
            "env": "CartpoleBalance",
            "max_iterations": 120,
            "episode_length": 1000,
            "train_episode_length": 500,
            "num_evals": 6,
            "num_eval_envs": 64,
            "num_envs": 256,
            # With shorter rollouts or larger updates, a policy that has learned drifts away again.
            "num_steps_per_env": 64,
            "lam": 0.98,
            "desired_kl": 0.005,
            "gamma": 0.985,
            "entropy_coef": 0.001,
            "network_factory": {
                "policy_hidden_layer_sizes": (32, 32),
                "value_hidden_layer_sizes": (64, 64),
            },
        }
    )
