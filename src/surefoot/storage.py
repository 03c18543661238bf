"""What every stored file shares: atomic writes, a format version and library versions."""

import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError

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


def require_format(path: Path, header: Any, supported: int) -> None:
    version = header.get("format_version") if isinstance(header, dict) else None
    if not isinstance(version, int | float):
        raise SurefootError(f"{path} needs a number as its format_version; got {version!r}.")
    if version > supported:
        raise SurefootError(
            f"{path} has format version {version}, and this Surefoot reads up to {supported}. "
            "Upgrade Surefoot to open it."
        )
