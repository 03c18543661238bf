"""Raises an env's steps while its robot gets over them, and lowers them while it does not.

Each env keeps a level for each kind, so that an easy kind does not hurry a hard one. Every start is
on a level platform, so it can be made ahead, and an episode takes its level at its first step.
"""

import jax
import jax.numpy as jnp
from mujoco import mjx

from surefoot.core.env import Info
from surefoot.envs.terrain import Terrain

KEPT, METRIC = "terrain_levels", "terrain_level_per_step"
_LOWEST, _CROSSED = 0.1, 2.5  # A share of the tallest step, and cells from the platform.
# Commands take a robot that far in under half of its episodes, so a crossing outweighs the rest.
_PER_EPISODE, _PER_FALL, _PER_CROSSING = -0.05, -0.05, 0.25


def first_info(terrain: Terrain, rng: jax.Array) -> Info:
    share = jax.random.uniform(rng, minval=0.5, maxval=1.2).clip(max=1)  # Low steps stay in use.
    return {
        KEPT: jnp.full(len(terrain.kinds), 2 * _LOWEST),
        "terrain_step": share * terrain.step_height,
        "has_crossed": jnp.zeros((), bool),
    }


def at_its_level(before: mjx.Data, info: Info) -> Info:
    level = jnp.where(before.time == 0, info[KEPT][info["terrain_kind"]], 1)
    return {"terrain_step": level * info["terrain_step"]}


def next_info(
    terrain: Terrain, before: mjx.Data, after: mjx.Data, info: Info, fell: jax.Array
) -> Info:
    crosses = (
        (terrain.cells_from_platform(after.geom_xpos) > _CROSSED) & ~info["has_crossed"] & ~fell
    )
    change = _PER_EPISODE * (before.time == 0) + _PER_FALL * fell + _PER_CROSSING * crosses
    is_its_kind = jnp.arange(len(terrain.kinds)) == info["terrain_kind"]
    return {
        KEPT: jnp.clip(info[KEPT] + is_its_kind * change, _LOWEST, 1),
        "has_crossed": info["has_crossed"] | crosses,
    }
