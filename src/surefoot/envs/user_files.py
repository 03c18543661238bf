"""Envs named as `path/to/file.py:Class`."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from surefoot.core.errors import SurefootError, suggest
from surefoot.core.python_files import existing_file, import_file


def is_file_name(name: str) -> bool:
    return ":" in name or name.endswith(".py")


def absolute_name(name: str) -> str:
    """Makes a file's name hold from any working folder; other names pass unchanged."""
    if ":" not in name:
        return name
    file, _, attribute = name.rpartition(":")
    return f"{existing_file(file).resolve()}:{attribute}"


def module_of(name: str) -> ModuleType:
    return import_file(existing_file(name.rpartition(":")[0]))


def name_of(cls: type) -> str | None:
    """None where importing its file would not give the class, or would run a script again."""
    module = inspect.getmodule(cls)
    is_found = cls.__module__ != "__main__" and getattr(module, cls.__name__, None) is cls
    file = getattr(module, "__file__", None)
    return f"{file}:{cls.__name__}" if is_found and file else None


def find_class(name: str) -> Callable[..., Any]:
    if ":" not in name:
        raise SurefootError(f"Name the env's class too, as in {name}:MyEnv.")
    file, _, attribute = name.rpartition(":")
    module = module_of(name)
    if not callable(getattr(module, attribute, None)):
        classes = [key for key, value in vars(module).items() if inspect.isclass(value)]
        raise SurefootError(f"{file} has no class {attribute!r}. {suggest(attribute, classes)}")
    return getattr(module, attribute)
