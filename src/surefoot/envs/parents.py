"""Which of Playground's envs a user's variant derives from, and so inherits from."""

import functools
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType

from ml_collections import ConfigDict
from mujoco_playground import MjxEnv, registry

from surefoot.core.env import Env, RandomizationFn
from surefoot.core.errors import SurefootError, SurefootWarning, one_line, warn_of
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.envs import constructors, objects, reference_robots, user_files
from surefoot.envs.constructors import Builder
from surefoot.upstream import envs, playground
from surefoot.upstream.patching import replaced

_RANDOMIZER = "domain_randomize"
_LIBRARIES = ("mujoco_playground", "brax", "surefoot")


class _Reached(BaseException):
    """Leaves a constructor where it calls its parent's."""


def of_name(name: str, overrides: Settings) -> str | None:
    """Playground's own envs are their own parents. `overrides` may choose a constructor's task."""
    if user_files.is_file_name(name):
        return of_class(user_files.find_class(name), overrides)
    if name in reference_robots.MODULES:
        return of_class(reference_robots.class_named(name), overrides)
    if (registered := playground.registrations().get(name)) is None:
        return None
    if registered.is_stock:
        return name
    has_defaults = bool(playground.tuned("ppo", name))  # One suite has them for any name.
    return of_class(registered.cls, registered.arguments) or (name if has_defaults else None)


def of_class(cls: Builder, overrides: Settings) -> str | None:
    names = _sharing_nearest_class(cls)
    if len(names) < 2:
        return next(iter(names), None)
    passed = _passed_to_parent(cls, names[next(iter(names))].cls, overrides)
    return _likeliest(names, lambda key, value: passed.get(key) == value)


def of_object(env: Env) -> str | None:
    if (recipe := objects.loaded_recipe(env)) and recipe["env"]:
        return of_name(recipe["env"], recipe["overrides"])
    base = envs.innermost(env)
    attributes = envs.attributes_of(base)

    def has(key: str, value: object) -> bool:
        xml = str(attributes.get("_xml_path"))
        return attributes.get(f"_{key}") == value or f"_{value}." in xml

    return _likeliest(_sharing_nearest_class(type(base)), has)


def config_as_built(name: str) -> ConfigDict:
    """Of one of Playground's envs, with what its constructor writes over the defaults."""
    config = registry.get_default_config(name)
    registered = playground.registrations()[name]
    _passed_to_parent(registered.cls, MjxEnv, registered.arguments | {"config": config})
    return config


def own_randomizer(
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


def _sharing_nearest_class(cls: Builder) -> dict[str, playground.Registration]:
    """One class may serve several names, such as a flat terrain and a rough one."""
    stock = {name: x for name, x in playground.registrations().items() if x.is_stock}
    for base in getattr(cls, "__mro__", ()):
        if names := {name: x for name, x in stock.items() if x.cls is base}:
            return names
    return {}


def _likeliest(
    names: Mapping[str, playground.Registration], has: Callable[[str, object], bool]
) -> str | None:
    def mismatches(name: str) -> int:
        return sum(not has(key, value) for key, value in names[name].arguments.items())

    return min(names, key=mismatches, default=None)


def _passed_to_parent(cls: Builder, parent: Builder, overrides: Settings) -> Settings:
    """Runs the constructor up to `super().__init__`, which is where the robot would be loaded."""
    signature, passed = inspect.signature(parent), dict(overrides)

    def spy(_self: Env, *args: object, **kwargs: object) -> None:
        bound = signature.bind_partial(*args, **kwargs)
        bound.apply_defaults()
        passed.update(bound.arguments)
        raise _Reached

    taken, _ = constructors.parameters(cls, overrides)
    try:
        with constructors.defaults_copied(cls), replaced(parent, "__init__", spy):
            cls(**{key: value for key, value in overrides.items() if key in taken})
    except _Reached:
        pass
    except Exception as error:
        name = getattr(cls, "__name__", cls)
        warn_of(
            error, f"Cannot tell which task {name} chooses, so it gets the settings of the first"
        )
    return passed
