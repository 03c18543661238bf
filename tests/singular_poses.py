"""Scenes with every geom pair, sensor and joint of MJX-JAX, where roots and norms are zero."""

import itertools
from typing import NamedTuple

import mujoco
import numpy as np
from mujoco import mjx

_OPTIONS = 'timestep="0.005" iterations="40" tolerance="0" ls_tolerance="1e-12" jacobian="dense"'
_UPRIGHT, _LYING, _TILTED = (1, 0, 0, 0), (1, 0, 1, 0), (0.95, 0.11, 0.19, 0.07)
_CUBE = " ".join(f"{x} {y} {z}" for x, y, z in itertools.product((-0.1, 0.1), repeat=3))
_ASSETS = f"""<asset><mesh name="cube" vertex="{_CUBE}"/>
  <hfield name="flat" nrow="3" ncol="3" size=".7 .7 .1 .1"/></asset>"""
# Each kind's attributes, and how far it reaches sideways and upwards.
_GEOMS = {
    "plane": ('size="1 1 1"', 0, 0),
    "hfield": ('hfield="flat"', 0, 0),
    "sphere": ('size=".1"', 0.1, 0.1),
    "capsule": ('size=".06 .1"', 0.06, 0.16),
    "ellipsoid": ('size=".08 .1 .12"', 0.08, 0.12),
    "cylinder": ('size=".08 .1"', 0.08, 0.1),
    "box": ('size=".1 .1 .1"', 0.1, 0.1),
    "mesh": ('mesh="cube"', 0.1, 0.1),
}
_DEPTH = 0.005
PAIRS = list(itertools.combinations_with_replacement(_GEOMS, 2))[2:]
PAIRS.remove(("hfield", "hfield"))

Pose = tuple[np.ndarray, np.ndarray]  # qpos and qvel.


class Scene(NamedTuple):
    """Its entries are independent, so one change to the inputs may move them all at once."""

    model: mujoco.MjModel
    poses: dict[str, Pose]
    entries: dict[str, np.ndarray]  # Each one's places in the next qvel and then sensordata.
    period: int  # Coordinates this far apart share an input.


def _model(body: str, rest: str = "", options: str = "") -> mujoco.MjModel:
    return mujoco.MjModel.from_xml_string(
        f"""<mujoco><option {_OPTIONS} {options}/>{_ASSETS}
        <default><geom contype="0" conaffinity="0"/></default>
        <worldbody>{body}</worldbody>{rest}</mujoco>"""
    )


def _geom(kind: str, more: str = "") -> str:
    return f'<geom type="{kind}" {_GEOMS[kind][0]} {more}/>'


def is_supported(pair: tuple[str, str]) -> bool:
    try:
        mjx.put_model(geom_pairs([pair]).model, impl="jax")
    except NotImplementedError:
        return False
    return True


def geom_pairs(pairs: list[tuple[str, str]]) -> Scene:
    bodies, contacts, entries, qpos, dofs = "", "", {}, {}, 0
    for i, (first, second) in enumerate(pairs):
        (wide, high), (other_wide, other_high) = _GEOMS[first][1:], _GEOMS[second][1:]
        is_ground, top = not high, high + other_high
        geoms = [_geom(first, f'name="a{i}"'), _geom(second, f'name="b{i}"')]
        free = [f"<body><freejoint/>{geom}</body>" for geom in geoms]
        bodies += (geoms[0] if is_ground else free[0]) + free[1]
        contacts += f'<pair geom1="a{i}" geom2="b{i}"/>'
        count = 6 if is_ground else 12
        entries[f"{first}, {second}"], dofs = dofs + np.arange(count), dofs + count
        beside = (0.1, 0, top - _DEPTH) if is_ground else (wide + other_wide - _DEPTH, 0, 0)
        places = {
            "centred": (0, 0, 0, *_UPRIGHT),
            "stacked": (0, 0, top - _DEPTH, *_UPRIGHT),
            "beside": (*beside, *_UPRIGHT),
            "lying": (0, 0, high + other_wide - _DEPTH, *_LYING),
            "touching": (0, 0, top, *_UPRIGHT),
            "apart": (0, 0, top + 0.05, *_UPRIGHT),
            "askew": (0.021, 0.013, top - 4 * _DEPTH, *_TILTED),
        }
        for name, place in places.items():
            qpos.setdefault(name, []).extend(place if is_ground else (0, 0, 0, *_UPRIGHT, *place))
    model = _model(bodies, f"<contact>{contacts}</contact>")
    poses = {
        name: (np.array(x, float), _speeds(model, name == "askew")) for name, x in qpos.items()
    }
    return Scene(model, poses, entries, period=14)


def _speeds(model: mujoco.MjModel, moves: bool) -> np.ndarray:
    return moves * np.random.default_rng(0).uniform(-0.1, 0.1, model.nv)


