"""What every stored file shares: atomic writes, JSON, a format version and library versions."""

import dataclasses
import functools
import importlib.metadata
import json
import math
import os
import platform
import re
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from surefoot.core.errors import SurefootError, shown
from surefoot.core.nested import Settings

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Header = TypeVar("Header", bound="DataclassInstance")
PACKAGES = (
    "surefoot",
    "jax",
    "jaxlib",
    "mujoco",
    "mujoco-mjx",
    "warp-lang",
    "brax",
    "playground",
    "flax",
    "optax",
    "orbax-checkpoint",
    "numpy",
)
_NAN = {"not_a_number": True}
_SPELLINGS = {"Infinity": "1e999", "NaN": json.dumps(_NAN)}
_TEXT_OR_CONSTANT = re.compile(r'"(?:[^"\\]+|\\.)*+"|Infinity|NaN')


@functools.cache
def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    return {"python": platform.python_version()} | {name: version_of(name) for name in PACKAGES}


def state_folder(name: str) -> Path:
    """For what this user's Surefoot remembers, which no run can bring with it."""
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "surefoot", name)


def write_atomically(path: Path, contents: bytes) -> None:
    """Leaves either the old file or the new one, whenever the process dies or the disk fills."""
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        partial.unlink(missing_ok=True)  # In a folder from elsewhere, it could be a link.
        with partial.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_inside(folder: Path, paths: Iterable[Path]) -> None:
    """Of paths that are about to be written or removed. `folder` itself may be a link."""
    root = os.path.realpath(folder)
    for path in paths:
        if not Path(target := os.path.realpath(path)).is_relative_to(root):
            raise SurefootError(
                f"{shown(path)} is a link to {shown(target)}, which is outside the run. Remove the "
                "link, or put a copy in its place. To keep a run elsewhere, link its whole folder."
            )
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise SurefootError(f"{shown(path)} is neither a file nor a folder. Remove it.")


def require_format(path: Path, header: object, supported: int) -> None:
    version = header.get("format_version") if isinstance(header, dict) else None
    if not isinstance(version, int | float):
        raise SurefootError(f"{path} needs a number as its format_version; got {version!r}.")
    if version > supported:
        raise SurefootError(
            f"{path} has format version {version}, and this Surefoot reads up to {supported}. "
            "Upgrade Surefoot to open it."
        )


def from_json(cls: type[Header], stored: Mapping[str, object], path: Path) -> Header:
    """Builds a header's dataclass. A field that a format added needs a default."""
    names = {field.name for field in dataclasses.fields(cls)}
    try:
        return cls(**{name: value for name, value in stored.items() if name in names})
    except TypeError as error:
        raise SurefootError(f"{path} is damaged: {str(error).partition(' ')[2]}.") from error


def require_types(stored: Mapping[str, object], annotations: Mapping[str, object]) -> None:
    """Raises a `ValueError` for a JSON value that is not what its annotation says."""
    for name, value in stored.items():
        if name in annotations and not _is_a(value, annotations[name]):
            raise ValueError(f"it has no valid {name}")


def _is_a(value: object, annotation: object) -> bool:
    kind, inner = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (types.UnionType, typing.Union):
        return any(_is_a(value, option) for option in inner)
    if kind in (list, tuple):
        return isinstance(value, list) and all(_is_a(x, inner[0]) for x in value)
    if kind in (dict, Mapping) or typing.is_typeddict(kind):
        return isinstance(value, dict) and all(
            _is_a(x, t) for x in value.values() for t in inner[1:]
        )
    if kind is int:  # A count or a size.
        return type(value) is int and value >= 0
    return kind is typing.Any or type(value) is kind or (kind is float and type(value) is int)


def encode_json(value: object, indent: int | None) -> bytes:
    """Any parser reads it, and infinities and NaN come back. Unknown types become text."""
    text = json.dumps(value, indent=indent, ensure_ascii=False, default=str)
    text = _TEXT_OR_CONSTANT.sub(lambda match: _SPELLINGS.get(match[0], match[0]), text)
    return f"{text}\n".encode(errors="backslashreplace")  # A file's name need not be Unicode.


def decode_json(contents: bytes) -> object:
    """Raises a `ValueError` for whatever is not JSON."""
    try:
        return json.loads(contents, object_hook=with_nan)
    except RecursionError as error:
        raise ValueError("It is nested too deeply.") from error


def with_nan(entries: Settings) -> Settings | float:
    return math.nan if entries == _NAN else entries
