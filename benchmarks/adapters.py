"""The RSL-RL and Gymnasium adapters: what a step costs, and what RSL-RL learns. It needs torch.

python benchmarks/adapters.py step [--impl warp] [--num-envs N]
python benchmarks/adapters.py learning [CASE ...]
"""

import argparse
import functools
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import harness
import jax
import numpy as np
import torch
from runaways import SHARE, TriplingPole

import surefoot
from surefoot.adapters import GymnasiumEnv, RslRlEnv
from surefoot.config import sources
from surefoot.core.nested import unflatten
from surefoot.runs import run_folder
from surefoot.train import runtime
from surefoot.upstream import warp

SEEDS, STEPS, ROUNDS = (0, 1, 2), 16, 15
BASELINE = "`jax.jit(wrap(...).step)`"
CASES = {
    "clean": {},
    "nan": {"faults.inject.rate": SHARE},
    "runaway": {},
    "runaway-unguarded": {"faults.runaways": False},
}


def step_cost(impl: str | None, num_envs: int) -> None:
    """Each takes the same small random actions, in its own library's arrays."""
    env = surefoot.envs.load("Go1JoystickFlatTerrain", impl, True, num_envs=num_envs)
    shape = (STEPS, num_envs, env.action_size)
    actions = np.random.default_rng(0).uniform(-0.3, 0.3, shape).astype(np.float32)
    wrapped = surefoot.wrap(env, 1000)
    state = jax.jit(wrapped.reset)(jax.random.split(jax.random.PRNGKey(0), num_envs))
    jitted = jax.jit(wrapped.step)

    def plain(action: jax.Array) -> None:
        nonlocal state
        state = jitted(state, action)

    def timer(
        step: Callable[..., object], convert: Callable[..., object], wait: Callable[[], object]
    ) -> Callable[[], float]:
        own = [convert(action) for action in actions]

        def seconds() -> float:
            began = time.perf_counter()
            for action in own:
                step(action)
            jax.block_until_ready(wait())
            return (time.perf_counter() - began) / STEPS

        return seconds

    rsl = functools.partial(RslRlEnv, env, num_envs)
    adapters = {
        "`RslRlEnv`": (first := rsl()),
        '`RslRlEnv`, `refill="unroll"`': rsl(refill="unroll"),
        "`GymnasiumEnv`": GymnasiumEnv(env, num_envs),
        '`GymnasiumEnv`, `arrays="jax"`': GymnasiumEnv(env, num_envs, arrays="jax"),
        '`GymnasiumEnv`, `arrays="torch"`': GymnasiumEnv(env, num_envs, arrays="torch"),
    }
    tensor = functools.partial(torch.tensor, device=first.device)
    inputs = (tensor, tensor, np.array, jax.device_put, tensor)
    timers = {BASELINE: timer(plain, jax.device_put, lambda: state)}
    for (name, adapter), convert in zip(adapters.items(), inputs, strict=True):
        timers[name] = timer(adapter.step, convert, lambda core=adapter.core: core.elapsed)
    times = harness.interleaved(timers, ROUNDS)
    rows = [
        [name, f"{1e3 * np.median(x):.1f}", harness.spread(x / times[BASELINE])]
        for name, x in times.items()
    ]
    title = f"Go1, {num_envs} envs, {env.mjx_model.impl.value}"
    harness.print_table(title, ["Step", "ms", "Ratio"], rows)


def learning(cases: list[str]) -> None:
    """Every policy is scored on the clean env."""
    settings = sources.read_source("cartpole_rsl")
    clean = surefoot.envs.load(settings.pop("env"), "jax")
    rows = []
    for case in cases:
        env = TriplingPole(clean, settings["train_episode_length"]) if "runaway" in case else clean
        own = unflatten(settings | CASES[case] | {"seed": SEEDS})
        with tempfile.TemporaryDirectory() as folder:
            out = surefoot.fit(env, out=Path(folder, "runs"), **own)
            runs = [run_folder.of_seed(out, seed) for seed in SEEDS]
            scores = [surefoot.evaluate(x, clean, faults={"inject": {"rate": 0}}) for x in runs]
            faults = [run_folder.read_metrics(x)[-1]["training/faults"] for x in runs]
            spreads = [surefoot.load_policy(x).params["normalizer"].std.max() for x in runs]
        columns = (
            [f"{x['return_mean']:.1f}" for x in scores],
            map(str, faults),
            [f"{x:.3g}" for x in spreads],
        )
        rows.append([case, *map(", ".join, columns)])
    header = ["Training", "Return", "Faults", "The normalizer's largest spread"]
    harness.print_table("RSL-RL on CartpoleBalance, by seed", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("step", "learning"))
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--impl", choices=("jax", "warp"))
    parser.add_argument("--num-envs", type=int)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*placeholder meshes")
    runtime.use_compilation_cache()
    warp.hide_kernel_log()
    harness.print_machine()
    if options.what == "step":
        step_cost(
            options.impl, options.num_envs or (16 if jax.default_backend() == "cpu" else 4096)
        )
    else:
        learning(options.cases or list(CASES))
