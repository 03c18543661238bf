"""Reads other libraries' private names at the moment that they are needed.

So a release that moves one breaks only the feature that uses it, and with a message that says so.
"""

import importlib
import importlib.metadata
from typing import Any

from surefoot.core import storage
from surefoot.core.errors import SurefootError


def private(path: str, needed_for: str) -> Any:
    """Returns the object at "module:name", or the module itself."""
    found = find(path)
    if found is None:
        library = path.partition(":")[0].partition(".")[0]
        packages = importlib.metadata.packages_distributions().get(library, [library])
        installed = ", ".join(f"{x} {storage.version_of(x)}" for x in sorted(set(packages)))
        raise SurefootError(
            f"Surefoot needs {path.replace(':', '.')} for {needed_for}, and it is not in "
            f"{installed}. Install a version that Surefoot supports; `surefoot doctor` names them."
        )
    return found


def find(path: str) -> Any:
    """Like `private`, but returns None if the name is gone."""
    module, _, name = path.partition(":")
    try:
        owner: object = importlib.import_module(module)
    except ImportError:
        return None
    for part in filter(None, name.split(".")):
        owner = getattr(owner, part, None)
    return owner
