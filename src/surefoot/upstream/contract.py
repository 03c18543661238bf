"""Gives an env's states the steady structure and types that Brax's trainers demand."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jax.typing import ArrayLike, DTypeLike

from surefoot.core.env import Env, Observation, Shapes, State
from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree, is_float
from surefoot.upstream.xla import varying_like


def fresh_containers(state: State) -> State:
    """Copies every dict and list, because envs change `info` and `metrics` in place."""
    return jax.tree.map(lambda leaf: leaf, state)


def regularized(state: State) -> State:
    """Gives a start the types that Brax needs: arrays, none weak, and float signals."""

    _require_numbers(state)

    def as_float(leaf: jax.Array) -> jax.Array:
        if not is_float(leaf):
            return jnp.asarray(leaf, float)
        # In half precision, the clock and the totals would stop counting.
        return _as_type(leaf, jnp.promote_types(jax.typeof(leaf).dtype, jnp.float32))

    reward, done, metrics = jax.tree.map(as_float, (state.reward, state.done, state.metrics))
    state = state.replace(reward=reward, done=done, metrics=metrics)
    return jax.tree.map(lambda leaf: _as_type(leaf, jax.typeof(leaf).dtype), state)


def conformed(new: State, old: State) -> State:
    """Gives the result of a step the structure and dtypes of its input, or says why it can't."""
    _require_numbers(new)
    # An env that builds its dicts afresh drops the entries that wrappers have added.
    new = new.replace(info={**old.info, **new.info}, metrics={**old.metrics, **new.metrics})
    if _shapes(new.obs) != _shapes(old.obs):  # A wrapper further out may be reshaping it.
        old = old.replace(obs=new.obs)
    if len({jax.tree.structure(new), jax.tree.structure(old)}) > 1:
        before, after = (
            {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)}
            for state in (old, new)
        )
        changed = ", ".join(f"state{path}" for path in sorted(before ^ after))
        raise SurefootError(
            f"The env's reset and step disagree on the structure of {changed or 'the state'}. "
            "Create in reset every entry that step sets."
        )
    return jax.tree.map_with_path(_conform_leaf, new, old)


def writes_info(env: Env, state: State, action: jax.Array, key: str) -> bool:
    """Whether the env's step sets `info[key]`, rather than passing it on or dropping it."""

    def entry(old: PyTree, state: State, action: jax.Array) -> PyTree:
        state = fresh_containers(state.replace(info=state.info | {key: old}))
        return env.step(state, action).info.get(key, old)

    program = jax.make_jaxpr(entry)(state.info[key], state, action).jaxpr
    sources = _sources(program, range(len(program.invars)))
    return sources != list(range(len(sources)))


def _sources(program: Jaxpr, inputs: Iterable[int | None]) -> list[int | None]:
    """For each output, the label of the input that it is a copy of, if any."""
    source = dict(zip(map(id, program.invars), inputs, strict=True))
    for eqn in program.eqns:
        given, made = [source.get(id(x)) for x in eqn.invars], []
        if eqn.primitive.name == "select_n" and len(set(given[1:])) == 1:
            made = given[1:]
        elif eqn.primitive.name in ("convert_element_type", "copy"):
            made = given
        elif eqn.primitive.name in ("jit", "remat2", "checkpoint"):
            made = _sources(getattr(eqn.params["jaxpr"], "jaxpr", eqn.params["jaxpr"]), given)
        source |= zip(map(id, eqn.outvars), made, strict=False)
    return [source.get(id(x)) for x in program.outvars]


def require_same_obs(new: State, old: State) -> None:
    if _shapes(new.obs) != _shapes(old.obs):
        raise SurefootError(
            f"obs has the shape {_shapes(old.obs)} before the env's step and {_shapes(new.obs)} "
            "after it. Make reset and step agree, and put wrappers that change it further in."
        )


def _require_numbers(state: State) -> None:
    for path, leaf in jax.tree.leaves_with_path(state):
        try:
            jax.typeof(leaf)
        except TypeError as error:
            raise SurefootError(
                f"state{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, and JAX can only "
                "carry numbers and arrays. Keep it on the env, or store a number in its place."
            ) from error


def _shapes(tree: Observation) -> Shapes:
    return jax.tree.map(jnp.shape, tree)


def _conform_leaf(path: jax.tree_util.KeyPath, new: ArrayLike, old: ArrayLike) -> jax.Array:
    after, before = jax.typeof(new), jax.typeof(old)
    if after.shape != before.shape or (is_float(new) and not is_float(old)):
        raise SurefootError(
            f"state{jax.tree_util.keystr(path)} is {before.dtype}{list(before.shape)} before the "
            f"env's step and {after.dtype}{list(after.shape)} after it. Create it in reset with "
            "the shape and dtype that step gives it."
        )
    return varying_like(_as_type(new, before.dtype), old)


def _as_type(leaf: ArrayLike, dtype: DTypeLike) -> jax.Array:
    if isinstance(leaf, jax.Array) and leaf.dtype == dtype and not jax.typeof(leaf).weak_type:
        return leaf
    return jnp.asarray(leaf, dtype)
