"""Opens a robot's MJCF or URDF, by way of the one archive of it that a run keeps.

The env is built from the archive in the first place, so a run trains on just what it is later
evaluated and resumed on.
"""

import hashlib
import io
import posixpath
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from xml.etree import ElementTree

import mujoco

from surefoot.core.description import Archive
from surefoot.core.errors import SurefootError, one_line
from surefoot.physics.c_models import without_warnings
from surefoot.robots import assets, urdf
from surefoot.upstream.xml_precision import all_digits

PACKED = re.compile(r"robot-[0-9a-f]{12}\.mjz")  # The name holds a digest of the contents.
_KINDS = {".xml": ".xml", ".mjcf": ".xml", ".mjz": ".mjz", ".urdf": ".urdf"}  # To MuJoCo.
_MAX_BYTES = 2**30
_MODEL = "model.xml"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)
_RESTORE_IT = "Copy it from the original run, or set env_overrides.xml to the robot's MJCF."

_SAVE_AS_UTF_8 = "MuJoCo reads UTF-8, so save a file in UTF-16 or Latin-1 again as that."


def spec_of(archive: Archive) -> mujoco.MjSpec:
    with without_warnings():
        return mujoco.MjSpec.from_zip(io.BytesIO(archive.contents))


def archived(path: Path) -> Archive:
    """Of any file that MuJoCo reads. One that a run has kept is checked against its name."""
    if PACKED.fullmatch(path.name):
        return _kept(path)
    spec, model = _opened(path)
    try:
        model.names.decode()
    except UnicodeDecodeError as error:
        raise SurefootError(f"A name in {path} is not UTF-8. {_SAVE_AS_UTF_8}") from error
    members = _encoded(spec, model)
    if any(map(_leads_elsewhere, _paths_in(spec))):
        members = _without_folders(members)
    contents = io.BytesIO()
    with zipfile.ZipFile(contents, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return Archive(_name_for(members), contents.getvalue())


def compiled(spec: mujoco.MjSpec) -> mujoco.MjModel:
    try:
        with without_warnings():
            return spec.compile()
    except ValueError as error:
        raise SurefootError(f"MuJoCo cannot compile the model ({one_line(error)}).") from error


def files_of(xml: Path) -> set[Path]:
    """It, and its includes and meshes."""
    kind = _KINDS.get(xml.suffix.lower())
    if kind == ".urdf":
        return {xml, *(file.resolve() for file in urdf.meshes_of(xml))}
    try:
        with without_warnings():
            names = mujoco.mju_getXMLDependencies(str(xml)) if kind == ".xml" else []
    except mujoco.FatalError:  # An env may hand MuJoCo its includes in memory.
        names = []
    return {xml, *(Path(name).resolve() for name in names)}


def _kept(path: Path) -> Archive:
    if not path.is_file():
        raise SurefootError(f"The run's robot, {path}, is missing. {_RESTORE_IT}")
    try:
        _require_small(path)
        contents = path.read_bytes()
        if _name_for(_members_of(contents)) != path.name:
            raise ValueError("its contents do not have the digest in its name")
    except (ValueError, *_DAMAGE) as error:
        raise SurefootError(
            f"The run's robot, {path}, is damaged or is another ({one_line(error)}). {_RESTORE_IT}"
        ) from error
    return Archive(path.name, contents)


def _opened(path: Path) -> tuple[mujoco.MjSpec, mujoco.MjModel]:
    """The model as its file has it, and compiled."""
    if not path.is_file():
        raise SurefootError(
            f"There is no file {path}. Set env_overrides.xml to the robot's MJCF or URDF, or to "
            "the robot-*.mjz that a run keeps."
        )
    kind = _KINDS.get(path.suffix.lower())
    if kind is None:
        fix = "Run xacro on it first" if path.suffix.lower() == ".xacro" else "Rename it"
        raise SurefootError(f"{path} is none of {', '.join(_KINDS)}. {fix}.")
    try:
        _require_small(path)
        with without_warnings():
            spec = urdf.read(path) if kind == ".urdf" else _read(path, kind)
    except SurefootError:
        raise
    except (ValueError, zipfile.BadZipFile) as error:
        hint = _SAVE_AS_UTF_8 if isinstance(error, UnicodeError) or "parse" in str(error) else ""
        raise SurefootError(f"MuJoCo cannot read {path} ({one_line(error)}). {hint}") from error
    try:
        return spec, compiled(spec)
    except SurefootError as error:
        if not assets.is_missing_file(error.__cause__):
            raise
    assets.supply_missing(spec)
    return spec, compiled(spec)


def _read(path: Path, kind: str) -> mujoco.MjSpec:
    if kind == path.suffix:
        return mujoco.MjSpec.from_file(str(path))
    alias = path.name + kind  # MuJoCo goes by the suffix.
    return mujoco.MjSpec.from_file(str(path.with_name(alias)), include={alias: path.read_bytes()})


def _encoded(spec: mujoco.MjSpec, model: mujoco.MjModel) -> dict[str, bytes]:
    """The members of its archive, which MuJoCo writes only to a file."""
    try:
        with tempfile.TemporaryDirectory() as folder, without_warnings(), all_digits():
            spec.encode(str(file := Path(folder, "robot.mjz")), model)
            return _members_of(file.read_bytes())
    except (OSError, ValueError, mujoco.FatalError, *_DAMAGE) as error:
        raise SurefootError(
            f"Could not pack the robot in the temporary folder ({one_line(error)}). If its disk is "
            "full, make room, or set TMPDIR to another folder."
        ) from error


def _members_of(contents: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(contents)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _name_for(members: Mapping[str, bytes]) -> str:
    """The archive itself has the time in it."""
    digest = hashlib.sha256()
    for name in sorted(members):
        digest.update(members[name])
    return f"robot-{digest.hexdigest()[:12]}.mjz"


def _paths_in(spec: mujoco.MjSpec) -> Iterator[str]:
    yield from (spec.meshdir, spec.texturedir)
    for asset in (*spec.meshes, *spec.hfields, *spec.skins, *spec.textures):
        yield from (asset.file, asset.compiler.meshdir, asset.compiler.texturedir)
        yield from getattr(asset, "cubefiles", ())


def _leads_elsewhere(path: str) -> bool:
    return PurePath(path).is_absolute() or ".." in PurePath(path).parts


def _without_folders(members: Mapping[str, bytes]) -> dict[str, bytes]:
    """MuJoCo keeps each file's whole path, which would tell of this machine."""
    root = ElementTree.fromstring(members[_MODEL])
    (compiler,) = root.findall("compiler")
    meshdir, texturedir = (compiler.attrib.pop(key, "") for key in ("meshdir", "texturedir"))
    names: dict[str, str] = {}
    for asset in root.iter():
        folder = texturedir if asset.tag == "texture" else meshdir
        for key in [key for key in asset.attrib if key.startswith("file")]:
            old = posixpath.join(folder, asset.attrib[key])
            asset.set(key, names.setdefault(old, f"{len(names)}-{posixpath.basename(old)}"))
    renamed = {new: members[old] for old, new in names.items()}
    return {_MODEL: ElementTree.tostring(root, encoding="unicode").encode(), **renamed}


def _require_small(path: Path) -> None:
    size = path.stat().st_size
    if path.suffix.lower() == ".mjz":
        with zipfile.ZipFile(path) as archive:
            size = max(size, sum(member.file_size for member in archive.infolist()))
    if size > _MAX_BYTES:
        raise ValueError("it is larger than 1 GiB, the limit")
