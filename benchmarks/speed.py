"""What `wrap` costs beside Playground's wrapper, as ratios within one run."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.wrappers.training import VmapWrapper
from brax.training.agents.ppo import train as ppo
from mujoco_playground import State
from mujoco_playground import wrapper as playground
from mujoco_playground.config import locomotion_params

import surefoot
from benchmarks import harness, learning, physics, terrain


class Case(NamedTuple):
    env: str
    cpu_envs: int
    gpu_envs: int
    unroll_length: int  # As Playground tuned it.
    unrolls: int  # In an episode, and so in a round, which includes the refills.
    rounds: int


CASES = {
    "cartpole": Case("CartpoleBalance", 1024, 8192, 30, 7, 21),
    "walker": Case("WalkerWalk", 32, 2048, 30, 7, 9),
    "go1": Case(harness.GO1, 32, 4096, 20, 5, 21),
}


def _with_records(env: Any, length: int) -> Any:
    folder = tempfile.mkdtemp()
    return surefoot.wrap(env, length, record_faults=folder, on_incident=lambda _: None)


VARIANTS: dict[str, Callable[[Any, int], Any]] = {
    "cached": playground.wrap_for_brax_training,
    "unroll": surefoot.wrap,
    "scan": surefoot.wrap,
    "records": _with_records,
    "again": playground.wrap_for_brax_training,  # What is left of chance.
    "bare": lambda env, _: VmapWrapper(env),
    "full_reset": functools.partial(playground.wrap_for_brax_training, full_reset=True),
    "recipe": harness.wrap_with_recipe,
}


class Unroller:
    """Steps one variant as PPO would: state donated, transitions and totals kept."""

    def __init__(self, variant: str, env: Any, case: Case, num_envs: int) -> None:
        length = case.unroll_length * case.unrolls
        env = VARIANTS[variant](env, length)
        self._restarts = variant == "bare"
        self._keys = jax.random.split(jax.random.PRNGKey(0), num_envs)
        shape = (case.unrolls, case.unroll_length, num_envs, env.action_size)
        actions = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
        self._actions = list(map(jnp.asarray, actions))

        def reset(keys: jax.Array) -> Any:
            state = env.reset(keys)
            if "steps" in state.info:  # Spreads the episode ends evenly.
                clocks = jnp.arange(num_envs) * length // num_envs
                state.info["steps"] = clocks.astype(state.info["steps"].dtype)
            return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.asarray(x).dtype), state)

        def step(state: Any, action: jax.Array) -> Any:
            state = env.step(state, action)
            totals = [state.info.get(x) for x in ("truncation", "episode_done", "episode_metrics")]
            return state, (state.done, state.obs, state.reward, totals)

        def unroll(state: Any, actions: jax.Array) -> Any:
            if variant not in ("unroll", "records"):
                return jax.lax.scan(step, state, actions)
            state, kept = jax.lax.scan(step, env.begin_unroll(state, len(actions)), actions)
            return env.end_unroll(state), kept

        self._reset = harness.Program(reset, self._keys)
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._reset.out_types)
        # Timed as users call it: a `Compiled` that can call the host is dispatched in Python.
        self._unroll = jax.jit(unroll, donate_argnums=0)
        self.program = harness.Program(self._unroll, like, self._actions[0])
        self._state, self._calls = None, 0

    def __call__(self) -> float:
        turn = self._calls % len(self._actions)
        # Bare physics never resets, so it is put back, untimed, to stay in like states.
        if self._state is None or (self._restarts and turn == 0):
            self._state = jax.block_until_ready(self._reset(self._keys))
        self._calls += 1
        seconds, (self._state, _) = harness.timed(self._unroll, self._state, self._actions[turn])
        return seconds


def step(
    envs: Sequence[str] = tuple(CASES),
    impl: str = "jax",
    variants: Sequence[str] = ("unroll", "scan"),
    rounds: int | None = None,
    num_envs: int | None = None,
    trial: bool = False,
) -> None:
    def row(case: Case) -> list[object]:
        usual = case.gpu_envs if jax.default_backend() == "gpu" else case.cpu_envs
        size, count = num_envs or (4 if trial else usual), rounds or (1 if trial else case.rounds)
        env = harness.load(case.env, impl, size)
        with jax.default_matmul_precision("highest"):  # Surefoot's default, for every variant.
            runners = {x: Unroller(x, env, case, size) for x in ("cached", *variants)}
            memory = {x: runner.program.peak_bytes for x, runner in runners.items()}
            calls = harness.interleaved(runners, count * case.unrolls)
        times = {x: seconds.reshape(count, -1).sum(axis=1) for x, seconds in calls.items()}
        milliseconds = 1e3 * np.median(times["cached"]) / case.unroll_length / case.unrolls
        return [
            *(f"{case.env}, {impl}", size, count, f"{milliseconds:.1f}"),
            *(harness.quartiles(times[x] / times["cached"]) for x in variants),
            harness.listed((memory[x] / memory["cached"] for x in variants), ".2f"),
        ]

    header = ["Env", "Envs", "Rounds", "Cached, ms a step", *variants, "Memory of each"]
    title = "Over Playground's cached wrapper:"
    harness.print_table(title, header, (row(CASES[name]) for name in envs))


class _Reached(Exception):
    """Leaves Brax's `train` with its epoch and that epoch's first arguments."""


class _NoEvaluation:
    """Brax resets an evaluation env before it trains. This one costs nothing to compile."""

    def reset(self, _rng: jax.Array) -> State:
        zero = np.zeros(1, np.float32)
        return State(None, zero, zero, zero, {}, {})


def _update_timer(wrapped: Any, arguments: dict[str, Any]) -> Callable[[], float]:
    """Times Brax's own `training_epoch` of one update, each call going on from the last."""

    def pmap(fn: Any, *args: Any, plain: Any = jax.pmap, **kwargs: Any) -> Any:
        def leave(*first: Any) -> None:
            raise _Reached(mapped, first)

        mapped = plain(fn, *args, **kwargs)
        return leave if getattr(fn, "__name__", "") == "training_epoch" else mapped

    own = {"num_timesteps": 1, "num_evals": 1, "num_resets_per_eval": 0, "max_devices_per_host": 1}
    own |= {"wrap_env": False, "eval_env": _NoEvaluation(), "num_eval_envs": 1}
    try:
        with mock.patch("jax.pmap", pmap):
            ppo.train(wrapped, **arguments | own)
    except _Reached as reached:
        epoch, first = reached.args
    *state, key = jax.device_put(first, harness.pmap_sharding(jax.local_devices()[:1]))
    program = harness.Program(epoch, *state, key)

    def sample() -> float:
        seconds, (state[0], state[1], _) = harness.timed(program, *state, key)
        return seconds

    return sample


