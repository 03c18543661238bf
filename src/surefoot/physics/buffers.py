"""Sizes for Warp's contact and constraint buffers."""

import contextlib
import dataclasses
import inspect
from collections.abc import Mapping

import jax
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.core.env import Env
from surefoot.upstream import envs, stepping, warp

DEFAULT_BATCH = 256  # For which Surefoot's own envs size their contact buffer.
SPARE_CONTACTS = 256  # A small batch cannot average out its busiest env.
_FEW_ROWS = 300  # A model that can need more seldom needs nearly as many.
_CONTACTS_PER_GEOM = 16  # Two faces' worth, with every corner touching.
_HEADROOM = 4  # Demand is under-reported once a buffer is full, and it is still growing.
_OTHER_FIXES = {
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


def declared_share(env: Env) -> int:
    """The env's `contacts_per_env`, or 0 if it has none or its config has a size of its own."""
    base = envs.innermost(env)
    shares = [vars(cls).get("contacts_per_env", 0) for cls in type(base).__mro__]
    is_default = envs.config_of(env).get("naconmax") in [DEFAULT_BATCH * x for x in shares if x]
    return envs.description_of(base).contacts_per_env if is_default else 0


def sized_for(env: Env, num_envs: int) -> contextlib.AbstractContextManager[None]:
    """In a block, the env's buffers suit that many envs. Sizes that the user stated stay."""
    if not envs.uses_warp(env):
        return contextlib.nullcontext()
    attributes = [envs.attributes_of(layer) for layer in envs.layers(env)]
    specs = [x.get("surefoot_spec", {}) for x in attributes]
    sized = [x["surefoot_contacts"] for x in attributes if "surefoot_contacts" in x]
    is_loaded = any("env" in x for x in specs)
    if sized:
        naconmax, share = sized[0]
    elif not is_loaded and (share := declared_share(env)):
        naconmax = envs.config_of(env).naconmax
    else:
        naconmax, share = -1, 0
    is_stated = any("njmax" in x.get(part, ()) for x in specs for part in ("overrides", "physics"))
    njmax = None if is_stated else _playgrounds_njmax(type(envs.innermost(env)))
    return stepping.around("make_warp_data", _Sizing(num_envs, naconmax, share, njmax))


@dataclasses.dataclass(frozen=True)
class _Sizing:
    num_envs: int
    tuned_naconmax: int  # Of an env from the catalogue, and its share for each env.
    tuned_share: int
    tuned_njmax: int | None

    def __call__(
        self,
        make: stepping.PhysicsFn,
        m: mujoco.MjModel,
        device: object,
        naconmax: int | None,
        naccdmax: int | None,
        njmax: int | None,
        *others: object,
    ) -> mjx.Data:
        if naconmax is None:
            naconmax = self.num_envs * stepping.default_contacts_per_world(m)
        elif naconmax == self.tuned_naconmax:
            grown = max(naconmax, self.num_envs * self.tuned_share + SPARE_CONTACTS)
            naconmax, naccdmax = grown, grown if naccdmax == naconmax else naccdmax
        is_tuned = njmax is not None and self.tuned_njmax is not None and njmax >= self.tuned_njmax
        if is_tuned and (rows := _most_rows(m)) <= _FEW_ROWS:
            njmax = max(njmax or 0, rows)
        return make(m, device, naconmax, naccdmax, njmax, *others)


def _playgrounds_njmax(cls: type) -> int | None:
    """Several of its envs drop constraints at that size."""
    for base in cls.__mro__:
        default_config = getattr(inspect.getmodule(base), "default_config", None)
        if base.__module__.startswith("mujoco_playground.") and default_config:
            return default_config().get("njmax")
    return None


def peak_demand(
    env: Env,
    masks: np.ndarray,
    asked: Mapping[str, jax.Array | np.ndarray],
    capacity: dict[str, int],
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
    pairs, each, _ = contacts_by_pair(model)
    seen, colliders = -(-demand.contacts // demand.num_envs), len(np.unique(pairs))
    contacts = max(
        seen, min(int(each.sum()), max(_HEADROOM * seen, _CONTACTS_PER_GEOM * colliders))
    )
    rows_each = int(_rows_of(model, np.array([1, *model.geom_condim, *model.pair_dim])).max())
    return {
        "naconmax": max(demand.naconmax, contacts * demand.envs_to_serve),
        "njmax": max(demand.njmax, demand.rows, _other_rows(model) + contacts * rows_each),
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
        f"Warp's {name} buffer overflowed: {fix}."
        for name, fix in _OTHER_FIXES.items()
        if demand.overflowed(name)
    ]
    return " ".join(parts) or f"Warp overflowed: {warp.overflow_flags()(demand.overflow)!r}."


def _most_rows(model: mujoco.MjModel) -> int:
    if model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CONSTRAINT:
        return 0
    _, contacts, condim = contacts_by_pair(model)
    return _other_rows(model) + int(contacts @ _rows_of(model, condim))


def _other_rows(model: mujoco.MjModel) -> int:
    limits = model.jnt_limited.sum() + model.tendon_limited.sum()
    frictions = np.count_nonzero([*model.dof_frictionloss, *model.tendon_frictionloss])
    return int(6 * model.neq + limits + frictions)


def _rows_of(model: mujoco.MjModel, condim: np.ndarray) -> np.ndarray:
    is_elliptic = model.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC
    return condim if is_elliptic else np.maximum(2 * condim - 2, 1)


def contacts_by_pair(model: mujoco.MjModel) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of geoms that can collide, and each one's most contacts and their dimension."""
    if model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CONTACT:
        return (np.zeros(0, int),) * 3
    first, second = np.triu_indices(model.ngeom, 1)
    compatible = (model.geom_contype[first] & model.geom_conaffinity[second]) | (
        model.geom_contype[second] & model.geom_conaffinity[first]
    )
    weld = model.body_weldid[model.geom_bodyid]
    possible = (compatible != 0) & (weld[first] != weld[second])
    lead = model.geom_priority[first] - model.geom_priority[second]
    condim = np.maximum(
        model.geom_condim[first] * (lead >= 0), model.geom_condim[second] * (lead <= 0)
    )[possible]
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
    return np.stack([first, second]), per_pair, np.concatenate([condim, model.pair_dim])
