"""FastSAC on Go1JoystickFlatTerrain and its own reward, for a CPU. It needs no download."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "fastsac",
            "env": "Go1JoystickFlatTerrain",
            "placeholder_meshes": True,
            "randomization": "episode",
            "num_timesteps": 11_796_480,
            "num_evals": 25,
            "num_eval_envs": 32,
            # Under noise the legs drift apart, where the clipped reward is zero and teaches
            # nothing. Frequent starts and a cost on actions keep the robot near its pose.
            "train_episode_length": 150,
            "action_cost": 0.02,
        }
    )
