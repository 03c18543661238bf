"""Envs named as `path/to/file.py:Class`."""

import inspect
from collections.abc import Callable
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


def find_class(name: str) -> Callable[..., Any]:
    if ":" not in name:
        raise SurefootError(f"Name the env's class too, as in {name}:MyEnv.")
    file, _, attribute = name.rpartition(":")
    module = import_file(existing_file(file))
    if not callable(getattr(module, attribute, None)):
        classes = [key for key, value in vars(module).items() if inspect.isclass(value)]
        raise SurefootError(f"{file} has no class {attribute!r}. {suggest(attribute, classes)}")
    return getattr(module, attribute)
