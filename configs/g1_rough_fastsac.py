"""FastSAC on G1JoystickRoughTerrain. The sizes of the learner follow the device.

With no GPU it trains in C MuJoCo. To skip the download, add `--config.placeholder_meshes`.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algorithm": "fastsac",
            "env": "G1JoystickRoughTerrain",
            "randomization": "episode",
            "num_timesteps": 10_000_000,
            "num_evals": 11,
            "num_eval_envs": 32,
            # Twice a CPU's default, since a step of this env costs more than learning from it.
            "grad_updates_per_step": 4,
        }
    )
