"""The heights of a scene's own fixed ground, found once by rays from above."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from scipy import ndimage

from surefoot.core.mirror import Array

REACH = 80  # In legs, each way from the start.
_FINEST, _MOST_CELLS = 1 / 24, 4_000_000  # In legs. At the full reach a cell is twice that.
_PLANE, _BOX = int(mujoco.mjtGeom.mjGEOM_PLANE), int(mujoco.mjtGeom.mjGEOM_BOX)
GROUP_0 = np.eye(6, dtype=np.uint8)[0]


class HeightMap:
    """Of the geoms in group 0, each with its two `corners`.

    Planes are exact, and so is a box under everything else. The rest is on a grid.

    Attributes:
        is_level: whether the robot can get to nothing but a level floor, as between walls.
        extent: the least and the greatest x and y of the grid, or None.
        is_cut: whether the ground goes on beyond `REACH`.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        data: mujoco.MjData,
        corners: np.ndarray,
        start: np.ndarray,
        leg: float,
    ) -> None:
        is_ground, normals = model.geom_group == 0, data.geom_xmat.reshape(-1, 3, 3)[:, :, 2]
        is_plane, is_box = (is_ground & (model.geom_type == x) for x in (_PLANE, _BOX))
        spans_all = (corners == around(corners[is_ground]))[:, :, :2].all(axis=(1, 2))
        is_floor = (is_plane & (normals[:, 2] > 0.5)) | (is_box & spans_all & (normals[:, 2] == 1))
        tops = data.geom_xpos + is_box[:, None] * model.geom_size * [0, 0, 1]
        self._slopes = -normals[is_floor, :2] / normals[is_floor, 2:]
        self._levels = tops[is_floor, 2] - (self._slopes * tops[is_floor, :2]).sum(axis=1)

        rest = corners[is_ground & ~is_plane & ~is_floor]
        self.is_level = not self._slopes.any()
        self.extent, self.is_cut = None, False
        if len(rest):
            whole, (bottom, top) = around(rest)[:, :2], around(rest)[:, 2]
            self.extent = whole.clip(start - REACH * leg, start + REACH * leg)
            self.is_cut, spans = (self.extent != whole).any(), np.ptp(self.extent, axis=0)
            self._side = side = max(_FINEST * leg, np.sqrt(spans.prod() / _MOST_CELLS))
            self._first, shape = self.extent[0] - leg, ((spans + 2 * leg) / side).astype(int)
            places = self._first + side * np.indices(tuple(shape)).reshape(2, -1).T
            hits = _by_rays(model, data, places, top).astype(np.float32)
            self._grid = np.nan_to_num(hits, nan=bottom - 2 * leg).reshape(shape)
            heights = np.maximum(self._grid, self._floor(places).reshape(shape))
            # A robot steps over a gap of half its leg, and up or down by less than the whole.
            bridged = ndimage.grey_closing(heights, round(leg / 2 / side))
            regions, _ = ndimage.label(ndimage.morphological_gradient(bridged, 3) < leg)
            self._is_reached = regions == regions[self._cell(start)]
            self.is_level &= np.ptp(heights[self._is_reached]) < 0.02 * leg

    def __call__(self, points: jax.Array) -> jax.Array:
        if self.extent is None:
            return self._floor(points)
        return jnp.maximum(self._floor(points), jnp.asarray(self._grid)[self._cell(points)])

    def leads_to(self, place: np.ndarray) -> bool:
        """Whether the robot could walk there from its start."""
        return self._is_reached[self._cell(place)]

    def _floor(self, points: Array) -> Array:
        floors = (points[..., None, :] * self._slopes).sum(axis=-1) + self._levels
        return floors.max(axis=-1, initial=-np.inf)

    def _cell(self, points: Array) -> tuple[Array, Array]:
        cells = ((points - self._first) / self._side).round().astype(int)
        cells = cells.clip(0, np.array(self._grid.shape) - 1)  # Its border is past the last geom.
        return cells[..., 0], cells[..., 1]


def around(corners: np.ndarray) -> np.ndarray:
    """The least and the greatest corner of several boxes."""
    return np.array([corners[:, 0].min(axis=0), corners[:, 1].max(axis=0)])


def _by_rays(
    model: mujoco.MjModel, data: mujoco.MjData, places: np.ndarray, top: float
) -> np.ndarray:
    """MuJoCo casts many rays at once only from one point, so that is very far up."""
    eye = np.array([*places.mean(axis=0), top + 1e3 * np.ptp(places)])
    rays = np.column_stack([places, np.full(len(places), top)]) - eye
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    geoms, lengths = np.zeros(len(rays), np.int32), np.zeros(len(rays))
    mujoco.mj_multiRay(
        model, data, eye, rays.ravel(), GROUP_0, True, -1, geoms, lengths, None, len(rays), 1e10
    )
    is_solid = (geoms >= 0) & (model.geom_type[geoms] != _PLANE)
    return np.where(is_solid, eye[2] + lengths * rays[:, 2], np.nan)
