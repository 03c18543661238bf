"""Chooses the pose in which a robot stands."""

from collections.abc import Iterator

import mujoco
import numpy as np
from ml_collections import ConfigDict

from surefoot.core.errors import SurefootError, suggest
from surefoot.robots import archives, by_joint
from surefoot.robots.stance import Stance, name_of
from surefoot.robots.starts import Linkages

_USUAL_NAMES = ("home", "stand", "standing")
_WIDEST_GAP = 0.01  # In a linkage, in metres or radians.
_BY_NAME = """--config.env_overrides.pose='{"*hip_pitch*": -0.3, "*knee*": 0.6}'"""


def standing(
    model: mujoco.MjModel, base: int, driven: list[str], held: list[str], config: ConfigDict
) -> tuple[str, Stance]:
    """The first that stands, and what to call it. The model has the probe."""
    feet = None if config.feet is None else by_joint.names_in("feet", config.feet)
    actuated = [model.joint(name).id for name in (*driven, *held)]
    linkages, flaws = Linkages(model, base, actuated), []
    for name, drawn, angles in _candidates(model, driven, held, config):
        qpos, gap = linkages.reached(drawn, angles)
        stance = Stance(model, base, actuated[: len(driven)], qpos, feet)
        moved = np.flatnonzero((qpos != drawn)[model.jnt_qposadr]).tolist()
        flaw = "a linkage cannot close" if gap > _WIDEST_GAP else stance.flaw(moved)
        if flaw is None:
            if not archives.PACKED.search(config.xml):  # A stored run opens, whatever it trained.
                _refuse_wheels([model.joint(joint).name for joint in stance.wheels()])
            return name, stance
        flaws.append(f"In {name}, {flaw}.")
    raise SurefootError(
        f"The robot has no pose that stands. {' '.join(flaws[:5])} Set pose by joint names or "
        f"globs, in radians, as in {_BY_NAME}. Its joints are {', '.join(driven)}. Or in an MJCF, "
        'add <keyframe><key name="home" qpos="..."/></keyframe>; its ranges are in degrees without '
        '<compiler angle="radian"/>. If the pose is right, set feet to their names.'
    )


def advice(stance: Stance, config: ConfigDict) -> str:
    """Bipeds are drawn on straight legs, from which they learn slowly."""
    if config.pose is None and len(stance.bodies) == 2 and stance.has_legs_as_drawn():
        return f". Its legs are as drawn, and likely straight. Bend them, as in {_BY_NAME}"
    return ""


def _candidates(
    model: mujoco.MjModel, driven: list[str], held: list[str], config: ConfigDict
) -> Iterator[tuple[str, np.ndarray, dict[int, float]]]:
    """Best first: its name, a `qpos` of the file's, and the angles to set in that by address."""
    keys = {name_of(model, "key", i): model.key_qpos[i] for i in range(model.nkey)}
    usual = [key for name in _USUAL_NAMES for key in keys if key.lower() == name][:1]
    if isinstance(config.pose, str):
        if config.pose not in keys:
            hint = suggest(config.pose, keys) if keys else f"Give angles, as in {_BY_NAME}."
            raise SurefootError(f"The model has no keyframe {config.pose!r}. {hint}")
        yield f"the keyframe {config.pose}", keys[config.pose], {}
    elif config.pose is not None:
        angles = by_joint.numbers("pose", config.pose, driven, held, "finite")
        at, values = [model.joint(name).qposadr[0] for name in angles], list(angles.values())
        # The base and the other joints come from the keyframe that has these angles, if one has.
        others = [keys[name] for name in usual] or [model.qpos0]
        alike = [qpos for qpos in (*others, *keys.values()) if np.allclose(qpos[at], values)]
        yield "the stated pose", (alike or others)[0], dict(zip(at, values, strict=True))
    elif usual:
        yield f"the keyframe {usual[0]}", keys[usual[0]], {}
    else:
        likely = [key for key in keys if any(name in key.lower() for name in _USUAL_NAMES)]
        for key in dict.fromkeys([*likely, *keys]):
            yield f"the keyframe {key}", keys[key], {}
        yield "the pose that it is drawn in", model.qpos0, {}


def _refuse_wheels(wheels: list[str]) -> None:
    if wheels:
        raise SurefootError(
            f"The robot stands on wheels, which a position servo cannot drive: {', '.join(wheels)}."
            """ To hold them, leave them out of joints, as in '{"*wheel*": False, "*": True}'."""
            ' To roll, write a small env, as under "A robot without legs" in the tutorial.'
        )
