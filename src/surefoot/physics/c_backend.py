"""Runs an env's own code with C MuJoCo for its physics.

Calls of `mjx.step` and `mjx.forward` go to the host, and fill the same `mjx.Data`. So observations,
rewards, randomization, resets and wrappers are the env's own, and so is its batching.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.core.env import Env, State, physics_of, with_physics, without
from surefoot.core.errors import SurefootError, SurefootWarning, one_line
from surefoot.core.trees import PyTree
from surefoot.physics import c_models, c_worlds
from surefoot.physics.c_worlds import Worlds
from surefoot.upstream import envs, host_calls, mjx_fields, stepping
from surefoot.upstream.contract import fresh_containers, regularized
from surefoot.upstream.host_calls import Rows
from surefoot.upstream.mjx_fields import PUBLIC_FIELDS, STATE_FIELDS

NO_GRADIENTS = 'C MuJoCo has no gradients. Use impl="jax".'
NO_VISION = 'C MuJoCo has no vision: Warp renders from its own physics. Use impl="warp".'
_NOT_LOOKED_UP = (
    'impl="c" takes the place of `mjx.step`, which this env does not look up as it steps. Call it '
    "as mjx.step(model, data), and neither import nor store it by name."
)
_LEFT_ALONE = (
    *("ctrl", "qfrc_applied", "xfrc_applied", "eq_active", "mocap_pos", "mocap_quat"),
    "qfrc_inverse",
)
_WRITTEN = tuple(name for name in PUBLIC_FIELDS if name not in _LEFT_ALONE)
# The private fields that C lays out as MJX does. Contacts and constraint rows are not among them.
_ALIKE = (
    *("cinert", "cacc", "cfrc_int", "cfrc_ext", "subtree_linvel", "subtree_angmom"),
    *("ten_velocity", "actuator_velocity"),
)


@dataclasses.dataclass(frozen=True)
class CPhysics:
    """C MuJoCo in the place of MJX, for one env.

    Attributes:
        models: makes C's models from the env's.
        private_fields: those of `Data` that C fills. The others are None, so nothing stale is read.
        with_mjx: `Data` is whole instead, and MJX works out the others from C's state.
    """

    models: c_models.Models
    private_fields: tuple[str, ...] = ()
    with_mjx: bool = False

    def run(self, method: Callable[..., State], /, *args: PyTree, **kwargs: PyTree) -> State:
        """Calls an env's `reset` or `step`. Where such calls nest, the outermost prevails."""
        physics = outer if isinstance(outer := stepping.engine(), CPhysics) else self
        with stepping.taken_over_by(physics):
            state = method(*args, **kwargs)
        if physics.with_mjx or not isinstance(data := physics_of(state), mjx.Data):
            return state
        # The env may have made its `Data` beforehand, or have had MJX fill more of it.
        return with_physics(state, mjx_fields.stripped(data, physics.private_fields))

    def make_data(
        self, make: stepping.PhysicsFn, m: mjx.Model | mujoco.MjModel, *_: object, **__: object
    ) -> mjx.Data:
        if not self.models.fits(m):
            return make(m, impl="jax")
        data = mjx_fields.initial_data(self.models.compiled, self.private_fields)
        data = data.replace(qpos=jnp.array(m.qpos0, float))
        return data.replace(_impl=make(m, impl="jax")._impl) if self.with_mjx else data

    def forward(self, physics: stepping.PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
        return self._in_c(m, d, 0, physics)

    def step(self, physics: stepping.PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
        return self._in_c(m, d, 1, physics)

    def steps(self, m: mjx.Model, d: mjx.Data, count: int) -> mjx.Data | None:
        return None if self.with_mjx else self._in_c(m, d, count)

    def _in_c(
        self, m: mjx.Model, d: mjx.Data, steps: int, physics: stepping.PhysicsFn | None = None
    ) -> mjx.Data:
        model, parameters = self.models.split(m)
        c_worlds.require_supported(model)
        if steps:
            stepping.note_model(m)
        state = {name: x for name in STATE_FIELDS if jnp.size(x := getattr(d, name))}
        old = {name: getattr(d, name) for name in _WRITTEN}
        old |= {name: getattr(d._impl, name) for name in self.private_fields}
        shapes = {
            name: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x, 0.0))
            for name, x in old.items()
            if jnp.size(x)
        }
        new = old | host_calls.call(_Simulation(model, steps), state | parameters, shapes)
        if physics and self.with_mjx:
            impl = physics(m, d)._impl
        else:
            impl = mjx_fields.stripped(d, self.private_fields)._impl
        impl = impl.replace(**{name: new.pop(name) for name in self.private_fields})
        return d.replace(**new, _impl=impl)


