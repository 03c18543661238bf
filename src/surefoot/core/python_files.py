"""Finds and runs users' Python files: their configs and their envs."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import itertools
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


def source_file(name: str) -> Path:
    """Finds a file by its path, or a module such as `robots.joystick` by its name. Runs nothing."""
    parts = name.split(".")
    if found_path(name).is_file() or parts[-1] == "py" or not all(map(str.isidentifier, parts)):
        return existing_file(name)
    finder = importlib.machinery.PathFinder
    spec = finder.find_spec(parts[0], [str(Path.cwd())])
    if spec is None or not (spec.origin or Path(*parts).with_suffix(".py").exists()):
        spec = None if parts[0] == "__main__" else importlib.util.find_spec(parts[0])
    for part in parts[1:]:
        spec = spec and finder.find_spec(part, list(spec.submodule_search_locations or ()))
    if spec is None or not str(spec.origin).endswith(".py"):
        raise SurefootError(
            f"There is no file or module {name}. The working folder is {Path.cwd()}."
        )
    return Path(str(spec.origin))


def import_file(path: Path) -> ModuleType:
    """Runs a Python file, which may import its neighbours, also as parts of its package."""
    path = path.resolve()
    package, root = _package_of(path)
    name = f"{package}._{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise SurefootError(f"{path} is not a Python file. Its name must end in .py.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    has_package = (path.parent / "__init__.py").exists() or root == Path.cwd()
    for folder in map(str, (path.parent, *[root] * has_package)):
        if folder not in sys.path:
            sys.path.append(folder)  # Last, so that it cannot shadow an installed package.
    try:
        with explained(f"Could not run {path}", str(path)):
            # From source: Python's bytecode cache misses an edit made within the same second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except SurefootError:
        del sys.modules[name]
        raise
    return module


def _package_of(path: Path) -> tuple[str, Path]:
    """Its name begins with one for the folder above it, so two projects' packages never mix."""
    folders = list(itertools.takewhile(lambda x: x.name.isidentifier(), path.parents))
    folders[1:] = itertools.takewhile(lambda x: (x / "__init__.py").exists(), folders[1:])
    root = path.parents[len(folders)]
    name = f"_surefoot_{hashlib.sha256(bytes(root)).hexdigest()[:16]}"
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(root)]
    sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    return ".".join([name, *(x.name for x in reversed(folders))]), root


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
