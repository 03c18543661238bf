"""Playground's registry, tuned settings and robot assets."""

import contextlib
import io
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from etils import epath
from mujoco_playground import dm_control_suite, locomotion, manipulation, registry
from mujoco_playground._src import mjx_env
from mujoco_playground.config import (
    dm_control_suite_params,
    locomotion_params,
    manipulation_params,
)

from surefoot.upstream.patching import replaced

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


def tuned_ppo(name: str) -> dict[str, Any]:
    """Playground's PPO settings for an env; empty if it has none."""
    try:
        return _SUITES[suites()[name]][1].brax_ppo_config(name).to_dict()
    except (KeyError, ValueError):
        return {}


def randomizer(name: str) -> Callable[..., Any] | None:
    with contextlib.redirect_stdout(io.StringIO()):  # It prints a line when there is none.
        return registry.get_domain_randomizer(name)


def menagerie_folder() -> Path:
    return Path(mjx_env.MENAGERIE_PATH)


def download_menagerie() -> None:
    mjx_env.ensure_menagerie_exists()


@contextlib.contextmanager
def menagerie_at(folder: Path) -> Iterator[None]:
    with replaced(mjx_env, "MENAGERIE_PATH", epath.Path(folder)):
        yield


def xml_folder(robot: str) -> Path:
    return Path(mjx_env.ROOT_PATH) / "locomotion" / robot / "xmls"
