"""The envs that load by name."""

import functools
from typing import NamedTuple

from surefoot.core.env import Env, RandomizationFn
from surefoot.core.errors import SurefootError, suggest
from surefoot.core.trees import PyTree
from surefoot.envs import objects, parents, reference_robots, user_files
from surefoot.envs.assets import for_looking_up, robot_with_placeholders
from surefoot.envs.box_drop import BoxDrop
from surefoot.envs.box_levels import BoxLevels
from surefoot.envs.gantry import Gantry
from surefoot.envs.linkage import Linkage
from surefoot.envs.push import PushPuck
from surefoot.envs.reference import ReferenceEnv
from surefoot.envs.starfish import Starfish
from surefoot.upstream import brax_envs, envs, playground

REFERENCE_ENVS: dict[str, type[ReferenceEnv]] = {
    env.__name__: env for env in (BoxDrop, BoxLevels, Gantry, Linkage, PushPuck, Starfish)
}


class Entry(NamedTuple):
    name: str
    suite: str  # "surefoot", "brax", or one of Playground's three.
    needs_assets: bool
    tested: bool


def catalogue() -> dict[str, Entry]:
    entries = [
        Entry(name, "surefoot", False, True)
        for name in (*REFERENCE_ENVS, *reference_robots.MODULES)
    ]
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

    That is `domain_randomize` in the env's class or in its file, or else Playground's for the env
    or its parent. `assets` is as for `load`: the hands' randomizers load their robot again.
    """
    if user_files.is_file_name(name):
        cls, module = user_files.find_class(name), user_files.module_of(name)
    elif look_up(name).suite == "surefoot":
        cls, module = REFERENCE_ENVS.get(name) or reference_robots.class_named(name), None
    elif registered := playground.registrations().get(name):
        cls, module = registered.cls, None
    else:
        return None
    is_set, own = parents.own_randomizer(cls, module)
    if not is_set:
        own = playground.randomizer(name) or _inherited(parents.of_name(name, {}))
    return _with_robot(own, cls, assets)


def randomizer_of_object(env: Env, assets: str | None = None) -> RandomizationFn | None:
    """A wrapper's own comes before that of the env inside it."""
    *outer, base = envs.layers(env)
    for layer in outer:
        if "domain_randomize" in (*envs.attributes_of(layer), *dir(type(layer))):
            return layer.domain_randomize  # type: ignore[attr-defined]
    if name := objects.loaded_name(env):
        return randomizer(name, assets)
    has_model = envs.model_of(env) is not None
    is_set, own = parents.own_randomizer(type(base)) if has_model else (False, None)
    own = getattr(base, "domain_randomize", own)  # It may be a method, or an attribute.
    found = own if is_set or own else _inherited(parents.of_object(env))
    return _with_robot(found, type(base), assets)


def _inherited(parent: str | None) -> RandomizationFn | None:
    return None if parent is None else playground.randomizer(parent)


def _with_robot(
    randomize: RandomizationFn | None, cls: object, assets: str | None
) -> RandomizationFn | None:
    if randomize is None or (robot := playground.robot_of(cls)) is None:
        return randomize
    if getattr(randomize, "__module__", "").startswith("mujoco_playground._src.locomotion"):
        return randomize  # These load nothing.

    @functools.wraps(randomize)
    def with_robot(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
        with for_looking_up(robot, assets):
            return randomize(*args, **kwargs)

    return with_robot
