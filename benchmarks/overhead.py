"""The cost of `surefoot.wrap`, beside bare physics and Playground's wrappers."""

import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import harness
import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.wrappers.training import VmapWrapper
from jax.flatten_util import ravel_pytree
from mujoco_playground import wrapper as playground

import surefoot
from surefoot.physics.worlds import per_world
from surefoot.upstream import envs, warp


class Case(NamedTuple):
    env: str
    cpu_envs: int
    gpu_envs: int
    episode_length: int
    steps_per_call: int
    calls: int  # For each sample, which spans an episode and so includes the refills.
    falls: bool = False


CASES = {
    "cartpole": Case("CartpoleBalance", 1024, 8192, 200, 50, 4),
    "cheetah": Case("CheetahRun", 32, 2048, 1000, 100, 10),
    "humanoid": Case("HumanoidStand", 32, 2048, 1000, 20, 4, falls=True),
    "go1": Case("Go1JoystickFlatTerrain", 32, 4096, 100, 50, 2),
}


class EndsOnFall(playground.Wrapper):
    def step(self, state: Any, action: jax.Array) -> Any:
        state = self.env.step(state, action)
        return state.replace(done=(state.data.qpos[2] < 0.8).astype(state.done.dtype))


class UsualRecipe(playground.Wrapper):
    """What users write today: end the episode on a NaN anywhere in the physics, and hide it."""

    def step(self, state: Any, action: jax.Array) -> Any:
        state = self.env.step(state, action)
        bad = jnp.isnan(ravel_pytree(per_world(state.data))[0]).any()
        obs, reward = jax.tree.map(jnp.nan_to_num, (state.obs, state.reward))
        return state.replace(obs=obs, reward=reward, done=jnp.maximum(state.done, bad))


BARE, CACHED = "Bare physics", "Playground cached"
VARIANTS: dict[str, Callable[[Any, int], Any]] = {
    BARE: lambda env, _: VmapWrapper(env),
    CACHED: playground.wrap_for_brax_training,
    "Playground full_reset": lambda env, length: playground.wrap_for_brax_training(
        env, length, full_reset=True
    ),
    "Playground with the NaN recipe": lambda env, length: playground.wrap_for_brax_training(
        UsualRecipe(env), length
    ),
    "Surefoot": surefoot.wrap,
    "Surefoot with fault records": lambda env, length: surefoot.wrap(
        env, length, record_faults=tempfile.mkdtemp()
    ),
}


class Runner:
    """Steps one variant as a trainer would: state donated, transitions and totals kept."""

    def __init__(self, env: Any, case: Case, num_envs: int, restarts: bool) -> None:
        self._case, self._restarts = case, restarts
        self._keys = jax.random.split(jax.random.PRNGKey(0), num_envs)
        shape = (case.steps_per_call, num_envs, env.action_size)
        self._actions = jax.random.uniform(jax.random.PRNGKey(1), shape, minval=-1, maxval=1)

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

        self.reset = harness.Program(reset, self._keys)
        self._state = None
        self.rollout = harness.Program(
            lambda state, actions: jax.lax.scan(step, state, actions),
            jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.reset.out_types),
            self._actions,
            donate=True,
        )
        self._calls = 0
        self.episodes_per_env: list[float] = []

    def start(self) -> None:
        self.rollout.wait()
        self._state = jax.block_until_ready(self.reset.run(self._keys))

    def time_reset(self) -> float:
        return harness.seconds_of(self.reset.run, self._keys)[0]

    def time_call(self) -> float:
        # Bare physics never resets, so it is put back, untimed, to stay in like states.
        if self._restarts and (self._calls % self._case.calls == 0 or self._case.falls):
            self._state = jax.block_until_ready(self.reset.run(self._keys))
        self._calls += 1
        seconds, result = harness.seconds_of(self.rollout.run, self._state, self._actions)
        self._state, (done, *_) = result
        self.episodes_per_env.append(float(np.sum(done)) / len(self._keys))
        return seconds


def sized(case: Case, num_envs: int | None) -> tuple[Case, int]:
    """Fits a case to the device."""
    num_envs = num_envs or (case.gpu_envs if jax.default_backend() == "gpu" else case.cpu_envs)
    if jax.default_backend() == "gpu" and not case.falls:  # Or launching a call would show.
        case = case._replace(steps_per_call=case.steps_per_call * case.calls, calls=1)
    return case, num_envs


def load(case: Case, impl: str, num_envs: int) -> Any:
    env = surefoot.envs.load(case.env, impl, placeholder_meshes=True, num_envs=num_envs)
    if impl == "warp":  # Printing is not what is being timed.
        envs.set_model(env, warp.with_warnings(env.mjx_model, 0))
    return EndsOnFall(env) if case.falls else env


def runner_for(variant: str, env: Any, case: Case, num_envs: int) -> Runner:
    # Every variant gets the float32 matmuls that are Surefoot's default.
    with jax.default_matmul_precision("highest"):
        wrapped = VARIANTS[variant](env, case.episode_length)
        return Runner(wrapped, case, num_envs, restarts=variant == BARE)


def run(name: str, impl: str, rounds: int, num_envs: int | None, only: list[str] | None) -> None:
    case, num_envs = sized(CASES[name], num_envs)
    env = load(case, impl, num_envs)
    runners, scales = {}, {"reset": 1.0}
    for variant in VARIANTS:
        if only and variant not in (BARE, CACHED) and not any(map(variant.endswith, only)):
            continue
        # Every step of `full_reset` costs the same, so with a dear reset a few will do.
        short = name == "cheetah" and variant.endswith("full_reset")
        own = case._replace(steps_per_call=1) if short else case
        runners[variant] = runner_for(variant, env, own, num_envs)
        scales[variant] = case.steps_per_call / own.steps_per_call
    for runner in runners.values():
        runner.start()
    # The variants take turns call by call, so that a noisy moment hits them all.
    samplers = {variant: runner.time_call for variant, runner in runners.items()}
    samplers["reset"] = runners[BARE].time_reset
    calls = harness.interleaved(samplers, rounds * case.calls)
    times = {
        name: scales[name] * x.reshape(rounds, case.calls).sum(axis=1) for name, x in calls.items()
    }

    steps = case.steps_per_call * case.calls
    ended = np.mean(runners.get("Surefoot", runners[CACHED]).episodes_per_env[1:])
    resets = ended * case.calls
    floor = times[BARE] + ended * times["reset"]
    cached_bytes = runners[CACHED].rollout.peak_bytes
    harness.print_table(
        f"{case.env}{' (ending on a fall)' * case.falls} on {impl}: {num_envs} envs, "
        f"episodes of {steps / resets:.0f} steps",
        ["", "us a step", "Over cached", "Over floor", "Compile, s", "Peak MB", "Over cached's"],
        [
            [
                variant,
                f"{1e6 * np.median(times[variant]) / steps:.0f}",
                harness.spread(times[variant] / times[CACHED]),
                harness.spread(times[variant] / floor),
                f"{runner.reset.compile_seconds + runner.rollout.compile_seconds:.0f}",
                f"{runner.rollout.peak_bytes / 1e6:.1f}",
                # A shorter rollout keeps fewer transitions, so its memory is not comparable.
                f"{runner.rollout.peak_bytes / cached_bytes:.3f}" if scales[variant] == 1 else "-",
            ]
            for variant, runner in runners.items()
        ],
    )
