"""Turns the `mjx.Model` that an env steps into C MuJoCo's model, and each world's parameters."""

import contextlib
import copy
import dataclasses
import threading
from collections.abc import Iterator, Mapping

import jax
import mujoco
import mujoco.batch
import numpy as np
from mujoco import mjx

from surefoot.core.errors import SurefootError
from surefoot.upstream import simple_bodies

# C derives these from the other fields, to take short cuts that MJX does not take.
_SHORT_CUTS = (
    *("body_sameframe", "geom_sameframe", "site_sameframe", "body_simple", "dof_simplenum"),
    *("M_rowadr", "M_rownnz", "M_colind", "dof_Madr", "dof_M0", "body_subtreemass"),
)
_SIZES = ("nq", "nv", "nu", "na", "nbody", "ngeom", "nsite", "npair", "neq", "nsensordata")
_ONE_AT_A_TIME = threading.RLock()  # MuJoCo has one handler of warnings for the process.


class Models:
    """As on MJX, the env's `mjx.Model` decides, and later changes to its `mj_model` do not."""

    def __init__(self, compiled: mujoco.MjModel) -> None:
        self.compiled = copy.copy(compiled)
        self._made: dict[tuple[object, ...], mujoco.MjModel] = {}

    def fits(self, model: mjx.Model | mujoco.MjModel) -> bool:
        return all(getattr(model, name) == getattr(self.compiled, name) for name in _SIZES)

    def split(self, model: mjx.Model) -> tuple[mujoco.MjModel, dict[str, jax.Array]]:
        """The model that all worlds share, and the traced fields, named as in "opt.timestep"."""
        if not self.fits(model):
            raise SurefootError(
                'impl="c" runs the env\'s `mj_model`, but the env steps a model of another size.'
            )
        base = self.compiled
        shared, traced = differences(model, base)
        # A randomizer has marked the bodies that it moves. An env's own code may move any.
        coupled = np.asarray(model.body_simple) != base.body_simple
        if traced.keys() & simple_bodies.COUPLING and np.any(model.dof_simplenum):
            coupled = simple_bodies.moving(base)
        for name in traced.keys() - mujoco.batch.MODEL_FIELDS:
            raise SurefootError(
                f'C MuJoCo has one {name} for all envs. Leave it as it is, or use impl="jax".'
            )
        key = (coupled.tobytes(), *((name, value.tobytes()) for name, value in shared.items()))
        if key not in self._made:
            base = simple_bodies.with_whole_inertia(base, coupled) if coupled.any() else base
            self._made[key] = with_values(base, shared)
        return self._made[key], traced


def with_values(compiled: mujoco.MjModel, values: Mapping[str, np.ndarray]) -> mujoco.MjModel:
    """A copy with those of these fields that it has, and with the constants that follow them."""
    values = {name: x for name, x in values.items() if _has_like(compiled, name, x)}
    coupled = simple_bodies.coupled_by(compiled, values)
    model = (
        simple_bodies.with_whole_inertia(compiled, coupled)
        if coupled.any()
        else copy.copy(compiled)
    )
    set_fields(model, values)
    with without_warnings(), contextlib.suppress(mujoco.FatalError):  # A step will fail too.
        mujoco.mj_setConst(model, mujoco.MjData(model))
    # What is stated prevails over what is derived. An env may have moved an equality's anchor.
    set_fields(model, {"eq_data": compiled.eq_data, **values})
    return model


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """MuJoCo would print them, and write MUJOCO_LOG.TXT into the working folder."""
    with _ONE_AT_A_TIME:
        previous = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(lambda _message: None)
        try:
            yield
        finally:
            mujoco.set_mju_user_warning(previous)


def differences(
    model: mjx.Model, compiled: mujoco.MjModel
) -> tuple[dict[str, np.ndarray], dict[str, jax.Array]]:
    """The fields that were changed since compiling, and those that are traced."""
    arrays = (x.name for x in dataclasses.fields(mjx.Model) if not x.name.startswith("_"))
    names = [name for name in arrays if isinstance(getattr(compiled, name, None), np.ndarray)]
    names += [f"opt.{x.name}" for x in dataclasses.fields(model.opt) if x.name != "_impl"]
    changed: dict[str, np.ndarray] = {}
    traced: dict[str, jax.Array] = {}
    for name in names:
        if name in _SHORT_CUTS or not _has_like(compiled, name, value := _get(model, name)):
            continue
        if isinstance(value, jax.core.Tracer):
            traced[name] = value
            continue
        value = np.asarray(value)
        if not np.array_equal(value.ravel(), np.asarray(_get(compiled, name), value.dtype).ravel()):
            changed[name] = value
    return changed, traced


def _has_like(model: mujoco.MjModel, name: str, value: jax.Array | np.ndarray | None) -> bool:
    own = _get(model, name)
    return value is not None and own is not None and np.size(value) == np.size(own) > 0


def _get(model: mjx.Model | mujoco.MjModel, name: str) -> jax.Array | np.ndarray | None:
    section, _, field = name.rpartition(".")
    return getattr(model.opt if section == "opt" else model, field, None)


def set_fields(model: mujoco.MjModel, values: Mapping[str, np.ndarray]) -> None:
    for name, value in values.items():
        section, _, field = name.rpartition(".")
        owner = getattr(model, section) if section else model
        if np.ndim(old := getattr(owner, field)):
            old[...] = value.reshape(old.shape)
        else:
            setattr(owner, field, value.item())
