"""The cost and the error of gradients on MJX's humanoid."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import harness
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx
from mujoco.mjx._src import solver

import surefoot
from surefoot.upstream.patching import replaced

STEPS = 8
STOCK, UNROLLED, IMPLICIT = (
    "Stock, 1 iteration",
    "Loop unrolled, 8 iterations",
    "Surefoot, 8 iterations",
)


@contextlib.contextmanager
def unrolled_solver(iterations: int) -> Iterator[None]:
    """The usual workaround: the solver's `while_loop` becomes a scan of fixed length."""

    def loop(cond: Any, body: Any, start: Any) -> Any:
        return solver._while_loop_scan(cond, body, start, iterations)

    with replaced(jax.lax, "while_loop", loop):
        yield


def unrolled_step(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    with unrolled_solver(model.opt.iterations):
        return mjx.step(model, data)


VARIANTS = {STOCK: (mjx.step, 1), UNROLLED: (unrolled_step, 8), IMPLICIT: (surefoot.step, 8)}


def falling_states(model: mujoco.MjModel, count: int) -> tuple[np.ndarray, ...]:
    """Positions, velocities and warm starts from rollouts that are in contact with the floor."""
    random, states = np.random.default_rng(0), []
    while len(states) < count:
        data = mujoco.MjData(model)
        for _ in range(random.integers(20, 200)):
            data.ctrl = random.uniform(-0.3, 0.3, model.nu)
            mujoco.mj_step(model, data)
        if data.ncon:
            states.append((data.qpos.copy(), data.qvel.copy(), data.qacc_warmstart.copy()))
    return tuple(map(np.array, zip(*states, strict=True)))


def gradient_of(model: mujoco.MjModel, step: Any, iterations: int) -> Callable[..., jax.Array]:
    """The gradient of the final squared speed, in the controls."""
    tuned = mjx.put_model(model, impl="jax").tree_replace({"opt.iterations": iterations})
    blank = mjx.make_data(model, impl="jax")

    def loss(ctrl: jax.Array, qpos: jax.Array, qvel: jax.Array, warm: jax.Array) -> jax.Array:
        data = blank.replace(ctrl=ctrl, qpos=qpos, qvel=qvel, qacc_warmstart=warm)
        data = jax.lax.scan(lambda d, _: (step(tuned, d), None), data, length=STEPS)[0]
        return jnp.sum(data.qvel**2)

    return jax.vmap(jax.grad(loss))


def converged_gradient(model: mujoco.MjModel, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
    """Central differences in C MuJoCo."""

    def loss(ctrl: np.ndarray) -> float:
        data = mujoco.MjData(model)
        data.qpos, data.qvel, data.ctrl = qpos, qvel, ctrl
        mujoco.mj_step(model, data, STEPS)
        return float(np.sum(data.qvel**2))

    return np.array([(loss(1e-6 * e) - loss(-1e-6 * e)) / 2e-6 for e in np.eye(model.nu)])


def run(rounds: int, num_envs: int | None) -> None:
    count = num_envs or (1024 if jax.default_backend() == "gpu" else 16)
    path = Path(mjx.__file__).parent / "test_data/humanoid/humanoid.xml"
    model = mujoco.MjModel.from_xml_path(str(path))
    converged = copy.copy(model)
    converged.opt.iterations, converged.opt.ls_iterations, converged.opt.tolerance = 100, 50, 0
    qpos, qvel, warm = falling_states(converged, count)
    exact = np.array(
        [converged_gradient(converged, *x) for x in zip(qpos[:16], qvel[:16], strict=True)]
    )
    inputs = [jnp.asarray(x) for x in (np.zeros((count, model.nu)), qpos, qvel, warm)]

    with jax.default_matmul_precision("highest"):
        programs = {
            name: harness.Program(gradient_of(model, *variant), *inputs, is_timed=True)
            for name, variant in VARIANTS.items()
        }
    times = harness.interleaved(
        {name: lambda p=p: harness.seconds_of(p.run, *inputs)[0] for name, p in programs.items()},
        rounds,
    )

    def error(name: str) -> str:
        misses = np.linalg.norm(programs[name].run(*inputs)[: len(exact)] - exact, axis=1)
        return f"{np.median(misses / np.linalg.norm(exact, axis=1)):.1e}"

    harness.print_table(
        f"Gradients on MJX's humanoid: {count} states, {STEPS} steps, float32",
        [
            "",
            "Median error",
            "ms",
            "Time over stock",
            "Time over unrolled",
            "Peak memory, MB",
            "Compile, s",
        ],
        [
            [
                name,
                error(name),
                f"{1e3 * np.median(times[name]):.0f}",
                harness.spread(times[name] / times[STOCK]),
                harness.spread(times[name] / times[UNROLLED]),
                f"{program.peak_bytes / 1e6:.1f}",
                f"{program.compile_seconds:.0f}",
            ]
            for name, program in programs.items()
        ],
    )
