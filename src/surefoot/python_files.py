"""Finds and runs users' Python files: their configs and their envs."""

import hashlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from surefoot.errors import SurefootError, one_line, suggest


def existing_file(name: str) -> Path:
    for path in (Path(name).expanduser(), Path(name.replace("\\", "/"))):
        if path.is_file():
            return path
    siblings = [str(other) for other in path.parent.glob(f"*{path.suffix}")]
    hint = suggest(name, siblings) if siblings else f"The working folder is {Path.cwd()}."
    raise SurefootError(f"There is no file {name}. {hint}")


def import_file(path: Path) -> ModuleType:
    """Runs a Python file, which may import its neighbours."""
    path = path.resolve()
    name = f"_surefoot_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise SurefootError(f"{path} is not a Python file. Its name must end in .py.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Last, so that it cannot shadow an installed package.
    try:
        # From source: Python's bytecode cache misses an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        del sys.modules[name]
        raise SurefootError(f"Could not run {_place(path, error)}: {one_line(error)}") from error
    return module


def _place(path: Path, error: Exception) -> str:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    return f"{path}, line {lines[-1]}" if lines else str(path)
