"""PPO on Go1JoystickFlatTerrain, sized for a laptop. It needs no download.

Training starts on a shaped reward, which fades into the env's own. Every score is the env's own.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "env": "Go1JoystickFlatTerrain",
            "impl": "c",
            "placeholder_meshes": True,
            "randomization": "episode",
            "shaping": {"steps": 14_990_000, "alive": 3.0},
            "num_timesteps": 14_991_360,
            "num_evals": 11,
            # Short enough to see many starts, long enough to see the legs drift at a low speed.
            "train_episode_length": 400,
            "num_envs": 256,
            "batch_size": 64,
            "num_minibatches": 4,
            "unroll_length": 24,
            "num_updates_per_batch": 4,
            "learning_rate": 1e-3,
            "learning_rate_schedule": "ADAPTIVE_KL",
            # Samples are few, so each update takes a longer step than is usual.
            "desired_kl": 0.04,
            "clipping_epsilon": 0.3,
            "discounting": 0.98,
            "entropy_cost": 0.002,
            "reward_scaling": 3.0,
            "max_grad_norm": 1.0,
            "network_factory": {
                "policy_hidden_layer_sizes": (128, 128, 128),
                "value_hidden_layer_sizes": (128, 128, 128),
                "activation": "elu",
                # The critic sees velocities, contacts and forces that the robot cannot sense.
                "policy_obs_key": "state",
                "value_obs_key": "privileged_state",
                "distribution_type": "normal",
                "noise_std_type": "log",
                "init_noise_std": 0.3,
                # So that the first policy holds the default pose.
                "mean_kernel_init_fn": "orthogonal",
                "mean_kernel_init_kwargs": {"scale": 0.01},
            },
        }
    )
