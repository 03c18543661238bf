"""What every stored file shares: atomic writes, a format version and library versions."""

import dataclasses
import functools
import importlib.metadata
import math
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from surefoot.core.errors import SurefootError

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


@functools.cache
def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    return {"python": platform.python_version()} | {name: version_of(name) for name in PACKAGES}


def write_atomically(path: Path, contents: bytes) -> None:
    """Leaves either the old file or the new one, whenever the process dies or the disk fills."""
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        with partial.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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


def without_non_finite(value: object) -> object:
    """JSON has no NaN or infinity, so in a dict they become null."""
    if isinstance(value, dict):
        return {key: without_non_finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
