"""The robots' meshes: downloaded, from the user's folder, or stand-ins."""

import contextlib
import os
import re
import struct
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import mujoco
import numpy as np
from mujoco_playground import MjxEnv

from surefoot.core.errors import SurefootError, SurefootWarning, one_line
from surefoot.envs import menagerie
from surefoot.upstream import playground

_ROBOTS = {"G1": "g1", "Go1": "go1"}
_INERTIAL_FIELDS = ("body_mass", "body_inertia", "body_ipos", "body_iquat")


class _LacksAssets(SurefootError):
    pass


def robot_with_placeholders(name: str) -> str | None:
    """Returns the robot of an env whose meshes are known to be visual only."""
    return next((robot for prefix, robot in _ROBOTS.items() if name.startswith(prefix)), None)


def build_with_assets(
    name: str, build: Callable[[], MjxEnv], folder: str | os.PathLike | None
) -> MjxEnv:
    """Builds a robot on Menagerie's real assets, which are downloaded unless `folder` has them."""
    if folder is not None:
        return _build_from(Path(folder).expanduser(), name, build)
    path = playground.menagerie_folder()
    if not menagerie.is_unfinished(path):
        try:
            return _build_from(path, name, build)
        except _LacksAssets:
            if menagerie.is_pinned(path):
                raise
    try:
        menagerie.download(path, name)
    except playground.DOWNLOAD_ERRORS as error:
        message = f"Could not download MuJoCo Menagerie ({one_line(error)}). {_ways_out()}"
        raise SurefootError(message) from error
    return _build_from(path, name, build)


def _build_from(path: Path, name: str, build: Callable[[], MjxEnv]) -> MjxEnv:
    if not path.is_dir():
        raise SurefootError(f"The assets folder {path} does not exist. {_ways_out()}")
    try:
        with playground.menagerie_at(path.absolute()):
            env = build()
    except (FileNotFoundError, ValueError) as error:
        if isinstance(error, ValueError) and "file" not in str(error).lower():
            raise
        message = f"{path} lacks assets that {name} needs ({one_line(error)}). {_ways_out()}"
        raise _LacksAssets(message) from error
    if menagerie.commit_of(path) not in (None, pinned := playground.menagerie_commit()):
        warnings.warn(
            f"{path} is not at the commit of Menagerie that Playground pins, so the robot may "
            f"differ. Run `git checkout {pinned}` there.",
            SurefootWarning,
            stacklevel=1,
        )
    return env


def _ways_out() -> str:
    return (
        f"Clone {playground.MENAGERIE_URL}, run `git checkout {playground.menagerie_commit()}` in "
        "it, and name that folder as `assets`; G1 and Go1 also load with placeholder_meshes=True."
    )


def build_with_placeholders(name: str, build: Callable[[], MjxEnv]) -> MjxEnv:
    """Builds G1 or Go1 with a tetrahedron for each mesh, and checks that physics ignores them."""
    robot = robot_with_placeholders(name)
    if robot is None:
        raise SurefootError(
            f"placeholder_meshes works for G1 and Go1 only; the physics of {name} may depend on "
            "its real assets. Turn it off to download them, or name their folder as `assets`."
        )
    with _placeholders(robot, size=0.01):
        env = build()
    with _placeholders(robot, size=0.03):
        other = build()
    require_visual_only(env.mj_model, other.mj_model)
    warnings.warn(
        f"{name} is using placeholder meshes. The physics is exact, but it will not look right.",
        SurefootWarning,
        stacklevel=1,
    )
    return env


def require_visual_only(model: mujoco.MjModel, with_other_meshes: mujoco.MjModel) -> None:
    collides = (model.geom_contype | model.geom_conaffinity) != 0
    collides[[*model.pair_geom1, *model.pair_geom2]] = True
    # A primitive that is fitted to a mesh has its `dataid` too.
    uses_mesh = (model.geom_dataid >= 0) & (model.geom_type != int(mujoco.mjtGeom.mjGEOM_HFIELD))
    resized = (model.geom_size != with_other_meshes.geom_size).any(axis=1)
    culprits = [
        f"geom {model.geom(i).name or i}" for i in np.flatnonzero(collides & (uses_mesh | resized))
    ] + [
        field
        for field in _INERTIAL_FIELDS
        if not np.array_equal(getattr(model, field), getattr(with_other_meshes, field))
    ]
    if culprits:
        raise SurefootError(
            f"Placeholder meshes would change the physics, through {', '.join(culprits)}. "
            "Use the real assets."
        )


@contextlib.contextmanager
def _placeholders(robot: str, size: float) -> Iterator[None]:
    xml = "".join(path.read_text() for path in playground.xml_folder(robot).glob("*.xml"))
    names = {Path(file).name for file in re.findall(r'file="([^"]+\.stl)"', xml, re.IGNORECASE)}
    with tempfile.TemporaryDirectory() as root, playground.menagerie_at(Path(root)):
        folder = Path(root, f"unitree_{robot}", "assets")
        folder.mkdir(parents=True)
        for name in names:
            (folder / name).write_bytes(_tetrahedron(size))
        yield


def _tetrahedron(size: float) -> bytes:
    """A binary STL file."""
    corners = size * np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]])
    faces = ((0, 2, 1), (0, 1, 3), (0, 3, 2), (1, 2, 3))
    triangles = (struct.pack("<12fH", 0, 0, 0, *corners[list(face)].flat, 0) for face in faces)
    return bytes(80) + struct.pack("<I", len(faces)) + b"".join(triangles)
