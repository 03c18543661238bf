"""Turns a Playground or Brax randomizer into per-env model parameters."""

import functools
import inspect

import jax
import jax.numpy as jnp

from surefoot.core.env import RandomizationFn
from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree, path_name

Parameters = dict[str, jax.Array]  # The model's leaves that differ between envs, by name.

_MODEL_STREAM = 0x30DE1F1E  # Far from the small numbers that `jax.random.split` folds in.


def with_parameters(model: PyTree, parameters: Parameters) -> PyTree:
    return jax.tree.map_with_path(lambda path, x: parameters.get(path_name(path, "."), x), model)


class Randomizer:
    """Draws the leaves that a `randomization_fn` batches.

    Attributes:
        model: the model that drawn parameters go into.
    """

    def __init__(self, fn: RandomizationFn, model: PyTree, per_episode: bool) -> None:
        if model is None:
            raise SurefootError("randomization_fn needs an env with an `mjx_model` or a `sys`.")
        rng = inspect.signature(fn).parameters.get("rng")
        rebinds = isinstance(fn, functools.partial) and "rng" in fn.keywords
        if per_episode and rng is None and not rebinds:
            raise SurefootError(
                "Per-episode randomization calls randomization_fn(model, rng=keys), but "
                f"{fn!r} takes no `rng`. Pass the randomizer itself, or a functools.partial of it."
            )
        self._fn = functools.partial(fn, model)
        self._uses_reset_keys = per_episode or (rng is not None and rng.default is rng.empty)
        if self._uses_reset_keys:
            drawn = self._fn(rng=jax.random.split(jax.random.PRNGKey(0), 1))
        else:
            drawn = self._fn()
        self._bound = _batched_leaves(*drawn)
        # From the result, not the input: a randomizer may also make changes that all envs share.
        self.model = with_parameters(drawn[0], {k: v[0] for k, v in self._bound.items()})

    def draw(self, keys: jax.Array) -> Parameters:
        """Returns one env's parameters for each of the reset keys."""
        parameters = self._bound
        if self._uses_reset_keys:
            model_keys = jax.vmap(lambda key: jax.random.fold_in(key, _MODEL_STREAM))(keys)
            parameters = _batched_leaves(*self._fn(rng=model_keys))
        for name, value in parameters.items():
            if len(value) != len(keys):
                raise SurefootError(
                    f"randomization_fn made {len(value)} values of {name} for {len(keys)} envs. "
                    "Bind one key for each env on a device, or leave its `rng` unbound."
                )
        return jax.tree.map(jnp.copy, parameters)


def _batched_leaves(model: PyTree, in_axes: PyTree) -> Parameters:
    axes = jax.tree.map(
        lambda axis, part: jax.tree.map(lambda _: "shared" if axis is None else axis, part),
        in_axes,
        model,
        is_leaf=lambda axis: axis is None,
    )
    pairs = zip(jax.tree.leaves_with_path(model), jax.tree.leaves(axes), strict=True)
    return {
        path_name(path, "."): jnp.moveaxis(leaf, axis, 0)
        for (path, leaf), axis in pairs
        if axis != "shared"
    }
