"""Imports the optional dependencies."""

import importlib
from types import ModuleType

from surefoot.core.errors import SurefootError


def optional(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SurefootError(
            f"This needs {module.partition('.')[0]}. Install Surefoot with its `{extra}` extra: "
            f'in a checkout, pip install ".[{extra}]".'
        ) from error
