"""Blow-ups that take several steps: what PPO learns, what clean runs lose, and what it costs.

python benchmarks/runaways.py learning cartpole
python benchmarks/runaways.py learning gantry
python benchmarks/runaways.py clean --run GO1_RUN
python benchmarks/runaways.py cost
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import harness
import jax
import jax.numpy as jnp
import numpy as np
from brax.training import acting
from brax.training.agents.ppo import networks as ppo_networks
from brax.training.agents.ppo import train as ppo
from mujoco_playground import wrapper as playground
from overhead import UsualRecipe

import surefoot
from surefoot.config import sources
from surefoot.core.env import without
from surefoot.core.nested import unflatten
from surefoot.faults import runaways
from surefoot.train import runtime
from surefoot.train.evaluator import Evaluator
from surefoot.upstream import trainers, warp

SEEDS, COPIES, SHARE = range(3), range(5), 0.01
CLEAN = {  # The backend, the envs and their episodes' length.
    "CartpoleBalance": ("jax", 256, 500),
    "Linkage": ("jax", 128, 250),
    "Go1JoystickFlatTerrain": ("c", 128, 1000),
    "Go1Getup": ("c", 128, 300),
    "LeapCubeReorient": ("c", 128, 1000),
}


class TriplingPole(playground.Wrapper):
    """In 1% of episodes, the pole's speed triples at every step from a random one on.

    The onset is drawn at every step, so that it recurs under a wrapper that never resets `info`.
    """

    def __init__(self, env: Any, episode_length: int) -> None:
        super().__init__(env)
        self._chance = 1 - (1 - SHARE) ** (1 / episode_length)

    def reset(self, rng: jax.Array) -> Any:
        state = self.env.reset(rng)
        own = {"luck": jax.random.fold_in(rng, 99), "triples": jnp.zeros((), bool)}
        return state.replace(info=state.info | own)

    def step(self, state: Any, action: jax.Array) -> Any:
        luck, key = jax.random.split(state.info["luck"])
        triples = state.info["triples"] & (state.data.time > 0)
        triples |= jax.random.bernoulli(key, self._chance)
        qvel = state.data.qvel.at[1].multiply(jnp.where(triples, 3, 1))
        info = state.info | {"luck": luck, "triples": triples}
        return self.env.step(state.replace(data=state.data.replace(qvel=qvel), info=info), action)


class Task:
    """A shipped config, its env with and without blow-ups, and the env that scores a policy."""

    def __init__(self, name: str) -> None:
        self.config = unflatten(sources.read_source(f"{name}_ppo"))
        env = surefoot.envs.load(env_name := self.config.pop("env"), "jax")
        self.randomizer = surefoot.envs.randomizer(env_name)
        self.length = self.config.get("episode_length", 50)
        self.train_length = self.config.get("train_episode_length", self.length)
        if name == "cartpole":
            self.clean, self.faulty = env, TriplingPole(env, self.train_length)
        else:
            self.clean, self.faulty = surefoot.TunePhysics(env, integrator="implicitfast"), env
        self.scoring = surefoot.wrap(self.clean, self.length, 1, self.randomizer, starts="cached")

    def brax_arguments(self) -> dict[str, Any]:
        factory = functools.partial(
            ppo_networks.make_ppo_networks, **self.config["network_factory"]
        )
        own = {"network_factory": factory, "episode_length": self.train_length}
        return (
            without(self.config, {"train_episode_length", "faults"})
            | own
            | {"normalize_observations": True}
        )

    def by_command(self, env: Any, seed: int, **settings: Any) -> tuple[float, dict[str, float]]:
        """Scored on the clean env too, as a blow-up cuts a perfect policy's episode short."""
        with tempfile.TemporaryDirectory() as folder:
            settings |= {"seed": seed, "randomization_fn": self.randomizer, "eval_env": self.clean}
            run = surefoot.fit(env, out=Path(folder) / "run", **self.config | settings)
            last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        return last["eval/episode_reward"], last

    def by_brax(self, wrap_env_fn: Any, seed: int) -> float:
        """The policy is scored on the clean env."""
        latest: list[Any] = []
        try:
            ppo.train(
                self.faulty,
                wrap_env_fn=wrap_env_fn,
                randomization_fn=self.randomizer,
                seed=seed,
                run_evals=False,
                policy_params_fn=lambda _, *policy: latest.append(jax.device_get(policy)),
                **self.brax_arguments(),
            )
        except AssertionError:  # Brax's last check, that the parameters are replicated.
            print(f"seed {seed}: the parameters are NaN")
        make_policy, params = latest[-1]

        def actor(params: Any, obs: jax.Array, key: jax.Array) -> jax.Array:
            return make_policy(params, deterministic=True)(obs, key)[0]

        evaluator = Evaluator(self.scoring, actor, self.config["num_eval_envs"], self.length)
        return evaluator.summary(params, jax.random.PRNGKey(seed))["eval/episode_reward"]


def _recipe(env: Any, **options: Any) -> Any:
    return playground.wrap_for_brax_training(UsualRecipe(env), **options)


