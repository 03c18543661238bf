"""Playground's registry, tuned settings and robot assets."""

import contextlib
import io
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath
from mujoco_playground import dm_control_suite, locomotion, manipulation, registry
from mujoco_playground.config import (
    dm_control_suite_params,
    locomotion_params,
    manipulation_params,
)

from surefoot.core.env import RandomizationFn
from surefoot.core.nested import Settings
from surefoot.upstream.patching import replaced
from surefoot.upstream.private import private

_ASSETS = "mujoco_playground._src.mjx_env"
_SUITES = {
    "dm_control_suite": (dm_control_suite, dm_control_suite_params),
    "locomotion": (locomotion, locomotion_params),
    "manipulation": (manipulation, manipulation_params),
}
# Curricula that count on Playground's wrapper never resetting `info`.
KEPT_INFO = {"PandaRobotiqPushCube": ("curriculum_id",)}
DOWNLOAD_ERRORS = (OSError, subprocess.CalledProcessError)


def suites() -> dict[str, str]:
    """Maps each env's name to its suite. Users can register more, so this is not cached."""
    return {name: suite for suite, (module, _) in _SUITES.items() for name in module.ALL_ENVS}


def tuned(algorithm: str, name: str) -> Settings:
    """Playground's settings for one of Brax's trainers on an env; empty if it has none."""
    params = _SUITES[suites()[name]][1] if name in suites() else None
    config = getattr(params, f"brax_{algorithm}_config", None)
    try:
        return config(name).to_dict() if config else {}
    except ValueError:  # An env that a user has registered.
        return {}


def randomizer(name: str) -> RandomizationFn | None:
    with contextlib.redirect_stdout(io.StringIO()):  # It prints a line when there is none.
        return registry.get_domain_randomizer(name)


def menagerie_folder() -> Path:
    return Path(_of_assets("MENAGERIE_PATH"))


def download_menagerie() -> None:
    _of_assets("ensure_menagerie_exists")()


@contextlib.contextmanager
def menagerie_at(folder: Path) -> Iterator[None]:
    menagerie_folder()  # Setting a name that has moved would go unnoticed.
    with replaced(private(_ASSETS, "robots' assets"), "MENAGERIE_PATH", epath.Path(folder)):
        yield


def xml_folder(robot: str) -> Path:
    return Path(_of_assets("ROOT_PATH")) / "locomotion" / robot / "xmls"


def _of_assets(name: str) -> Any:
    return private(f"{_ASSETS}:{name}", "robots' assets")
