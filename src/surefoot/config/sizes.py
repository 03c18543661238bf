"""Forwards to `resolution.py`."""

from surefoot.config.resolution import device_count, envs_per_device, local_device_count

__all__ = ["device_count", "envs_per_device", "local_device_count"]
