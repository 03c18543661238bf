"""Turns a Playground or Brax randomizer into per-env model parameters."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.typing import ArrayLike
from mujoco import mjx

from surefoot.core.env import Env, RandomizationFn, without
from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree, is_traced, named_leaves, path_name
from surefoot.physics import constants, corrections, reach
from surefoot.physics.constants import INERTIA, InertialConstants, geom_bounds
from surefoot.upstream import envs, mjx_fields, simple_bodies, stepping
from surefoot.upstream.patching import assigned

Parameters = dict[str, jax.Array]  # The model's leaves that differ between envs, by name.
Derivation = Callable[[mjx.Model], Parameters]

_MODEL_STREAM = 0x30DE1F1E  # Far from the small numbers that `jax.random.split` folds in.
_SAMPLE = 64  # Draws that are looked at before any is used.
_POOL = 1024  # The draws to choose from, of a randomizer that cannot be traced.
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
_OF_TRACING = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_stepped_models: contextvars.ContextVar[list[mjx.Model]] = contextvars.ContextVar("stepped_models")


def with_parameters(model: PyTree, parameters: Parameters) -> PyTree:
    return jax.tree.map_with_path(lambda path, x: parameters.get(path_name(path, "."), x), model)


@dataclasses.dataclass(frozen=True, eq=False)
class Template:
    """The model that drawn parameters go into.

    Attributes:
        model: the env's own, with room for what is drawn.
        compiled: C's counterpart, if it is no longer the env's `mj_model`.
    """

    model: PyTree
    compiled: mujoco.MjModel | None = None

    @classmethod
    def of(cls, env: Env, model: PyTree, draws: Mapping[str, ArrayLike]) -> "Template":
        """`draws` are some or all of those to come."""
        own = envs.mj_model_of(env)
        if not isinstance(model, mjx.Model) or own is None or own.nbody != model.nbody:
            return cls(model)
        fields = {name: draws.get(name, getattr(model, name)) for name in simple_bodies.COUPLING}
        if any(is_traced(fields[name]) for name in fields.keys() & draws.keys()):
            coupled = simple_bodies.moving(own)
        else:
            coupled = simple_bodies.coupled_by(
                own, {k: x for k, x in fields.items() if not is_traced(x)}
            )
        in_c = envs.c_physics_of(env) is not None
        if in_c:  # It takes the marks, and makes its own model.
            simple = np.where(coupled, 0, own.body_simple).astype(own.body_simple.dtype)
            model = model.replace(body_simple=simple, dof_simplenum=0 * own.dof_simplenum)
        if not coupled.any():
            return cls(model)
        compiled = simple_bodies.with_whole_inertia(own, coupled)
        with jax.core.eval_context():
            return cls(model if in_c else simple_bodies.put_again(model, own, compiled), compiled)

    @contextlib.contextmanager
    def given_to(self, env: Env, parameters: Parameters) -> Iterator[None]:
        """In a block, the env has this model, with one env's parameters in it."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(envs.using_model(env, with_parameters(self.model, parameters)))
            stack.enter_context(corrections.already_checked(frozenset(parameters)))
            if self.compiled is not None and not envs.c_physics_of(env):
                for name in ("make_jax_data", "make_warp_data"):
                    stack.enter_context(stepping.around(name, _DataFor(self.compiled)))
            yield


@dataclasses.dataclass(frozen=True)
class _DataFor:
    """JAX's caches keep a hook, so it must hold no array that may be traced."""

    compiled: mujoco.MjModel

    def __call__(self, make: stepping.PhysicsFn, m: PyTree, *args: object) -> mjx.Data:
        own = self.compiled
        is_envs = isinstance(m, mujoco.MjModel) and (m.nv, m.nbody) == (own.nv, own.nbody)
        return make(own if is_envs else m, *args)


