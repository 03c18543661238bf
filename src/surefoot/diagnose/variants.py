"""The same env under another precision, for comparing the two from one state."""

import contextlib
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from surefoot.core.env import Env, State, physics_of, with_info, with_physics, without
from surefoot.core.errors import SurefootError
from surefoot.core.trees import cast_floats
from surefoot.envs import recipes
from surefoot.faults.recipes import recipe_of
from surefoot.physics.precision import emulated_tf32, float64_data
from surefoot.physics.support import require_whole_model
from surefoot.upstream import envs, xla
from surefoot.upstream.envs import Traits


def device_has_tf32() -> bool:
    return xla.has_tf32(jax.local_devices()[0])


def on_jax_backend(env: Env) -> Env | None:
    """Returns the env itself, its twin on JAX, or None if there can be no twin."""
    if envs.impl_of(env) == "jax":
        return env
    recipe = recipe_of(env)
    if recipe["unknown_wrappers"]:
        return None
    try:
        twin = recipes.build(recipe | {"impl": "jax"})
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
