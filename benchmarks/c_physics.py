"""What training in C MuJoCo costs, as ratios within one run. It needs Linux and two idle cores.

python benchmarks/c_physics.py [step] [sizes] [small] [meshes]
"""

import argparse
import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

import harness
import jax
import mujoco
import mujoco.batch
import numpy as np
from mujoco import mjx

import surefoot
from surefoot.core.env import Env, State
from surefoot.physics import c_models
from surefoot.train.backend import is_faster_in_c
from surefoot.train.runtime import use_compilation_cache
from surefoot.upstream import playground, specs

GO1 = "Go1JoystickFlatTerrain"
SMALL = ("CartpoleBalance", "ReacherEasy", "SwimmerSwimmer6", "BoxDrop", "FingerSpin")
STEPS, ROUNDS, NOISE = 24, 15, 0.2
Sampler = Callable[[], float]  # Microseconds for each env's step.


def use(cores: list[int]) -> None:
    """Before JAX starts, because XLA sizes its own pool of threads then."""
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores)
    warnings.filterwarnings("ignore", ".*placeholder meshes")
    use_compilation_cache()


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class Rollout:
    """`STEPS` of a wrapped env under noisy actions, always from the same state, well under way."""

    def __init__(self, env: Env, name: str, size: int = 256, as_learner: bool = False) -> None:
        self.size = size
        randomize = surefoot.envs.randomizer(name)
        wrapped = surefoot.wrap(
            env, 1000, 1, randomize, randomize="episode" if randomize else "once"
        )
        shape = (STEPS, size, env.action_size)
        self.actions = np.random.default_rng(0).normal(0, NOISE, shape).astype(np.float32)

        def step(state: State, action: jax.Array) -> tuple[State, object]:
            state = wrapped.step(state, action)
            return state, (state.obs, state.reward)

        def run(state: State, actions: jax.Array) -> tuple[State, object]:
            if not as_learner:
                return jax.lax.scan(step, state, actions)
            state, seen = jax.lax.scan(step, wrapped.begin_unroll(state, STEPS), actions)
            return wrapped.end_unroll(state, recompute=True), seen

        keys = jax.random.split(jax.random.PRNGKey(0), size)
        reset = harness.Program(wrapped.reset, keys)
        self._run = harness.Program(run, reset.out_types, self.actions, is_timed=True)
        reset.wait()
        before = resident_bytes()
        self.state = reset.run(keys)
        for _ in range(3):
            self.state = jax.block_until_ready(self._run.run(self.state, self.actions))[0]
        self.resident, self.planned = resident_bytes() - before, self._run.peak_bytes

    def __call__(self) -> float:
        seconds, _ = harness.seconds_of(self._run.run, self.state, self.actions)
        return 1e6 * seconds / STEPS / self.size


def batch_alone(env: Env, like: Rollout) -> Sampler:
    """The same worlds from the same states under the same controls, with nothing around them."""
    batch, data = mujoco.batch.Batch(env.mj_model, like.size, 1), like.state.data
    for name, rows in like.state.info["randomized"].items():
        batch.expand(name)[...] = rows
    batch.set_const()
    targets = env.mj_model.keyframe("home").qpos[7:] + 0.5 * like.actions

    def sample() -> float:
        batch.qpos, batch.qvel, batch.qacc_warmstart = data.qpos, data.qvel, data.qacc_warmstart
        began = time.perf_counter()
        with c_models.without_warnings():
            for batch.ctrl in targets:
                batch.step(nstep=env.n_substeps)
        return 1e6 * (time.perf_counter() - began) / STEPS / like.size

    return sample


@functools.cache
def _go1(impl: str, as_learner: bool) -> Rollout:
    return Rollout(surefoot.envs.load(GO1, impl, True), GO1, as_learner=as_learner)


def _sample(as_learner: bool) -> float:
    return _go1("c", as_learner)()


