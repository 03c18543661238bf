"""Digests of the user's own files that an env is made from."""

import ast
import contextlib
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from surefoot.core.env import Env
from surefoot.upstream import envs

Digests = dict[str, str]  # SHA-256, by absolute path.
_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])


def of_env(env: Env) -> Digests:
    """The files of its classes and its wrappers' classes, and its `xml_path`."""
    digests = of_code(cls for layer in envs.layers(env) for cls in type(layer).__mro__)
    with contextlib.suppress(AttributeError, NotImplementedError, TypeError, OSError):
        xml = Path(envs.innermost(env).xml_path).resolve()  # type: ignore[attr-defined]
        if _is_the_users(xml):
            digests[str(xml)] = _digest(xml.read_bytes())
    return digests


def of_code(definitions: Iterable[object]) -> Digests:
    """The files that define these classes or functions, and those that they import."""
    digests: Digests = {}
    pending = [sys.modules.get(getattr(x, "__module__", "")) for x in definitions]
    while pending:
        module = pending.pop()
        if module is None or not isinstance(file := getattr(module, "__file__", None), str):
            continue
        path = Path(file).resolve()
        if str(path) not in digests and _is_the_users(path):
            with contextlib.suppress(OSError, SyntaxError, ValueError, ImportError):
                contents = path.read_bytes()
                digests[str(path)] = _digest(contents)
                pending += [sys.modules.get(name) for name in _imports(module, contents)]
    return digests


def changed(before: Digests, now: Digests) -> list[str]:
    """The files that differ. One that has moved with its project is found by its name."""
    by_name = {Path(path).name: path for path in now}
    found = []
    for old, digest in before.items():
        path = old if old in now else by_name.get(Path(old).name, old)
        with contextlib.suppress(OSError):
            if (now.get(path) or _digest(Path(path).read_bytes())) != digest:
                found.append(path)
    return found


def _imports(module: ModuleType, source: bytes) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            parent = importlib.util.resolve_name(relative, module.__package__)
            yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


def _is_the_users(path: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (is_installed or any(path.is_relative_to(x) for x in _NOT_THE_USERS))


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
