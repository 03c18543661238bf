"""The heights of a scene's own fixed ground, found once by rays from above."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from surefoot.core.errors import SurefootError

_MOST_CELLS = 4_000_000
_FINEST, _COARSEST = 1 / 24, 1 / 3  # A cell's side, in legs.
_PLANE, _BOX = int(mujoco.mjtGeom.mjGEOM_PLANE), int(mujoco.mjtGeom.mjGEOM_BOX)


class HeightMap:
    """Planes are exact, and so is a box under everything else. The rest is on a grid.

    Attributes:
        is_level: whether there is nothing but a level floor.
        extent: the least and the greatest x and y of that rest, if there is any.
    """

    def __init__(
        self, model: mujoco.MjModel, data: mujoco.MjData, boxes: np.ndarray, leg: float
    ) -> None:
        """The ground is the geoms of group 0. `boxes` has two corners around each geom."""
        is_ground, normals = model.geom_group == 0, data.geom_xmat.reshape(-1, 3, 3)[:, :, 2]
        is_plane, is_box = (is_ground & (model.geom_type == x) for x in (_PLANE, _BOX))
        solids = boxes[is_ground & ~is_plane]
        corners = np.array(
            [solids[:, 0].min(0, initial=np.inf), solids[:, 1].max(0, initial=-np.inf)]
        )
        spans_all = (boxes[:, :, :2] == corners[:, :2]).all(axis=(1, 2)) & ~is_plane.any()
        is_floor = (is_plane & (normals[:, 2] > 0.5)) | (is_box & spans_all & (normals[:, 2] == 1))
        tops = data.geom_xpos + is_box[:, None] * model.geom_size * [0, 0, 1]
        self._slopes = -normals[is_floor, :2] / normals[is_floor, 2:]
        self._levels = tops[is_floor, 2] - (self._slopes * tops[is_floor, :2]).sum(axis=1)

        rest = boxes[is_ground & ~is_plane & ~is_floor]
        self.is_level = not (len(rest) or self._slopes.any())
        self.extent = (
            np.array([rest[:, 0, :2].min(0), rest[:, 1, :2].max(0)]) if len(rest) else None
        )
        if self.extent is None:
            return
        spans = np.ptp(self.extent, axis=0)
        self._side = side = max(_FINEST * leg, np.sqrt(spans.prod() / _MOST_CELLS))
        if side > _COARSEST * leg:
            raise SurefootError(
                f"The scene's uneven ground spans {spans[0]:.0f} by {spans[1]:.0f} m, and for this "
                f"robot the limit is {_MOST_CELLS * (_COARSEST * leg) ** 2:.0f} square metres. "
                "Take out what is far off."
            )
        self._first, shape = self.extent[0] - side, np.ceil(spans / side).astype(int) + 3
        places = self._first + side * np.indices(tuple(shape)).reshape(2, -1).T
        hits = _by_rays(model, data, places, corners[1, 2])
        self._grid = np.nan_to_num(hits, nan=corners[0, 2] - leg).reshape(shape).astype(np.float32)

    def __call__(self, points: jax.Array) -> jax.Array:
        floors = (points[..., None, :] * self._slopes).sum(axis=-1) + self._levels
        heights = floors.max(axis=-1, initial=-np.inf)
        if self.extent is None:
            return heights
        cells = jnp.round((points - self._first) / self._side).astype(int)
        cells = cells.clip(0, np.array(self._grid.shape) - 1)  # Nothing is on its border.
        return jnp.maximum(heights, jnp.asarray(self._grid)[cells[..., 0], cells[..., 1]])


def _by_rays(
    model: mujoco.MjModel, data: mujoco.MjData, places: np.ndarray, top: float
) -> np.ndarray:
    """MuJoCo casts many rays at once only from one point, so that is very far up."""
    eye = np.array([*places.mean(axis=0), top + 1e3 * np.ptp(places)])
    rays = np.column_stack([places, np.full(len(places), top)]) - eye
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    geoms, lengths = np.zeros(len(rays), np.int32), np.zeros(len(rays))
    only_ground = np.eye(6, dtype=np.uint8)[0]
    mujoco.mj_multiRay(
        model, data, eye, rays.ravel(), only_ground, True, -1, geoms, lengths, None, len(rays), 1e10
    )
    is_solid = (geoms >= 0) & (model.geom_type[geoms] != _PLANE)
    return np.where(is_solid, eye[2] + lengths * rays[:, 2], np.nan)
