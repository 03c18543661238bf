"""What is drawn of an env: its model, with more of any endless terrain than its physics needs."""

from typing import cast

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from surefoot.core.env import Env, State, physics_of
from surefoot.envs import Legged
from surefoot.envs.terrain import Terrain
from surefoot.physics.offscreen import POSE_FIELDS
from surefoot.robots import assets
from surefoot.upstream import envs

_WINDOW = np.array([18, 8])  # Even, so that the two shades alternate where it wraps around.


def terrain_of(env: Env) -> Terrain | None:
    base = envs.innermost(env)
    return base.ground if isinstance(base, Legged) and isinstance(base.ground, Terrain) else None


class Scenery:
    """Of one env.

    Attributes:
        terrain: its endless terrain, if it has any.
        model: to draw.
    """

    def __init__(self, env: Env, model: mujoco.MjModel) -> None:
        self.terrain = terrain_of(env)
        if self.terrain:
            model = self.terrain.drawn(cast(Legged, envs.innermost(env)).copy_of_spec(), _WINDOW)
        self.model = assets.for_rendering(env, model)

    def pose(self, state: State) -> list[jax.Array]:
        """The `POSE_FIELDS` of the first env in a batch."""
        qpos, *mocap = (getattr(physics_of(state), name)[0] for name in POSE_FIELDS)
        if self.terrain is None:
            return [qpos, *mocap]
        info = {name: state.info[name][0] for name in Terrain.INFO}
        boxes = self.terrain.boxes(physics_of(state).geom_xpos[0], info, _WINDOW)
        return [qpos, *map(jnp.concatenate, zip(mocap, boxes, strict=True))]
