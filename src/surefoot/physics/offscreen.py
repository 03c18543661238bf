"""Renders poses without a display.

MuJoCo fixes its GL backend when it is imported, and a wrong one can abort the process. So frames
come from a child process, which is started with each backend in turn until one works.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import mujoco
import numpy as np

from surefoot.core.errors import SurefootError, require_count, suggest

POSE_FIELDS = ("qpos", "mocap_pos", "mocap_quat")
_MAX_SIDE = 4096
_FOLLOWING = -2
_BACKENDS = {"linux": ["egl", "osmesa", "glfw"], "darwin": ["cgl"]}.get(sys.platform, ["glfw"])


class Renderer:
    """Its child starts with the first frame, and ends with `close` or with this object.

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
        self._model, self._size, self._camera = model, tuple(size), _camera_index(model, camera)
        self.frame_bytes = 3 * size[0] * size[1]
        self._child: subprocess.Popen[bytes] | None = None
        self._resources = contextlib.ExitStack()
        weakref.finalize(self, self._resources.close)

    def draw(self, pose: Sequence[np.ndarray]) -> np.ndarray:
        """Takes one world's `POSE_FIELDS`, and returns its RGB pixels."""
        request = np.concatenate([np.ravel(x) for x in pose], dtype=np.float64).tobytes()
        if self._child and (frame := self._frame(request)) is not None:
            return frame
        own_choice, failures = os.environ.get("MUJOCO_GL"), []
        for backend in [own_choice] if own_choice else _BACKENDS:
            log = self._start(backend)
            if (frame := self._frame(request)) is not None:
                return frame
            errors = [x for x in log.read_text(errors="replace").splitlines() if "Error" in x]
            failures.append(f"{backend}: {(errors or ['crashed'])[0].strip()[:100]}")
        self.close()
        raise SurefootError(
            f"MuJoCo cannot render here ({'; '.join(failures)}). Install a GL library: on Debian "
            "or Ubuntu, `apt-get install libosmesa6`, or `libegl1` beside a GPU driver."
            + (" Or unset MUJOCO_GL, to let Surefoot choose." if own_choice else "")
        )

    def close(self) -> None:
        self._resources.close()
        self._child = None

    def _start(self, backend: str) -> Path:
        """Returns the file that takes the child's errors."""
        self.close()
        folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        mujoco.mj_saveModel(self._model, str(folder / "model.mjb"))
        environment = os.environ | {"MUJOCO_GL": backend}
        if not os.environ.get("MUJOCO_GL"):
            environment.pop("PYOPENGL_PLATFORM", None)
        arguments = map(str, (folder / "model.mjb", *self._size, self._camera))
        with (folder / "log").open("wb") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-m", __name__, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
            )
        self._resources.callback(self._child.communicate)
        self._resources.callback(self._child.kill)
        return folder / "log"

    def _frame(self, request: bytes) -> np.ndarray | None:
        """None if the child has died."""
        child, self._child = self._child, None  # After an interrupt, it would be a frame behind.
        assert child and child.stdin and child.stdout
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(request)
            child.stdin.flush()
        if len(pixels := child.stdout.read(self.frame_bytes)) < self.frame_bytes:
            child.wait()
            return None
        self._child = child
        return np.frombuffer(pixels, np.uint8).reshape(*self._size, 3).copy()


def _camera_index(model: mujoco.MjModel, camera: str | int | None) -> int:
    names = [model.camera(i).name for i in range(model.ncam)]
    if camera is None:
        return 0 if names else _FOLLOWING
    if camera in names:
        return names.index(camera)
    if camera in range(-1, len(names)):
        return int(camera)
    raise SurefootError(f"The model has no camera {camera!r}. {suggest(str(camera), names)}")


def _follower(model: mujoco.MjModel) -> Callable[[mujoco.MjData], mujoco.MjvCamera]:
    """Frames the tree of the first joint. The free camera frames the whole scene, floor and all."""
    camera, data = mujoco.MjvCamera(), mujoco.MjData(model)
    mujoco.mjv_defaultFreeCamera(model, camera)
    root = model.body_rootid[model.jnt_bodyid[0]] if model.njnt else 0
    geoms = model.body_rootid[model.geom_bodyid] == root
    if not (root and geoms.any()):
        return lambda _: camera
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    reach = np.linalg.norm(data.geom_xpos - data.subtree_com[root], axis=1) + model.geom_rbound
    camera.distance, camera.azimuth, camera.elevation = 4 * reach[geoms].max(), 120, -20
    model.vis.map.znear = min(model.vis.map.znear, camera.distance / model.stat.extent / 10)

    def follow(data: mujoco.MjData) -> mujoco.MjvCamera:
        camera.lookat = data.subtree_com[root]
        return camera

    return follow


def _serve(model_path: str, height: int, width: int, camera: int) -> None:
    frames = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # MuJoCo prints its warnings.
    model = mujoco.MjModel.from_binary_path(model_path)
    model.vis.global_.offwidth, model.vis.global_.offheight = width, height
    model.vis.quality.shadowsize = 1024  # Software rendering spends its time on shadows.
    data = mujoco.MjData(model)
    fields = [getattr(data, name) for name in POSE_FIELDS]
    ends = np.cumsum([field.size for field in fields])
    follow = _follower(model)
    with mujoco.Renderer(model, height, width) as renderer:
        while request := sys.stdin.buffer.read(8 * ends[-1]):
            for field, values in zip(fields, np.split(np.frombuffer(request), ends), strict=False):
                field.flat = values
            mujoco.mj_forward(model, data)
            renderer.update_scene(data, camera=follow(data) if camera == _FOLLOWING else camera)
            frames.write(renderer.render().tobytes())
            frames.flush()


if __name__ == "__main__":
    _serve(sys.argv[1], *map(int, sys.argv[2:]))