class Randomizer:
    """Draws the leaves that a `randomization_fn` batches, and those that are derived from them."""

    def __init__(self, fn: RandomizationFn, env: Env, per_episode: bool, recompute: bool) -> None:
        model, mj_model = envs.model_of(env), envs.mj_model_of(env)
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
        self._pool: Parameters | None = None
        _require_callable(self._fn, self._uses_reset_keys)

        def sample() -> tuple[PyTree, PyTree]:
            return self._fn(rng=_keys(_SAMPLE)) if self._uses_reset_keys else self._fn()

        drawn, in_axes = _traced_or_else(sample, sample)
        reach.require_declared_axes(model, drawn, in_axes)
        self._bound = _batched_leaves(drawn, in_axes)
        # From the result, not the input: a randomizer may also make changes that all envs share.
        first = with_parameters(drawn, {k: v[0] for k, v in self._bound.items()})

        self._derivations: list[Derivation] = []
        self._from_c: Callable[[Parameters, int], Parameters] | None = None
        if isinstance(model, mjx.Model):
            varying = _varying_rows(model, self._bound)
            reach.require_reach(first, mj_model, varying, self._bound.get("geom_friction"))
            if drawn.geom_size is not model.geom_size:
                self._derivations.append(geom_bounds)
                first = _with_room_on_terrain(first, self._bound)
        self.template = Template.of(env, first, self._bound)
        if recompute and isinstance(model, mjx.Model) and mj_model is not None:
            in_c = envs.c_physics_of(env) is not None
            self._add_constants(
                self.template.compiled or mj_model, _shared_changes(model, first, self._bound), in_c
            )

    def draw(self, keys: jax.Array) -> Parameters:
        """Returns one env's parameters for each of the reset keys."""
        parameters = self._bound
        if self._uses_reset_keys:
            parameters = self._drawn(
                jax.vmap(lambda key: jax.random.fold_in(key, _MODEL_STREAM))(keys)
            )
        for name, value in parameters.items():
            if len(value) != len(keys):
                raise SurefootError(
                    f"randomization_fn made {len(value)} values of {name} for {len(keys)} envs. "
                    "Bind one key for each env on a device, or leave its `rng` unbound."
                )
        derived = jax.vmap(self._derived, axis_size=len(keys))(parameters)
        if self._from_c:
            derived |= self._from_c(parameters, len(keys))
        return jax.tree.map(jnp.copy, derived | parameters)

    @contextlib.contextmanager
    def reaching_physics(self) -> Iterator[None]:
        """Refuses an env that steps MJX in this block, but never with the drawn parameters."""
        models: list[mjx.Model] = []
        with assigned(_stepped_models, models), stepping.noting_models(_note_model):
            yield
        for name in self._bound if models else ():
            if name.startswith(_ONLY_BRAXS):
                if _MUJOCOS_TWINS.get(name) in self._bound:  # One randomizer for all backends.
                    continue
                raise reach.refusal(name, "the mjx backend reads only MuJoCo's fields of `sys`.")
            if not any(is_traced(named_leaves(x, ".").get(name)) for x in models):
                raise reach.refusal(
                    name,
                    "the env steps a model that it stored elsewhere. Read `self.mjx_model` in "
                    "every step, and keep no copy in a closure, a partial or another object.",
                )

    def _drawn(self, keys: jax.Array) -> Parameters:
        def fill_pool() -> None:
            self._pool = _batched_leaves(*self._fn(rng=_keys(_POOL)))

        if self._pool is None:
            traced = _traced_or_else(lambda: _batched_leaves(*self._fn(rng=keys)), fill_pool)
            if traced is not None:
                return traced
        index = jax.vmap(lambda key: jax.random.randint(key, (), 0, _POOL))(keys)
        return jax.tree.map(lambda draws: jnp.asarray(draws)[index], self._pool)

    def _add_constants(self, compiled: mujoco.MjModel, shared: Parameters, in_c: bool) -> None:
        """Only those that can change. C MuJoCo derives the inertial ones by itself."""

        def for_all(parameters: Parameters, count: int) -> Parameters:
            return {
                k: jnp.broadcast_to(x, (count, *x.shape)) for k, x in shared.items()
            } | parameters

        changed, names = {*self._bound, *shared}, set[str]()
        has_geometry = compiled.neq or compiled.ntendon or compiled.na
        if has_geometry and changed & constants.GEOMETRY:
            in_c_mujoco = constants.GeometricConstants(compiled)
            few = {k: x[:8] for k, x in self._bound.items()}
            few = for_all(few, max(map(len, few.values()), default=1))
            is_known = not any(map(is_traced, few.values()))
            names = in_c_mujoco.changed_by(jax.device_get(few)) if is_known else {*constants.ALL}
        if in_c:
            names &= {*constants.OF_POSES}
        if names:
            known = constants.OF_POSES if in_c else constants.ALL
            wanted = tuple(x for x in known if x not in shared)
            self._from_c = lambda draws, count: in_c_mujoco(wanted, for_all(draws, count), count)
        elif changed & INERTIA and not in_c:
            derive = InertialConstants(compiled)
            self._derivations.append(lambda model: without(derive(model), shared))

    def _derived(self, parameters: Parameters) -> Parameters:
        model = with_parameters(self.template.model, parameters)
        return {
            name: value.astype(getattr(model, name).dtype)
            for derive in self._derivations
            for name, value in derive(model).items()
            if value.size
        }


