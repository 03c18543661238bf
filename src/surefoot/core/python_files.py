"""Finds and runs users' Python files: their configs and their envs."""

import contextlib
import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from surefoot.core.errors import SurefootError, one_line, suggest


def found_path(name: str) -> Path:
    """Reads `~`, and backslashes in a path that was written on Windows."""
    path = Path(name).expanduser()
    return path if path.exists() else Path(name.replace("\\", "/")).expanduser()


def existing_file(name: str) -> Path:
    if (path := found_path(name)).is_file():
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
        with explained(f"Could not run {path}", str(path)):
            # From source: Python's bytecode cache misses an edit made within the same second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except SurefootError:
        del sys.modules[name]
        raise
    return module


@contextlib.contextmanager
def explained(problem: str, file: str) -> Iterator[None]:
    """Turns an exception from a user's file into one line that says where in the file it arose."""
    try:
        yield
    except SurefootError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename).name == Path(file).name]
        place = f", line {lines[-1]}" if lines else ""
        raise SurefootError(f"{problem}{place}: {one_line(error)}") from error
