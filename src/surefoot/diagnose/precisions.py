"""Runs an env under another precision, and compares the policies from the same starts."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.env import Env, State, physics_of, with_info, with_physics, without
from surefoot.core.errors import SurefootError, one_line
from surefoot.core.trees import PyTree, cast_floats
from surefoot.envs import building
from surefoot.faults.env_spec import spec_of
from surefoot.physics.precision import POLICIES, PrecisionPolicy, emulated_tf32, float64_data
from surefoot.physics.support import require_whole_model
from surefoot.upstream import envs, xla
from surefoot.upstream.envs import Traits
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
        fault_rate: the fraction of envs that had a fault.
        holds: whether it drifts little, and faults no more than float64 does.
        is_emulated: whether it is TF32 on a device that has none.
    """

    policy: str
    label: str
    drift: float
    final_drift: float
    fault_rate: float
    holds: bool
    is_emulated: bool


def compare(
    env: Env,
    num_envs: int = 16,
    steps: int = 50,
    bounds: Bounds | None = None,
    runaways: bool = True,
) -> list[PolicyResult]:
    """Returns the cheapest policy first. The env must be on the JAX backend."""
    keys = jax.random.split(jax.random.PRNGKey(0), num_envs)
    random = np.random.default_rng(0)
    actions = jnp.asarray(random.uniform(-1, 1, (steps, num_envs, env.action_size)), jnp.float32)
    start = jax.jit(Batch(TerminateOnFault(Precision(env), bounds, runaways=runaways)).reset)(keys)

    def roll_out(policy: PrecisionPolicy) -> tuple[np.ndarray, float]:
        batch = Batch(TerminateOnFault(Precision(env, policy), bounds, runaways=runaways))

        def step(state: State, action: jax.Array) -> tuple[State, PyTree]:
            state = batch.step(state, action)
            return state, (jnp.asarray(physics_of(state).qpos), state.info["fault"], state.done)

        rollout, first = jax.jit(lambda state: jax.lax.scan(step, state, actions)[1]), start
        if policy == "float64":
            like = jax.eval_shape(batch.reset, keys)
            first = recast(start, float64_like(like, envs.traits_of(batch), rollout.trace))
        qpos, fault, done = jax.device_get(rollout(first))
        return qpos, float(np.mean(fault[np.argmax(done, axis=0), np.arange(num_envs)] != 0))

    runs, emulated = {}, None if device_has_tf32() else "default"
    for policy in POLICIES:
        try:
            with arithmetic(env, policy, policy == emulated):
                runs[policy] = roll_out(policy)
        except (TypeError, ValueError) as error:
            if policy != "float64":
                raise
            raise SurefootError(f"this env cannot run in float64: {one_line(error)}") from error

    results, (exact, exact_rate) = [], runs["float64"]
    for policy, (qpos, rate) in runs.items():
        drifts = np.median(np.nan_to_num(abs(qpos - exact).max(axis=-1), nan=np.inf), axis=1)
        early, final = float(drifts[:DRIFT_STEPS][-1]), float(drifts[-1])
        label = "TF32, emulated" if policy == emulated else policy.replace("default", "TF32")
        holds = early <= DRIFT_LIMIT and rate <= exact_rate
        results.append(PolicyResult(policy, label, early, final, rate, holds, policy == emulated))
    return results


def device_has_tf32() -> bool:
    return xla.has_tf32(jax.local_devices()[0])


def on_jax_backend(env: Env) -> Env | None:
    """Returns the env itself, its twin on JAX, or None if there can be no twin."""
    if envs.impl_of(env) == "jax":
        return env
    spec = spec_of(env)
    if spec["unknown_wrappers"]:
        return None
    try:
        twin = building.build(spec | {"impl": "jax"})
        require_whole_model(twin)
    except (SurefootError, NotImplementedError):  # MJX's JAX backend lacks some of Warp's features.
        return None
    return twin if envs.impl_of(twin) == "jax" else None


@contextlib.contextmanager
def arithmetic(env: Env, policy: str, emulate_tf32: bool = False) -> Iterator[None]:
    """Build, trace and run the env's wrappers in this block to get `policy` in any process."""
    with contextlib.ExitStack() as stack:
        if policy == "float64":
            stack.enter_context(jax.enable_x64(True))
            if (model := envs.model_of(env)) is not None:
                stack.enter_context(envs.using_model(env, cast_floats(model, jnp.float64)))
                stack.enter_context(float64_data())
        elif emulate_tf32:
            stack.enter_context(emulated_tf32())
        yield


def float64_like(start: State, traits: Traits, step: Callable[[State], object]) -> State:
    """The types in which an env's `step` runs in float64, given those of its start there.

    Its float32 `info` may meet float64 values in a loop or a branch, or float32 constants.
    """

    def widened(state: State, with_its_info: bool) -> State:
        state = with_physics(state, cast_floats(physics_of(state), jnp.float64))
        own = without(state.info, {key.name for key in traits.info_keys})
        return with_info(state, **cast_floats(own, jnp.float64)) if with_its_info else state

    widest, plain = (jax.eval_shape(lambda x, b=b: widened(x, b), start) for b in (True, False))
    if jax.tree.leaves(widest) == jax.tree.leaves(plain):
        return plain
    try:
        step(widest)
    except TypeError:
        return plain
    return widest


def recast(state: State, like: State) -> State:
    """Gives a state the dtypes of another precision. A reset would draw other random numbers."""
    leaves = zip(jax.tree.leaves(state), jax.tree.leaves(like), strict=True)
    converted = [x if x.dtype == y.dtype else jnp.asarray(x, y.dtype) for x, y in leaves]
    return jax.tree.unflatten(jax.tree.structure(like), converted)
