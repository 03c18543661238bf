"""Sizes for Warp's contact and constraint buffers."""

import dataclasses

import mujoco
import numpy as np

from surefoot.core.env import Env
from surefoot.upstream import warp

_CONTACTS_PER_GEOM = 16  # Two faces' worth, with every corner touching.
_HEADROOM = 4  # Demand is under-reported once a buffer is full, and it is still growing.
_OTHER_CURES = {
    "CCD": "raise `naccdmax`",
    "HFIELD": "make the height field coarser, or the geoms that touch it smaller",
    "CONTACT_MATCH": "raise the model's `contact_sensor_maxmatch`",
    "EPA_HORIZON": "simplify the convex meshes",
    "TACTILE": "simplify the tactile sensor's mesh",
}


@dataclasses.dataclass(frozen=True)
class Demand:
    """What a batch of worlds asked of Warp's buffers, and what it had."""

    overflow: int  # Warp's mask.
    num_envs: int
    contacts: int  # Contacts or candidate pairs, whichever is more, over all worlds.
    rows: int  # Constraint rows of the fullest world.
    naconmax: int
    njmax: int
    largest_batch: int = 0  # The same sizes may also serve a larger batch than this one.

    @property
    def envs_to_serve(self) -> int:
        return max(self.num_envs, self.largest_batch)

    def overflowed(self, *names: str) -> bool:
        return any(self.overflow & warp.overflow_flags()[name] for name in names)


def peak_demand(
    env: Env, masks: np.ndarray, asked: dict[str, np.ndarray], capacity: dict[str, int]
) -> Demand:
    """Sums up overflow masks and `warp.demand_of`, of one step or of several stacked."""
    return Demand(
        overflow=int(np.bitwise_or.reduce(masks.ravel())),
        num_envs=masks.shape[-1],
        contacts=int(max(asked["pairs"].max(), asked["contacts"].max())),
        rows=int(asked["rows"].max()),
        largest_batch=getattr(env, "largest_batch", None) or 0,
        **capacity,
    )


def enough(model: mujoco.MjModel, demand: Demand) -> dict[str, int]:
    """Returns `naconmax` and `njmax` with room for the model's geoms to pile up."""
    most, colliders = _most_contacts(model)
    seen = -(-demand.contacts // demand.num_envs)
    contacts = max(seen, min(most, max(_HEADROOM * seen, _CONTACTS_PER_GEOM * colliders)))
    condim = int(max([1, *model.geom_condim, *model.pair_dim]))
    rows_each = condim if model.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC else 2 * condim - 2
    other_rows = 6 * model.neq + int(
        model.jnt_limited.sum()
        + model.tendon_limited.sum()
        + np.count_nonzero(model.dof_frictionloss)
        + np.count_nonzero(model.tendon_frictionloss)
    )
    return {
        "naconmax": max(demand.naconmax, contacts * demand.envs_to_serve),
        "njmax": max(demand.njmax, demand.rows, other_rows + contacts * max(rows_each, 1)),
    }


def advice(model: mujoco.MjModel | None, demand: Demand) -> str:
    """Says what was dropped and what would be enough."""
    contacts = demand.contacts * demand.envs_to_serve // demand.num_envs
    sizes = {"naconmax": _HEADROOM * contacts, "njmax": _HEADROOM * demand.rows}
    if model is not None:
        sizes = enough(model, demand)
    parts = []
    contacts_dropped = demand.overflowed("BROADPHASE", "NARROWPHASE")
    if contacts_dropped:
        parts.append(
            f"Warp dropped contacts, so bodies can pass through each other. "
            f"naconmax={sizes['naconmax']} is enough for {demand.envs_to_serve} envs on a device."
        )
    if demand.overflowed("NEFC", "NJMAX_NNZ"):
        parts.append(f"Warp dropped constraints. njmax={sizes['njmax']} is enough.")
    elif contacts_dropped and sizes["njmax"] > demand.njmax:
        parts.append(f"For the constraints of those contacts, njmax={sizes['njmax']} is enough.")
    parts += [
        f"Warp's {name} buffer overflowed: {cure}."
        for name, cure in _OTHER_CURES.items()
        if demand.overflowed(name)
    ]
    return " ".join(parts) or f"Warp overflowed: {warp.overflow_flags()(demand.overflow)!r}."


def _most_contacts(model: mujoco.MjModel) -> tuple[int, int]:
    """Bounds one world's contacts, and counts the geoms that can collide."""
    if model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CONTACT:
        return 0, 0
    first, second = np.triu_indices(model.ngeom, 1)
    compatible = (model.geom_contype[first] & model.geom_conaffinity[second]) | (
        model.geom_contype[second] & model.geom_conaffinity[first]
    )
    weld = model.body_weldid[model.geom_bodyid]
    possible = (compatible != 0) & (weld[first] != weld[second])
    first = np.concatenate([first[possible], model.pair_geom1])
    second = np.concatenate([second[possible], model.pair_geom2])
    kinds = np.stack([model.geom_type[first], model.geom_type[second]])

    def involves(kind: mujoco.mjtGeom) -> np.ndarray:
        return (kinds == int(kind)).any(0)

    geom = mujoco.mjtGeom
    per_pair = np.select(
        [
            involves(geom.mjGEOM_HFIELD) | involves(geom.mjGEOM_SDF),
            involves(geom.mjGEOM_SPHERE),
            involves(geom.mjGEOM_CAPSULE),
        ],
        [_CONTACTS_PER_GEOM, 1, 4],
        default=8,
    )
    return int(per_pair.sum()), len({*first, *second})