def _rest_and_askew(model: mujoco.MjModel) -> dict[str, Pose]:
    askew = model.qpos0.copy()
    mujoco.mj_integratePos(model, askew, np.random.default_rng(1).uniform(-1, 1, model.nv), 0.004)
    return {"at rest": (model.qpos0, _speeds(model, False)), "askew": (askew, _speeds(model, True))}


def rays(with_material: bool = False) -> Scene:
    """A rangefinder above each kind of geom, so that every ray also misses all the others."""
    kinds = ("plane", "sphere", "capsule", "ellipsoid", "box", "mesh")
    world = '<geom type="plane" size=".5 .5 1"/>'
    world += "".join(_geom(kind, f'pos="{i} 0 0"') for i, kind in enumerate(kinds) if i)
    sites = "".join(f'<site name="{x}" pos="{i} 0 0" quat="0 1 0 0"/>' for i, x in enumerate(kinds))
    sensors = "".join(f'<rangefinder site="{kind}"/>' for kind in kinds)
    model = _model(
        f'{world}<body><freejoint/><geom size=".01"/>{sites}</body>',
        f"<sensor>{sensors}</sensor>" + with_material * '<asset><material name="m"/></asset>',
    )
    places = {
        "aligned": (0, 0, 0.5, *_UPRIGHT),
        "centred": (0, 0, 0, *_UPRIGHT),
        "grazing": (0, 0.1, 0.5, *_UPRIGHT),
        "level": (0, 0.5, 0.02, 1, -1, 0, 0),
        "missing": (0, 0, 0.5, 0, 1, 0, 0),
        "askew": (0.02, 0.01, 0.5, 1, 0.01, 0.005, 0.002),
    }
    poses = {name: (np.array(x, float), _speeds(model, False)) for name, x in places.items()}
    entries = {f"ray, {kind}": np.array([model.nv + i]) for i, kind in enumerate(kinds)}
    return Scene(model, poses, entries, model.nq)


def sensors() -> Scene:
    on_site = ("magnetometer", "velocimeter", "gyro", "accelerometer", "force", "torque")
    frames = ("pos", "xaxis", "yaxis", "zaxis", "quat", "linvel", "angvel")
    shapes = ("sphere", "capsule", "ellipsoid", "box")
    tags = [
        *(f'{x} site="tip"' for x in on_site),
        *(f'frame{x} objtype="site" objname="tip" reftype="body" refname="foot"' for x in frames),
        *(f'frame{x}acc objtype="site" objname="tip"' for x in ("lin", "ang")),
        *(f'{x} joint="hinge"' for x in ("jointpos", "jointvel", "jointactuatorfrc")),
        *(f'{x} joint="ball"' for x in ("ballquat", "ballangvel")),
        *(f'tendon{x} tendon="cord"' for x in ("pos", "vel", "actuatorfrc")),
        *(f'actuator{x} actuator="servo"' for x in ("pos", "vel", "frc")),
        *(f'subtree{x} body="foot"' for x in ("com", "linvel", "angmom")),
        *(f'touch site="{shape}"' for shape in shapes),
        'contact geom1="floor" geom2="foot" data="found force torque dist pos normal tangent"',
        'camprojection site="tip" camera="eye"',
        "clock",
    ]
    pads = "".join(f'<site name="{x}" type="{x}" size=".12 .12 .12"/>' for x in shapes)
    model = _model(
        f"""<geom name="floor" type="plane" size="1 1 1"/><site name="top" pos="0 0 1"/>
        <camera name="eye" pos="0 0 2" resolution="8 8"/>
        <body name="foot" pos="0 0 .095"><freejoint/><geom name="foot" size=".1"/>{pads}
          <body pos="0 0 .2"><joint name="hinge" axis="0 1 0"/><geom size=".05" pos="0 0 .1"/>
            <body pos="0 0 .2"><joint name="ball" type="ball"/><geom size=".05" pos="0 0 .1"/>
              <site name="tip" pos="0 0 .1"/></body></body></body>""",
        f"""<contact><pair geom1="floor" geom2="foot"/></contact>
        <tendon><spatial name="cord"><site site="top"/><site site="tip"/></spatial></tendon>
        <actuator><position name="servo" joint="hinge"/><position tendon="cord"/></actuator>
        <sensor>{"".join(f"<{tag}/>" for tag in tags)}</sensor>""",
    )
    entries: dict[str, np.ndarray] = {}
    for tag, address, size in zip(tags, model.sensor_adr, model.sensor_dim, strict=True):
        name = tag.split()[0]
        entries[name] = np.array([*entries.get(name, ()), *(model.nv + address + np.arange(size))])
    poses = _rest_and_askew(model)
    poses["apart"] = (model.qpos0 + 0.05 * np.eye(model.nq)[2], _speeds(model, False))
    return Scene(model, poses, entries, model.nq)


