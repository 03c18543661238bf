from surefoot.train.devices import exhaustion_explained, require_room_for_envs  # noqa: F401