def update(rounds: int = 60, trial: bool = False, go1: bool = False) -> None:
    harness.let_brax_start()
    settings = harness.config("cartpole_ppo")
    if go1:
        settings = locomotion_params.brax_ppo_config(harness.GO1).to_dict() | {"env": harness.GO1}
    settings |= harness.TRIAL_PPO if trial else {}
    env = harness.load(settings["env"], "warp" if go1 else "jax", settings["num_envs"])
    length = settings.get("train_episode_length", settings["episode_length"])
    if randomize := surefoot.envs.randomizer(settings["env"]):
        keys = jax.random.split(jax.random.PRNGKey(0), settings["num_envs"])
        randomize = functools.partial(randomize, rng=keys)
    # Staggered, or no time limit would fall within the few updates that are timed.
    ours = functools.partial(surefoot.wrap, stagger=True)
    wrappers = {"Playground's": playground.wrap_for_brax_training, "`surefoot.wrap`": ours}
    timers = {
        name: _update_timer(wrap(env, length, 1, randomize), harness.brax_arguments(settings))
        for name, wrap in wrappers.items()
    }
    times = harness.interleaved(timers, 1 if trial else rounds)
    steps = settings["batch_size"] * settings["num_minibatches"] * settings["unroll_length"]
    harness.print_table(
        f"One update of Brax's PPO on {settings['env']}:",
        ["Wrapper", "Steps a second", "Over Playground's"],
        (
            [name, f"{steps / np.median(x):,.0f}", harness.quartiles(times["Playground's"] / x)]
            for name, x in times.items()
        ),
    )


