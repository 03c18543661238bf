"""Users' Python files: finding them, running them, and knowing what they import.

An env, a wrapper or a randomizer is named as `path/to/file.py:Class` or `package.module:Class`.
"""

import ast
import contextlib
import hashlib
import importlib.machinery
import importlib.util
import inspect
import itertools
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from surefoot.core import paths
from surefoot.core.errors import SurefootError, one_line, suggest

_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])


def existing_file(name: str) -> Path:
    if (path := Path(name).expanduser()).is_file():
        return path
    siblings = [str(other) for other in path.parent.glob(f"*{path.suffix}")]
    hint = suggest(name, siblings) if siblings else f"The working folder is {Path.cwd()}."
    raise SurefootError(f"There is no file {name}. {hint}")


def source_file(name: str) -> Path:
    """Finds a file by its path, or a module such as `robots.joystick` by its name. Runs nothing."""
    name = paths.located(name, Path.cwd())  # It may have been pasted from a run's config.json.
    parts = name.split(".")
    if (
        Path(name).expanduser().is_file()
        or parts[-1].lower() == "py"
        or not all(map(str.isidentifier, parts))
    ):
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
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    if spec is None or path.suffix.lower() != ".py":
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


def _package_root(path: Path) -> Path:
    """The folder above the file's outermost package."""
    folders = list(itertools.takewhile(lambda x: x.name.isidentifier(), path.parents))
    folders[1:] = itertools.takewhile(lambda x: (x / "__init__.py").exists(), folders[1:])
    return path.parents[len(folders)]


def _package_of(path: Path) -> tuple[str, Path]:
    """Its name begins with one for the folder above it, so two projects' packages never mix."""
    root = _package_root(path)
    name = f"_surefoot_{hashlib.sha256(bytes(root)).hexdigest()[:16]}"
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(root)]
    sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    return ".".join([name, *path.parent.relative_to(root).parts]), root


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


def is_file_name(name: str) -> bool:
    return ":" in name or name.lower().endswith(".py")


def absolute_name(name: str) -> str:
    """Makes a file's name hold from any working folder; other names pass unchanged."""
    file, colon, attribute = name.rpartition(":")
    return f"{source_file(file).resolve()}:{attribute}" if colon else name


def module_of(name: str) -> ModuleType:
    """A name from a stored run or record must first pass `trusted.require`."""
    return import_file(source_file(name.rpartition(":")[0]))


def find_class(name: str) -> Callable[..., Any]:
    """The class or function with this name, as for `module_of`."""
    if ":" not in name or name.endswith(":"):
        raise SurefootError(f"Name the env's class too, as in {name.removesuffix(':')}:MyEnv.")
    file, _, attribute = name.rpartition(":")
    module = module_of(name)
    if not callable(getattr(module, attribute, None)):
        classes = [key for key, value in vars(module).items() if inspect.isclass(value)]
        raise SurefootError(f"{file} has no class {attribute!r}. {suggest(attribute, classes)}")
    return getattr(module, attribute)


def name_of(cls: type) -> str | None:
    """None where importing its file would not give the class, or would run a script again."""
    module = inspect.getmodule(cls)
    is_found = cls.__module__ != "__main__" and getattr(module, cls.__name__, None) is cls
    if not (is_found and (file := getattr(module, "__file__", None))):
        return None
    return f"{file}:{cls.__name__}"


def files_of(definitions: Iterable[object]) -> set[Path]:
    """The user's files that define these classes or functions, and the user's that they import."""
    files: set[Path] = set()
    pending = [getattr(x, "__module__", "") for x in definitions]
    while pending:
        module = sys.modules.get(pending.pop())
        if module is None or not isinstance(file := getattr(module, "__file__", None), str):
            continue
        if (path := Path(file).resolve()) not in files and is_the_users(path):
            files.add(path)
            with contextlib.suppress(OSError, SyntaxError, ValueError, ImportError):
                pending += _imports(path, module.__package__)
    return files


def files_run_by(file: Path) -> set[Path]:
    """It, and those in its project that it imports, also through others. Runs nothing."""
    file = file.resolve()
    roots = {file.parent, _package_root(file)}
    found: set[Path] = set()
    pending = [file]
    while pending:
        if (path := pending.pop()) in found or not path.is_file():
            continue
        found.add(path)
        pending.append(path.with_name("__init__.py"))
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # Then it cannot run either.
            for level, name in _import_statements(path):
                for folder in path.parents[level - 1 : level] if level else roots:
                    pending += _module_files(folder, name)
    return found


def _module_files(folder: Path, name: str) -> Iterator[Path]:
    """Those that an import of this dotted name could run."""
    for part in name.split("."):
        yield folder / f"{part}.py"
        yield folder / part / "__init__.py"
        folder /= part


def is_the_users(path: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (is_installed or any(path.is_relative_to(x) for x in _NOT_THE_USERS))


def digests(files: Iterable[Path]) -> dict[str, str]:
    """The SHA-256 of each that can be read."""
    readable = (x for x in sorted(files) if os.path.isfile(x) and os.access(x, os.R_OK))
    return {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in readable}


def _imports(file: Path, package: str | None) -> Iterator[str]:
    for level, name in _import_statements(file):
        yield importlib.util.resolve_name("." * level + name, package)


def _import_statements(file: Path) -> Iterator[tuple[int, str]]:
    """The leading dots and the rest, of each name that may be a module's."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.level, node.module or ""
            parent = f"{node.module}." if node.module else ""
            yield from ((node.level, parent + alias.name) for alias in node.names)
