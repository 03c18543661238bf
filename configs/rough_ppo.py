"""PPO on stairs, blocks and slopes, for any legged robot. Name its file as env_overrides.xml."""

from ml_collections import ConfigDict

from surefoot.config.sources import read_source
from surefoot.core.nested import unflatten


def get_config() -> ConfigDict:
    # The networks are those of joystick_ppo, so `init_from` can start from a run of that.
    config = ConfigDict(unflatten(read_source("joystick_ppo")), type_safe=False)
    # Endless terrain of every kind, unless the robot's scene has uneven ground of its own.
    config.env_overrides = {"terrain": {"kinds": "auto"}}
    config.discounting = config.entropy_cost = "auto"  # Higher, but for a biped.
    return config
