"""The cost of a step under `surefoot.wrap`, beside bare physics and Playground's wrappers."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import harness
import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.wrappers.training import VmapWrapper
from jax.flatten_util import ravel_pytree
from mujoco.mjx.warp.types import GraphMode
from mujoco_playground import wrapper as playground

import surefoot
from surefoot.physics.worlds import per_world
from surefoot.train.fault_counter import FaultCounter
from surefoot.upstream import envs, warp


class Case(NamedTuple):
    env: str
    cpu_envs: int
    gpu_envs: int
    unroll_length: int  # As Playground tuned it.
    unrolls: int  # In an episode, and so in a sample, which includes the refills.

    @property
    def episode_length(self) -> int:
        return self.unroll_length * self.unrolls


CASES = {
    "cartpole": Case("CartpoleBalance", 1024, 8192, 30, 7),
    "cheetah": Case("CheetahRun", 32, 2048, 30, 33),
    "go1": Case("Go1JoystickFlatTerrain", 32, 4096, 20, 5),
}


class UsualRecipe(playground.Wrapper):
    """What users write today: end the episode on a NaN anywhere in the physics, and hide it."""

    def step(self, state: Any, action: jax.Array) -> Any:
        state = self.env.step(state, action)
        bad = jnp.isnan(ravel_pytree(per_world(state.data))[0]).any()
        obs, reward = jax.tree.map(jnp.nan_to_num, (state.obs, state.reward))
        return state.replace(obs=obs, reward=reward, done=jnp.maximum(state.done, bad))


def _as_in_the_commands(env: Any, length: int) -> Any:
    listener = FaultCounter(1, 1.0).on_incident
    folder = tempfile.mkdtemp()
    return surefoot.wrap(env, length, refill="unroll", record_faults=folder, on_incident=listener)


BARE, CACHED, FULL_RESET, RECIPE = "Bare physics", "Cached", "`full_reset`", "Recipe"
STEP, UNROLL, RECORDS = '`"step"`', '`"unroll"`', "With records"
FAULTY, OWN_LOOP, AGAIN = "A fault every step", "Your own loop", "Cached again"
VARIANTS: dict[str, Callable[[Any, int], Any]] = {
    BARE: lambda env, _: VmapWrapper(env),
    CACHED: playground.wrap_for_brax_training,
    AGAIN: playground.wrap_for_brax_training,  # What is left of chance.
    FULL_RESET: functools.partial(playground.wrap_for_brax_training, full_reset=True),
    RECIPE: lambda env, length: playground.wrap_for_brax_training(UsualRecipe(env), length),
    STEP: functools.partial(surefoot.wrap, refill="step"),
    UNROLL: functools.partial(surefoot.wrap, refill="unroll"),
    RECORDS: _as_in_the_commands,
    FAULTY: _as_in_the_commands,
    OWN_LOOP: surefoot.wrap,
}
MAIN = (BARE, CACHED, STEP, UNROLL)


class Runner:
    """Steps one variant as PPO would: state donated, transitions and totals kept."""

    def __init__(self, variant: str, env: Any, case: Case, num_envs: int, **compiling: Any) -> None:
        env = VARIANTS[variant](env, case.episode_length)
        self._case, self._restarts = case, variant == BARE
        self._keys = jax.random.split(jax.random.PRNGKey(0), num_envs)
        shape = (case.unrolls, case.unroll_length, num_envs, env.action_size)
        actions = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
        if variant == FAULTY:
            actions[:, :, 0] = np.nan
        self._actions = list(map(jnp.asarray, actions))

        def reset(keys: jax.Array) -> Any:
            state = env.reset(keys)
            if "steps" in state.info:  # Spreads the episode ends evenly.
                clocks = jnp.arange(num_envs) * case.episode_length // num_envs
                state.info["steps"] = clocks.astype(state.info["steps"].dtype)
            return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.asarray(x).dtype), state)

        def step(state: Any, action: jax.Array) -> Any:
            state = env.step(state, action)
            totals = [
                state.info.get(key) for key in ("truncation", "episode_done", "episode_metrics")
            ]
            return state, (state.done, state.obs, state.reward, totals)

        def unroll(state: Any, actions: jax.Array) -> Any:
            if variant == OWN_LOOP or not isinstance(env, surefoot.AutoReset):
                return jax.lax.scan(step, state, actions)
            state, kept = jax.lax.scan(step, env.begin_unroll(state, len(actions)), actions)
            return env.end_unroll(state), kept

        # Every variant gets the float32 matmuls that are Surefoot's default.
        with jax.default_matmul_precision("highest"):
            self._reset = harness.Program(reset, self._keys, is_timed="is_timed" in compiling)
            like = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._reset.out_types
            )
            jitted = jax.jit(unroll, donate_argnums=0)
            self.unroll = harness.Program(jitted, like, self._actions[0], **compiling)
        # As users call it. A `Compiled` that can call the host is dispatched in Python.
        self._run = self.unroll.run if compiling else jitted
        self._state, self._calls, self.episodes = None, 0, 0

    @property
    def own_bytes(self) -> int:
        """The peak without the transitions, which are the learner's."""
        kept = jax.tree.leaves(self.unroll.out_types[1])
        return self.unroll.peak_bytes - sum(x.size * x.dtype.itemsize for x in kept)

    @property
    def episode_length(self) -> float:
        return self._calls * self._case.unroll_length * len(self._keys) / max(self.episodes, 1)

    @property
    def reused_share(self) -> float:
        return self._state.info["reused_starts"].sum() / max(self.episodes, 1)

    def time_unroll(self) -> float:
        turn = self._calls % self._case.unrolls
        # Bare physics never resets, so it is put back, untimed, to stay in like states.
        if self._state is None or (self._restarts and turn == 0):
            self._state = jax.block_until_ready(self._reset.run(self._keys))
        self._calls += 1
        with jax.default_matmul_precision("highest"):
            seconds, result = harness.seconds_of(self._run, self._state, self._actions[turn])
        self._state, (done, *_) = result
        self.episodes += int(np.sum(done))
        return seconds


