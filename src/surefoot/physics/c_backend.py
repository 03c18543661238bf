"""Runs an env's own code with C MuJoCo for its physics.

Calls of `mjx.step` and `mjx.forward` become host callbacks, which fill the same `mjx.Data`. So
observations, rewards, randomization and wrappers are the env's own, and so is its batching.
"""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.core.env import Env
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.core.state import physics_of, with_physics
from surefoot.core.trees import PyTree, is_float, map_named, named_leaves
from surefoot.physics import c_worlds
from surefoot.upstream import envs, liveness, specs, stepping

IMPL = "c"
_PUBLIC = tuple(x.name for x in dataclasses.fields(mjx.Data) if x.name != "_impl")
# MuJoCo's `mjSTATE_INTEGRATION`: all that a step depends on.
_INPUTS = (
    *("time", "qpos", "qvel", "act", "history", "plastic", "plugin_state", "qacc_warmstart"),
    *("ctrl", "qfrc_applied", "xfrc_applied", "eq_active", "mocap_pos", "mocap_quat", "userdata"),
)
_ONLY_READ = ("ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos", "mocap_quat")
# The private fields that C lays out as MJX does. Contacts and constraint rows are not among them.
_PRIVATE = (
    *("cinert", "cacc", "cfrc_int", "cfrc_ext", "subtree_linvel", "subtree_angmom"),
    *("ten_velocity", "actuator_velocity"),
)


@contextlib.contextmanager
def stepping_in_c(env: Env) -> Iterator[None]:
    """In a block, whatever is traced of this single env and its wrappers steps in C."""
    if (compiled := envs.mj_model_of(env)) is None:
        raise SurefootError('impl="c" needs an env with an `mj_model`, and this one has none.')
    if lacking := _read_and_not_in_c(env):
        warnings.warn(
            f"The env reads {', '.join(lacking)} of `Data`, which C MuJoCo lays out otherwise. MJX "
            "works those out from C's state, and all the motion is C's.",
            SurefootWarning,
            stacklevel=1,
        )
    backend = _Backend(env, compiled, with_mjx=bool(lacking))
    with stepping.around("step", backend.step), stepping.around("forward", backend.forward):
        yield


class _Backend:
    def __init__(self, env: Env, compiled: mujoco.MjModel, with_mjx: bool) -> None:
        self._env, self._compiled, self._with_mjx = env, compiled, with_mjx

    def step(self, physics: stepping.PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
        return self._in_c("step", physics, m, d)

    def forward(self, physics: stepping.PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
        return self._in_c("forward", physics, m, d)

    def _in_c(
        self, call: c_worlds.Call, physics: stepping.PhysicsFn, m: mjx.Model, d: mjx.Data
    ) -> mjx.Data:
        compiled = self._compiled
        if _sizes(m) != _sizes(compiled):
            raise SurefootError(
                'impl="c" runs the env\'s `mj_model`, but the env steps a model of another size.'
            )
        changes = c_worlds.differences(m, compiled)
        if c_worlds.needs_full_inertia(compiled, changes):
            compiled = self._without_simple_bodies
            changes = c_worlds.differences(m, compiled)
        shared = {name: x for name, x in changes.items() if isinstance(x, np.ndarray)}
        varying = {name: x for name, x in changes.items() if name not in shared}

        leaves = named_leaves(d)
        outputs = {
            name.removeprefix("_impl/"): jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))
            for name, x in leaves.items()
            if _is_from_c(name, x)
        }
        inputs = {name: leaves[name] for name in _INPUTS if name in leaves and leaves[name].size}
        worlds = c_worlds.Worlds(compiled, shared, varying, call, outputs)
        results = jax.pure_callback(worlds, outputs, varying, inputs, vmap_method="broadcast_all")
        return map_named(
            lambda name, x: results[name.removeprefix("_impl/")] if _is_from_c(name, x) else x,
            physics(m, d) if self._with_mjx else d,
        )

    @functools.cached_property
    def _without_simple_bodies(self) -> mujoco.MjModel:
        if (spec := specs.spec_of(self._env)) is not None:
            for body in spec.bodies:
                body.simple = False
            if _sizes(compiled := spec.compile()) == _sizes(self._compiled):
                return compiled
        raise SurefootError(
            "The env moves an inertial frame or a joint, which C MuJoCo ignores in a body that it "
            'compiled as simple. Give such bodies simple="false", or give the env an `xml_path`.'
        )


def _sizes(model: mjx.Model | mujoco.MjModel) -> tuple[int, ...]:
    return model.nq, model.nv, model.nu, model.nbody, model.ngeom, model.nsensordata


def _is_from_c(name: str, leaf: jax.Array) -> bool:
    is_written = name in _PUBLIC and name not in _ONLY_READ
    is_alike = is_written or (name.startswith("_impl/") and name.partition("/")[2] in _PRIVATE)
    return is_alike and is_float(leaf) and 0 not in np.shape(leaf)


def _read_and_not_in_c(env: Env) -> list[str]:
    """The results of the physics that C cannot give, and that the env's own code depends on."""
    stepped: list[mjx.Model] = []
    unseen: list[mjx.Model] = []
    lacking: dict[str, jax.Array] = {}

    def stand_in(_physics: stepping.PhysicsFn, _m: mjx.Model, d: mjx.Data) -> mjx.Data:
        return map_named(lambda name, x: lacking[name].astype(x.dtype) if name in lacking else x, d)

    def step(physics: stepping.PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
        stepped.append(m)
        return stand_in(physics, m, d)

    def episode(probes: dict[str, jax.Array], steps: int) -> PyTree:
        lacking.update(probes)
        # New functions each time, or an env's own `jit` would keep the probes of an earlier trace.
        with (
            stepping.around("step", functools.partial(step)),
            stepping.around("forward", functools.partial(stand_in)),
            stepping.noting_models(lambda model: unseen.append(model)),
        ):
            states = [env.reset(jax.random.PRNGKey(0))]
            for _ in range(steps):
                states.append(env.step(states[-1], jnp.zeros(env.action_size)))
        return states

    def seen_by_the_user(probes: dict[str, jax.Array]) -> PyTree:
        states = episode(probes, steps=2)
        inputs = [named_leaves(physics_of(state)) for state in states]
        return [with_physics(x, None) for x in states], [list(map(x.get, _INPUTS)) for x in inputs]

    (first,) = jax.eval_shape(lambda: episode({}, steps=0))
    fields = named_leaves(physics_of(first))
    probes = {k: x for k, x in fields.items() if k.startswith("_impl/") and not _is_from_c(k, x)}
    program = jax.make_jaxpr(seen_by_the_user)(probes)
    if unseen or not stepped:
        raise SurefootError(
            'impl="c" takes the place of `mjx.step`, which this env does not look up as it steps. '
            "Call it as mjx.step(model, data), and neither import nor store it by name."
        )
    is_read = liveness.live_inputs(program, [True] * len(program.out_avals))
    read = itertools.compress(sorted(probes), is_read)
    return [name.removeprefix("_impl/").replace("/", ".") for name in read]
