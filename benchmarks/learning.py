"""Brax's PPO under each wrapper, on five seeds, with and without injected faults.

python benchmarks/learning.py train cartpole benchmarks/learning_curves
python benchmarks/learning.py report benchmarks/learning_curves docs/learning.png

Every policy is evaluated in the same way: deterministically, on the clean env, under `wrap`, and on
the 64 starts that belong to its seed.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import curves
import harness
import jax
import jax.numpy as jnp
import numpy as np
from brax.training.agents.ppo import networks as ppo_networks
from mujoco_playground import wrapper as playground
from overhead import UsualRecipe

import surefoot
from surefoot.config import sources
from surefoot.core import plotting
from surefoot.core.env import without
from surefoot.train import runtime
from surefoot.upstream import warp, xla

SEEDS, FAULT_RATE = 5, 0.01
_CARTPOLE = sources.read_source("cartpole_ppo")
SETTINGS = {k: v for k, v in _CARTPOLE.items() if "." not in k and "episode_length" not in k}
TASKS = {
    "cartpole": ({}, _CARTPOLE["train_episode_length"], _CARTPOLE["episode_length"]),
    "puck": ({"env": "PushPuck", "num_timesteps": 500_000, "discounting": 0.95}, 50, 50),
}


class Sporadic(playground.Wrapper):
    """A NaN velocity in 1% of episodes. `InjectFaults` plans its faults at reset, so under cached
    starts it would plant them only once; this draws at every step, whatever the wrapper.
    """

    def __init__(self, env: Any, episode_length: int) -> None:
        super().__init__(env)
        self._chance = 1 - (1 - FAULT_RATE) ** (1 / episode_length)

    def reset(self, rng: jax.Array) -> Any:
        state = self.env.reset(rng)
        return state.replace(info=state.info | {"luck": jax.random.fold_in(rng, 99)})

    def step(self, state: Any, action: jax.Array) -> Any:
        luck, key = jax.random.split(state.info["luck"])
        qvel = jnp.where(jax.random.bernoulli(key, self._chance), jnp.nan, state.data.qvel)
        state = state.replace(data=state.data.replace(qvel=qvel), info=state.info | {"luck": luck})
        return self.env.step(state, action)


def _recipe(env: Any, length: int) -> Any:
    return playground.wrap_for_brax_training(UsualRecipe(env), length)


_surefoot = functools.partial(surefoot.wrap, stagger=True)
# The wrapper, and whether it is also run with faults.
WRAPPERS: dict[str, tuple[Any, bool]] = {
    "Playground": (playground.wrap_for_brax_training, True),
    "Playground with the NaN recipe": (_recipe, True),
    "Surefoot": (_surefoot, True),
    "Surefoot, fresh starts only": (surefoot.wrap, False),
    "Surefoot, staggering only": (functools.partial(_surefoot, starts="cached"), False),
}


def train(task: str, folder: Path, only: list[int] | None, impl: str) -> None:
    changes, train_length, eval_length = TASKS[task]
    settings = SETTINGS | changes
    env = surefoot.envs.load(settings["env"], impl, num_envs=settings["num_envs"])
    factory = functools.partial(
        ppo_networks.make_ppo_networks,
        policy_hidden_layer_sizes=(32, 32),
        value_hidden_layer_sizes=(64, 64),
    )
    conditions = [(name, False) for name in WRAPPERS]
    conditions += [(name, True) for name, (_, with_faults) in WRAPPERS.items() if with_faults]
    judge = curves.Judge(env, factory, 64, eval_length)
    arguments = without(settings, {"env"}) | {"normalize_observations": True}

    folder.mkdir(parents=True, exist_ok=True)
    for number in only or range(len(conditions)):
        name, faulty = conditions[number]
        wrapped = WRAPPERS[name][0](Sporadic(env, train_length) if faulty else env, train_length)
        by_seed = [judge.curve(wrapped, seed, **arguments) for seed in range(SEEDS)]
        jax.clear_caches()  # Each program holds memory maps, of which a process has only so many.
        returns = [[point.score for point in curve] for curve in by_seed]
        result = {"task": task, "wrapper": name, "faulty": faulty, "returns": returns}
        result["steps_per_eval"] = by_seed[0][1].step
        (folder / f"{task}-{number}.json").write_text(json.dumps(result))
        print(task, name, faulty, np.round([curve[-1] for curve in returns], 1), flush=True)


def report(folder: Path, picture: Path) -> None:
    results = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    figure = plotting.new_figure(10, 6.5)
    panels = figure.subplots(len(TASKS), 2, sharey="row")
    rows, entries = [], {}
    for result in results:
        returns = np.array(result["returns"])
        axes = panels[list(TASKS).index(result["task"]), int(result["faulty"])]
        steps = result["steps_per_eval"] * np.arange(returns.shape[1])
        color = f"C{list(WRAPPERS).index(result['wrapper'])}"
        entries[result["wrapper"]] = axes.plot(steps, returns.mean(0), color=color)[0]
        axes.fill_between(steps, returns.min(0), returns.max(0), color=color, alpha=0.15, lw=0)
        condition = "1% of episodes" if result["faulty"] else "none"
        axes.set(
            title=f"{result['task']}; faults: {condition}", xlabel="Env steps", ylabel="Return"
        )
        finals = ", ".join(f"{value:.{int(abs(value) < 100)}f}" for value in returns[:, -1])
        rows.append(
            [
                result["task"],
                condition,
                result["wrapper"],
                finals,
                f"{returns[:, -1].mean():.1f}",
                f"{returns[:, 1:].mean():.1f}",
            ]
        )
    plotting.legend(panels[1, 0], [(line, name) for name, line in entries.items()])
    plotting.save_figure(figure, picture)
    header = [
        "Task",
        "Faults",
        "Wrapper",
        "Final return of each seed",
        "Mean",
        "Mean over training",
    ]
    harness.print_table("PPO's evaluation returns", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="PPO under each wrapper.")
    commands = parser.add_subparsers(dest="command", required=True)
    sub = commands.add_parser("train")
    sub.add_argument("task", choices=TASKS)
    sub.add_argument("folder", type=Path)
    sub.add_argument("--only", type=int, nargs="+", help="which of the 8 conditions, from 0")
    sub.add_argument("--impl", default="jax")
    sub = commands.add_parser("report")
    sub.add_argument("folder", type=Path)
    sub.add_argument("picture", type=Path)
    options = parser.parse_args()
    if options.command == "report":
        report(options.folder, options.picture)
        return
    xla.prefer_older_cpu_emitters()
    runtime.use_compilation_cache()
    warp.hide_kernel_log()
    harness.print_machine()
    train(options.task, options.folder, options.only, options.impl)


if __name__ == "__main__":
    main()