def num_envs_of(case: Case) -> int:
    return case.gpu_envs if jax.default_backend() == "gpu" else case.cpu_envs


def load(case: Case, impl: str, num_envs: int) -> Any:
    env = surefoot.envs.load(case.env, impl, placeholder_meshes=True, num_envs=num_envs)
    if impl == "warp":  # Printing is not what is being timed.
        envs.set_model(env, warp.with_warnings(env.mjx_model, 0))
    return env


def episode_times(
    runners: dict[str, Runner], case: Case, rounds: int, **turn: Any
) -> dict[str, np.ndarray]:
    """They take turns unroll by unroll, so that a noisy moment hits them all."""
    for runner in runners.values():
        runner.unroll.wait()
    samplers = {name: runner.time_unroll for name, runner in runners.items()}
    calls = harness.interleaved(samplers, rounds * case.unrolls, **turn)
    return {name: x.reshape(rounds, case.unrolls).sum(axis=1) for name, x in calls.items()}


def run(
    name: str,
    impl: str,
    rounds: int,
    variants: Sequence[str] = tuple(VARIANTS),
    num_envs: int | None = None,
    **turn: Any,
) -> list[harness.Table]:
    case = CASES[name]
    num_envs = num_envs or num_envs_of(case)
    env = load(case, impl, num_envs)
    runners = {variant: Runner(variant, env, case, num_envs) for variant in variants}
    times = episode_times(runners, case, rounds, **turn)
    label, cached = f"{case.env}, {impl}", runners[CACHED]

    def over_cached(variant: str) -> str:
        return harness.spread(times[variant] / times[CACHED]) if variant in times else ""

    def memory(variant: str) -> str:
        if (runner := runners.get(variant)) is None:
            return ""
        whole = runner.unroll.peak_bytes / cached.unroll.peak_bytes
        return f"{runner.own_bytes / cached.own_bytes:.2f}, {whole:.2f}"

    ours, others = (STEP, UNROLL, RECORDS, FAULTY, OWN_LOOP), (AGAIN, BARE, FULL_RESET, RECIPE)
    milliseconds = 1e3 * np.median(times[CACHED]) / case.episode_length
    sizes = [f"{num_envs:,}", f"{runners[UNROLL].episode_length:.0f}", rounds]
    return [
        harness.Table(
            "Surefoot's time, over that of Playground's cached wrapper:",
            ["Env", *ours],
            [[label, *map(over_cached, ours)]],
        ),
        harness.Table(
            "The same runs' sizes, and the others' time over the cached wrapper's:",
            ["Env", "Envs", "Episode", "Rounds", "Reused starts", "Cached, ms a step", *others],
            [
                [
                    *(label, *sizes, f"{runners[UNROLL].reused_share:.1%}", f"{milliseconds:.1f}"),
                    *map(over_cached, others),
                ]
            ],
        ),
        harness.Table(
            "Memory over the cached wrapper's, first without the transitions and then with them:",
            ["Env", "Cached, MB", STEP, UNROLL, RECORDS, OWN_LOOP],
            [
                [
                    label,
                    f"{cached.own_bytes / 1e6:.1f}, {cached.unroll.peak_bytes / 1e6:.1f}",
                    *map(memory, (STEP, UNROLL, RECORDS, OWN_LOOP)),
                ]
            ],
        ),
    ]


def graph_modes(rounds: int, num_envs: int | None = None, **turn: Any) -> list[harness.Table]:
    """How Warp turns its step into a CUDA graph. The first mode is MJX's default."""
    case = CASES["go1"]
    num_envs = num_envs or num_envs_of(case)
    runners, modes = {}, (GraphMode.WARP, GraphMode.WARP_STAGED, GraphMode.WARP_STAGED_EX)
    if jax.default_backend() == "cpu":  # It has no graphs, and refuses those modes.
        modes = (GraphMode.JAX, GraphMode.NONE)
    for mode in modes:
        env = load(case, "warp", num_envs)
        envs.set_model(env, env.mjx_model.tree_replace({"opt._impl.graph_mode": mode}))
        runners[mode.name] = Runner(UNROLL, env, case, num_envs)
    times = episode_times(runners, case, rounds, **turn)
    rows = [[f"`{name}`", harness.spread(x / times[modes[0].name])] for name, x in times.items()]
    return [harness.Table(f"Warp's graph modes on {case.env}:", ["", "Time"], rows)]
