"""The envs that load by name."""

from pathlib import Path
from typing import NamedTuple

import jax
from mujoco import mjx

from surefoot.core.env import RandomizationFn
from surefoot.core.errors import SurefootError, suggest
from surefoot.core.trees import PyTree
from surefoot.envs import objects, user_files
from surefoot.envs.assets import robot_with_placeholders
from surefoot.envs.box_drop import BoxDrop
from surefoot.envs.box_levels import BoxLevels
from surefoot.envs.gantry import Gantry
from surefoot.envs.linkage import Linkage
from surefoot.envs.push import PushPuck
from surefoot.envs.reference import ReferenceEnv
from surefoot.envs.starfish import Starfish
from surefoot.upstream import brax_envs, playground

REFERENCE_ENVS: dict[str, type[ReferenceEnv]] = {
    env.__name__: env for env in (BoxDrop, BoxLevels, Gantry, Linkage, PushPuck, Starfish)
}


class Entry(NamedTuple):
    name: str
    suite: str  # "surefoot", "brax", or one of Playground's three.
    needs_assets: bool
    tested: bool


def catalogue() -> dict[str, Entry]:
    entries = [Entry(name, "surefoot", False, True) for name in REFERENCE_ENVS]
    for name, suite in playground.suites().items():
        is_robot = suite != "dm_control_suite"
        offline = not is_robot or robot_with_placeholders(name) is not None
        entries.append(Entry(name, suite, is_robot, offline))
    entries += [Entry(name, "brax", False, True) for name in brax_envs.names()]
    return {entry.name: entry for entry in entries}


def look_up(name: str) -> Entry:
    objects.refuse(name)
    entries = catalogue()
    if name not in entries:
        raise SurefootError(
            f"There is no env named {name!r}. {suggest(name, entries)} `surefoot envs` lists them, "
            "and your own is named as path/to/file.py:Class."
        )
    return entries[name]


def randomizer(name: str, assets: str | None = None) -> RandomizationFn | None:
    """Returns an env's `(model, rng) -> (batched model, in_axes)`, if it has one.

    That is Playground's, or the static method `domain_randomize` of the env's class. `assets` is
    as for `load`: the hands' randomizers load their robot again.
    """
    if user_files.is_file_name(name):
        return getattr(user_files.find_class(name), "domain_randomize", None)
    if look_up(name).suite == "surefoot":
        return getattr(REFERENCE_ENVS[name], "domain_randomize", None)
    stock = playground.randomizer(name)
    if stock is None or assets is None:
        return stock

    def randomize(model: mjx.Model, rng: jax.Array) -> tuple[mjx.Model, PyTree]:
        with playground.menagerie_at(Path(assets).expanduser().absolute()):
            return stock(model, rng)

    return randomize
