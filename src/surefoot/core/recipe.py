"""The plain data from which an env is built again, as a run or a fault record holds it."""

from typing import TypedDict

from surefoot.core.nested import Settings


class AddedWrapper(TypedDict):
    name: str  # Of one of the sim-to-real wrappers, or `path/to/file.py:Class`.
    arguments: Settings


class Additions(TypedDict, total=False):
    """What a config puts around an env."""

    physics: Settings  # The arguments of `TunePhysics`.
    wrappers: list[AddedWrapper]  # Innermost first.
    inject: Settings  # Those of `InjectFaults`.
    num_envs: int | None
    largest_batch: int | None


class Snapshot(TypedDict):
    """What an env was made of, so that a later change to its file does not go unnoticed."""

    env: str  # Its name, or its label.
    overrides: Settings  # By dotted key, as are the settings.
    settings: Settings  # Its whole config, and its constructor's arguments.
    sources: dict[str, str] | None  # SHA-256 by file. None where only `env_config.json` tells.


class Recipe(Additions, total=False):
    env: str | None  # None for a class in a script or a notebook.
    impl: str | None
    placeholder_meshes: bool
    assets: str | None
    overrides: Settings
    unknown_wrappers: list[str]  # The user's own, which cannot be built again.
    is_guess: bool  # Only the env's class is known, not what its constructor was given.
    added_by_config: Additions
    snapshot: Snapshot  # Of the env that is to be built again.