def learning(name: str) -> None:
    task, rows = Task(name), []

    def add(label: str, returns: list[float], note: str = "") -> None:
        rows.append(
            [label, ", ".join(f"{x:.1f}" for x in returns), f"{np.mean(returns):.1f}", note]
        )
        print(*rows[-1], sep=" | ", flush=True)
        jax.clear_caches()  # Each program holds memory maps, of which a process has only so many.

    for label, env, settings in (
        ("`surefoot.fit`, no blow-ups", task.clean, {}),
        ("`surefoot.fit`", task.faulty, {}),
        ("`surefoot.fit`, `faults.runaways=false`", task.faulty, {"faults": {"runaways": False}}),
    ):
        returns, logs = zip(*(task.by_command(env, x, **settings) for x in SEEDS), strict=True)
        counts = (
            sum(x.get(f"training/{key}", 0) for x in logs) for key in ("runaways", "left_out")
        )
        add(label, list(returns), "{}, {}".format(*counts))
    for label, wrap_env_fn in (
        ("`ppo.train`, `surefoot.wrap`", surefoot.wrap),
        ("`ppo.train`, Playground's wrapper", playground.wrap_for_brax_training),
        ("`ppo.train`, Playground's with the NaN recipe", _recipe),
    ):
        add(label, [task.by_brax(wrap_env_fn, seed) for seed in SEEDS])
    header = ["Training", "Final returns", "Mean", "Runaways and rows left out, in all"]
    harness.print_table(f"{name}_ppo with blow-ups", header, rows)


def clean(steps: int, run: Path | None) -> None:
    def counts(name: str, act: Any = None) -> list[int]:
        impl, num_envs, length = CLEAN[name]
        bare = surefoot.envs.load(name, impl, placeholder_meshes=impl == "c")
        env = surefoot.wrap(bare, length, 1, surefoot.envs.randomizer(name), stagger=True)

        def policy(obs: Any, key: jax.Array) -> Any:
            shape = (num_envs, env.action_size)
            return act(obs, key) if act else jax.random.uniform(key, shape, minval=-1), {}

        fields = ("truncation", "fault")
        unroll = jax.jit(lambda s, k: acting.generate_unroll(env, s, policy, k, 20, fields))
        state, flagged = jax.jit(env.reset)(jax.random.split(jax.random.PRNGKey(0), num_envs)), 0
        for key in jax.random.split(jax.random.PRNGKey(1), steps // 20):
            state, transitions = unroll(state, key)
            flagged += np.count_nonzero(transitions.extras["state_extras"]["fault"])
        return [num_envs * steps, flagged, runaways.pop_counts(state)[1]["left_out"]]

    rows = [[name, "Random", *counts(name)] for name in CLEAN]
    if run:
        trained = surefoot.load_policy(run)
        rows.append([trained.config.env, "Trained", *counts(trained.config.env, trained.sample)])
    header = ["Env", "Actions", "Rows", "Steps flagged", "Rows left out"]
    harness.print_table("Healthy envs, in unrolls of 20", header, rows)


def cost(rounds: int) -> None:
    """One update of Brax's own epoch, on the cheapest env, where the filter weighs most."""
    task = Task("cartpole")
    arguments = without(task.brax_arguments(), {"num_timesteps", "num_evals", "num_eval_envs"})

    def sampler(env: Any) -> Any:
        run, (learner, envs, key) = trainers.take_epoch(
            ppo.train, env, {}, num_timesteps=1, **arguments
        )
        state = [learner, envs]

        def sample() -> float:
            seconds, (state[0], state[1], _) = harness.seconds_of(run, *state, key)
            return seconds

        return sample

    rows = []
    for label, env in (("Clean", task.clean), ("With blow-ups", task.faulty)):
        off, on = (surefoot.wrap(env, task.train_length, runaways=x) for x in (False, True))
        variants = {"off": off, "rule": surefoot.AutoReset(on.env, runaways=False), "on": on}
        # Two copies of one program can differ by 2%, so each variant is the sum of several.
        samplers = {f"{name} {i}": sampler(variants[name]) for i in COPIES for name in variants}
        samples = harness.interleaved(samplers, rounds)
        times = {name: sum(samples[f"{name} {i}"] for i in COPIES) for name in variants}
        added = (harness.spread(100 * (times["on"] / times[x] - 1)) for x in ("rule", "off"))
        rows.append([label, f"{1e3 * np.median(samples['off 0']):.0f}", *added])
        del samplers
        jax.clear_caches()
    header = ["Env", "Update, ms", "The filter", "With the rule in the step"]
    harness.print_table("Percent added to an update", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Blow-ups that take several steps.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("learning").add_argument("task", choices=("cartpole", "gantry"))
    healthy = commands.add_parser("clean")
    healthy.add_argument("--steps", type=int, default=1000)
    healthy.add_argument("--run", type=Path, help="also the policy of this run, on one of the envs")
    commands.add_parser("cost").add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    runtime.use_compilation_cache()
    warp.hide_kernel_log()
    harness.print_machine()
    if options.command == "learning":
        learning(options.task)
    elif options.command == "clean":
        clean(options.steps, options.run)
    else:
        cost(options.rounds)


if __name__ == "__main__":
    main()