def _with_room_on_terrain(model: mjx.Model, draws: Parameters) -> mjx.Model:
    sizes = draws.get("geom_size", model.geom_size[None])
    largest = geom_bounds(model.replace(geom_size=sizes.max(axis=0)))["geom_rbound"]
    if is_traced(largest):
        return model
    return mjx_fields.with_reach_on_terrain(model, _ROOM * np.asarray(largest))


def _shared_changes(own: mjx.Model, first: mjx.Model, drawn: Parameters) -> Parameters:
    """The fields that the randomizer changes alike for all envs."""
    before = named_leaves(own, ".")

    def differs(name: str, new: jax.Array) -> bool:
        old: PyTree = before.get(name)
        return new is not old and (is_traced(new) or is_traced(old) or not np.array_equal(new, old))

    return {k: x for k, x in without(named_leaves(first, "."), drawn).items() if differs(k, x)}


def _require_callable(fn: RandomizationFn, takes_rng: bool) -> None:
    try:
        inspect.signature(fn).bind(**{"rng": None} if takes_rng else {})
    except (TypeError, ValueError) as error:
        raise SurefootError(
            f"A randomizer is called with just `model` and `rng`, and this one is {error}. Give "
            "its other arguments defaults, or bind them with functools.partial."
        ) from error


def _keys(count: int) -> jax.Array:
    return jax.random.split(jax.random.PRNGKey(0), count)


def _traced_or_else(traced: Callable[[], PyTree], at_once: Callable[[], PyTree]) -> PyTree:
    """Playground never traces a randomizer, so one may use NumPy, or branch on a value."""
    try:
        return traced()
    except (TypeError, ValueError, IndexError, SurefootError) as error:
        if not _is_of_tracing(error):
            raise
    with jax.core.eval_context():
        return at_once()


def _is_of_tracing(error: BaseException | None) -> bool:
    """NumPy raises an error of its own from JAX's."""
    return error is not None and (isinstance(error, _OF_TRACING) or _is_of_tracing(error.__cause__))


def _note_model(model: mjx.Model) -> None:
    _stepped_models.get([]).append(model)


def _varying_rows(model: mjx.Model, drawn: Parameters) -> reach.Varying:
    """Leaves out what never differs from the model, and what is only known once a trace runs."""
    own, varying = named_leaves(model, "."), {}
    for name, values in drawn.items():
        if name in own and not (is_traced(values) or is_traced(own[name])):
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
