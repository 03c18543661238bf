"""What XLA's older CPU emitters, which the commands choose, do to compiling and to running."""

import tempfile
from collections.abc import Callable
from typing import Any

import harness
import jax
import jax.numpy as jnp
import overhead
import updates

import surefoot
from surefoot.upstream import xla

_OPTION = xla.flag_name(xla.OLDER_CPU_EMITTERS).lstrip("-")
Sampler = tuple[harness.Program, Callable[[], float]]


def _unroll(name: str, impl: str) -> Callable[..., Sampler]:
    def make(**compiling: Any) -> Sampler:
        case = overhead.CASES[name]
        env = overhead.load(case, impl, case.cpu_envs)
        runner = overhead.Runner(overhead.STEP, env, case, case.cpu_envs, **compiling)
        return runner.unroll, runner.time_unroll

    return make


def _update(**compiling: Any) -> Sampler:
    task = updates.Task(updates.CARTPOLE)
    env = task.wrapped(surefoot.wrap, record_faults=tempfile.mkdtemp())
    update = updates.Update(task, env, **compiling)
    return update.program, update.time


def _gradient(**compiling: Any) -> Sampler:
    env = surefoot.wrap(surefoot.envs.load("PushPuck", "jax"), starts="cached", differentiable=True)

    def step(state: Any, action: jax.Array) -> Any:
        state = env.step(state, action)
        return state, state.reward

    state = jax.jit(env.reset)(jax.random.split(jax.random.PRNGKey(0), 64))
    inputs = (jnp.full((32, 64, env.action_size), 0.5), state)
    gradient = jax.grad(lambda actions, state: jax.lax.scan(step, state, actions)[1].sum())
    program = harness.Program(gradient, *inputs, **compiling)
    return program, lambda: harness.seconds_of(program.run, *inputs)[0]


PROGRAMS = {
    "An update of `cartpole_ppo`": _update,
    "An unroll of Go1, jax": _unroll("go1", "jax"),
    "An unroll of Go1, warp": _unroll("go1", "warp"),
    "A gradient through PushPuck": _gradient,
}


def run(rounds: int) -> list[harness.Table]:
    rows = []
    for name, make in PROGRAMS.items():
        (new, time_new), (old, time_old) = (
            make(options={_OPTION: is_new}, is_timed=True) for is_new in (True, False)
        )
        times = harness.interleaved({"new": time_new, "old": time_old}, rounds)
        seconds = f"{new.xla_seconds:.0f}, {old.xla_seconds:.0f}"
        rows.append([name, seconds, harness.spread(times["old"] / times["new"])])
    header = ["Program", "XLA's compile, s: default, older", "Time to run: older over default"]
    return [harness.Table("The older emitters:", header, rows)]
