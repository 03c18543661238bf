"""What policies learn: with faults, with a delay, from gradients, and on Go1."""

import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.wrappers.training import EvalWrapper
from brax.training import acting
from brax.training.acme import running_statistics
from brax.training.agents.ppo import networks
from brax.training.agents.ppo import train as ppo
from mujoco_playground import State
from mujoco_playground import wrapper as playground

import surefoot
from benchmarks import harness
from benchmarks.harness import listed

SEEDS, RATE, OUT = (0, 1, 2), 0.01, Path("runs/benchmarks")
RETURN = "eval/episode_reward"


class _Planted(playground.Wrapper):
    """Goes wrong in 1% of episodes.

    The onset is drawn at every step, so that it recurs under a wrapper that never resets `info`.
    """

    def __init__(self, env: Any, episode_length: int) -> None:
        super().__init__(env)
        self._chance = 1 - (1 - RATE) ** (1 / episode_length)

    def reset(self, rng: jax.Array) -> Any:
        state = self.env.reset(rng)
        own = {"luck": jax.random.fold_in(rng, 99), "has_begun": jnp.zeros((), bool)}
        return state.replace(info=state.info | own)

    def step(self, state: Any, action: jax.Array) -> Any:
        luck, key = jax.random.split(state.info["luck"])
        begins = jax.random.bernoulli(key, self._chance)
        has_begun = begins | (state.info["has_begun"] & (state.data.time > 0))
        data = state.data.replace(qvel=self.spoiled(state.data.qvel, begins, has_begun))
        info = state.info | {"luck": luck, "has_begun": has_begun}
        return self.env.step(state.replace(data=data, info=info), action)


class NanVelocity(_Planted):
    def spoiled(self, qvel: jax.Array, begins: jax.Array, _has_begun: jax.Array) -> jax.Array:
        return jnp.where(begins, jnp.nan, qvel)


class TriplingPole(_Planted):
    def spoiled(self, qvel: jax.Array, _begins: jax.Array, has_begun: jax.Array) -> jax.Array:
        return qvel.at[1].multiply(jnp.where(has_begun, 3, 1))


def _scorer(env: Any, settings: dict[str, Any]) -> Callable[[Any, int], float]:
    """The mean return with no noise, whatever the policy trained under. A seed fixes the starts."""
    length, count = settings["episode_length"], settings["num_eval_envs"]
    randomize = surefoot.envs.randomizer(settings["env"])
    totalling = EvalWrapper(surefoot.wrap(env, length, 1, randomize, starts="cached"))
    factory = harness.brax_arguments(settings)["network_factory"]
    nets = factory(env.observation_size, env.action_size, running_statistics.normalize)

    @jax.jit
    def score(params: Any, key: jax.Array) -> jax.Array:
        policy = networks.make_inference_fn(nets)(params, deterministic=True)
        first = totalling.reset(jax.random.split(key, count))
        last, _ = acting.generate_unroll(totalling, first, policy, key, length)
        return last.info["eval_metrics"].episode_metrics["reward"].mean()

    return lambda params, seed: float(score(params, jax.random.PRNGKey(seed)))


def _brax_params(env: Any, seed: int, **arguments: Any) -> list[Any]:
    """The parameters of `ppo.train` at each evaluation."""
    harness.let_brax_start()
    seen: list[Any] = []
    try:
        ppo.train(
            env,
            seed=seed,
            run_evals=False,
            policy_params_fn=lambda *given: seen.append(jax.device_get(given[2])),
            **arguments,
        )
    except AssertionError:  # Brax's last check fails on NaN parameters.
        if not seen or np.isfinite(jax.flatten_util.ravel_pytree(seen[-1][1])[0]).all():
            raise
    return seen


