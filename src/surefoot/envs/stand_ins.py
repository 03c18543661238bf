"""Stand-ins for the robots' visual meshes, and the proof that the physics ignores them."""

import contextlib
import copy
import io
import re
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np
from PIL import Image

from surefoot.core.errors import SurefootError
from surefoot.upstream import playground


class Robot(NamedTuple):
    package: str  # Playground's, which has its XML.
    folder: str  # Menagerie's, which has its meshes.
    size: float = 0.01  # Of a stand-in, in the units of those meshes.


ROBOTS = {
    robot.package: robot
    for robot in (
        Robot("locomotion.apollo", "apptronik_apollo"),
        Robot("locomotion.berkeley_humanoid", "berkeley_humanoid"),
        Robot("locomotion.g1", "unitree_g1"),
        Robot("locomotion.go1", "unitree_go1"),
        Robot("locomotion.h1", "unitree_h1"),
        Robot("locomotion.op3", "robotis_op3", 1),
        Robot("locomotion.spot", "boston_dynamics_spot"),
        Robot("locomotion.t1", "booster_t1"),
        Robot("manipulation.aero_hand", "tetheria_aero_hand_open"),
        Robot("manipulation.aloha", "aloha", 1),
        Robot("manipulation.leap_hand", "leap_hand"),
    )
}
WHY_NOT = {
    "locomotion.barkour": "its XML is in Menagerie",
    "manipulation.franka_emika_panda": "its XML is in Menagerie",
    "manipulation.franka_emika_panda_robotiq": "two of its bodies take their inertia from meshes",
}

_CORNERS = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]])
_FACES = ((0, 2, 1), (0, 1, 3), (0, 3, 2), (1, 2, 3))
# The assets themselves, and the trees of boxes around geoms, which only save time.
_OF_ASSETS = ("mesh_", "tex_", "bvh_", "body_bvh", "oct_")
_HIDDEN_GROUP, _SHAPE_COLOUR = 5, (0.85, 0.55, 0.2, 1)  # MuJoCo shows groups 0 to 2.


@contextlib.contextmanager
def in_place(scale: float = 1) -> Iterator[None]:
    """In a block, Playground finds a tetrahedron for each mesh that it would have downloaded."""
    with tempfile.TemporaryDirectory() as root, playground.menagerie_at(Path(root)):
        for robot in ROBOTS.values():
            folder = Path(root, robot.folder, "assets")
            folder.mkdir(parents=True)
            for name in _missing_files(robot):
                (folder / name).write_bytes(_stand_in(name, scale * robot.size))
        yield


def as_collision_shapes(model: mujoco.MjModel) -> mujoco.MjModel:
    """A copy to render, in which a robot on stand-ins shows what collides in their place."""
    if not (hidden := _meshes_in(model)).any():
        return model
    model = copy.copy(model)
    robots = np.isin(model.body_rootid, model.body_rootid[model.geom_bodyid[hidden]])
    is_shape = robots[model.geom_bodyid] & (model.geom_bodyid > 0) & ~hidden
    model.geom_group[hidden] = _HIDDEN_GROUP
    revealed = is_shape & (model.geom_group > 2)
    model.geom_group[revealed], model.geom_matid[revealed] = 0, -1
    model.geom_rgba[revealed] = _SHAPE_COLOUR
    return model


def _meshes_in(model: mujoco.MjModel) -> np.ndarray:
    """For each geom of a model that was built on stand-ins, whether it shows one."""
    is_mesh = model.geom_type == int(mujoco.mjtGeom.mjGEOM_MESH)
    tetrahedra = np.flatnonzero(model.mesh_vertnum == len(_CORNERS))
    return is_mesh & np.isin(model.geom_dataid, tetrahedra) & ~_matters(model)


def are_used(model: mujoco.MjModel, with_other_meshes: mujoco.MjModel) -> bool:
    return not np.array_equal(model.mesh_vert, with_other_meshes.mesh_vert)


def require_visual_only(model: mujoco.MjModel, with_other_meshes: mujoco.MjModel) -> None:
    """Compares every array of the two models, but for the geoms that nothing touches or senses."""
    changed_geoms = np.zeros(model.ngeom, bool)
    sleeps = model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_SLEEP)
    ignored = ("_", *_OF_ASSETS, *([] if sleeps else ["dof_length"]))  # Only sleep reads it.
    fields = []
    for name in dir(model):
        ours, theirs = getattr(model, name), getattr(with_other_meshes, name)
        if not isinstance(ours, np.ndarray) or name.startswith(ignored):
            continue
        if name.startswith("geom_") and ours.size:
            changed_geoms |= (ours != theirs).reshape(model.ngeom, -1).any(axis=1)
        elif not np.array_equal(ours, theirs):
            fields.append(name)
    geoms = np.flatnonzero(changed_geoms & _matters(model))
    if culprits := [*(f"geom {model.geom(i).name or i}" for i in geoms), *fields]:
        raise SurefootError(
            f"Placeholder meshes would change the physics, through {', '.join(culprits)}. "
            "Use the real assets."
        )


def _matters(model: mujoco.MjModel) -> np.ndarray:
    """For each geom, whether it collides, guides a tendon, meets a fluid or is sensed."""
    kinds, geom = mujoco.mjtWrap, int(mujoco.mjtObj.mjOBJ_GEOM)
    is_wrapped = np.isin(model.wrap_type, [int(kinds.mjWRAP_SPHERE), int(kinds.mjWRAP_CYLINDER)])
    matters = ((model.geom_contype | model.geom_conaffinity) != 0) | (model.geom_fluid[:, 0] != 0)
    for used in (
        model.pair_geom1,
        model.pair_geom2,
        model.wrap_objid[is_wrapped],
        model.sensor_objid[model.sensor_objtype == geom],
        model.sensor_refid[model.sensor_reftype == geom],
    ):
        matters[used] = True
    # A ray stops at whatever is visible.
    return matters | (model.sensor_type == int(mujoco.mjtSensor.mjSENS_RANGEFINDER)).any()


def _missing_files(robot: Robot) -> set[str]:
    """Those that its XML names and Playground does not ship, which must not be shadowed."""
    files = [path for path in playground.xml_folder(robot.package).rglob("*") if path.is_file()]
    xml = "".join(path.read_text() for path in files if path.suffix == ".xml")
    named = re.findall(r'file="([^"]+\.(?:stl|obj|png))"', xml, re.IGNORECASE)
    return {Path(file).name for file in named} - {path.name for path in files}


def _stand_in(name: str, size: float) -> bytes:
    corners, kind = size * _CORNERS, Path(name).suffix.lower()
    if kind == ".stl":
        rows = (struct.pack("<12fH", 0, 0, 0, *corners[list(face)].flat, 0) for face in _FACES)
        return bytes(80) + struct.pack("<I", len(_FACES)) + b"".join(rows)
    if kind == ".obj":
        lines = ["v {} {} {}".format(*corner) for corner in corners]
        return "\n".join(lines + ["f {} {} {}".format(*np.add(x, 1)) for x in _FACES]).encode()
    grey = io.BytesIO()
    Image.new("RGB", (2, 2), "grey").save(grey, format="png")
    return grey.getvalue()
