"""Refuses randomized fields that MJX would accept, and then leave out of the physics."""

import dataclasses
from collections.abc import Iterator, Mapping

import mujoco
import numpy as np
from jax.typing import ArrayLike
from mujoco import mjx

from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree
from surefoot.upstream import mjx_fields

Varying = Mapping[str, np.ndarray]  # By field: whether each row differs from the env's own model.

_SHAPED_BY_DATA = [int(getattr(mujoco.mjtGeom, f"mjGEOM_{x}")) for x in ("MESH", "HFIELD", "SDF")]
_NAMED = 8  # Geoms, in a message.
_MIXED_BY_PRIORITY = ("geom_friction", "geom_solref", "geom_solimp")
_RANGE_SWITCHES = {
    "jnt_range": "jnt_limited",
    "jnt_actfrcrange": "jnt_actfrclimited",
    "tendon_range": "tendon_limited",
    "tendon_actfrcrange": "tendon_actfrclimited",
    "actuator_forcerange": "actuator_forcelimited",
    "actuator_actrange": "actuator_actlimited",
}


def colliding(model: mujoco.MjModel) -> np.ndarray:
    """Marks the geoms that can touch another."""
    collides = (model.geom_contype | model.geom_conaffinity) != 0
    collides[model.pair_geom1] = collides[model.pair_geom2] = True
    return collides


def refusal(field: str, reason: str) -> SurefootError:
    return SurefootError(
        f"randomization_fn varies {field}, which cannot reach the physics: {reason}"
    )


def require_declared_axes(model: PyTree, drawn: PyTree, in_axes: PyTree, prefix: str = "") -> None:
    """Looks at the fields one by one, because a model with a batched constant cannot flatten."""
    for field in dataclasses.fields(model) if dataclasses.is_dataclass(model) else ():
        name, own, new = prefix + field.name, getattr(model, field.name), getattr(drawn, field.name)
        axis = getattr(in_axes, field.name, in_axes)
        if dataclasses.is_dataclass(own):
            require_declared_axes(own, new, axis, f"{name}.")
        elif new is own or not hasattr(new, "shape") or len(new.shape) <= np.ndim(own):
            continue
        elif mjx_fields.is_static(model, field.name):
            raise refusal(name, "MJX compiles it in, for all envs. Leave it out.")
        elif axis is None:
            raise refusal(name, "the in_axes that it returns has None there. Make that 0.")


def require_reach(
    model: mjx.Model, mj_model: mujoco.MjModel | None, varying: Varying, frictions: ArrayLike | None
) -> None:
    """`frictions` holds the draws of `geom_friction`, if there are any."""
    for field, reason in _obstacles(model, mj_model, varying):
        raise refusal(field, reason)
    if mj_model is not None and "geom_friction" in varying and "pair_friction" not in varying:
        geoms = np.flatnonzero(varying["geom_friction"]).tolist()
        if not any(_sets_friction(mj_model, geom, np.asarray(frictions)) for geom in geoms):
            raise refusal(
                "geom_friction",
                "a contact takes the larger friction of its two geoms, which is always the other "
                "one's. Give the randomized geom a higher priority, or vary both. "
                + _who_touches(mj_model, geoms),
            )


def _obstacles(
    model: mjx.Model, mj_model: mujoco.MjModel | None, varying: Varying
) -> Iterator[tuple[str, str]]:
    on_warp = model.impl == mjx.Impl.WARP
    for field, rows in varying.items():
        if on_warp and mjx_fields.is_shared_on_warp(field):
            yield field, 'Warp has one value of it for all envs. Leave it out, or use impl="jax".'
        if (left_out := rows & ~mjx_fields.rows_in_force(model, field)).any():
            where = f"{field}[{np.argmax(left_out)}]" if left_out.ndim else field
            yield where, "at 0 in the XML, MJX leaves that force out. Give it a value there."
        if field in _RANGE_SWITCHES and not getattr(model, _RANGE_SWITCHES[field])[rows].any():
            yield field, f"{_RANGE_SWITCHES[field]} is off. Give it a range in the XML."
    if mj_model is not None:
        yield from _obstacles_of_geoms(mj_model, varying, on_warp)


