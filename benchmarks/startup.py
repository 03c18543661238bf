"""How much sooner a second run of a config begins training, thanks to the compilation cache."""

import os
import subprocess
import sys
import tempfile
import time

import harness

COMMAND = ("ppo", "--config", "cartpole_ppo", "--config.num_timesteps=1")
# The child reports as soon as the first epoch is done, and leaves.
CHILD = """
import os, sys
from surefoot.cli import main
from surefoot.core.garbage import rare_full_collections
with rare_full_collections():  # As in the command, which imports this inside main.
    from surefoot.train.reporter import Reporter
Reporter.note_epoch = lambda *_: os._exit(42)
main(sys.argv[1:])
"""


def seconds_to_first_update(cache: str, out: str) -> float:
    start = time.perf_counter()
    child = subprocess.run(
        [sys.executable, "-c", CHILD, *COMMAND, "--out", out],
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache},
        capture_output=True,
        text=True,
    )
    if child.returncode != 42:
        raise RuntimeError(child.stderr)
    return time.perf_counter() - start


def run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        first, second = (seconds_to_first_update(folder, f"{folder}/{i}") for i in range(2))
    harness.print_table(
        "From launch to the end of the first update of cartpole_ppo, its first evaluation included",
        ["Empty cache, s", "Second run, s", "Ratio"],
        [[f"{first:.1f}", f"{second:.1f}", f"{first / second:.1f}"]],
    )
