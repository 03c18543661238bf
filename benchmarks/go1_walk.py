"""Go1 under Playground's wrapper, beside runs of `go1_cpu_ppo`, and their scores on each backend.

python benchmarks/go1_walk.py playground LOG.jsonl [--seed N]
python benchmarks/go1_walk.py plot PICTURE.png --runs RUN ... --playground LOG.jsonl ...
python benchmarks/go1_walk.py score RUN ... [--impls c jax warp] [--episodes N]
"""

import argparse
import json
from pathlib import Path

import harness
import jax
import mujoco_playground
from brax.training.agents.ppo import train as ppo
from mujoco import mjx

import surefoot
from surefoot import algorithms
from surefoot.algorithms import networks
from surefoot.algorithms.ppo import _ARGUMENTS
from surefoot.config import resolution, sources
from surefoot.core.trees import PyTree
from surefoot.envs.objects import NO_OBJECTS
from surefoot.runs import curves, log_keys
from surefoot.train import environments
from surefoot.train.evaluator import Evaluator
from surefoot.upstream import patches
from surefoot.wrappers.velocity_tracking import ShapeReward

PANELS = {log_keys.RETURN: "Return", log_keys.TRACKING_ERROR: "Tracking error"}
_SEED = 1000  # Of starts that no training run was scored on.


class AsUnwrapped(ShapeReward):
    """Playground's randomizing wrapper steps `env.unwrapped`, and would skip the shaping."""

    @property
    def unwrapped(self) -> "AsUnwrapped":
        return self

    @property
    def _mjx_model(self) -> mjx.Model:
        return self.env._mjx_model

    @_mjx_model.setter
    def _mjx_model(self, model: mjx.Model) -> None:
        self.env._mjx_model = model


def under_playground(log: Path, seed: int) -> None:
    """The config's physics, reward, networks and settings, and the evaluator of its runs."""
    algorithm = algorithms.named("ppo")
    config = algorithm.resolve(sources.read_source("go1_cpu_ppo"))
    env = environments.single(environments.recipe(config, config.num_envs), None)
    resolution.settle_from_env(config, env)
    shapes = environments.shapes_of(environments.observation_types(env))
    nets = algorithm.make_networks(config, shapes, env.action_size)

    def actor(params: PyTree, obs: PyTree, _key: jax.Array) -> jax.Array:
        return networks.act(nets, params, networks.policy_input(config, obs), None)

    scored = environments.for_evaluation(env, config, NO_OBJECTS)
    evaluator = Evaluator(scored, actor, config.num_eval_envs, config.episode_length)

    def score(step: int, _make_policy: object, params: PyTree) -> None:
        own = networks.policy_params(config, {"normalizer": params[0], "policy": params[1]})
        line = evaluator.summary(jax.device_get(own), jax.random.PRNGKey(int(step)))
        with log.open("a") as file:
            print(json.dumps({"step": int(step)} | line), file=file)

    shared = ("num_timesteps", "num_evals", "normalize_observations")
    patches.restore_device_put_replicated()  # Brax cannot start on this JAX without it.
    log.write_text("")
    ppo.train(
        AsUnwrapped(env, **environments.shaping_options(config)),
        wrap_env_fn=mujoco_playground.wrapper.wrap_for_brax_training,
        randomization_fn=resolution.randomizer_of(config, NO_OBJECTS),
        network_factory=lambda *_, **__: nets,
        episode_length=config.train_episode_length,
        run_evals=False,
        policy_params_fn=score,
        seed=seed,
        **{name: config[name] for name in (*_ARGUMENTS, *shared)},
    )


def plot(picture: Path, runs: list[Path], playground: list[Path]) -> None:
    paths = {
        "surefoot.wrap": [x / "metrics.jsonl" for x in runs],
        "Playground's wrapper": playground,
    }
    groups = {
        name: [list(map(json.loads, path.read_text().splitlines())) for path in logs]
        for name, logs in paths.items()
        if logs
    }
    curves.draw_groups(groups, PANELS, picture)


def row(run: Path, impl: str, episodes: int) -> list[object]:
    found = surefoot.evaluate(run, impl=impl, episodes=episodes, seed=_SEED)
    scores = f"{found['return_mean']:.1f}", f"{found['eval/tracking_error']:.2f}"
    return [run.name, impl, *scores, f"{found['length_mean']:.0f}", found["faults"]]


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares ways to make Go1 walk.")
    jobs = parser.add_subparsers(dest="job", required=True)
    sub = jobs.add_parser("playground")
    sub.add_argument("log", type=Path)
    sub.add_argument("--seed", type=int, default=0)
    sub = jobs.add_parser("plot")
    sub.add_argument("picture", type=Path)
    sub.add_argument("--runs", nargs="+", type=Path, required=True)
    sub.add_argument("--playground", nargs="*", type=Path, default=[])
    sub = jobs.add_parser("score")
    sub.add_argument("runs", nargs="+", type=Path)
    sub.add_argument("--impls", nargs="+", default=["c", "jax", "warp"])
    sub.add_argument("--episodes", type=int, default=128)
    options = parser.parse_args()
    if options.job == "playground":
        under_playground(options.log, options.seed)
    elif options.job == "plot":
        plot(options.picture, options.runs, options.playground)
    else:
        harness.print_table(
            f"{options.episodes} new episodes",
            ["Run", "Backend", "Return", "Tracking error", "Length", "Faults"],
            (row(run, impl, options.episodes) for impl in options.impls for run in options.runs),
        )


if __name__ == "__main__":
    main()
