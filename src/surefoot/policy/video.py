"""Writes poses as an MP4."""

import contextlib
import os
import tempfile
from pathlib import Path

import mujoco
import numpy as np

from surefoot.core.errors import SurefootError, optional
from surefoot.physics.offscreen import POSE_FIELDS, Renderer

_WIDTH, _HEIGHT, _MAX_FPS = 640, 480, 50


def require_possible(model: mujoco.MjModel | None, path: Path) -> None:
    if model is None:
        raise SurefootError("A video needs a MuJoCo model, and this env has no `mj_model`.")
    if path.suffix.lower() != ".mp4":
        raise SurefootError(f"The video's name must end in .mp4; got {path}.")
    optional("imageio_ffmpeg", "video")
    path.parent.mkdir(parents=True, exist_ok=True)


def write(model: mujoco.MjModel, poses: dict[str, np.ndarray], dt: float, path: Path) -> None:
    # Or it starts FFmpeg with a fork, which JAX warns of.
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
    stride = max(1, round(1 / (dt * _MAX_FPS)))
    shown = zip(*(poses[name][::stride] for name in POSE_FIELDS), strict=True)
    with (
        contextlib.closing(Renderer(model, (_HEIGHT, _WIDTH))) as renderer,
        tempfile.TemporaryDirectory(dir=path.parent.absolute(), prefix=".partial-") as scratch,
    ):
        writer = optional("imageio_ffmpeg", "video").write_frames(
            f"{scratch}/video.mp4", (_WIDTH, _HEIGHT), fps=1 / (dt * stride)
        )
        with contextlib.closing(writer):
            writer.send(None)
            for pose in shown:
                writer.send(renderer.draw(pose))
        Path(scratch, "video.mp4").replace(path)
