"""The robots' meshes: MuJoCo Menagerie's, or placeholders that the physics is shown to ignore."""

import contextlib
import contextvars
import copy
import io
import re
import struct
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import mujoco
import numpy as np
from PIL import Image

from surefoot.core.env import Env
from surefoot.core.errors import SurefootError, SurefootWarning, one_line
from surefoot.faults.env_spec import loaded_spec
from surefoot.physics.reach import colliding
from surefoot.upstream import envs, playground
from surefoot.upstream.patching import assigned

# By Playground's package: Menagerie's folder, and the size of a placeholder in its meshes' units.
WITH_PLACEHOLDERS = {
    "locomotion.apollo": ("apptronik_apollo", 0.01),
    "locomotion.berkeley_humanoid": ("berkeley_humanoid", 0.01),
    "locomotion.g1": ("unitree_g1", 0.01),
    "locomotion.go1": ("unitree_go1", 0.01),
    "locomotion.h1": ("unitree_h1", 0.01),
    "locomotion.op3": ("robotis_op3", 1),
    "locomotion.spot": ("boston_dynamics_spot", 0.01),
    "locomotion.t1": ("booster_t1", 0.01),
    "manipulation.aero_hand": ("tetheria_aero_hand_open", 0.01),
    "manipulation.aloha": ("aloha", 1),
    "manipulation.leap_hand": ("leap_hand", 0.01),
}
_WITHOUT_PLACEHOLDERS = {
    "locomotion.barkour": "its XML is in Menagerie",
    "manipulation.franka_emika_panda": "its XML is in Menagerie",
    "manipulation.franka_emika_panda_robotiq": "two of its bodies take their inertia from meshes",
}

_CORNERS = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]])
_FACES = ((0, 2, 1), (0, 1, 3), (0, 3, 2), (1, 2, 3))
# The assets themselves, and the trees of boxes around geoms, which only save time.
_OF_ASSETS = ("mesh_", "tex_", "bvh_", "body_bvh", "oct_")
_HIDDEN_GROUP, _SHAPE_COLOUR = 5, (0.85, 0.55, 0.2, 1)  # MuJoCo shows groups 0 to 2.
_NOT_FOUND = re.compile("Error opening file|could not open|resource not found", re.IGNORECASE)
_placeholder_scale = contextvars.ContextVar[float]("placeholder_scale", default=0)


def on_menagerie(name: str, build: Callable[[], Env], folder: str | None) -> Env:
    """Builds an env on the clone in `folder`, or else on Playground's, downloaded if need be."""
    path = Path(folder) if folder else playground.menagerie_folder()
    if folder and not path.is_dir():
        raise SurefootError(f"The assets folder {path} does not exist. {_ways_out()}")
    try:
        with playground.menagerie_at(path):
            env = build()
    except (FileNotFoundError, ValueError) as error:
        if not is_missing_file(error):
            raise
        if not (folder or any(path.glob("*"))):
            _download(path, name)
            return on_menagerie(name, build, str(path))
        again = "" if folder else "If its download was cut short, delete it and try again. "
        raise SurefootError(
            f"{path} lacks assets that {name} needs ({one_line(error)}). {again}{_ways_out()}"
        ) from error
    if _commit_of(path) not in ("", pinned := playground.menagerie_commit()):
        warnings.warn(
            f"{path} is not at the commit of Menagerie that Playground pins, so the robot may "
            f"differ. Run `git checkout {pinned}` there.",
            SurefootWarning,
            stacklevel=1,
        )
    return env


def on_placeholders(name: str, build: Callable[[], Env], robot: str | None) -> Env:
    """Builds an env with a tetrahedron for each mesh, and checks that its physics ignores them."""
    if robot in _WITHOUT_PLACEHOLDERS:
        raise SurefootError(
            f"{name} cannot load with placeholder_meshes: {_WITHOUT_PLACEHOLDERS[robot]}. Turn it "
            "off to download the real assets, or name their folder as `assets`."
        )
    with _placeholders():
        env = build()
    model = envs.mj_model_of(env)
    if model is None or not model.nmesh:
        return env
    with _placeholders(scale=3):
        other = envs.mj_model_of(build())
    if other is None or np.array_equal(model.mesh_vert, other.mesh_vert):  # It has its own meshes.
        return env
    _require_visual_only(model, other)
    if envs.config_of(env).get("vision"):
        raise SurefootError(
            f"With vision=True, the policy would see the placeholder meshes of {name}. Use the "
            "real assets."
        )
    warnings.warn(
        f"{name} is using placeholder meshes. The physics is exact, and a video shows the "
        "collision shapes.",
        SurefootWarning,
        stacklevel=1,
    )
    return env


def for_looking_up(robot: str, folder: str | None) -> contextlib.AbstractContextManager[None]:
    """Lets a randomizer load its robot again, as the hands' do to find bodies by name."""
    if folder is not None:
        return playground.menagerie_at(Path(folder).expanduser())
    known = WITH_PLACEHOLDERS.get(robot)
    if known is None or (playground.menagerie_folder() / known[0]).is_dir():
        return contextlib.nullcontext()
    return _placeholders()


