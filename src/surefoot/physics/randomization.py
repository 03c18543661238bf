"""Turns a Playground or Brax randomizer into per-env model parameters."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.core.env import RandomizationFn
from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree, named_leaves, path_name
from surefoot.physics import reach
from surefoot.physics.geom_bounds import geom_bounds
from surefoot.physics.inertial_constants import InertialConstants
from surefoot.upstream import model_fields, stepping

Parameters = dict[str, jax.Array]  # The model's leaves that differ between envs, by name.
Derivation = Callable[[mjx.Model], Parameters]

_MODEL_STREAM = 0x30DE1F1E  # Far from the small numbers that `jax.random.split` folds in.
_SAMPLE = 64  # Draws that are looked at before any is used.
_ROOM = 1.25  # For geoms larger than any in that sample.
_ONLY_BRAXS = ("link.", "dof.", "actuator.gear", "actuator.gain", "actuator.bias", "actuator.force")
_MUJOCOS_TWINS = {
    "link.inertia.mass": "body_mass",
    "link.inertia.i": "body_inertia",
    "link.inertia.transform.pos": "body_ipos",
    "dof.armature": "dof_armature",
    "dof.damping": "dof_damping",
    "dof.stiffness": "jnt_stiffness",
    "actuator.gear": "actuator_gear",
    "actuator.gain": "actuator_gainprm",
    "actuator.bias_q": "actuator_biasprm",
    "actuator.bias_qd": "actuator_biasprm",
    "actuator.force_range": "actuator_forcerange",
}
_stepped_models: contextvars.ContextVar[list[mjx.Model]] = contextvars.ContextVar("stepped_models")


def with_parameters(model: PyTree, parameters: Parameters) -> PyTree:
    return jax.tree.map_with_path(lambda path, x: parameters.get(path_name(path, "."), x), model)


class Randomizer:
    """Draws the leaves that a `randomization_fn` batches, and those that are derived from them.

    Attributes:
        model: the model that drawn parameters go into.
    """

    def __init__(
        self,
        fn: RandomizationFn,
        model: PyTree,
        per_episode: bool,
        mj_model: mujoco.MjModel | None = None,
        recompute: bool = False,
    ) -> None:
        if model is None:
            raise SurefootError(
                "randomization_fn needs an env with an `mjx_model` or a `sys`, and so does a "
                "domain_randomize in the env's file. Turn randomization off."
            )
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
            drawn, in_axes = self._fn(rng=jax.random.split(jax.random.PRNGKey(0), _SAMPLE))
        else:
            drawn, in_axes = self._fn()
        reach.require_declared_axes(model, drawn, in_axes)
        self._bound = _batched_leaves(drawn, in_axes)
        # From the result, not the input: a randomizer may also make changes that all envs share.
        self.model = with_parameters(drawn, {k: v[0] for k, v in self._bound.items()})

        self._derivations: list[Derivation] = []
        if isinstance(model, mjx.Model):
            varying = _varying_rows(model, self._bound)
            reach.require_reach(self.model, mj_model, varying, self._bound.get("geom_friction"))
            if drawn.geom_size is not model.geom_size:
                self._derivations.append(geom_bounds)
                self._make_room_on_terrain()
        if recompute:
            if not isinstance(model, mjx.Model) or mj_model is None:
                raise SurefootError("recompute=True needs an env with an `mj_model`.")
            self._derivations.append(InertialConstants(mj_model))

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
        derived = jax.vmap(self._derived, axis_size=len(keys))(parameters)
        return jax.tree.map(jnp.copy, derived | parameters)

    @contextlib.contextmanager
    def reaching_physics(self) -> Iterator[None]:
        """Refuses an env that steps MJX in this block, but never with the drawn parameters."""
        models: list[mjx.Model] = []
        token = _stepped_models.set(models)
        try:
            with stepping.noting_models(_note_model):
                yield
        finally:
            _stepped_models.reset(token)
        for name in self._bound if models else ():
            if name.startswith(_ONLY_BRAXS):
                if _MUJOCOS_TWINS.get(name) in self._bound:  # One randomizer for all backends.
                    continue
                raise reach.refusal(name, "the mjx backend reads only MuJoCo's fields of `sys`.")
            if not any(_is_traced(named_leaves(x, ".").get(name)) for x in models):
                raise reach.refusal(
                    name,
                    "the env steps a model that it stored elsewhere. Read `self.mjx_model` in "
                    "every step, and keep no copy in a closure, a partial or another object.",
                )

    def _derived(self, parameters: Parameters) -> Parameters:
        model = with_parameters(self.model, parameters)
        return {
            name: value.astype(getattr(model, name).dtype)
            for derive in self._derivations
            for name, value in derive(model).items()
            if value.size
        }

    def _make_room_on_terrain(self) -> None:
        sizes = self._bound.get("geom_size", self.model.geom_size[None])
        largest = geom_bounds(self.model.replace(geom_size=sizes.max(axis=0)))["geom_rbound"]
        if not _is_traced(largest):
            self.model = model_fields.with_reach_on_terrain(self.model, _ROOM * np.asarray(largest))


def _note_model(model: mjx.Model) -> None:
    _stepped_models.get([]).append(model)


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _varying_rows(model: mjx.Model, drawn: Parameters) -> reach.Varying:
    """Leaves out what never differs from the model, and what is only known once a trace runs."""
    own, varying = named_leaves(model, "."), {}
    for name, values in drawn.items():
        if name in own and not (_is_traced(values) or _is_traced(own[name])):
            differs = np.asarray(values) != np.asarray(own[name])
            varying[name] = differs.any(axis=(0, *range(2, differs.ndim)))
    return {name: rows for name, rows in varying.items() if rows.any()}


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
