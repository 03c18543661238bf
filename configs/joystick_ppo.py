"""PPO on any legged robot. Name its MJCF or URDF as env_overrides.xml."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "env": "Joystick",
            # What hardware adds: up to a step of latency, and shoves.
            "wrappers": {"action_delay": (0, 1), "push_strength": "auto"},
            # These follow the robot and the device. A run's config.json has what they came to.
            "cheap_physics": "auto",
            "frequent_commands": "auto",
            "terrain_curriculum": "auto",
            "num_timesteps": "auto",
            "num_evals": "auto",
            "num_eval_envs": 64,
            "train_episode_length": 500,
            "num_envs": "auto",
            "batch_size": "auto",
            "num_minibatches": 4,
            "unroll_length": 24,
            "num_updates_per_batch": 6,
            "learning_rate": 1e-3,
            "learning_rate_schedule": "ADAPTIVE_KL",
            # Samples are few, so each update takes a longer step than is usual.
            "desired_kl": 0.06,
            "desired_kl_decay": 0.15,
            "clipping_epsilon": 0.3,
            "discounting": 0.97,
            "gae_lambda": 0.85,
            "entropy_cost": 0.002,
            "reward_scaling": 1.5,
            "max_grad_norm": 1.0,
            "network_factory": {
                "policy_hidden_layer_sizes": (128, 128, 128),
                "value_hidden_layer_sizes": (128, 128, 128),
                "activation": "elu",
                # The critic also sees the speed, the height and the feet, without noise.
                "policy_obs_key": "state",
                "value_obs_key": "privileged_state",
                "distribution_type": "normal",
                "noise_std_type": "log",
                "init_noise_std": 0.3,
                # So that the first policy holds the standing pose.
                "mean_kernel_init_fn": "orthogonal",
                "mean_kernel_init_kwargs": {"scale": 0.01},
            },
        },
        type_safe=False,  # So that a config built on this one may put numbers for "auto".
    )
