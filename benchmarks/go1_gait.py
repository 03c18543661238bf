"""Scores `go1_shac`'s policy on each backend, and cuts a strip of frames from its video.

python benchmarks/go1_gait.py RUN... [--strip docs/go1_gait.png]
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import harness
import imageio_ffmpeg
import jax
import numpy as np
from PIL import Image

import surefoot
from surefoot.train import runtime
from surefoot.upstream import xla

EPISODES, LENGTH = 100, 1000
_SEED = 1000  # Other starts and commands than training's evaluations had.
_FRAMES = range(50, 68, 3)  # One stride.


def score(run: Path, impl: str) -> list[object]:
    found = surefoot.evaluate(run, impl=impl, episodes=EPISODES, seed=_SEED)
    metrics = found["metrics"]
    tracking, stays_up = metrics["reward/tracking_lin_vel"], EPISODES * (1 - metrics["fell"])
    return [run.name, impl, f"{tracking:.0f}", f"{stays_up:.0f}", found["faults"]]


def strip(run: Path, picture: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        video = Path(folder, "gait.mp4")
        settings = {"impl": "c", "seed": _SEED, "episode_length": 2 * _FRAMES.stop}
        surefoot.evaluate(run, episodes=1, video=video, **settings)
        reader = imageio_ffmpeg.read_frames(str(video))
        width, height = next(reader)["size"]
        chosen = list(itertools.islice(reader, _FRAMES.start, _FRAMES.stop, _FRAMES.step))
    frames = [np.frombuffer(x, np.uint8).reshape(height, width, 3) for x in chosen]
    joined = Image.fromarray(np.hstack([x[:, width // 8 : -width // 8] for x in frames]))
    joined.thumbnail((1200, height))
    joined.quantize(64).save(picture, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Go1's policy on each backend.")
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--impls", nargs="*", default=["jax", "warp", "c"])
    parser.add_argument("--strip", type=Path, help="a picture to write, from the first run")
    options = parser.parse_args()
    xla.prefer_older_cpu_emitters()
    runtime.use_compilation_cache()
    rows = []
    for impl in options.impls:
        rows += [score(run, impl) for run in options.runs]
        print(*rows[-len(options.runs) :], flush=True)
        jax.clear_caches()
    header = ["Run", "Physics", "`tracking_lin_vel`", f"Stays up, of {EPISODES}", "Faults"]
    harness.print_table(f"Episodes of {LENGTH} steps", header, rows)
    if options.strip:
        strip(options.runs[0], options.strip)


if __name__ == "__main__":
    main()