def step(two_cores: Executor) -> None:
    def on_two(as_learner: bool) -> Sampler:
        return lambda: two_cores.submit(_sample, as_learner).result()

    samplers = {
        "`mujoco.batch` alone": batch_alone(surefoot.envs.load(GO1, "c", True), _go1("c", False)),
        "`wrap` in C, in a plain `scan`": _go1("c", False),
        "`wrap` in C, in PPO's unroll": _go1("c", True),
        "`wrap` on JAX, in PPO's unroll": _go1("jax", True),
        "`wrap` in C, in a plain `scan`, on two threads": on_two(False),
        "`wrap` in C, in PPO's unroll, on two threads": on_two(True),
    }
    times = harness.interleaved(samplers, ROUNDS)
    alone, one, unrolled, *_ = times.values()
    header = ["", "µs", "Over the physics alone", "Over C's `scan`", "Over C's unroll"]
    rows = [
        [name, f"{np.median(x):.0f}", *(harness.spread(x / y) for y in (alone, one, unrolled))]
        for name, x in times.items()
    ]
    harness.print_table("One env's step of Go1, among 256", header, rows)


def sizes() -> None:
    env = surefoot.envs.load(GO1, "c", True)
    runs = {size: Rollout(env, GO1, size, as_learner=True) for size in (256, 8192)}
    times = harness.interleaved(runs, 5)
    rows = [
        [size, f"{np.median(times[size]):.0f}", harness.spread(times[size] / times[256])]
        + [f"{x / size / 1024:.0f}" for x in (run.planned, run.resident)]
        for size, run in runs.items()
    ]
    header = ["Envs", "µs", "Over 256's", "XLA's KiB", "Resident KiB"]
    harness.print_table("For each env of Go1, on two threads", header, rows)


def small() -> None:
    def row(name: str) -> list[object]:
        envs = {impl: surefoot.envs.load(name, impl) for impl in ("c", "jax")}
        runs = {impl: Rollout(env, name, as_learner=True) for impl, env in envs.items()}
        times, model = harness.interleaved(runs, 7), envs["c"].mj_model
        medians = [f"{np.median(x):.1f}" for x in times.values()]
        return [name, model.nv, *medians, "C" if is_faster_in_c(model) else "JAX"]

    header = ["Env", "Degrees of freedom", "C, µs", "JAX, µs", "The default"]
    harness.print_table("One env's step among 256, on one thread", header, map(row, SMALL))


class MeshFeet(playground.registrations()[GO1].cls):
    """Go1 on boxes, or on convex meshes of 200 vertices."""

    def __init__(self, feet: str = "mesh") -> None:
        super().__init__()
        spec = specs.spec_of(self)
        points = np.random.default_rng(0).normal(size=(200, 3))
        points *= 0.023 / np.linalg.norm(points, axis=1, keepdims=True)
        spec.add_mesh(name="foot", uservert=points.ravel())
        for geom in map(spec.geom, ("FR", "FL", "RR", "RL")):
            geom.type, geom.size = getattr(mujoco.mjtGeom, f"mjGEOM_{feet.upper()}"), [0.02] * 3
            geom.meshname = "foot" if feet == "mesh" else ""
        self._mj_model = spec.compile()
        self._mjx_model = mjx.put_model(self._mj_model, impl="jax")


def meshes() -> None:
    def seconds(feet: str) -> float:
        flags = ["impl=c", "placeholder_meshes", f"env_overrides.feet={feet}", "xla.cache=false"]
        flags += ["num_timesteps=1", "num_evals=1", "episode_length=20"]
        command = [sys.executable, "-m", "surefoot", "ppo", "--config", f"{__file__}:MeshFeet"]
        with tempfile.TemporaryDirectory() as folder:
            command += ["--out", f"{folder}/run", *(f"--config.{flag}" for flag in flags)]
            path = {"PYTHONPATH": str(Path(__file__).parent)}
            run = functools.partial(subprocess.run, check=True, env=os.environ | path)
            return harness.seconds_of(run, command)[0]

    box, mesh = seconds("box"), seconds("mesh")
    rows = [["Boxes", f"{box:.0f}", 1], ["Meshes", f"{mesh:.0f}", f"{mesh / box:.2f}"]]
    harness.print_table("A run of one update, with no cache", ["Feet", "Seconds", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times C MuJoCo under wrap.")
    parser.add_argument("jobs", nargs="*", help="of step, sizes, small, meshes; default: all")
    names, cores = parser.parse_args().jobs, sorted(os.sched_getaffinity(0))
    use(cores[:1])
    harness.print_machine()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use, (cores[:2],)) as two:
        jobs = {
            "step": lambda: step(two),
            "sizes": lambda: two.submit(sizes).result(),
            "small": small,
            "meshes": meshes,
        }
        for name in names or jobs:
            jobs[name]()


if __name__ == "__main__":
    main()
