"""Envs named as `path/to/file.py:Class` or `package.module:Class`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from surefoot.core import trust
from surefoot.core.errors import SurefootError, suggest
from surefoot.core.python_files import import_file, source_file


def is_file_name(name: str) -> bool:
    return ":" in name or name.endswith(".py")


def absolute_name(name: str) -> str:
    """Makes a file's name hold from any working folder; other names pass unchanged."""
    if ":" not in name:
        return name
    file, _, attribute = name.rpartition(":")
    return f"{source_file(file).resolve()}:{attribute}"


def module_of(name: str) -> ModuleType:
    """A name from a stored run or record must first pass `trust.require`."""
    file, _, attribute = name.rpartition(":")
    trust.note(path := source_file(file), attribute)
    return import_file(path)


def name_of(cls: type) -> str | None:
    """None where importing its file would not give the class, or would run a script again."""
    module = inspect.getmodule(cls)
    is_found = cls.__module__ != "__main__" and getattr(module, cls.__name__, None) is cls
    file = getattr(module, "__file__", None)
    if not (is_found and file):
        return None
    trust.note(Path(file), cls.__name__)
    return f"{file}:{cls.__name__}"


def find_class(name: str) -> Callable[..., Any]:
    if ":" not in name or name.endswith(":"):
        raise SurefootError(f"Name the env's class too, as in {name.removesuffix(':')}:MyEnv.")
    file, _, attribute = name.rpartition(":")
    module = module_of(name)
    if not callable(getattr(module, attribute, None)):
        classes = [key for key, value in vars(module).items() if inspect.isclass(value)]
        raise SurefootError(f"{file} has no class {attribute!r}. {suggest(attribute, classes)}")
    return getattr(module, attribute)
