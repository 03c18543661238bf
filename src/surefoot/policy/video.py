"""Renders poses to an MP4 without a display.

MuJoCo fixes its GL backend when it is imported, and a wrong one can abort the process. So rendering
runs in a child process, `python -m surefoot.policy.video`, once for each backend until one works.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import mujoco
import numpy as np

from surefoot.core.errors import SurefootError
from surefoot.core.extras import optional

POSE_FIELDS = ("qpos", "mocap_pos", "mocap_quat")
_WIDTH, _HEIGHT, _MAX_FPS = 640, 480, 50


def require_possible(model: mujoco.MjModel | None, path: Path) -> None:
    if model is None:
        raise SurefootError("A video needs a MuJoCo model, and this env has no `mj_model`.")
    if path.suffix.lower() != ".mp4":
        raise SurefootError(f"The video's name must end in .mp4; got {path}.")
    optional("imageio_ffmpeg", "video")
    path.parent.mkdir(parents=True, exist_ok=True)


def write(model: mujoco.MjModel, poses: dict[str, np.ndarray], dt: float, path: Path) -> None:
    backends = {"linux": ["egl", "osmesa", "glfw"], "darwin": ["cgl"]}.get(sys.platform, ["glfw"])
    if own_choice := os.environ.get("MUJOCO_GL"):
        backends = [own_choice]
    stride = max(1, round(1 / (dt * _MAX_FPS)))
    failures = []
    with tempfile.TemporaryDirectory(dir=path.parent.absolute(), prefix=".partial-") as scratch:
        mujoco.mj_saveModel(model, f"{scratch}/model.mjb")
        np.savez(f"{scratch}/poses.npz", *(poses[name][::stride] for name in POSE_FIELDS))
        for backend in backends:
            environment = os.environ | {"MUJOCO_GL": backend}
            if not own_choice:
                environment.pop("PYOPENGL_PLATFORM", None)
            command = [sys.executable, "-m", __name__, scratch, str(1 / (dt * stride))]
            child = subprocess.run(command, env=environment, capture_output=True, text=True)
            if child.returncode == 0:
                Path(scratch, "video.mp4").replace(path)
                return
            errors = [line for line in child.stderr.splitlines() if "Error" in line]
            failures.append(f"{backend}: {(errors or ['crashed'])[0].strip()[:100]}")
    raise SurefootError(
        f"MuJoCo cannot render here ({'; '.join(failures)}). Install a GL library: on Debian or "
        "Ubuntu, `apt-get install libosmesa6`, or `libegl1` beside a GPU driver."
        + (" Or unset MUJOCO_GL, to let Surefoot choose." if own_choice else "")
    )


def _render(folder: Path, fps: float) -> None:
    model = mujoco.MjModel.from_binary_path(str(folder / "model.mjb"))
    model.vis.global_.offwidth, model.vis.global_.offheight = _WIDTH, _HEIGHT
    model.vis.quality.shadowsize = 1024  # Software rendering spends its time on shadows.
    data = mujoco.MjData(model)
    with np.load(folder / "poses.npz", allow_pickle=False) as file:
        poses = list(zip(*file.values(), strict=True))
    frames = optional("imageio_ffmpeg", "video").write_frames(
        str(folder / "video.mp4"), (_WIDTH, _HEIGHT), fps=fps
    )
    with mujoco.Renderer(model, _HEIGHT, _WIDTH) as renderer:
        frames.send(None)
        for data.qpos, data.mocap_pos, data.mocap_quat in poses:
            mujoco.mj_forward(model, data)
            renderer.update_scene(data, camera=0 if model.ncam else -1)
            frames.send(renderer.render())
    frames.close()


if __name__ == "__main__":
    _render(Path(sys.argv[1]), float(sys.argv[2]))
