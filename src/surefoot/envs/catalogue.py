"""What a name stands for: its class, its parent among Playground's envs, and its randomizer."""

import functools
import importlib
import inspect
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import NamedTuple

from surefoot.core import nested, python_files
from surefoot.core.env import Env, RandomizationFn
from surefoot.core.errors import SurefootError, SurefootWarning, one_line, require_choice, suggest
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.envs import objects
from surefoot.faults.env_spec import loaded_spec
from surefoot.robots.assets import WITH_PLACEHOLDERS, for_looking_up
from surefoot.upstream import envs, playground
from surefoot.upstream.patching import find

Builder = Callable[..., Env]  # An env's class, or a function that makes an env.

# Their modules are imported only when they are named: the Go1s lean on Playground's insides.
_OURS = {
    **dict.fromkeys(("BoxDrop", "BoxLevels"), "box_drop"),
    **dict.fromkeys(("Gantry", "Linkage", "PushPuck", "Starfish"), "reference"),
    **dict.fromkeys(("Go1Gait", "Go1Trot"), "go1"),
    "Joystick": "joystick",
}
_RANDOMIZER = "domain_randomize"
_LIBRARIES = ("mujoco_playground", "brax", "surefoot")


class Entry(NamedTuple):
    """An env that loads by name."""

    name: str
    suite: str  # "surefoot", "brax", or one of Playground's three.
    needs_assets: bool
    tested: bool


def catalogue() -> dict[str, Entry]:
    """Returns the envs that load by name, as `surefoot envs` lists them."""
    entries = [Entry(name, "surefoot", False, True) for name in _OURS]
    registered = playground.registrations()
    for name, suite in playground.suites().items():
        is_robot = suite != "dm_control_suite"
        offline = not is_robot or playground.robot_of(registered[name].cls) in WITH_PLACEHOLDERS
        entries.append(Entry(name, suite, is_robot, offline))
    entries += [Entry(name, "brax", False, True) for name in _braxs()]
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


def class_of(name: str) -> Builder:
    if python_files.is_file_name(name):
        return python_files.find_class(name)
    if (suite := look_up(name).suite) == "surefoot":
        return getattr(importlib.import_module(f"surefoot.envs.{_OURS[name]}"), name)
    return _braxs()[name] if suite == "brax" else playground.registrations()[name].cls


def _braxs() -> dict[str, Builder]:
    """Leaves out the swimmer, which refuses the `mjx` backend."""
    return {name: x for name, x in (find("brax.envs:_envs") or {}).items() if name != "swimmer"}


def parents_of(env: str | type | Env, overrides: Settings) -> list[str]:
    """The envs of Playground's that a name, a class or an env object inherits its settings from.

    Playground's own are their own parents. One class may serve several names, such as a flat
    terrain and a rough one. A variant of it has them all, unless its `variant_of` or its arguments
    say which.
    """
    if isinstance(env, type):
        return _parents_of_class(env, overrides)
    if not isinstance(env, str):
        spec = loaded_spec(env)
        return parents_of(spec.get("env") or type(envs.innermost(env)), spec.get("overrides", {}))
    if (registered := playground.registrations().get(env)) is None:
        is_known = python_files.is_file_name(env) or env in _OURS
        return _parents_of_class(class_of(env), overrides) if is_known else []
    inherited = not registered.is_stock and _parents_of_class(registered.cls, registered.arguments)
    # One suite has tuned settings for any name that is registered with it.
    return inherited or ([env] if registered.is_stock or playground.tuned("ppo", env) else [])


def _parents_of_class(cls: Builder, overrides: Settings) -> list[str]:
    stock = {name: x for name, x in playground.registrations().items() if x.is_stock}
    if (stated := getattr(cls, "variant_of", None)) is not None:
        require_choice("variant_of", stated, stock)
        return [stated]
    for base in getattr(cls, "__mro__", ()):
        if names := [name for name, x in stock.items() if x.cls is base]:
            listed = inspect.signature(cls).parameters
            known = {k: p.default for k, p in listed.items() if p.default is not p.empty}
            known |= overrides
            fitting = [
                name
                for name in names
                if all(known.get(key, x) == x for key, x in stock[name].arguments.items())
            ]
            return fitting or names
    return []


