"""SHAC teaches Go1 to follow joystick commands, on a CPU and with no download."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "shac",
            "env": "Go1Gait",
            "randomization": "off",
            "num_timesteps": 307_200,
            "decay_steps": 307_200,
            # It falls while it speeds up, so it must often start from rest.
            "train_episode_length": 150,
            "num_envs": 16,
            "horizon_length": 16,
            "discounting": 0.97,
            "learning_rate": 2e-3,
            "critic_learning_rate": 3e-3,
            "noise": 0.2,
            "num_evals": 4,
            "num_eval_envs": 64,
            "network_factory": {
                "policy_hidden_layer_sizes": (128, 128),
                "value_hidden_layer_sizes": (128, 128),
                "value_obs_key": "privileged_state",
            },
        }
    )