def joints() -> Scene:
    """Each entry is one body, with what acts on it. `{0}` is its number."""
    hinge = '<joint name="j{0}" axis="0 1 0" '
    ball, free = '<joint name="j{0}" type="ball" ', '<joint name="j{0}" type="free" '
    slides = '<joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1" '

    def cord(through: str, end: str = "far") -> str:
        path = f'<site site="s{{0}}"/>{through}<site site="{end}"/>'
        spring = 'name="t{0}" stiffness="9" damping="1" springlength="0"'
        return f"<tendon><spatial {spring}>{path}</spatial></tendon>"

    def servo(target: str) -> str:
        return f'<actuator><position kp="9" kv=".1" {target}/></actuator>'

    def equality(tag: str) -> str:
        return f"<equality><{tag}/></equality>"

    fixed = (
        '<tendon><fixed name="t{0}" range="-1 1"><joint joint="j{0}" coef="1"/></fixed></tendon>'
    )
    parts = {
        "hinge": (hinge + 'stiffness="9" range="-9 9" frictionloss=".1"', servo('joint="j{0}"')),
        "hinge at its limit": (hinge + 'range="0 9"', ""),
        "slide": (slides + 'stiffness="9" range="-1 1" solimplimit=".9 .95 .001 .5 1.5"', ""),
        "slide past its limit": (slides + 'range=".01 1" solimplimit=".9 .95 .001 .5 1.5"', ""),
        "ball": (ball + 'stiffness="9" range="0 30"', servo('joint="j{0}" gear="1 1 0"')),
        "ball, in its parent": (ball, servo('jointinparent="j{0}" gear="1 1 0"')),
        "free": (free + 'stiffness="9"', ""),
        "site transmission": (ball, servo('site="s{0}" refsite="far" gear="1 0 0 1 1 0"')),
        "muscle": (
            hinge + 'range="-9 9"',
            '<actuator><muscle joint="j{0}" lengthrange="-1 1"/></actuator>',
        ),
        "connect": (slides, equality('connect body1="b{0}" anchor="0 0 0"')),
        "weld": (free, equality('weld body1="b{0}"')),
        "joint equality": (
            hinge,
            equality('joint joint1="j{0}" joint2="j{0}b" polycoef="0 1 1 1 1"'),
        ),
        "tendon equality": (hinge, fixed + equality('tendon tendon1="t{0}"')),
        "tendon of no length": (
            slides,
            cord("", "origin") + '<sensor><tendonpos tendon="t{0}"/></sensor>',
        ),
        "tendon round a sphere": (slides, cord('<geom geom="globe"/>')),
        "tendon round a cylinder": (slides, cord('<geom geom="drum" sidesite="over"/>')),
        "tendon inside a cylinder": (slides, cord('<geom geom="ring" sidesite="within"/>')),
        "tendon clear of a sphere": (slides, cord('<geom geom="aside"/>')),
    }
    world = """<site name="origin"/><site name="far" pos="1 0 0"/><site name="over" pos=".5 0 .3"/>
      <geom name="globe" size=".1" pos=".5 0 0"/><geom name="aside" size=".1" pos=".5 0 1"/>
      <geom name="drum" type="cylinder" size=".1 .1" pos=".5 0 0" zaxis="0 1 0"/>
      <geom name="ring" type="cylinder" size=".1 .1" pos=".5 0 .3" zaxis="0 1 0"/>
      <site name="within" pos=".5 0 .3"/>"""
    for i, (name, (joint, _)) in enumerate(parts.items()):
        second = f'<joint name="j{i}b"/>' if name == "joint equality" else ""
        world += f"""<body name="b{i}">{joint.format(i)}/>{second}<site name="s{i}"/>
          <geom type="box" size=".1 .08 .06" pos=".02 0 0"/></body>"""
    rest = "".join(acts.format(i) for i, (_, acts) in enumerate(parts.values()))
    model = _model(world, rest, 'density="1.2" viscosity=".01"')
    entries = {name: np.flatnonzero(model.dof_bodyid == i + 1) for i, name in enumerate(parts)}
    entries["tendon of no length"] = np.append(entries["tendon of no length"], model.nv)
    return Scene(model, _rest_and_askew(model), entries, period=7)


def cones() -> Scene:
    """Spheres that rest on a plane in an elliptic cone, where the sliding speed is a norm."""
    dimensions = (3, 4, 6)
    world, pairs = '<geom name="floor" type="plane" size="1 1 1"/>', ""
    for n in dimensions:
        world += f'<body pos="0 0 .095"><freejoint/><geom name="g{n}" size=".1"/></body>'
        pairs += f'<pair geom1="floor" geom2="g{n}" condim="{n}"/>'
    model = _model(world, f"<contact>{pairs}</contact>", 'cone="elliptic"')
    entries = {f"elliptic cone, condim {n}": 6 * i + np.arange(6) for i, n in enumerate(dimensions)}
    poses = _rest_and_askew(model)
    poses["apart"] = (model.qpos0 + np.tile(0.05 * np.eye(7)[2], 3), _speeds(model, False))
    return Scene(model, poses, entries, period=7)
