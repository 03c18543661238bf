"""Trains Go1 and G1 under Playground's wrapper and under Surefoot's, and plots both. For a GPU.

python benchmarks/robots.py benchmarks/robot_curves
python benchmarks/robots.py benchmarks/robot_curves --only go1-surefoot --seeds 0 1 2

Each curve is saved as it grows, and one that the folder has whole is not run again. The plot,
curves.png in that folder, has all of them. Both wrappers get Playground's tuned settings.
"""

import argparse
import functools
import json
import os
import warnings
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Warp allocates beside JAX.

import curves
import harness
import jax
import updates
from mujoco_playground import wrapper as playground

import surefoot
from surefoot.core import plotting, storage
from surefoot.core.env import without
from surefoot.upstream import warp

ROBOTS = dict(zip(("go1", "g1"), updates.ROBOTS, strict=True))
WRAPPERS = ("playground", "surefoot")
RUNS = [f"{robot}-{wrapper}" for robot in ROBOTS for wrapper in WRAPPERS]
TARGETS = {"go1": 25.0}


def train(run: str, seed: int, trial: bool, on_point: curves.Listener) -> list[curves.Point]:
    robot, wrapper = run.split("-")
    task = updates.Task(ROBOTS[robot], trial)
    settings = without(task.settings, {"episode_length"})
    if wrapper == "surefoot":  # As the migration page advises.
        env = task.wrapped(surefoot.wrap, stagger=True, randomize="episode")
    else:
        env = task.wrapped(playground.wrap_for_brax_training)
    # A score after each of Playground's resets: its training is the same, and the curve is finer.
    settings["num_evals"] = 1 + (settings["num_evals"] - 1) * task.settings["num_resets_per_eval"]
    settings["num_resets_per_eval"] = int(wrapper == "playground")
    count = settings["num_eval_envs"]
    _load_warps_kernels(task)
    judge = curves.Judge(task.load(count), task.factory, count, task.settings["episode_length"])
    return judge.curve(env, seed, on_point, **settings)


def _load_warps_kernels(task: updates.Task) -> None:
    """They are compiled once on a machine, which the first run should not be charged for."""
    env = task.load(1)
    keys = jax.random.split(jax.random.PRNGKey(0), 1)
    step = jax.vmap(lambda key: env.step(env.reset(key), jax.numpy.zeros(env.action_size)))
    jax.block_until_ready(jax.jit(step)(keys))


def _save(path: Path, is_whole: bool, points: list[curves.Point]) -> None:
    saved = {"machine": harness.machine(), "is_whole": is_whole, "points": points}
    storage.write_atomically(path, json.dumps(saved).encode())


def report(folder: Path) -> None:
    figure = plotting.new_figure(10, 6.5)
    panels = figure.subplots(len(ROBOTS), 2, sharey="row")
    rows, entries = [], {}
    for path in sorted(folder.glob("*.json")):
        robot, wrapper, seed = path.stem.split("-")
        saved = json.loads(path.read_text())
        points = [curves.Point(*x) for x in saved["points"]]
        steps, seconds, scores = zip(*points, strict=True)
        pair = panels[list(ROBOTS).index(robot)]
        for axes, x, label in zip(pair, (steps, seconds), ("Env steps", "Seconds"), strict=True):
            entries[wrapper] = axes.plot(x, scores, color=f"C{WRAPPERS.index(wrapper)}")[0]
            axes.set(title=ROBOTS[robot], xlabel=label, ylabel="Return")
        reached = "-"
        if robot in TARGETS:
            first = next((x for x in points if x.score >= TARGETS[robot]), None)
            reached = f"{first.seconds:.0f} s, {first.step:,} steps" if first else "Never"
        totals = [
            f"{scores[-1]:.1f}" + " (cut short)" * (not saved["is_whole"]),
            f"{seconds[-1]:.0f}",
            saved["machine"].partition(";")[0],
        ]
        rows.append([ROBOTS[robot], wrapper, seed, reached, *totals])
    plotting.legend(panels[0, 0], [(line, name) for name, line in entries.items()])
    plotting.save_figure(figure, folder / "curves.png")
    header = ["Env", "Wrapper", "Seed", "A return of 25", "Final return", "Seconds", "Device"]
    harness.print_table("Brax's PPO on Playground's robots:", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Go1 and G1 under each wrapper.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--trial", action="store_true", help="tiny sizes, on any device")
    options = parser.parse_args()
    if not (options.trial or jax.default_backend() == "gpu"):
        parser.error('JAX finds no GPU. Install ".[cuda]", or try it here with --trial')
    warp.hide_kernel_log()
    warnings.filterwarnings("ignore", ".*placeholder meshes")
    if options.trial:  # Or a real run would later be taken for done.
        options.folder /= "trial"
    options.folder.mkdir(parents=True, exist_ok=True)
    for run, seed in ((run, seed) for seed in options.seeds for run in options.only):
        path = options.folder / f"{run}-{seed}.json"
        if not (path.exists() and json.loads(path.read_text())["is_whole"]):
            points = train(run, seed, options.trial, functools.partial(_save, path, False))
            _save(path, True, points)
            jax.clear_caches()  # Or the next run would be spared some tracing.
    report(options.folder)


if __name__ == "__main__":
    main()