def supply_missing(spec: mujoco.MjSpec) -> None:
    """Finds a model's missing files in Menagerie, or gives it placeholders if those are on."""
    missing = []
    for asset in (x for x in (*spec.meshes, *spec.textures) if x.file):
        is_mesh = isinstance(asset, mujoco.MjsMesh)
        path = Path(spec.modelfiledir, spec.meshdir if is_mesh else spec.texturedir, asset.file)
        # Playground's files name a clone that lies somewhere else.
        in_menagerie = path.as_posix().partition("/mujoco_menagerie/")[2]
        if path.is_file():
            continue
        if not (scale := _placeholder_scale.get()):
            if (found := playground.menagerie_folder() / in_menagerie).is_file():
                asset.file = str(found)
            else:
                missing.append(str(path))
        elif is_mesh:
            asset.file, asset.scale, asset.content_type = "", [1, 1, 1], ""
            asset.uservert, asset.userface = (0.01 * scale * _CORNERS).ravel(), np.ravel(_FACES)
        else:
            asset.file, asset.builtin = "", mujoco.mjtBuiltin.mjBUILTIN_FLAT
            asset.content_type, asset.width, asset.height = "", 2, 2
    if missing:
        others = ", ".join(Path(x).name for x in missing[1:6]) + " and more" * (len(missing) > 6)
        raise SurefootError(
            f"The model's meshes or textures are missing: {missing[0]}{', ' * bool(others)}{others}"
            '. Put them there, or name their folder in <compiler meshdir="..."/>. If they are only '
            "for show, set placeholder_meshes=true."
        )


def for_rendering(env: Env, model: mujoco.MjModel) -> mujoco.MjModel:
    """A copy that shows what collides, where a robot has placeholders or little else to show."""
    model, bodies = copy.copy(model), model.geom_bodyid
    is_mesh = model.geom_type == int(mujoco.mjtGeom.mjGEOM_MESH)
    tetrahedra = np.flatnonzero(model.mesh_vertnum == len(_CORNERS))
    hidden = is_mesh & np.isin(model.geom_dataid, tetrahedra) & ~_matters(model)
    hidden &= bool(loaded_spec(env).get("placeholder_meshes"))
    model.geom_group[hidden] = _HIDDEN_GROUP
    roots = model.body_rootid[bodies]
    is_seen = np.isin(bodies, bodies[model.geom_group <= 2])
    bare = [
        x
        for x in set(roots)
        if 2 * len({*bodies[is_seen & (roots == x)]}) < len({*bodies[roots == x]})
    ]
    revealed = np.isin(roots, [*roots[hidden], *bare]) & (bodies > 0) & ~hidden
    revealed &= model.geom_group > 2
    model.geom_group[revealed], model.geom_matid[revealed] = 0, -1
    model.geom_rgba[revealed] = _SHAPE_COLOUR
    return model


def _download(folder: Path, needed_by: str) -> None:
    """Clones beside `folder` and then renames, so that a clone under its name is whole."""
    print(f"{needed_by} needs MuJoCo Menagerie: downloading it into {folder}.", file=sys.stderr)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
            playground.clone_menagerie(clone := Path(scratch, folder.name))
            clone.rename(folder)
    except (OSError, subprocess.CalledProcessError) as error:
        if not any(folder.glob("*")):  # Otherwise another process was first.
            message = f"Could not download MuJoCo Menagerie ({one_line(error)}). {_ways_out()}"
            raise SurefootError(message) from error


def _commit_of(folder: Path) -> str:
    """Empty if it is no clone, or if there is no git."""
    command = ["git", f"--git-dir={folder / '.git'}", "rev-parse", "--verify", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    except OSError:
        return ""


def is_missing_file(error: BaseException | None) -> bool:
    """MuJoCo raises a ValueError for one, as for any other mistake in an XML."""
    is_mujocos = not isinstance(error, SurefootError) and bool(_NOT_FOUND.search(str(error)))
    return isinstance(error, FileNotFoundError) or is_mujocos


def _ways_out() -> str:
    return (
        f"Clone {playground.MENAGERIE_URL}, run `git checkout {playground.menagerie_commit()}` in "
        "it, and name that folder as `assets`; most robots also load with placeholder_meshes=True."
    )


@contextlib.contextmanager
def _placeholders(scale: float = 1) -> Iterator[None]:
    """In a block, Playground finds a tetrahedron for each mesh that it would have downloaded."""
    with tempfile.TemporaryDirectory() as root, playground.menagerie_at(Path(root)):
        for robot, (name, size) in WITH_PLACEHOLDERS.items():
            (folder := Path(root, name, "assets")).mkdir(parents=True)
            for file in _missing_files(robot):
                (folder / file).write_bytes(_placeholder(file, scale * size))
        with assigned(_placeholder_scale, scale):
            yield


def _require_visual_only(model: mujoco.MjModel, with_other_meshes: mujoco.MjModel) -> None:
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
    matters = colliding(model) | (model.geom_fluid[:, 0] != 0)
    for used in (
        model.wrap_objid[is_wrapped],
        model.sensor_objid[model.sensor_objtype == geom],
        model.sensor_refid[model.sensor_reftype == geom],
    ):
        matters[used] = True
    # A ray stops at whatever is visible.
    return matters | (model.sensor_type == int(mujoco.mjtSensor.mjSENS_RANGEFINDER)).any()


def _missing_files(robot: str) -> set[str]:
    """Those that its XML names and Playground does not ship, which must not be shadowed."""
    files = [path for path in playground.xml_folder(robot).rglob("*") if path.is_file()]
    xml = "".join(path.read_text() for path in files if path.suffix == ".xml")
    named = re.findall(r'file="([^"]+\.(?:stl|obj|png))"', xml, re.IGNORECASE)
    return {Path(file).name for file in named} - {path.name for path in files}


def _placeholder(name: str, size: float) -> bytes:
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