def _obstacles_of_geoms(
    m: mujoco.MjModel, varying: Varying, on_warp: bool
) -> Iterator[tuple[str, str]]:
    collides = colliding(m)
    for field in _MIXED_BY_PRIORITY:
        if field not in varying or field.replace("geom", "pair") in varying:
            continue
        if not any(
            _partners(m, g).any() or m.nflex for g in np.flatnonzero(varying[field]).tolist()
        ):
            reason = (
                "no contact takes it from those geoms. Vary it on the geom with the higher "
                f"priority or, for a <pair>, vary {field.replace('geom', 'pair')}. "
            ) + _who_touches(m, np.flatnonzero(varying[field]).tolist())
            yield field, reason
    resized = varying.get("geom_size", False) & collides & np.isin(m.geom_type, _SHAPED_BY_DATA)
    for geom in np.flatnonzero(resized):
        yield f"geom_size[{geom}]", "a mesh or a height field ignores it. Leave that geom out."

    if "geom_size" in varying and (m.opt.density or m.opt.viscosity):
        for geom in np.flatnonzero(varying["geom_size"] & (m.geom_fluid[:, 0] != 0)):
            reason = "the compiler fixes its added mass in the fluid. Leave that geom out."
            yield f"geom_size[{geom}]", reason

    is_static = (m.body_weldid == 0) & (m.body_mocapid[m.body_rootid] < 0)
    for geom in np.flatnonzero(collides & is_static[m.geom_bodyid]) if on_warp else ():
        rows = {"geom_pos": [int(geom)], "geom_quat": [int(geom)]}
        rows |= dict.fromkeys(("body_pos", "body_quat"), _lineage(m, m.geom_bodyid[geom]))
        for field in (x for x in rows if x in varying and varying[x][rows[x]].any()):
            reason = (
                f"Warp places geom {m.geom(geom).name or geom} once, since it is fixed to the "
                "world. Put it on a mocap body, and set `mocap_pos` in reset."
            )
            yield field, reason


def _who_touches(m: mujoco.MjModel, varied: list[int]) -> str:
    def listed(geoms: list[int]) -> str:
        names = ", ".join(f"{m.geom(i).name or 'unnamed'} ({i})" for i in geoms[:_NAMED])
        return names + (f" and {len(geoms) - _NAMED} more" if len(geoms) > _NAMED else "")

    touching = [i for i in range(m.ngeom) if _may_touch(m, i).any()]
    touching = sorted({*touching, *m.pair_geom1.tolist(), *m.pair_geom2.tolist()})
    return (
        f"It is varied on {listed(varied)}. The geoms that touch are {listed(touching) or 'none'}."
    )


def _may_touch(m: mujoco.MjModel, geom: int) -> np.ndarray:
    fits = (m.geom_contype[geom] & m.geom_conaffinity) | (m.geom_conaffinity[geom] & m.geom_contype)
    weld = m.body_weldid[m.geom_bodyid]
    return (fits != 0) & (weld != weld[geom])


def _sets_friction(m: mujoco.MjModel, geom: int, draws: np.ndarray) -> bool:
    partners, own = _partners(m, geom), draws[:, geom, None]
    is_varied = (own != m.geom_friction[geom].astype(own.dtype)).any(axis=0)
    others = draws[:, partners]
    vary_alike = (own == others) & (others != m.geom_friction[partners].astype(own.dtype))
    prevails = (((own > others.min(axis=0)) | vary_alike) & is_varied).any()
    return bool(prevails or (m.geom_priority[partners] < m.geom_priority[geom]).any() or m.nflex)


def _partners(m: mujoco.MjModel, geom: int) -> np.ndarray:
    """Marks the geoms whose contacts with this one could take their parameters from it."""
    partners = _may_touch(m, geom) & (m.geom_priority <= m.geom_priority[geom])
    partners[m.pair_geom2[m.pair_geom1 == geom]] = False
    partners[m.pair_geom1[m.pair_geom2 == geom]] = False
    return partners


def _lineage(m: mujoco.MjModel, body: int) -> list[int]:
    return [body, *_lineage(m, m.body_parentid[body])] if body else []
