"""What the benchmarks share: Playground's baselines, interleaved timing and tables."""

import functools
import importlib.metadata
import os
import platform
import runpy
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.agents.ppo import networks
from jax.flatten_util import ravel_pytree
from mujoco_playground import wrapper as playground

import surefoot

ROOT = Path(__file__).resolve().parent.parent
GO1 = "Go1JoystickFlatTerrain"
TRIAL_PPO = {"num_envs": 4, "batch_size": 2, "num_minibatches": 2, "unroll_length": 2}
TRIAL_PPO |= {"num_eval_envs": 2, "num_timesteps": 16, "num_evals": 2}
_COMPILERS = ThreadPoolExecutor(4)


def config(name: str) -> dict[str, Any]:
    return runpy.run_path(str(ROOT / f"configs/{name}.py"))["get_config"]().to_dict()


def brax_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """A PPO config as arguments of `ppo.train`."""
    ours = ("env", "train_episode_length", "faults")
    factory = functools.partial(networks.make_ppo_networks, **settings["network_factory"])
    given = {key: value for key, value in settings.items() if key not in ours}
    return given | {"network_factory": factory, "normalize_observations": True}


def load(name: str, impl: str, num_envs: int) -> Any:
    env = surefoot.envs.load(name, impl, placeholder_meshes=True, num_envs=num_envs)
    if impl == "warp":  # Printing is not what is being timed.
        env.unwrapped._mjx_model = env.mjx_model.tree_replace({"opt._impl.warn_overflow": 0})
    return env


class NanToNum(playground.Wrapper):
    """The usual recipe: end the episode on a NaN anywhere in the physics, and hide it."""

    def step(self, state: Any, action: jax.Array) -> Any:
        state = self.env.step(state, action)
        bad = jnp.isnan(ravel_pytree(state.data)[0]).any()
        obs, reward = jax.tree.map(jnp.nan_to_num, (state.obs, state.reward))
        return state.replace(obs=obs, reward=reward, done=jnp.maximum(state.done, bad))


def wrap_with_recipe(env: Any, *args: Any, **kwargs: Any) -> Any:
    return playground.wrap_for_brax_training(NanToNum(env), *args, **kwargs)


def pmap_sharding(devices: Sequence[Any]) -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("i",)), jax.P("i"))


def let_brax_start() -> None:
    """Brax calls a function that JAX 0.10 removed, and a baseline has no `wrap` to restore it."""

    def replicated(tree: Any, devices: Sequence[Any]) -> Any:
        stacked = jax.tree.map(lambda x: np.stack([np.asarray(x)] * len(devices)), tree)
        return jax.device_put(stacked, pmap_sharding(devices))

    if not hasattr(jax, "device_put_replicated"):
        jax.device_put_replicated = replicated


class Program:
    """A function that is traced at once, and compiled in a thread while the next is traced."""

    def __init__(self, fn: Callable[..., Any], *args: Any) -> None:
        lowered = (fn if hasattr(fn, "lower") else jax.jit(fn)).lower(*args)
        self.out_types = lowered.out_info
        self.compiled = _COMPILERS.submit(lowered.compile).result

    def __call__(self, *args: Any) -> Any:
        return self.compiled()(*args)

    @property
    def peak_bytes(self) -> int:
        """XLA's plan: arguments, results and temporaries, with donated buffers counted once."""
        use = self.compiled().memory_analysis()
        peak = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
        return peak - use.alias_size_in_bytes


def timed(fn: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(fn(*args))
    return time.perf_counter() - start, result


def interleaved(samplers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, np.ndarray]:
    """Samples each in turn, in a new order every round, after one round to warm up."""
    for sample in samplers.values():
        sample()
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    order = np.random.default_rng(0)
    for _ in range(rounds):
        for name in order.permutation(list(samplers)):
            samples[name].append(samplers[name]())
    return {name: np.array(values) for name, values in samples.items()}


def quartiles(values: np.ndarray) -> str:
    low, median, high = np.percentile(values, [25, 50, 75])
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def listed(values: Iterable[float], form: str = ".1f") -> str:
    return ", ".join(format(value, form) for value in values)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row as it comes, since one may take an hour."""

    def show(row: Sequence[object]) -> None:
        print(f"| {' | '.join(map(str, row))} |", flush=True)

    print(f"\n{title}\n")
    show(header)
    show(["---"] * len(header))
    for row in rows:
        show(row)
        jax.clear_caches()  # Each program holds memory maps, of which a process has only so many.


def machine() -> str:
    device = jax.devices()[0].device_kind
    if device == "cpu" and platform.system() == "Linux":
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((x.partition(": ")[2] for x in lines if x.startswith("model name")), device)
        device = f"{name}, cores: {len(os.sched_getaffinity(0))}"
    libraries = ("jax", "mujoco", "warp-lang", "brax", "playground")
    versions = (f"{name} {importlib.metadata.version(name)}" for name in libraries)
    return f"{device}; python {platform.python_version()}, {', '.join(versions)}"
