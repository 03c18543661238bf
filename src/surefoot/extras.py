"""Imports the optional dependencies."""

import importlib
from typing import Any

from surefoot.errors import SurefootError


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SurefootError(
            f"This needs {module.partition('.')[0]}. Install Surefoot with its `{extra}` extra: "
            f'in a checkout, pip install ".[{extra}]".'
        ) from error
