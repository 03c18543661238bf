"""Compares the precision policies on one env, from the same starts and under the same actions."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.env import Env, State, physics_of
from surefoot.core.errors import SurefootError, one_line
from surefoot.core.trees import PyTree
from surefoot.diagnose import variants
from surefoot.physics.precision import POLICIES
from surefoot.upstream.envs import traits_of
from surefoot.wrappers import Batch, Bounds, Precision, TerminateOnFault

DRIFT_STEPS = 10  # Over longer, chaos hides what the arithmetic did.
DRIFT_LIMIT = 1e-3


@dataclasses.dataclass(frozen=True)
class PolicyResult:
    """How one policy did.

    Attributes:
        policy: the value for `precision`.
        label: what the arithmetic was, and whether it was emulated.
        drift: the median over envs of the largest `qpos` difference from float64, early on.
        final_drift: the same, at the end of the rollout.
        fault_rate: the share of envs that had a fault.
        seconds: for each timed rollout. Empty where emulation makes a time meaningless.
        peak_bytes: XLA's plan for the rollout.
        holds: whether it drifts little, and faults no more than float64 does.
        is_emulated: whether it is TF32 on a device that has none.
    """

    policy: str
    label: str
    drift: float
    final_drift: float
    fault_rate: float
    seconds: list[float]
    peak_bytes: int
    holds: bool
    is_emulated: bool = False


class NoFloat64Error(SurefootError):
    """The env could be traced in float32, and then not in float64."""


def compare(
    env: Env,
    num_envs: int = 16,
    steps: int = 50,
    rounds: int = 3,
    bounds: Bounds | None = None,
    runaways: bool = True,
    *,
    always_emulates: bool = False,
) -> list[PolicyResult]:
    """Returns the cheapest policy first. The env must be on the JAX backend."""
    keys = jax.random.split(jax.random.PRNGKey(0), num_envs)
    random = np.random.default_rng(0)
    actions = random.uniform(-1, 1, (steps, num_envs, env.action_size)).astype(np.float32)
    emulates = always_emulates or not variants.device_has_tf32()
    start = jax.jit(Batch(TerminateOnFault(Precision(env), bounds, runaways=runaways)).reset)(keys)

    programs = {}
    for policy in POLICIES:
        with variants.arithmetic(env, policy, emulates and policy == "default"), _blaming(policy):
            batch = Batch(TerminateOnFault(Precision(env, policy), bounds, runaways=runaways))
            rollout, first = _rollout(batch), start
            if policy == "float64":
                trace = functools.partial(_traced, rollout, actions)
                like = jax.eval_shape(batch.reset, keys)
                first = variants.recast(start, variants.float64_like(like, traits_of(batch), trace))
            programs[policy] = (rollout.lower(first, actions).compile(), first)

    results: dict[str, PyTree] = {}
    seconds: dict[str, list[float]] = {policy: [] for policy in POLICIES}
    for _ in range(rounds + 1):
        for policy, (program, first) in programs.items():
            with variants.arithmetic(env, policy):
                began = time.perf_counter()
                results[policy] = jax.device_get(program(first, actions))
                seconds[policy].append(time.perf_counter() - began)

    def fault_rate(policy: str) -> float:
        _, fault, done = results[policy]
        first_end = np.argmax(done, axis=0)
        return float(np.mean(fault[first_end, np.arange(num_envs)] != 0))

    def drift(policy: str, step: int) -> float:
        gaps = np.abs(results[policy][0][step] - results["float64"][0][step]).max(axis=-1)
        return float(np.median(np.nan_to_num(gaps, nan=np.inf)))

    labels = {"default": "TF32, emulated" if emulates else "TF32"}
    early = min(DRIFT_STEPS, steps) - 1
    return [
        PolicyResult(
            policy,
            labels.get(policy, policy),
            drift(policy, early),
            drift(policy, -1),
            fault_rate(policy),
            [] if emulates and policy == "default" else seconds[policy][1:],
            _peak_bytes(program),
            drift(policy, early) <= DRIFT_LIMIT and fault_rate(policy) <= fault_rate("float64"),
            emulates and policy == "default",
        )
        for policy, (program, _) in programs.items()
    ]


def recommended(results: list[PolicyResult]) -> str:
    """The cheapest that holds. An emulation can rule TF32 out, but cannot vouch for it."""
    return next((x.policy for x in results if x.holds and not x.is_emulated), "float64")


@contextlib.contextmanager
def _blaming(policy: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        if policy != "float64":
            raise
        raise NoFloat64Error(f"this env cannot run in float64: {one_line(error)}") from error


def _traced(rollout: jax.stages.Wrapped, actions: np.ndarray, state: State) -> object:
    return rollout.trace(state, actions)


def _rollout(batch: Batch) -> jax.stages.Wrapped:
    def step(state: State, action: jax.Array) -> tuple[State, PyTree]:
        state = batch.step(state, action)
        return state, (jnp.asarray(physics_of(state).qpos), state.info["fault"], state.done)

    return jax.jit(lambda state, actions: jax.lax.scan(step, state, actions)[1])


def _peak_bytes(program: jax.stages.Compiled) -> int:
    use: Any = program.memory_analysis()
    return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
