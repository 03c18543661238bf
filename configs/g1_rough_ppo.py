"""PPO on G1JoystickRoughTerrain, sized for a GPU.

To try it on a CPU with no download, add `--trial --config.placeholder_meshes`.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    # What is left out comes from Playground's tuned settings for this env.
    return ConfigDict(
        {
            "env": "G1JoystickRoughTerrain",
            "randomization": "episode",
            "num_timesteps": 200_000_000,
            "num_envs": 8192,
            "num_evals": 21,
            # The critic sees velocities, contacts and forces that the robot cannot sense.
            "network_factory": {"policy_obs_key": "state", "value_obs_key": "privileged_state"},
        }
    )
