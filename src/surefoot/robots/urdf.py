"""Reads a URDF as its maker ships it, and adds what a simulation needs and a URDF cannot say."""

import re
from pathlib import Path
from xml.etree import ElementTree
from xml.parsers import expat

import mujoco
import numpy as np

from surefoot.core.errors import SurefootError

# What MJCF has no attribute for goes into the model's <custom> section, under these names.
ASSUMED, NO_LOAD_SPEED = "surefoot_assumed", "surefoot_no_load_speed/"
_SPIN_UP = 0.01  # A guess at the seconds in which a bare rotor gets to its top speed.
_ARMATURE = 0.01  # Where the motor's limits are not known.
_MOST_ARMATURE = 0.003  # For each kg of robot. A placeholder such as effort=1000 would give more.
_COMPILER = {
    "fusestatic": "false",  # Or the root link would become part of the world, and lose its mass.
    "discardvisual": "false",
    "strippath": "false",
    "meshdir": "",
    "inertiafromgeom": "false",  # A link without <inertial> weighs nothing.
    "balanceinertia": "true",
    "boundmass": "1e-9",  # For an empty link between two joints.
    "boundinertia": "1e-12",
}
_COLLISION_GROUP = 3


def read(path: Path) -> mujoco.MjSpec:
    root = _parsed(path)
    if root.find("link/inertial/mass") is None:
        raise SurefootError(f"No link of {path} has an <inertial>. Give each one's mass there.")
    left_out = _resolve_meshes(root, path.parent)
    _compiler(root).attrib |= _COMPILER
    for floating in root.findall("joint[@type='floating']"):  # The root becomes the free body.
        floating.set("type", "fixed")
    spec = mujoco.MjSpec.from_string(ElementTree.tostring(root, encoding="unicode"))

    assumed = ["an armature for each motor, unless that is stated"]
    base = spec.worldbody.first_body()
    if base is not None and not base.joints:
        base.add_freejoint()
        assumed.append("a free base")
    for geom in spec.geoms:
        if geom.contype and geom.parent.name != "world":
            geom.conaffinity, geom.group = 0, _COLLISION_GROUP
        elif not geom.contype:  # MuJoCo refuses a size of 0, which hides a visual elsewhere.
            geom.size = np.maximum(geom.size, 1e-6)
    for mesh in spec.meshes:  # The default refuses one that has no volume.
        mesh.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
    assumed.append("a friction of 1, and no collisions between its own links")
    if passive := _add_motors(spec, root):
        assumed.append(f"no motor on {', '.join(passive)}")
    if impossible := [x.name for x in spec.bodies if _has_impossible_inertia(x)]:
        assumed.append(f"a possible inertia for {', '.join(impossible)}")
    if left_out:
        assumed.append(f"{left_out} visual meshes left out, as missing or unreadable")
    spec.add_text(name=ASSUMED, data="; ".join(assumed))
    return spec


def meshes_of(path: Path) -> list[Path]:
    root = _parsed(path)
    files = [_file_of(mesh, root, path.parent) for mesh in root.iter("mesh")]
    return [file for file in files if file]


def _parsed(path: Path) -> ElementTree.Element:
    """Robotics tools forgive bad comments, text around the XML and undeclared prefixes."""
    contents = re.sub(rb"(?s)<!--.*?-->|(?<=</robot>).*", b"", path.read_bytes()).lstrip()
    parser, builder = expat.ParserCreate(), ElementTree.TreeBuilder()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    try:
        parser.Parse(contents, True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise SurefootError(
            f"{path} is not valid XML ({error}). Correct that, or save it again as UTF-8."
        ) from error
    return builder.close()


def _compiler(root: ElementTree.Element) -> ElementTree.Element:
    return _child(_child(root, "mujoco"), "compiler")


def _child(parent: ElementTree.Element, tag: str) -> ElementTree.Element:
    found = parent.find(tag)
    return ElementTree.SubElement(parent, tag) if found is None else found


def _resolve_meshes(root: ElementTree.Element, folder: Path) -> int:
    """Gives each its whole path. Returns how many visual ones it took out."""
    left_out = set()
    for link in root.findall("link"):
        for part in [*link.findall("visual"), *link.findall("collision")]:
            mesh = part.find("geometry/mesh")
            if mesh is None:
                continue
            name, file = mesh.get("filename"), _file_of(mesh, root, folder)
            if file and _is_readable(file):
                mesh.set("filename", str(file))
            elif part.tag == "visual":
                link.remove(part)
                left_out.add(name)
            else:
                problem = "MuJoCo cannot read" if file else "is missing"
                raise SurefootError(
                    f"The link {link.get('name')} collides by the mesh {name}, which {problem}. It "
                    f"must be a binary STL or an OBJ, in {folder} or in its package above that."
                )
    return len(left_out)


def _file_of(mesh: ElementTree.Element, root: ElementTree.Element, folder: Path) -> Path | None:
    name = mesh.get("filename", "").replace("\\", "/").removeprefix("file://")
    places = [folder / name]
    if meshdir := _compiler(root).get("meshdir"):
        places += [folder / meshdir / name, folder / meshdir / Path(name).name]
    if "://" in name:  # The package is around the file under any name, or beside it under its own.
        package, _, within = name.partition("://")[2].partition("/")
        for above in (folder, *folder.parents):
            places += [above / package / within, above / within]
    return next((x for x in places if x.is_file()), None)


def _is_readable(file: Path) -> bool:
    spec = mujoco.MjSpec()
    spec.add_mesh(name="mesh", file=str(file), inertia=mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL)
    try:
        spec.compile()
    except ValueError:
        return False
    return True


def _add_motors(spec: mujoco.MjSpec, root: ElementTree.Element) -> list[str]:
    """Returns the joints that get none: those that mimic another, or have an effort of 0."""
    joints = [
        x for x in root.findall("joint") if x.get("type") in ("revolute", "continuous", "prismatic")
    ]
    limits = [_child(joint, "limit") for joint in joints]
    # Exporters write zeros throughout, where nothing was filled in.
    has_efforts = any(float(limit.get("effort", 0)) > 0 for limit in limits)
    passive, heaviest = [], _MOST_ARMATURE * sum(body.mass for body in spec.bodies)
    for joint, limit in zip(joints, limits, strict=True):
        name = joint.attrib["name"]
        effort, speed = (max(float(limit.get(key, 0)), 0) for key in ("effort", "velocity"))
        is_known = effort > 0 and speed > 0
        has_no_motor = has_efforts and float(limit.get("effort", 1)) == 0
        if has_no_motor or joint.find("mimic") is not None:
            passive.append(name)
            continue
        armature = _SPIN_UP * effort / speed if is_known else _ARMATURE
        spec.joint(name).armature = min(armature, heaviest)
        spec.add_actuator(
            name=name, target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT, ctrlrange=[-effort, effort]
        )
        if is_known:
            spec.add_numeric(name=NO_LOAD_SPEED + name, size=1, data=[speed])
    return passive


def _has_impossible_inertia(body: mujoco.MjsBody) -> bool:
    """Whether one principal moment is above the sum of the others."""
    xx, yy, zz, xy, xz, yz = np.nan_to_num(body.fullinertia)
    moments = np.linalg.eigvalsh([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]])
    return bool(2 * moments.max() > moments.sum() * (1 + 1e-6))