def tuned(algorithm: str, parents: list[str], given: Collection[str]) -> Settings:
    """Playground's settings, by dotted key. The parents may differ only in the keys `given`."""
    each = [nested.flatten(playground.tuned(algorithm, name)) for name in parents]
    found = {key: value for settings in each for key, value in settings.items()}
    differing = (key for key, x in found.items() if any(s.get(key) != x for s in each))
    # A key that holds a dict is given whole.
    if unsure := [k for k in differing if k not in given and k.rpartition(".")[0] not in given]:
        raise SurefootError(
            f"The env derives from the class of {' and '.join(parents)}, which differ in their "
            f"tuned {unsure[0]}. Set that, or say in the env's class which it is, as in "
            f'`variant_of = "{parents[0]}"`.'
        )
    return found


def randomizer(name: str, assets: str | None = None) -> RandomizationFn | None:
    """Returns an env's `(model, rng) -> (batched model, in_axes)`, if it has one.

    That is `domain_randomize` in the env's class or in its file, or else Playground's for the env
    or its parent. `assets` is as for `load`: the hands' randomizers load their robot again.
    """
    cls = class_of(name)
    module = python_files.module_of(name) if python_files.is_file_name(name) else None
    is_set, own = _own_randomizer(cls, module)
    if not is_set:
        own = playground.randomizer(name) or _inherited(name)
    return _with_robot(own, cls, assets)


def randomizer_of_object(env: Env, assets: str | None = None) -> RandomizationFn | None:
    """A wrapper's own comes before that of the env inside it."""
    *outer, base = envs.layers(env)
    for layer in outer:
        if _RANDOMIZER in (*envs.attributes_of(layer), *dir(type(layer))):
            return getattr(layer, _RANDOMIZER)
    if name := loaded_spec(env).get("env"):
        return randomizer(name, assets)
    has_model = envs.model_of(env) is not None
    is_set, own = _own_randomizer(type(base)) if has_model else (False, None)
    own = getattr(base, _RANDOMIZER, own)  # It may be a method, or an attribute.
    return _with_robot(own if is_set or own else _inherited(env), type(base), assets)


def _inherited(env: str | Env) -> RandomizationFn | None:
    """The envs of one class share a randomizer, so any parent will do."""
    return next(map(playground.randomizer, parents_of(env, {})), None)


def _own_randomizer(
    cls: Builder, named_in: ModuleType | None = None
) -> tuple[bool, RandomizationFn | None]:
    """Whether the user's code sets `domain_randomize`, and to what. None turns the parent's off."""
    for owner in _owners(cls, named_in):
        if _RANDOMIZER not in vars(owner):
            continue
        found = getattr(owner, _RANDOMIZER)
        if found is None or not isinstance(owner, ModuleType):
            return True, found
        if usable := _from_a_file(found, getattr(owner, "__file__", "the script")):
            return True, usable
    return False, None


def _from_a_file(found: RandomizationFn, file: str) -> RandomizationFn | None:
    """A file may have that name for a helper, or for the randomizer of another env."""
    try:
        inspect.signature(found).bind(None, rng=None)
    except TypeError as error:
        if not _takes_a_model(found):
            message = f"{_RANDOMIZER} in {file} is not used, as it takes no model."
            warnings.warn(message, SurefootWarning, stacklevel=1)
            return None
        raise SurefootError(
            f"{_RANDOMIZER} in {file} does not take just (model, rng): {error}. Give its other "
            f"arguments defaults, or set randomization=off."
        ) from error

    @functools.wraps(found)
    def randomize(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
        try:
            return found(*args, **kwargs)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise SurefootError(
                f"{_RANDOMIZER} in {file} fails on this env ({one_line(error)}). If it is for "
                f"another, set randomization=off, or {_RANDOMIZER} = None in the env's class."
            ) from error

    return randomize


def _takes_a_model(found: object) -> bool:
    """A helper of that name, for something else than a model, is no randomizer."""
    names = inspect.signature(found).parameters if callable(found) else ()
    return any(re.search(r"model|sys|rng|key|seed|^(m|mx|mjx)$", name) for name in names)


def _owners(cls: Builder, named_in: ModuleType | None) -> Iterator[Builder | ModuleType]:
    """Each class, then the rest of its file's classes, then that file; nearest first."""
    classes = getattr(cls, "__mro__", (cls,))
    modules = [named_in, *map(inspect.getmodule, classes)]
    for module in dict.fromkeys(x for x in modules if x is not None):
        yield from (x for x in classes if inspect.getmodule(x) is module)
        if module.__name__.partition(".")[0] not in _LIBRARIES:
            yield module
    yield from classes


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
