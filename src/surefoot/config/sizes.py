"""How a config's batches divide among the devices."""

import jax
from ml_collections import ConfigDict

from surefoot.core.errors import SurefootError


def local_device_count(config: ConfigDict) -> int:
    return min(jax.local_device_count(), config.max_devices_per_host or jax.local_device_count())


def device_count(config: ConfigDict) -> int:
    return local_device_count(config) * jax.process_count()


def envs_per_device(config: ConfigDict) -> int:
    return config.num_envs // device_count(config)


def require_shared_evenly(config: ConfigDict, key: str) -> None:
    if config[key] % (devices := device_count(config)):
        raise SurefootError(
            f"{key}={config[key]} does not divide among {devices} devices. The nearest that does "
            f"is {key}={nearest_multiple(config[key], devices)}."
        )


def nearest_multiple(value: int, unit: int) -> int:
    return unit * max(1, round(value / unit))
