"""Trains the cartpole with an action delay and without, and scores both with it and without.

python benchmarks/delay.py FOLDER [--steps 10]
"""

import argparse
from pathlib import Path

import harness

import surefoot
from surefoot.runs import run_folder
from surefoot.upstream import xla

SEEDS = (0, 1, 2)
# For both. With the delay, the config's own 1.5 million steps leave most seeds half trained.
BUDGET = {"num_timesteps": 6_000_000, "num_evals": 24}


def row(folder: Path, trained_with: int, delays: tuple[int, ...]) -> list[object]:
    out, wrappers = folder / f"delay{trained_with}", {"action_delay": trained_with}
    surefoot.fit("cartpole_ppo", out=out, seed=SEEDS, wrappers=wrappers, resume=True, **BUDGET)

    def score(seed: int, delay: int) -> str:
        report = surefoot.evaluate(run_folder.of_seed(out, seed), wrappers={"action_delay": delay})
        return f"{report['return_mean']:.0f}"

    return [trained_with, *(", ".join(score(seed, delay) for seed in SEEDS) for delay in delays)]


def main() -> None:
    parser = argparse.ArgumentParser(description="The cartpole, trained with a delay and without.")
    parser.add_argument("folder", type=Path, help="for the runs, which are resumed")
    parser.add_argument("--steps", type=int, default=10, help="of the delay, each 10 ms")
    options = parser.parse_args()
    xla.prefer_older_cpu_emitters()
    delays = (0, options.steps)
    rows = [row(options.folder, delay, delays) for delay in delays]
    harness.print_machine()
    header = ["Delay in training", *(f"Return with a delay of {delay}" for delay in delays)]
    harness.print_table("The final policy of each seed", header, rows)


if __name__ == "__main__":
    main()
