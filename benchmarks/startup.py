"""From launch to the end of the first update, beside Brax with Playground's wrapper."""

import os
import subprocess
import sys
import tempfile
import time

import harness
import numpy as np

from surefoot.config import sources

_DONE = 42
# Each child leaves as soon as its first update is done. Both evaluate once before it.
SUREFOOT = f"""
import os, sys
from surefoot.cli import main
from surefoot.core.garbage import rare_full_collections
with rare_full_collections():  # As in the command, which imports this inside main.
    from surefoot.train.reporter import Reporter
Reporter.note_epoch = lambda *_: os._exit({_DONE})
main(["ppo", "--config", "cartpole_ppo", "--config.num_timesteps=1", "--out", sys.argv[1]])
"""
_BRAX = f"""
import ast, functools, os, sys
import mujoco_playground, surefoot.upstream.patches
from brax.training.agents.ppo import networks, train as ppo
surefoot.upstream.patches.restore_device_put_replicated()  # Brax needs it on this JAX.
settings, layers = ast.literal_eval(sys.argv[2])
ppo.train(
    mujoco_playground.registry.load(settings.pop("env"), config_overrides=dict(impl="jax")),
    wrap_env_fn=WRAP,
    network_factory=functools.partial(networks.make_ppo_networks, **layers),
    policy_params_fn=lambda step, *_: step and os._exit({_DONE}),
    **settings,
)
"""
PLAYGROUND = _BRAX.replace("WRAP", "mujoco_playground.wrapper.wrap_for_brax_training")
# The code, and the name of its compilation cache.
RUNS = {
    "Brax with Playground's wrapper": (PLAYGROUND, "playground"),
    "Brax with `surefoot.wrap`": (_BRAX.replace("WRAP", "surefoot.wrap"), "wrap"),
    "`surefoot ppo`": (SUREFOOT, "command"),
    "`surefoot ppo`, a second time": (SUREFOOT, "command"),
}


def _braxs_settings() -> str:
    config = sources.read_source("cartpole_ppo")
    layers = {k.partition(".")[2]: v for k, v in config.items() if k.startswith("network_factory.")}
    settings = {k: v for k, v in config.items() if "." not in k and k != "train_episode_length"}
    own = {"num_timesteps": 1, "normalize_observations": True, "deterministic_eval": True}
    return repr((settings | own, layers))


def seconds_to_first_update(code: str, cache: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        child = subprocess.run(
            [sys.executable, "-c", code, f"{folder}/run", _braxs_settings()],
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache},  # With this process's flags.
            capture_output=True,
            text=True,
        )
        if child.returncode != _DONE:
            raise RuntimeError(child.stderr)
        return time.perf_counter() - start


def run(rounds: int) -> harness.Table:
    times = np.zeros((len(RUNS), rounds))
    for turn in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            for row, (code, cache) in enumerate(RUNS.values()):
                times[row, turn] = seconds_to_first_update(code, f"{folder}/{cache}")
    return harness.Table(
        "From launch to the end of the first update of `cartpole_ppo`, with an empty cache:",
        ["", "Seconds", "Over the first"],
        [
            [
                name,
                ", ".join(f"{x:.0f}" for x in own),
                ", ".join(f"{x:.2f}" for x in own / times[0]),
            ]
            for name, own in zip(RUNS, times, strict=True)
        ],
    )