def _log(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def nans(tasks: Sequence[str] = ("cartpole", "puck"), trial: bool = False) -> None:
    puck = {"env": "PushPuck", "num_timesteps": 500_000, "discounting": 0.95}
    puck |= {"episode_length": 50, "train_episode_length": 50}
    ours = functools.partial(surefoot.wrap, stagger=True)
    conditions = [
        ("None", "Playground's", playground.wrap_for_brax_training),
        ("None", "Surefoot, not staggered", surefoot.wrap),
        ("None", "Surefoot", ours),
        ("1%", "Playground's", playground.wrap_for_brax_training),
        ("1%", "With the recipe", harness.wrap_with_recipe),
        ("1%", "Surefoot", ours),
    ]

    def rows(task: str) -> Iterator[list[str]]:
        settings = harness.config("cartpole_ppo") | (puck if task == "puck" else {})
        settings |= harness.TRIAL_PPO if trial else {}
        env, length = surefoot.envs.load(settings["env"], "jax"), settings["train_episode_length"]
        score = _scorer(env, settings)
        arguments = harness.brax_arguments(settings) | {"wrap_env": False}
        # Brax builds its evaluator even when it does not run it.
        arguments["eval_env"] = surefoot.wrap(env, settings["episode_length"], starts="cached")
        for faults, name, wrap in conditions[-1:] if trial else conditions:
            wrapped = wrap(env if faults == "None" else NanVelocity(env, length), length)
            returns = np.array(
                [
                    [score(params, seed) for params in _brax_params(wrapped, seed, **arguments)]
                    for seed in range(1 if trial else 5)
                ]
            )
            yield [faults, name, listed(returns[:, -1]), f"{returns[:, 1:].mean():.1f}"]

    for task in tasks:
        header = ["NaNs", "Wrapper", "Final returns", "Mean over training"]
        harness.print_table(f"Brax's PPO on the {task}:", header, rows(task))


_BY_FIT = {"clean": {}, "fit": {}, "unguarded": {"faults": {"runaways": False}}}
_BY_BRAX = {
    "wrap": surefoot.wrap,
    "playground": playground.wrap_for_brax_training,
    "recipe": harness.wrap_with_recipe,
}


def _runaway_rows(
    task: str, rows: Sequence[str], seeds: Sequence[int], trial: bool
) -> Iterator[list[str]]:
    """Every policy is scored on the clean env, as a blow-up cuts a perfect one's episode short."""
    settings = harness.config(f"{task}_ppo") | (harness.TRIAL_PPO if trial else {})
    env = surefoot.envs.load(name := settings.pop("env"), "jax")
    randomize = surefoot.envs.randomizer(name)
    length = settings.get("train_episode_length", 50)
    if task == "cartpole":
        clean, faulty = env, TriplingPole(env, length)
    else:
        clean, faulty = surefoot.TunePhysics(env, integrator="implicitfast"), env
    score = _scorer(clean, {"env": name, "episode_length": length} | settings)

    def by_fit(row: str, seed: int) -> dict[str, float]:
        own = _BY_FIT[row] | {"seed": seed, "randomization_fn": randomize, "eval_env": clean}
        with tempfile.TemporaryDirectory() as folder:
            trained_on = clean if row == "clean" else faulty
            return _log(surefoot.fit(trained_on, out=Path(folder, "run"), **settings | own))[-1]

    def by_brax(row: str, seed: int) -> float:
        own = {"wrap_env_fn": _BY_BRAX[row], "randomization_fn": randomize}
        arguments = harness.brax_arguments(settings) | own | {"episode_length": length}
        return score(_brax_params(faulty, seed, **arguments)[-1], seed)

    for row in rows:
        if row in _BY_BRAX:
            yield [row, listed(by_brax(row, seed) for seed in seeds), "", ""]
            continue
        last = [by_fit(row, seed) for seed in seeds]
        counts = ([x.get(f"training/{key}", 0) for x in last] for key in ("runaways", "left_out"))
        yield [row, listed(x[RETURN] for x in last), *(listed(x, ".0f") for x in counts)]


def runaways(
    tasks: Sequence[str] = ("cartpole", "gantry"),
    rows: Sequence[str] = (*_BY_FIT, *_BY_BRAX),
    seeds: Sequence[int] = SEEDS,
    trial: bool = False,
) -> None:
    for task in tasks:
        found = list(_runaway_rows(task, rows, seeds, trial))  # `fit` prints as it goes.
        header = ["Training", "Final returns", "Runaways", "Masked transitions"]
        harness.print_table(f"{task}_ppo with blow-ups:", header, found)


class _Cliff:
    """An action above 0.5 gives a NaN. The reward is `offset` at `target`, and up to 1.5 less."""

    action_size = observation_size = 1

    def __init__(self, target: float, offset: float) -> None:
        self._target, self._offset = target, offset

    def reset(self, rng: jax.Array) -> State:
        x = jax.random.uniform(rng, (1,), minval=-1)
        return State(x, x, jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state: State, action: jax.Array) -> State:
        reward = self._offset - jnp.abs(action[0] - self._target).clip(max=1.5)
        return state.replace(obs=jnp.where(action > 0.5, jnp.nan, state.data), reward=reward)


_CLIFF_SETTINGS = {"episode_length": 20, "num_envs": 64, "num_eval_envs": 512, "num_evals": 1}
_CLIFF_PPO = {"num_timesteps": 128_000, "batch_size": 16, "num_minibatches": 4, "unroll_length": 10}
_CLIFF_PPO |= {"num_updates_per_batch": 4, "learning_rate": 3e-4, "discounting": 0.97}
_CLIFF_LAYERS = {"policy_hidden_layer_sizes": (16,), "value_hidden_layer_sizes": (32, 32)}
_CLIFF_TRAINERS: dict[str, dict[str, Any]] = {
    "ppo": _CLIFF_PPO | {"network_factory": _CLIFF_LAYERS},
    "shac": {"num_timesteps": 64_000, "horizon_length": 10, "network_factory": _CLIFF_LAYERS},
    "fastsac": {"num_timesteps": 128_000, "batch_size": 128, "network_factory": _CLIFF_LAYERS},
    "rsl": {"max_iterations": 100, "network_factory": _CLIFF_LAYERS},
    "sac": {"num_timesteps": 128_000, "network_factory": {"hidden_layer_sizes": (32, 32)}},
}


def avoidance(
    trainers: Sequence[str] = ("wrap", "noisy", "ppo"),
    tasks: Sequence[str] = ("aim", "edge"),
    seeds: Sequence[int] = SEEDS,
    trial: bool = False,
) -> None:
    def percent_faulted(trainer: str, env: Any, seed: int) -> float:
        settings = _CLIFF_SETTINGS | _CLIFF_TRAINERS.get(trainer, _CLIFF_PPO) | {"seed": seed}
        settings |= {"num_timesteps": 640} if trial and "num_timesteps" in settings else {}
        if trainer in ("wrap", "noisy"):
            settings["deterministic_eval"] = trainer == "wrap"
            factory = functools.partial(networks.make_ppo_networks, **_CLIFF_LAYERS)
            *_, last = ppo.train(
                env, wrap_env_fn=surefoot.wrap, network_factory=factory, **settings
            )
            return 100 * float(last["eval/episode_fault"])
        with tempfile.TemporaryDirectory() as folder:
            # At first nearly every episode has a fault, which would stop the run.
            run = surefoot.fit(env, trainer, out=folder, faults={"max_share": 1}, **settings)
            return 100 * _log(run)[-1]["eval/episode_fault"]

    offsets = {"Negative": -1.0, "Mixed": 0.5, "Positive": 2.0}
    for task in tasks:
        envs = [_Cliff({"aim": 0.2, "edge": 1.0}[task], offset) for offset in offsets.values()]
        rows = [  # `fit` prints as it goes.
            [trainer, *(listed(percent_faulted(trainer, env, x) for x in seeds) for env in envs)]
            for trainer in trainers
        ]
        title = f"Percent of evaluated episodes with a fault, on the task {task}:"
        harness.print_table(title, ["Trainer", *offsets], rows)


def _on_a_faulty_cartpole(settings: dict[str, Any]) -> Iterator[list[str]]:
    """Every policy is scored on the clean env."""
    clean = surefoot.envs.load(settings.pop("env"), "jax")
    tripling = TriplingPole(clean, settings["train_episode_length"])
    for label, env, faults in (
        ("Nothing", clean, {}),
        ("A NaN", clean, {"inject": {"rate": RATE}}),
        ("A runaway", tripling, {}),
        ("A runaway, with `faults.runaways=false`", tripling, {"runaways": False}),
    ):
        with tempfile.TemporaryDirectory() as folder:
            out = surefoot.fit(env, out=Path(folder, "runs"), **settings | {"faults": faults})
            runs = sorted(out.glob("seed*")) or [out]
            found = [surefoot.evaluate(x, clean, faults={"inject": {"rate": 0}}) for x in runs]
            counts = (_log(x)[-1]["training/faults"] for x in runs)
            yield [label, listed(x["return_mean"] for x in found), listed(counts, ".0f")]


_FAULTY_HEADER = ["In 1% of episodes", "Returns", "Faults in training"]


def rsl(seeds: Sequence[int] = SEEDS, trial: bool = False) -> None:
    settings = harness.config("cartpole_rsl") | {"seed": list(seeds)}
    settings |= {"max_iterations": 1, "num_envs": 8, "num_evals": 2} if trial else {}
    rows = list(_on_a_faulty_cartpole(settings))  # `fit` prints as it goes.
    harness.print_table("RSL-RL on the cartpole:", _FAULTY_HEADER, rows)


def trained(
    algorithm: str, config: str, out: Path, seeds: Sequence[int], trial: bool, **keys: Any
) -> list[Path]:
    """A run for each seed, through the command. Finished runs are kept, and others resumed."""
    out = out.with_name(f"{out.name}-trial") if trial else out
    keys = {key: x for key, x in keys.items() if not (trial and key == "num_timesteps")}
    command = [sys.executable, "-m", "surefoot", algorithm, "--config", config, "--resume"]
    command += [f"--config.{key}={value}" for key, value in keys.items()] + ["--trial"] * trial
    runs = [out / f"seed{seed}" for seed in seeds[: 1 if trial else None]]
    for seed, run in zip(seeds, runs, strict=False):
        subprocess.run([*command, f"--config.seed={seed}", "--out", str(run)], check=True)
    return runs


def joystick(
    robots: Sequence[Path] = (harness.ROOT / "examples/quadruped.xml",),
    seeds: Sequence[int] = SEEDS,
    steps: int | None = None,
    out: Path = OUT,
    trial: bool = False,
) -> None:
    def row(robot: Path, run: Path) -> list[object]:
        found = surefoot.evaluate(run, episodes=2 if trial else 128, seed=1000)
        subprocess.run([sys.executable, "-m", "surefoot", "export", str(run)], check=True)
        (kept,) = run.glob("robot-*.mjz")
        deploy = [sys.executable, harness.ROOT / "examples/deploy.py", run / "policy.onnx", kept]
        held = []
        for i, command in enumerate([*np.diag([0.5, 0.3, 0.7]), np.zeros(3)]):
            flags = ["--seconds", "1" if trial else "20", "--command", *map(str, command)]
            report = json.loads(subprocess.check_output([*deploy, *flags]).splitlines()[-1])
            speeds = [report[name] for name in ("vx", "vy", "yaw_rate")]
            held.append("fell" if report["fell"] else f"{[*speeds, np.abs(speeds).max()][i]:.2f}")
        scores = (f"{found['eval/tracking_error']:.2f}", f"{found['length_mean']:.0f}")
        last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        times = (last[x] for x in ("training/compile_time", "training/walltime", "eval/walltime"))
        return [robot.stem, run.name, f"{found['step']:,}", listed(times, ".0f"), *scores, *held]

    rows = []
    for robot in robots:
        keys = {"env_overrides.xml": robot} | ({"num_timesteps": steps} if steps else {})
        keys |= {"placeholder_meshes": True}  # Only for those that are missing.
        runs = trained("ppo", "joystick_ppo", out / robot.stem, seeds, trial, **keys)
        rows += [row(robot, run) for run in runs]
    header = ["Robot", "Run", "Steps", "Seconds to compile, train and evaluate"]
    header += ["Tracking error", "Length"]
    header += ["0.5 m/s ahead", "0.3 m/s sideways", "0.7 rad/s", "Zero"]
    harness.print_table("On new starts, and then under deploy.py:", header, rows)


def delay(out: Path = OUT, trial: bool = False) -> None:
    delays = (0, 10)

    def row(trained_with: int) -> list[object]:
        # With the delay, the config's own 1.5 million steps leave most seeds half trained.
        keys = {"wrappers.action_delay": trained_with, "num_timesteps": 6_000_000, "num_evals": 24}
        runs = trained("ppo", "cartpole_ppo", out / f"delay{trained_with}", SEEDS, trial, **keys)
        found = ([surefoot.evaluate(x, wrappers={"action_delay": d}) for x in runs] for d in delays)
        return [trained_with, *(listed((x["return_mean"] for x in y), ".0f") for y in found)]

    header = ["Delay in training", *(f"Return with a delay of {x}" for x in delays)]
    harness.print_table("The final policy of each seed:", header, list(map(row, delays)))


# Playground's own settings take a million steps for each update, and learn nothing this soon.
_CHEETAH_PPO = {
    "num_timesteps": 3_072_000,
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
    "network_factory.policy_hidden_layer_sizes": "64,64",
    "network_factory.value_hidden_layer_sizes": "64,64",
    "num_evals": 11,
    "num_eval_envs": 32,
}
_SHAC_RUNS = {  # By task and algorithm: the config, and its overrides.
    "cheetah-shac": ("cheetah_shac", {}),
    "cheetah-ppo": ("CheetahRun", _CHEETAH_PPO),
    "cheetah-apg": ("CheetahRun", {"policy_updates": 600, "num_evals": 6, "num_eval_envs": 32}),
    "swingup-shac": ("swingup_shac", {}),
    "swingup-ppo": ("cartpole_ppo", {"env": "CartpoleSwingup", "num_timesteps": 2_457_600}),
}


def shac(runs: Sequence[str] = tuple(_SHAC_RUNS), out: Path = OUT, trial: bool = False) -> None:
    if unknown := set(runs) - set(_SHAC_RUNS):
        raise SystemExit(f"There is no run {unknown.pop()}. Choose from {', '.join(_SHAC_RUNS)}.")

    def row(name: str) -> list[str]:
        config, keys = _SHAC_RUNS[name]
        folders = trained(name.split("-")[1], config, out / name, SEEDS, trial, impl="jax", **keys)
        last = [_log(run)[-1] for run in folders]
        seconds = np.mean([x["training/walltime"] for x in last])
        returns = listed((x[RETURN] for x in last), ".0f")
        return [name, f"{last[0]['step'] / 1e6:.2f}M", f"{seconds:.0f}", returns]

    header = ["Run", "Steps", "Seconds", "Final returns"]
    harness.print_table("Evaluation returns:", header, list(map(row, runs)))


_FASTSAC_CONFIGS = {"g1": "g1_rough_fastsac", "go1": "go1_fastsac", "joystick": "Joystick"}
_AS_JOYSTICK_PPO = {  # For a quadruped on a CPU.
    "num_timesteps": 1_720_320,
    "num_evals": 7,
    "num_eval_envs": 64,
    "cheap_physics": True,
    "train_episode_length": 500,
    "wrappers.action_delay": "0,1",
    "wrappers.push_strength": "auto",
}


def fastsac(
    tasks: Sequence[str] = ("cartpole", *_FASTSAC_CONFIGS),
    robot: Path = harness.ROOT / "examples/quadruped.xml",
    seeds: Sequence[int] = SEEDS,
    out: Path = OUT,
    trial: bool = False,
) -> None:
    if "cartpole" in tasks:
        settings = harness.config("cartpole_fastsac") | {"seed": list(seeds)}
        settings |= {"num_timesteps": 2048, "num_evals": 1} if trial else {}
        rows = list(_on_a_faulty_cartpole(settings))
        harness.print_table("FastSAC on the cartpole:", _FAULTY_HEADER, rows)

    columns = {"step": ",", "training/walltime": ".0f", RETURN: ".1f"}
    columns |= {"eval/avg_episode_length": ".0f", "eval/tracking_error": ".2f"}
    for task in (x for x in tasks if x in _FASTSAC_CONFIGS):
        config = _FASTSAC_CONFIGS[task]
        keys: dict[str, Any] = {"placeholder_meshes": True}
        if task == "joystick":
            keys |= _AS_JOYSTICK_PPO | {"env_overrides.xml": robot}
        if jax.default_backend() == "cpu":
            shorter = {"num_timesteps": 5_898_240, "num_evals": 13} if task == "g1" else {}
            keys |= shorter | {"impl": "c"}
        runs = trained("fastsac", config, out / f"{task}_fastsac", seeds, trial, **keys)
        rows = [
            [run.name, *(format(line[name], form) for name, form in columns.items())]
            for run in runs
            for line in _log(run)
        ]
        for run in runs:
            found = surefoot.evaluate(run, episodes=2 if trial else 128, seed=1000)
            scores = (f"{found['return_mean']:.1f}", f"{found['length_mean']:.0f}")
            rows.append(
                [run.name, "New starts", "", *scores, f"{found['eval/tracking_error']:.2f}"]
            )
        header = ["Run", "Steps", "Seconds", "Return", "Length", "Tracking error"]
        harness.print_table(f"FastSAC on {task}:", header, rows)
        plot = [sys.executable, "-m", "surefoot", "plot", *map(str, runs)]
        plot += [f"--metric={name}" for name in columns if name.startswith("eval/")]
        subprocess.run([*plot, "--out", str(runs[0].with_name("curves.png"))], check=True)


def go1(
    config: str = "go1_cpu_ppo",
    seeds: Sequence[int] = SEEDS,
    impls: Sequence[str] = ("c", "jax", "warp"),
    out: Path = OUT,
    trial: bool = False,
) -> None:
    algorithm = config.rpartition("_")[2]
    runs = trained(algorithm, config, out / config, seeds, trial)
    columns = (RETURN, "eval/tracking_error", "eval/avg_episode_length", "training/faults")
    harness.print_table(
        f"The last evaluation of {config}:",
        ["Run", "Return", "Tracking error", "Length", "Faults"],
        ([run.name, *(f"{_log(run)[-1].get(x, np.nan):.4g}" for x in columns)] for run in runs),
    )
    plot = [sys.executable, "-m", "surefoot", "plot", *map(str, runs)]
    plot += ["--metric", RETURN, "--metric", "eval/tracking_error"]
    subprocess.run([*plot, "--out", str(runs[0].with_name("curves.png"))], check=True)

    def row(run: Path, impl: str) -> list[str]:
        episodes = 2 if trial else {"ppo": 64, "shac": 100}[algorithm]
        found = surefoot.evaluate(run, impl=impl, episodes=episodes, seed=1000)
        tracking = found["metrics"]["reward/tracking_lin_vel"]
        scores = (found["return_mean"], tracking, found["length_mean"])
        return [run.name, impl, *(f"{x:.1f}" for x in scores)]

    header = ["Run", "Backend", "Return", "`tracking_lin_vel`", "Length"]
    harness.print_table("On new starts:", header, [row(x, impl) for impl in impls for x in runs])
