"""Steps Playground's envs for real through `wrap`, beside the bare env, under random actions.

python benchmarks/catalogue.py [--impl jax|c] [ENV ...]
"""

import argparse
import tempfile
import warnings
from typing import Any

import harness
import jax
import numpy as np

import surefoot
from surefoot.diagnose.explanation import locate
from surefoot.upstream import envs, warp

ENVS, EPISODE, STEPS = 4, 40, 130


def trajectory(reset: Any, step: Any, actions: np.ndarray) -> list[Any]:
    state, seen = jax.jit(reset)(jax.random.split(jax.random.PRNGKey(0), ENVS)), []
    step = jax.jit(step)
    for action in actions:
        # Weak types would make the bare env compile twice.
        state = step(jax.tree.map(lambda x: x.astype(x.dtype) if x.weak_type else x, state), action)
        obs = np.concatenate(jax.tree.leaves(state.info.get("final_obs", state.obs)), axis=1)
        flags = [state.info.get(key, state.done) for key in ("fault", "overflow")]
        seen.append((np.column_stack([obs, state.reward]), state.done, *flags))
    return [np.array(column) for column in zip(*seen, strict=True)]


def row(name: str, impl: str) -> list[Any]:
    env = surefoot.envs.load(name, impl, placeholder_meshes=True, num_envs=ENVS)
    if impl == "warp":
        envs.set_model(env, warp.with_warnings(env.mjx_model, 0))
    shape = (STEPS, ENVS, env.action_size)
    actions = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        bare, *_ = trajectory(jax.vmap(env.reset), jax.vmap(env.step), actions[:EPISODE])
    with tempfile.TemporaryDirectory() as folder:
        wrapped = surefoot.wrap(env, EPISODE, record_faults=folder, on_incident=lambda _: None)
        values, done, fault, overflow = trajectory(wrapped.reset, wrapped.step, actions)
        jax.effects_barrier()
        cause = locate(folder, env).where if fault.any() or overflow.any() else ""
    first_episode = (np.cumsum(done, axis=0) - done == 0) & (fault == 0)
    difference = np.abs(values[:EPISODE] - bare)[first_episode[:EPISODE]].max()
    counts = [np.count_nonzero(x) for x in (done, fault, overflow)]
    return [name, impl, *counts, f"{difference:.0e}" if difference else 0, cause]


def main() -> None:
    parser = argparse.ArgumentParser(description="Steps Playground's envs through wrap.")
    parser.add_argument("names", nargs="*", metavar="ENV", help="default: all 48 that load offline")
    parser.add_argument("--impl", choices=envs.IMPLS, default="warp")
    options = parser.parse_args()
    entries = surefoot.envs.catalogue().values()
    offline = [x.name for x in entries if x.tested and x.suite not in ("brax", "surefoot")]
    warp.hide_kernel_log()
    warnings.filterwarnings("ignore", ".*placeholder meshes")
    harness.print_machine()
    harness.print_table(
        f"{ENVS} envs, {STEPS} steps, episodes of at most {EPISODE}",
        ["Env", "Backend", "Resets", "Faults", "Overflows", "Difference from bare", "Cause"],
        (row(name, options.impl) for name in options.names or offline),
    )


if __name__ == "__main__":
    main()
