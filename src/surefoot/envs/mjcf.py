"""Opens a robot's MJCF, and packs it with its includes and meshes into one file for a run."""

import hashlib
import re
import tempfile
import zipfile
from pathlib import Path

import mujoco

from surefoot.core.errors import SurefootError, one_line
from surefoot.envs import assets
from surefoot.physics.c_models import without_warnings

PACKED = re.compile(r"robot-[0-9a-f]{12}\.mjz")  # The name holds a digest of the contents.
_KINDS = (".xml", ".urdf", ".mjz")
_MAX_BYTES = 2**30


def opened(path: Path) -> mujoco.MjSpec:
    """The model as its file has it, checked to compile."""
    if not path.is_file():
        raise SurefootError(
            f"There is no file {path}. Set env_overrides.xml to the robot's MJCF, or to the "
            "robot-*.mjz that a run keeps."
        )
    if path.suffix not in _KINDS:
        raise SurefootError(f"MuJoCo reads {', '.join(_KINDS)} files. Rename {path}.")
    try:
        if _size_of(path) > _MAX_BYTES:
            raise ValueError("it is larger than 1 GiB, the limit")
        with without_warnings():
            spec = mujoco.MjSpec.from_file(str(path))
    except (ValueError, zipfile.BadZipFile) as error:
        raise SurefootError(f"MuJoCo cannot read {path} ({one_line(error)}).") from error
    try:
        compiled(spec)
    except SurefootError as error:
        if not assets.is_missing_file(error.__cause__):
            raise
        assets.supply_missing(spec)
        compiled(spec)
    return spec


def compiled(spec: mujoco.MjSpec) -> mujoco.MjModel:
    try:
        with without_warnings():
            return spec.compile()
    except ValueError as error:
        raise SurefootError(f"MuJoCo cannot compile the model ({one_line(error)}).") from error


def packed(spec: mujoco.MjSpec, source: Path) -> tuple[str, bytes]:
    """A name and the contents of MuJoCo's archive. An `.mjb` would open in only one release."""
    if PACKED.fullmatch(source.name):
        return source.name, source.read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        spec.encode(str(file := Path(folder, "robot.mjz")), compiled(spec))
        digest = hashlib.sha256()
        with zipfile.ZipFile(file) as archive:  # The archive itself has the time in it.
            for name in sorted(archive.namelist()):
                digest.update(archive.read(name))
        return f"robot-{digest.hexdigest()[:12]}.mjz", file.read_bytes()


def _size_of(path: Path) -> int:
    if path.suffix != ".mjz":
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())
