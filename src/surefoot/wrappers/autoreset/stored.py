"""The part of a start's physics that is worth storing and restoring."""

from numbers import Integral

import jax
import jax.numpy as jnp
from mujoco import mjx

from surefoot.core.env import Env, State
from surefoot.core.errors import SurefootError, warn_of
from surefoot.core.state import physics_of
from surefoot.core.trees import PyTree, is_float, map_named
from surefoot.faults.recorder import recorded_fields
from surefoot.physics.reads import Fields, fields_read, is_public
from surefoot.physics.worlds import filled_from, per_world, restricted, select


def needed_by(env: Env | None, state: State) -> Fields | None:
    """The fields of the batch `state` that a single `env` needs for its step. None is all."""
    if env is None or not isinstance(data := physics_of(state), mjx.Data):
        return None
    if not isinstance(getattr(env, "action_size", None), Integral):
        return None
    found = []

    def analyze(state: State) -> None:
        action = jnp.zeros(env.action_size, state.reward.dtype)
        found.append(fields_read(lambda state: env.step(state, action), state))

    try:
        jax.eval_shape(jax.vmap(analyze), state)
    except SurefootError:  # The real step raises it too.
        return None
    except Exception as error:
        warn_of(error, "The env cannot step on a vector of floats, so resets copy all its physics")
        return None
    return found[0] | recorded_fields(data)


def only(physics: PyTree, fields: Fields | None, *, and_public: bool = False) -> PyTree:
    """Leaves the other fields out of a `per_world` tree."""
    if fields is None:
        return physics
    return map_named(
        lambda name, leaf: leaf if name in fields or (and_public and is_public(name)) else None,
        physics,
    )


def all_but(physics: PyTree, fields: Fields) -> PyTree:
    return map_named(lambda name, leaf: None if name in fields else leaf, physics)


def restored(done: jax.Array, start: PyTree, physics: PyTree) -> PyTree:
    """Gives the worlds that are done the fields that `start` has."""
    return filled_from(select(done, start, restricted(per_world(physics), start)), physics)


def scratch(start: PyTree, physics: PyTree) -> PyTree:
    """The floats of `physics` that `start` lacks, which a fault may leave NaN."""

    def unstored(leaf: jax.Array, stored: jax.Array | None) -> jax.Array | None:
        return leaf if stored is None and is_float(leaf) else None

    return jax.tree.map(unstored, per_world(physics), start)


def finite(scratch: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), scratch)


def without_nans(start: PyTree, physics: PyTree) -> PyTree:
    return filled_from(finite(scratch(start, physics)), physics)
