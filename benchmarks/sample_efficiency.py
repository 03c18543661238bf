"""SHAC beside PPO and APG, by env steps and by seconds, each through its own command.

python benchmarks/sample_efficiency.py train runs/efficiency             # all, for about an hour
python benchmarks/sample_efficiency.py train runs/efficiency cheetah-ppo # or some
python benchmarks/sample_efficiency.py report runs/efficiency docs/cheetah.png
"""

import argparse
import subprocess
import sys
from pathlib import Path

import harness
import numpy as np

from surefoot.core import plotting
from surefoot.runs import log_keys, run_folder

PLOTTED = "cheetah"
# Playground's own settings take a million steps for each update, and learn nothing this soon.
_PPO = {
    "num_envs": 64,
    "unroll_length": 32,
    "batch_size": 8,
    "num_minibatches": 8,
    "num_updates_per_batch": 8,
    "learning_rate": 1e-3,
    "discounting": 0.99,
    "entropy_cost": 3e-3,
    "reward_scaling": 1,
    "clipping_epsilon": 0.2,
    "max_grad_norm": 1,
    "network_factory.policy_hidden_layer_sizes": (64, 64),
    "network_factory.value_hidden_layer_sizes": (64, 64),
    "num_evals": 11,
    "num_eval_envs": 32,
}
# By task and algorithm: the config, and its overrides.
RUNS = {
    "cheetah-shac": ("cheetah_shac", {}),
    "cheetah-ppo": ("CheetahRun", _PPO | {"num_timesteps": 3_072_000}),
    "cheetah-apg": (
        "CheetahRun",
        {"policy_updates": 600, "num_evals": 6, "num_eval_envs": 32},
    ),
    "swingup-shac": ("swingup_shac", {}),
    "swingup-ppo": ("cartpole_ppo", {"env": "CartpoleSwingup", "num_timesteps": 2_457_600}),
    "balance-shac": ("balance_shac", {}),
}


def train(folder: Path, names: list[str]) -> None:
    for name in names or RUNS:
        config, overrides = RUNS[name]
        command = [name.partition("-")[2], "--config", config, "--out", str(folder / name)]
        flags = [f"--config.{key}={x}" for key, x in ({"seed": "0,1,2"} | overrides).items()]
        subprocess.run([sys.executable, "-m", "surefoot", *command, *flags], check=True)


def _curves(run: Path) -> np.ndarray:
    """Steps, seconds of training and returns, each by seed and by evaluation."""
    logs = [run_folder.read_metrics(seed) for seed in sorted(run.glob("seed*"))]
    keys = ("step", log_keys.WALLTIME, log_keys.RETURN)
    return np.array([[[line[key] for line in log] for log in logs] for key in keys])


def report(folder: Path, picture: Path) -> None:
    figure = plotting.new_figure(10, 3.6)
    panels, rows, entries = figure.subplots(1, 2, sharey=True), [], []
    for name in (name for name in RUNS if (folder / name).is_dir()):
        task, _, algorithm = name.partition("-")
        steps, seconds, returns = _curves(folder / name)
        last, best = (", ".join(f"{x:.0f}" for x in y) for y in (returns[:, -1], returns.max(1)))
        sizes = [f"{steps[0, -1] / 1e6:.2f}M", f"{seconds[:, -1].mean():.0f}"]
        rows.append([task, algorithm.upper(), *sizes, last, best])
        if task == PLOTTED:
            colour = f"C{len(entries)}"
            for axes, x in zip(panels, (steps / 1e6, seconds), strict=True):
                axes.plot(x.T, returns.T, color=colour, alpha=0.3, lw=0.8)
                (line,) = axes.plot(x.mean(0), returns.mean(0), color=colour, lw=2)
            entries.append((line, algorithm.upper()))
    panels[0].set(xlabel="Env steps, in millions", ylabel="Evaluation return")
    panels[1].set(xlabel="Seconds of training")
    plotting.legend(panels[0], entries)
    plotting.save_figure(figure, picture)
    header = ["Task", "Algorithm", "Steps", "Seconds", "Last return of each seed", "Best"]
    harness.print_table("Evaluation returns", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="SHAC beside PPO and APG.")
    commands = parser.add_subparsers(dest="command", required=True)
    training, reporting = (commands.add_parser(name) for name in ("train", "report"))
    for command in (training, reporting):
        command.add_argument("folder", type=Path)
    training.add_argument("names", nargs="*", help=f"any of {', '.join(RUNS)}")
    reporting.add_argument("picture", type=Path)
    options = parser.parse_args()
    if options.command == "report":
        report(options.folder, options.picture)
    elif unknown := set(options.names) - set(RUNS):
        parser.error(f"there is no run {unknown.pop()!r}")
    else:
        train(options.folder, options.names)


if __name__ == "__main__":
    main()
