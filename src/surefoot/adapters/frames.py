"""Draws the envs of a `StatefulEnv` as they are now."""

from collections.abc import Sequence
from numbers import Integral

import jax
import numpy as np
from mujoco import mjx

from surefoot.adapters.stateful import StatefulEnv
from surefoot.core.env import physics_of
from surefoot.core.errors import SurefootError
from surefoot.envs import stand_ins
from surefoot.physics.offscreen import POSE_FIELDS, Renderer
from surefoot.upstream import envs

_SIZE, _MAX_BYTES = (240, 320), 2**30


class Frames:
    def __init__(
        self, core: StatefulEnv, size: tuple[int, int] | None, camera: str | int | None
    ) -> None:
        model = envs.mj_model_of(core.env)
        if model is None or not isinstance(physics_of(core.state_shapes()), mjx.Data):
            raise SurefootError("Rendering needs an env on MJX with an `mj_model`.")
        recipes = (envs.attributes_of(x).get("surefoot_recipe", {}) for x in envs.layers(core.env))
        if any(recipe.get("placeholder_meshes") for recipe in recipes):
            model = stand_ins.as_collision_shapes(model)
        self._core, self._renderer = core, Renderer(model, _SIZE if size is None else size, camera)

    def draw(self, indices: Sequence[int]) -> tuple[np.ndarray, ...]:
        count = self._core.num_envs
        if np.ndim(indices) != 1:
            raise SurefootError(f"render takes a list of envs, such as [0]; got {indices!r}.")
        if len(indices) * self._renderer.frame_bytes > _MAX_BYTES:
            raise SurefootError(
                f"{len(indices):,} frames would take more than 1 GiB, the limit. Choose a few, as "
                "in env.unwrapped.render([0, 1]), or lower render_size."
            )
        for index in indices:
            if not (isinstance(index, Integral) and 0 <= index < count):
                raise SurefootError(f"The envs are numbered from 0 to {count - 1}; got {index!r}.")
        physics = physics_of(self._core.state)
        poses = jax.device_get([getattr(physics, name) for name in POSE_FIELDS])
        return tuple(self._renderer.draw([field[i] for field in poses]) for i in indices)

    def close(self) -> None:
        self._renderer.close()
