"""PPO on a gantry that blows up by itself in about 1% of episodes, sized for a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "env": "Gantry",
            "num_timesteps": 500_000,
            "num_evals": 6,
            "num_eval_envs": 256,
            "num_envs": 256,
            "batch_size": 32,
            "num_minibatches": 8,
            "unroll_length": 16,
            "num_updates_per_batch": 4,
            "learning_rate": 1e-3,
            "discounting": 0.9,
            "entropy_cost": 1e-2,
            "clipping_epsilon": 0.2,
            "max_grad_norm": 1.0,
            "faults": {"history": 20},  # For `surefoot explain` to see where the growth began.
            "network_factory": {
                "policy_hidden_layer_sizes": (32, 32),
                "value_hidden_layer_sizes": (64, 64),
            },
        }
    )
