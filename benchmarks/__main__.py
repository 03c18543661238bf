"""Prints one of the tables in docs/benchmarks.md."""

import argparse
import importlib
import importlib.metadata
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

# The published figures were made under these conditions. XLA reads both when it starts.
ON_ONE_CORE = {"step", "backends", "terrain"}  # On two, XLA's hand-overs swamp a small step.
OLDER_EMITTERS = {"step", "update", "startup", "backends", "nans", "delay"}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = parser.add_subparsers(dest="name", required=True, metavar="NAME")

    def add(module: str, name: str, summary: str, **flags: dict) -> None:
        sub = names.add_parser(name, help=summary, description=summary)
        sub.set_defaults(module=module)
        sub.add_argument("--trial", action="store_true", help="tiny sizes, to see that it runs")
        for flag, options in flags.items():
            sub.add_argument(f"--{flag.replace('_', '-')}", **options)

    def some(*choices: str) -> dict:
        return {"nargs": "+", "choices": choices}

    number, seeds, folder = {"type": int}, {"type": int, "nargs": "+"}, {"type": Path}
    robots = folder | {"nargs": "+"}
    add(
        "speed",
        "step",
        "A step's time over that of Playground's cached wrapper",
        envs=some("cartpole", "walker", "go1"),
        impl={"choices": ("jax", "warp")},
        variants=some("unroll", "scan", "records", "again", "bare", "full_reset", "recipe"),
        rounds=number,
        num_envs=number,
    )
    add("speed", "update", "One update of Brax's PPO under each wrapper", rounds=number)
    add("speed", "startup", "Brax's ppo.train, up to its first update", rounds=number)
    add("speed", "backends", "A step in C MuJoCo and on JAX", envs={"nargs": "+"})
    add(
        "speed",
        "gpu",
        "joystick_ppo, rough_ppo, FastSAC, the step, the update and gradients on a GPU",
        parts=some("joystick", "cartpole", "go1", "update", "gradients", "stairs", "g1"),
    )
    add("learning", "nans", "PPO with a NaN in 1%% of episodes", tasks=some("cartpole", "puck"))
    add(
        "learning",
        "runaways",
        "PPO with a blow-up in 1%% of episodes",
        tasks=some("cartpole", "gantry"),
        rows=some("clean", "fit", "unguarded", "wrap", "playground", "recipe"),
        seeds=seeds,
    )
    add(
        "learning",
        "avoidance",
        "Whether a policy learns to avoid the actions that cause a NaN",
        trainers=some("wrap", "noisy", "ppo", "sac", "fastsac", "shac", "rsl"),
        tasks=some("aim", "edge"),
        seeds=seeds,
    )
    add("learning", "rsl", "RSL-RL with NaNs and blow-ups; needs torch", seeds=seeds)
    add("learning", "delay", "The cartpole, trained with an action delay and without", out=folder)
    add("learning", "shac", "SHAC beside PPO and APG", runs={"nargs": "+"}, out=folder)
    add(
        "learning",
        "fastsac",
        "FastSAC on the cartpole with faults, and on robots",
        tasks=some("cartpole", "g1", "go1", "joystick"),
        robot=folder,
        seeds=seeds,
        out=folder,
    )
    add(
        "learning",
        "go1",
        "Trains Go1 to walk, and scores it on each backend",
        config={"choices": ("go1_cpu_ppo", "go1_shac")},
        seeds=seeds,
        impls={"nargs": "*", "choices": ("c", "jax", "warp")},
        out=folder,
    )
    add(
        "learning",
        "joystick",
        "Trains robots from their MJCF, and deploys each policy",
        robots=robots,
        seeds=seeds,
        steps=number,
        out=folder,
    )
    add(
        "terrain",
        "stairs",
        "Trains robots with rough_ppo, and sends them up and down six steps",
        robots=robots,
        seeds=seeds,
        heights={"type": float, "nargs": "+"},
        blind={"action": "store_true"},
        out=folder,
    )
    add(
        "report",
        "report",
        "What surefoot report finds in planted faults, and its figures beside plain MuJoCo's",
        robots=robots,
        seeds=seeds,
        out=folder,
    )
    add("terrain", "terrain", "A step on terrain over one on a floor", robots=robots, rounds=number)
    add("physics", "gradients", "The error and cost of a humanoid's gradient", rounds=number)
    add("physics", "healthy", "What the guards flag in healthy envs", envs={"nargs": "+"})
    add(
        "physics",
        "catalogue",
        "Playground's envs under wrap, beside the bare envs",
        envs={"nargs": "+"},
        impl={"choices": ("jax", "warp", "c")},
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(make_parser().parse_args(arguments))
    module, name = options.pop("module"), options.pop("name")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Warp allocates beside JAX.
    if name in ON_ONE_CORE and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if name in OLDER_EMITTERS and importlib.metadata.version("jaxlib").startswith("0.10."):
        flags = os.environ.get("XLA_FLAGS", "")  # A later flag wins, so the user's come last.
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {flags}"
    if module in ("learning", "terrain"):  # Each seed of `ppo.train` compiles the same programs.
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path.home() / ".cache/surefoot/xla"))

    import warp

    from benchmarks import harness

    warp.config.log_level = warp.LOG_ERROR
    warnings.filterwarnings("ignore", ".*placeholder meshes")
    print(harness.machine(), flush=True)
    benchmark = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    benchmark(**{key: value for key, value in options.items() if value is not None})


if __name__ == "__main__":
    main()
