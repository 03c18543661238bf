"""Runs the CPU's benchmarks, prints their tables and writes them into docs/benchmarks.md.

python benchmarks/run.py                      # step, update and startup, within 20 minutes
python benchmarks/run.py emitters             # others, by name
python benchmarks/run.py step --rounds 2      # other sizes are only printed
"""

import argparse
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import emitters
import gradients
import harness
import jax
import overhead
import precision
import scaling
import startup
import updates

from surefoot.upstream import warp, xla

DEFAULT = ("step", "update", "startup")
PUBLISHED = (*DEFAULT, "emitters")
SECTIONS = (*PUBLISHED, "cheetah", "scaling", "gradients", "precision")
_ON_WARP = (*overhead.MAIN, overhead.RECORDS, overhead.OWN_LOOP)
# The backend, the rounds and the variants that fit the time.
_STEPS = (
    ("cartpole", "jax", 21, tuple(overhead.VARIANTS)),
    ("cartpole", "warp", 9, _ON_WARP),
    ("go1", "jax", 21, overhead.MAIN),
    ("go1", "warp", 5, overhead.MAIN),
)


def _steps_on(impl: str, core: int | None, rounds: int | None, num_envs: int | None) -> list:
    if core is not None:
        os.sched_setaffinity(0, {core})
    _quieten()
    return [
        overhead.run(case, impl, rounds or own_rounds, variants, num_envs)
        for case, backend, own_rounds, variants in _STEPS
        if backend == impl
    ]


def _steps(rounds: int | None, num_envs: int | None) -> list[harness.Table]:
    """Each backend gets a process and a core. On two, XLA's hand-overs swamp a small step."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [None]
    spawn, at_once = multiprocessing.get_context("spawn"), min(len(allowed), 2)
    with ProcessPoolExecutor(at_once, spawn, max_tasks_per_child=1) as pool:
        jobs = [
            pool.submit(_steps_on, impl, core, rounds, num_envs)
            for impl, core in (("jax", allowed[0]), ("warp", allowed[-1]))
        ]
        by_case = zip(*(job.result() for job in jobs), strict=True)
    return harness.joined(table for case in by_case for tables in case for table in tables)


def _quieten() -> None:
    warp.hide_kernel_log()
    warnings.filterwarnings("ignore", ".*placeholder meshes")


def tables_of(section: str, rounds: int | None, num_envs: int | None) -> list[harness.Table]:
    if section == "step":
        return _steps(rounds, num_envs)
    if section == "cheetah":
        return overhead.run(section, "jax", rounds or 7, overhead.MAIN, num_envs)[:2]
    if section == "update":
        task = updates.Task(updates.CARTPOLE)
        tables = updates.under_each_wrapper(task, rounds or 60)
        tables += updates.learner_changes(task, rounds or 60, on_gpu=False)
        return harness.joined(tables + updates.evaluation_in_a_thread(task, rounds or 9))
    if section == "startup":
        return [startup.run(rounds or 1)]
    if section == "emitters":
        return emitters.run(rounds or 7)
    if section == "scaling":
        return scaling.run(rounds or 7, num_envs)
    (gradients if section == "gradients" else precision).run(rounds or 15, num_envs)
    return []  # These print their own, for their own pages.


def main() -> None:
    parser = argparse.ArgumentParser(description="Surefoot's benchmarks. For a GPU, see gpu.py.")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--rounds", type=int, help="default: each section's own")
    parser.add_argument("--num-envs", type=int, help="default: sized for the device")
    options = parser.parse_args()
    sections = options.sections or DEFAULT
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    if options.num_envs and (fixed := {"update", "startup", "emitters"} & set(sections)):
        parser.error(f"--num-envs does not apply to {fixed.pop()}; name the other sections")

    if not {"gradients", "precision"} & set(sections):
        xla.prefer_older_cpu_emitters()  # As the commands do.
    _quieten()
    harness.print_machine()
    is_standard = jax.default_backend() == "cpu" and not (options.rounds or options.num_envs)
    for section in sections:
        text = "\n\n".join(
            x.markdown() for x in tables_of(section, options.rounds, options.num_envs)
        )
        print(f"\n{text}", flush=True)
        if is_standard and section in PUBLISHED:
            harness.publish(f"cpu {section}", f"{text}\n\n{harness.machine()}.")
        jax.clear_caches()  # Each program holds memory maps, of which a process has only so many.


if __name__ == "__main__":
    main()
