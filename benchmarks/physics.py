"""Whether the physics comes through unharmed: gradients, false alarms and Playground's envs."""

import copy
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from brax.training import acting
from mujoco import mjx
from mujoco.mjx._src import solver

import surefoot
from benchmarks import harness

_STEPS = 8  # That a gradient goes through.


def _unrolled_step(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """The usual workaround: the solver's `while_loop` becomes a scan of fixed length."""
    loop = functools.partial(solver._while_loop_scan, max_iter=model.opt.iterations)
    with mock.patch("jax.lax.while_loop", loop):
        return mjx.step(model, data)


def _falling_states(model: mujoco.MjModel, count: int) -> tuple[np.ndarray, ...]:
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


def _gradient_fn(model: mujoco.MjModel, step: Any, iterations: int) -> Callable[..., jax.Array]:
    """The gradient of the final squared speed, in the controls."""
    tuned = mjx.put_model(model, impl="jax").tree_replace({"opt.iterations": iterations})
    empty = mjx.make_data(model, impl="jax")

    def loss(ctrl: jax.Array, qpos: jax.Array, qvel: jax.Array, warm: jax.Array) -> jax.Array:
        data = empty.replace(ctrl=ctrl, qpos=qpos, qvel=qvel, qacc_warmstart=warm)
        data = jax.lax.scan(lambda d, _: (step(tuned, d), None), data, length=_STEPS)[0]
        return jnp.sum(data.qvel**2)

    return jax.vmap(jax.grad(loss))


def _differences_in_c(model: mujoco.MjModel, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
    def loss(ctrl: np.ndarray) -> float:
        data = mujoco.MjData(model)
        data.qpos, data.qvel, data.ctrl = qpos, qvel, ctrl
        mujoco.mj_step(model, data, _STEPS)
        return float(np.sum(data.qvel**2))

    return np.array([(loss(1e-6 * e) - loss(-1e-6 * e)) / 2e-6 for e in np.eye(model.nu)])


def gradients(rounds: int = 15, trial: bool = False) -> None:
    count = 2 if trial else 1024 if jax.default_backend() == "gpu" else 16
    path = Path(mjx.__file__).parent / "test_data/humanoid/humanoid.xml"
    model = mujoco.MjModel.from_xml_path(str(path))
    converged = copy.copy(model)
    converged.opt.iterations, converged.opt.ls_iterations, converged.opt.tolerance = 100, 50, 0
    qpos, qvel, warm = _falling_states(converged, count)
    exact = np.array([_differences_in_c(converged, qpos[i], qvel[i]) for i in range(count)[:16]])
    inputs = [jnp.asarray(x) for x in (np.zeros((count, model.nu)), qpos, qvel, warm)]
    variants = {
        "Stock MJX, 1 iteration": (mjx.step, 1),
        "The loop unrolled, 8 iterations": (_unrolled_step, 8),
        "Surefoot, 8 iterations": (surefoot.step, 8),
    }
    with jax.default_matmul_precision("highest"):
        programs = {
            name: harness.Program(_gradient_fn(model, *variant), *inputs)
            for name, variant in variants.items()
        }
    timers = {name: lambda p=p: harness.timed(p, *inputs)[0] for name, p in programs.items()}
    times = harness.interleaved(timers, 1 if trial else rounds)

    def row(name: str) -> list[str]:
        misses = np.linalg.norm(programs[name](*inputs)[: len(exact)] - exact, axis=1)
        error = np.median(misses / np.linalg.norm(exact, axis=1))
        milliseconds, megabytes = 1e3 * np.median(times[name]), programs[name].peak_bytes / 1e6
        return [name, f"{error:.1e}", f"{milliseconds:.0f}", f"{megabytes:.1f}"]

    harness.print_table(
        f"Gradients on MJX's humanoid: {count} states, {_STEPS} steps, float32",
        ["Method", "Error", "Time, ms", "Peak memory, MB"],
        map(row, programs),
    )


_HEALTHY = {  # The backend, the envs and their episodes' length.
    "CartpoleBalance": ("jax", 256, 500),
    "Linkage": ("jax", 128, 250),
    harness.GO1: ("c", 128, 1000),
    "Go1Getup": ("c", 128, 300),
    "LeapCubeReorient": ("c", 128, 1000),
}


def healthy(envs: Sequence[str] = tuple(_HEALTHY), trial: bool = False) -> None:
    steps = 20 if trial else 1000

    def row(name: str) -> list[object]:
        impl, num_envs, length = _HEALTHY.get(name, ("c", 128, 1000))
        bare = surefoot.envs.load(name, impl, placeholder_meshes=True)
        env = surefoot.wrap(bare, length, 1, surefoot.envs.randomizer(name), stagger=True)

        def policy(_obs: Any, key: jax.Array) -> Any:
            action = jax.random.uniform(key, (num_envs, env.action_size), minval=-1)
            return action, {"log_prob": jnp.zeros(num_envs)}  # The filter raises a masked one's.

        fields = ("truncation", "fault")
        unroll = jax.jit(lambda s, k: acting.generate_unroll(env, s, policy, k, 20, fields))
        state = jax.jit(env.reset)(jax.random.split(jax.random.PRNGKey(0), num_envs))
        flagged = masked = 0
        for key in jax.random.split(jax.random.PRNGKey(1), steps // 20):
            state, transitions = unroll(state, key)
            flagged += np.count_nonzero(transitions.extras["state_extras"]["fault"])
            masked += np.count_nonzero(transitions.extras["policy_extras"]["log_prob"])
        return [name, num_envs * steps, flagged, masked]

    header = ["Env", "Transitions", "Faults", "Masked"]
    harness.print_table("Random actions, in unrolls of 20:", header, map(row, envs))


def _trajectory(reset: Any, step: Any, actions: np.ndarray) -> list[np.ndarray]:
    state, seen = jax.jit(reset)(jax.random.split(jax.random.PRNGKey(0), actions.shape[1])), []
    step = jax.jit(step)
    for action in actions:
        # Weak types would make the bare env compile twice.
        state = step(jax.tree.map(lambda x: x.astype(x.dtype) if x.weak_type else x, state), action)
        obs = np.concatenate(jax.tree.leaves(state.info.get("final_obs", state.obs)), axis=1)
        fault = state.info.get("fault", state.done)
        seen.append((np.column_stack([obs, state.reward]), state.done, fault))
    return [np.array(column) for column in zip(*seen, strict=True)]


def catalogue(envs: Sequence[str] = (), impl: str = "warp", trial: bool = False) -> None:
    num_envs, length, steps = (4, 2, 3) if trial else (4, 40, 130)

    def row(name: str) -> list[object]:
        env = harness.load(name, impl, num_envs)
        shape = (steps, num_envs, env.action_size)
        actions = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
        with jax.default_matmul_precision("highest"):
            bare, *_ = _trajectory(jax.vmap(env.reset), jax.vmap(env.step), actions[:length])
        wrapped = surefoot.wrap(env, length)
        values, done, fault = _trajectory(wrapped.reset, wrapped.step, actions)
        first_episode = (np.cumsum(done, axis=0) - done == 0) & (fault == 0)
        difference = np.abs(values[:length] - bare)[first_episode[:length]].max()
        return [name, np.count_nonzero(done), np.count_nonzero(fault), f"{difference:.0e}"]

    entries = surefoot.envs.catalogue().values()
    offline = [x.name for x in entries if x.tested and x.suite not in ("brax", "surefoot")]
    harness.print_table(
        f"{impl}: {num_envs} envs, {steps} steps, episodes of at most {length}",
        ["Env", "Resets", "Faults", "Difference from the bare env"],
        map(row, envs or offline),
    )
