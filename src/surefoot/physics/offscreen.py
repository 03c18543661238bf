"""Renders poses, as frames or as an MP4, with or without a display."""

import contextlib
import copy
import importlib
import os
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import mujoco
import numpy as np

from surefoot.core.errors import SurefootError, one_line, optional, require_count, suggest
from surefoot.upstream.patching import replaced

POSE_FIELDS = ("qpos", "mocap_pos", "mocap_quat")
Pose = Sequence[np.ndarray]  # One world's `POSE_FIELDS`.
_MAX_SIDE = 4096
_VIDEO_SIZE, _MAX_FPS = (480, 640), 50


class Renderer:
    """Opens a GL context with its first frame.

    Args:
        model: what to draw.
        size: the height and the width of a frame.
        camera: the name or the index of one in the model, or -1 for the free one. By default its
            first, or else one that follows the robot.
    """

    def __init__(
        self, model: mujoco.MjModel, size: tuple[int, int], camera: str | int | None = None
    ) -> None:
        if np.shape(size) != (2,):
            raise SurefootError(f"A frame's size is (height, width); got {size!r}.")
        for side in size:
            require_count("Each side of a frame", side)
            if side > _MAX_SIDE:
                raise SurefootError(f"A frame's side can be at most {_MAX_SIDE}; got {side}.")
        self._model, self._data = copy.copy(model), mujoco.MjData(model)
        self._model.vis.global_.offheight, self._model.vis.global_.offwidth = size
        self._model.vis.quality.shadowsize = 1024  # Software rendering spends its time on shadows.
        self._camera, self._followed = _camera(self._model, camera)
        self._size, self.frame_bytes = size, 3 * size[0] * size[1]
        self._renderer: mujoco.Renderer | None = None

    def draw(self, pose: Pose) -> np.ndarray:
        """Returns its RGB pixels."""
        self._renderer = self._renderer or _open(self._model, *self._size)
        for name, values in zip(POSE_FIELDS, pose, strict=True):
            getattr(self._data, name).flat = values
        mujoco.mj_forward(self._model, self._data)
        if isinstance(self._camera, mujoco.MjvCamera):
            self._camera.lookat = self._data.subtree_com[self._followed]
        self._renderer.update_scene(self._data, self._camera)
        return self._renderer.render()

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()
        self._renderer = None


def require_video(model: mujoco.MjModel | None, path: Path) -> None:
    """Refuses at once what `write_video` could not do."""
    if model is None:
        raise SurefootError("A video needs a MuJoCo model, and this env has no `mj_model`.")
    if path.suffix.lower() != ".mp4":
        raise SurefootError(f"The video's name must end in .mp4; got {path}.")
    optional("imageio_ffmpeg", "video")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_video(model: mujoco.MjModel, poses: Iterable[Pose], dt: float, path: Path) -> None:
    """`dt` is the time between poses."""
    # Or it starts FFmpeg with a fork, which JAX warns of.
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
    stride = max(1, round(1 / (dt * _MAX_FPS)))
    with (
        contextlib.closing(Renderer(model, _VIDEO_SIZE)) as renderer,
        tempfile.TemporaryDirectory(dir=path.parent.absolute(), prefix=".partial-") as scratch,
    ):
        writer = optional("imageio_ffmpeg", "video").write_frames(
            f"{scratch}/video.mp4", _VIDEO_SIZE[::-1], fps=1 / (dt * stride)
        )
        with contextlib.closing(writer):
            writer.send(None)
            for pose in list(poses)[::stride]:
                writer.send(renderer.draw(pose))
        Path(scratch, "video.mp4").replace(path)


def _open(model: mujoco.MjModel, height: int, width: int) -> "mujoco.Renderer":
    """MuJoCo's default backend needs a display, and it is fixed when MuJoCo is imported."""
    is_chosen = any(map(os.environ.get, ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY")))
    try:
        with contextlib.ExitStack() as stack:
            if sys.platform == "linux" and not is_chosen:
                backend = importlib.import_module("mujoco.rendering.classic.gl_context")
                osmesa = importlib.import_module("mujoco.osmesa")
                stack.enter_context(replaced(backend, "GLContext", osmesa.GLContext))
            return mujoco.Renderer(model, height, width)
    except Exception as error:  # Each backend fails in its own way.
        raise SurefootError(
            f"MuJoCo cannot render here ({one_line(error)}). Start the program with MUJOCO_GL=egl "
            "beside a GPU driver, or with MUJOCO_GL=osmesa after `apt-get install libosmesa6`."
        ) from error


def _camera(model: mujoco.MjModel, camera: str | int | None) -> tuple[int | mujoco.MjvCamera, int]:
    """Returns a camera's index, or a camera of our own and the body that it follows."""
    names = [model.camera(i).name for i in range(model.ncam)]
    if camera is None:
        return (0, 0) if names else _follower(model)
    if camera in names:
        return names.index(camera), 0
    if camera in range(-1, len(names)):
        return int(camera), 0
    raise SurefootError(f"The model has no camera {camera!r}. {suggest(str(camera), names)}")


def _follower(model: mujoco.MjModel) -> tuple[int | mujoco.MjvCamera, int]:
    """Frames the tree of the first joint. The free camera frames the whole scene, floor and all."""
    camera, data = mujoco.MjvCamera(), mujoco.MjData(model)
    mujoco.mjv_defaultFreeCamera(model, camera)
    root = model.body_rootid[model.jnt_bodyid[0]] if model.njnt else 0
    geoms = model.body_rootid[model.geom_bodyid] == root
    if not (root and geoms.any()):
        return -1, 0
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    reach = np.linalg.norm(data.geom_xpos - data.subtree_com[root], axis=1) + model.geom_rbound
    camera.distance, camera.azimuth, camera.elevation = 4 * reach[geoms].max(), 120, -20
    model.vis.map.znear = min(model.vis.map.znear, camera.distance / model.stat.extent / 10)
    return camera, root