# It leaves as soon as its first update is done, and evaluates once before that.
_FIRST_UPDATE = """
import os, mujoco_playground, surefoot
from brax.training.agents.ppo import train as ppo
from benchmarks import harness
harness.let_brax_start()
settings = harness.config("cartpole_ppo") | {changes}
ppo.train(
    mujoco_playground.registry.load(settings["env"], config_overrides=dict(impl="jax")),
    wrap_env_fn={wrap},
    policy_params_fn=lambda step, *_: step and os._exit(42),
    deterministic_eval=True,
    **harness.brax_arguments(settings),
)
"""


def startup(rounds: int = 1, trial: bool = False) -> None:
    changes = (harness.TRIAL_PPO if trial else {}) | {"num_timesteps": 1}

    def seconds(wrap: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            began = time.perf_counter()
            child = subprocess.run(
                [sys.executable, "-c", _FIRST_UPDATE.format(changes=changes, wrap=wrap)],
                cwd=harness.ROOT,
                env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache},
                capture_output=True,
                text=True,
            )
            if child.returncode != 42:
                raise RuntimeError(child.stderr)
            return time.perf_counter() - began

    def row() -> list[str]:
        theirs = seconds("mujoco_playground.wrapper.wrap_for_brax_training")
        ours = seconds("surefoot.wrap")
        return [f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs:.2f}"]

    harness.print_table(
        "Seconds from launch to the end of the first update of `cartpole_ppo`, with no cache:",
        ["Playground's wrapper", "`surefoot.wrap`", "Ratio"],
        (row() for _ in range(rounds)),
    )


def _step_timer(name: str, impl: str, size: int, steps: int = 24) -> Callable[[], float]:
    """Microseconds for each env's step under noisy actions, always from one state under way."""
    randomize = surefoot.envs.randomizer(name)
    env = surefoot.envs.load(name, impl, placeholder_meshes=True)
    env = surefoot.wrap(env, 1000, 1, randomize, randomize="episode" if randomize else "once")
    shape = (steps, size, env.action_size)
    actions = np.random.default_rng(0).normal(0, 0.2, shape).astype(np.float32)

    def advance(state: Any, action: jax.Array) -> Any:
        state = env.step(state, action)
        return state, (state.obs, state.reward)

    def unroll(state: Any, actions: jax.Array) -> Any:
        state, seen = jax.lax.scan(advance, env.begin_unroll(state, steps), actions)
        return env.end_unroll(state), seen

    state = jax.jit(env.reset)(jax.random.split(jax.random.PRNGKey(0), size))
    program = harness.Program(unroll, state, actions)
    for _ in range(3):
        state, _ = program(state, actions)
    return lambda: 1e6 * harness.timed(program, state, actions)[0] / steps / size


_BACKEND_ENVS = ("CartpoleBalance", "ReacherEasy", "SwimmerSwimmer6", "BoxDrop", "FingerSpin")


def backends(envs: Sequence[str] = (*_BACKEND_ENVS, harness.GO1), trial: bool = False) -> None:
    size, rounds = (4, 1) if trial else (256, 15)

    def row(name: str) -> list[str]:
        times = harness.interleaved({x: _step_timer(name, x, size) for x in ("c", "jax")}, rounds)
        return [name, *(f"{np.median(x):.1f}" for x in times.values())]

    title = f"One env's step among {size}, on one thread:"
    harness.print_table(title, ["Env", "C, µs", "JAX, µs"], map(row, envs))


def gpu(
    parts: Sequence[str] = ("joystick", "cartpole", "go1", "update", "gradients", "stairs", "g1"),
    trial: bool = False,
) -> None:
    if not (trial or jax.default_backend() == "gpu"):
        raise SystemExit('JAX finds no GPU. Install ".[cuda]", or try it here with --trial.')
    common = {"variants": ("unroll", "scan", "records"), "rounds": 1 if trial else 9}
    jobs = {
        "joystick": functools.partial(learning.joystick, seeds=[0]),
        "cartpole": functools.partial(step, ["cartpole"], "jax", **common),
        "go1": functools.partial(step, ["go1"], "warp", **common),
        "update": functools.partial(update, 9, go1=True),
        "gradients": physics.gradients,
        "stairs": functools.partial(terrain.stairs, seeds=[0]),
        "g1": functools.partial(learning.fastsac, ["g1"], seeds=[0]),
    }
    for part in parts:
        jobs[part](trial=trial)