@dataclasses.dataclass(frozen=True)
class _Simulation:
    model: mujoco.MjModel
    steps: int
    without_derivative: str = NO_GRADIENTS

    def compiled(self) -> Callable[[Rows, Rows], None]:
        # Devices that run one program each keep their own, or every call would change the models.
        idle: list[Worlds] = []
        devices = jax.local_device_count()

        def run(inputs: Rows, results: Rows) -> None:
            parameters = without(inputs, STATE_FIELDS)
            with c_models.without_warnings():
                if len(idle) < devices and all(x.changed(parameters).all() for x in idle):
                    idle.append(Worlds(self.model, len(inputs["time"])))
                if len(idle) > 1:
                    idle.sort(key=lambda x: np.count_nonzero(x.changed(parameters)))
                idle[0].run(self.steps, without(inputs, parameters), parameters, results)
                failure = idle[0].failure
            if failure:
                message = f"C MuJoCo gave up on an env, which is a fault: {failure}."
                warnings.warn(message, SurefootWarning, stacklevel=1)

        return run


def physics_for(env: Env) -> CPhysics:
    """The leanest with which this single env and its wrappers trace. Refuses what C cannot run."""
    if (compiled := envs.mj_model_of(env)) is None or envs.model_of(env) is None:
        raise SurefootError(
            'impl="c" needs an env with an `mj_model` and an `mjx_model`, and this one lacks them.'
        )
    if envs.renders(env):
        raise SurefootError(NO_VISION)
    models = c_models.Models(compiled)
    for private_fields in ((), _ALIKE):
        try:
            return _tried(CPhysics(models, private_fields), env)
        except SurefootError:
            raise
        except (AttributeError, TypeError, ValueError) as error:
            cause = error  # It read a field that is None. Any other cause shows again below.

    needs = "reads private fields of `Data`, such as contacts, which C MuJoCo lays out otherwise"
    if envs.model_of(env).impl != mjx.Impl.JAX:
        raise SurefootError(f'The env {needs}. Load it with impl="c" instead.') from cause
    try:
        mjx.make_data(mjx.put_model(compiled, impl="jax"), impl="jax")
    except NotImplementedError as error:
        raise SurefootError(
            f"The env {needs}, and MJX cannot supply them ({one_line(error)}). Read sensors."
        ) from cause
    physics = _tried(CPhysics(models, _ALIKE, with_mjx=True), env)
    warnings.warn(
        f"The env {needs}. MJX works those out from C's state, which is slow. Contact sensors "
        "come from C.",
        SurefootWarning,
        stacklevel=1,
    )
    return physics


def _tried(physics: CPhysics, env: Env) -> CPhysics:
    stepped: list[mjx.Model] = []

    def looked_up(step: stepping.PhysicsFn, m: mjx.Model, d: mjx.Data) -> mjx.Data:
        stepped.append(m)
        with stepping.noting_models(lambda _: None, alone=True):
            return step(m, d)

    def refuse(*_: mjx.Model) -> NoReturn:
        raise SurefootError(_NOT_LOOKED_UP)

    def episode() -> None:
        first = regularized(physics.run(env.reset, jax.random.PRNGKey(0)))
        # An env may count on the entries that `Episode` will add.
        entries = dict.fromkeys(("steps", "truncation", "episode_done"), first.done)
        first = first.replace(info=entries | first.info)
        physics.run(env.step, fresh_containers(first), jnp.zeros(env.action_size))

    with stepping.around("step", looked_up), stepping.noting_models(refuse):
        jax.eval_shape(episode)
    if not stepped:
        refuse()
    return physics


def building() -> contextlib.AbstractContextManager[None]:
    """In a block, an env that is built for C gets its `mjx.Model`, also one that MJX refuses."""
    return stepping.around("put_model", _put_model)


def _put_model(
    put: Callable[..., mjx.Model], m: mujoco.MjModel, *_: object, **__: object
) -> PyTree:
    try:
        return put(m, impl="jax")
    except NotImplementedError:
        return mjx_fields.model_container(
            m, put(mujoco.MjModel.from_xml_string("<mujoco/>"), impl="jax")
        )


def move_to_c(env: Env) -> None:
    """For good, and in the env itself: Playground's wrappers step `env.unwrapped`."""
    physics = vars(env)["surefoot_c_physics"] = physics_for(env)
    for name in (x for x in ("reset", "reset_from", "step") if hasattr(env, x)):
        vars(env)[name] = functools.partial(physics.run, getattr(env, name))
