"""Everything that needs a GPU to measure, in one command of at most ten minutes.

python benchmarks/gpu.py                      # prints, and writes into docs/benchmarks.md
python benchmarks/gpu.py --trial drift        # tiny sizes, to try a job on a CPU

Each job is a process, so that they all trace and compile at once. When all are ready, they have the
GPU one at a time. A job that fails or is late is named, and the others' tables are still given.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

# The jobs share the GPU. JAX reads this when it starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import harness
import jax
import overhead
import precision
import updates

from surefoot.upstream import warp

# In the order of their turns. The experiments come last, and each can fail alone.
JOBS = ("drift", "go1-ppo", "go1", "cartpole", "g1-ppo", "graph-modes", "learner", "evaluation")
READY_BY, DONE_BY = 390, 580  # Seconds.


def tables_of(job: str, trial: bool, wait_for_turn: Callable[[], object]) -> list[harness.Table]:
    rounds, num_envs = (1, 4) if trial else (9, None)
    turn = {"wait_for_turn": wait_for_turn}
    if job in overhead.CASES:
        impl = "jax" if job == "cartpole" else "warp"
        return overhead.run(job, impl, rounds, num_envs=num_envs, **turn)
    if job == "drift":  # It times nothing, so it needs no turn.
        return precision.real_and_emulated(num_envs or 1024)
    if job == "graph-modes":
        return overhead.graph_modes(rounds, num_envs, **turn)
    task = updates.Task(updates.ROBOTS[job == "g1-ppo"], trial)
    if job == "learner":
        return updates.learner_changes(task, rounds, on_gpu=True, **turn)
    if job == "evaluation":
        return updates.evaluation_in_a_thread(task, -(-rounds // 3), **turn)
    return updates.under_each_wrapper(task, rounds, **turn)


def work(job: str, folder: Path, trial: bool) -> None:
    def wait_for_turn() -> None:
        (folder / f"{job}.ready").touch()
        if not sys.stdin.readline():
            raise SystemExit("The command that started this job has gone.")

    warp.hide_kernel_log()
    warnings.filterwarnings("ignore", ".*placeholder meshes")
    (folder / f"{job}.json").write_text(json.dumps(tables_of(job, trial, wait_for_turn)))


def supervise(jobs: list[str], folder: Path, trial: bool) -> tuple[list[harness.Table], list[str]]:
    """Returns the tables, and a line for each job that has none."""
    began, flags = time.monotonic(), ["--work-in", str(folder), *["--trial"] * trial]
    workers = {
        job: subprocess.Popen([sys.executable, __file__, job, *flags], stdin=subprocess.PIPE)
        for job in jobs
    }

    def compiling() -> list[str]:
        running = (job for job, worker in workers.items() if worker.poll() is None)
        return [job for job in running if not (folder / f"{job}.ready").exists()]

    tables, missing = [], []
    try:
        while compiling() and time.monotonic() - began < READY_BY:
            time.sleep(0.5)
        late = compiling()
        for job in late:
            workers[job].kill()
        for job, worker in workers.items():
            try:
                worker.communicate(b"\n", timeout=max(DONE_BY - (time.monotonic() - began), 0))
            except subprocess.TimeoutExpired:
                worker.kill()
                late.append(job)
            if worker.wait() == 0:
                own = [harness.Table(*x) for x in json.loads((folder / f"{job}.json").read_text())]
                print(f"{job} is done after {time.monotonic() - began:.0f} s.", flush=True)
                tables += own
            else:
                missing.append(f"`{job}` {'ran out of time' if job in late else 'failed'}.")
    finally:
        for worker in workers.values():
            worker.kill()
    return harness.joined(tables), missing


def main() -> int:
    parser = argparse.ArgumentParser(description="Surefoot's benchmarks on a GPU.")
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; default: all")
    parser.add_argument("--trial", action="store_true", help="tiny sizes, on any device")
    parser.add_argument("--work-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()!r}")
    if options.work_in:
        work(options.jobs[0], options.work_in, options.trial)
        return 0
    if not (options.trial or jax.default_backend() == "gpu"):
        parser.error('JAX finds no GPU. Install ".[cuda]", or try a job here with --trial')

    with tempfile.TemporaryDirectory() as folder:
        tables, missing = supervise(options.jobs or list(JOBS), Path(folder), options.trial)
    text = "\n\n".join([*(x.markdown() for x in tables), *missing, f"{harness.machine()}."])
    print(f"\n{text}", flush=True)
    if tables and not (options.trial or options.jobs):
        harness.publish("gpu", text)
    return bool(missing)


if __name__ == "__main__":
    sys.exit(main())
