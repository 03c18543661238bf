"""Steps a batch of worlds in C MuJoCo, each with the parameters of its own `mjx.Model`."""

import contextlib
import copy
import dataclasses
import functools
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Literal

import jax
import mujoco
import numpy as np
from mujoco import mjx

Arrays = Mapping[str, np.ndarray]
Call = Literal["step", "forward"]

# C derives these from the other fields, to take short cuts that MJX does not take.
_SHORT_CUTS = (
    *("body_sameframe", "geom_sameframe", "site_sameframe", "body_simple", "dof_simplenum"),
    *("M_rowadr", "M_rownnz", "M_colind", "dof_Madr", "dof_M0", "body_subtreemass"),
)
_FRAMES = {
    "body_sameframe": ("body_ipos", "body_iquat"),
    "geom_sameframe": ("body_ipos", "body_iquat", "geom_pos", "geom_quat"),
    "site_sameframe": ("body_ipos", "body_iquat", "site_pos", "site_quat"),
}
_IN_THE_BVH = ("body_ipos", "body_iquat", "geom_pos", "geom_quat", "geom_size", "geom_margin")
_MASSES = ("body_mass", "body_inertia", "dof_armature")
_COUPLING = ("body_ipos", "body_iquat", "jnt_pos", "jnt_axis")
_ONE_AT_A_TIME = threading.Lock()  # MuJoCo has one handler of warnings for the process.


def differences(model: mjx.Model, compiled: mujoco.MjModel) -> dict[str, jax.Array | np.ndarray]:
    """The fields that are traced, or were changed since compiling, named as in "opt.timestep"."""
    arrays = (x.name for x in dataclasses.fields(mjx.Model) if x.name not in _SHORT_CUTS)
    names = [name for name in arrays if isinstance(getattr(compiled, name, None), np.ndarray)]
    names += [f"opt.{x.name}" for x in dataclasses.fields(model.opt) if x.name != "_impl"]
    found: dict[str, jax.Array | np.ndarray] = {}
    for name in names:
        value, own = _get(model, name), _get(compiled, name)
        if value is None or own is None or np.size(value) != np.size(own):
            continue
        if isinstance(value, jax.core.Tracer):
            found[name] = value
            continue
        value = np.asarray(value)
        if not np.array_equal(value.ravel(), np.ravel(own).astype(value.dtype)):
            found[name] = value
    return found


def needs_full_inertia(compiled: mujoco.MjModel, changed: Collection[str]) -> bool:
    """C keeps only the diagonal of a simple body's inertia matrix, which these changes fill."""
    return bool(compiled.dof_simplenum.any()) and any(name in changed for name in _COUPLING)


def set_fields(model: mujoco.MjModel, values: Arrays) -> None:
    for name, value in values.items():
        section, _, field = name.rpartition(".")
        owner = model.opt if section else model
        if np.ndim(old := getattr(owner, field)):
            old[...] = value.reshape(old.shape)
        else:
            setattr(owner, field, value.item())


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """MuJoCo would print them, and write MUJOCO_LOG.TXT into the working folder."""
    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda _message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous)


class Worlds:
    """A host callback. It keeps no state: every world brings its own inputs to every call.

    Args:
        compiled: it is left as it is.
        shared: the changes to it that hold in all worlds.
        varying: the names of the fields that each world brings.
        call: the function of MuJoCo's to run.
        outputs: the fields of `MjData` to return, as one world has them.
    """

    def __init__(
        self,
        compiled: mujoco.MjModel,
        shared: Arrays,
        varying: Collection[str],
        call: Call,
        outputs: Mapping[str, jax.ShapeDtypeStruct],
    ) -> None:
        self._compiled, self._shared, self._outputs = compiled, shared, outputs
        self._changed = {*shared, *varying}
        self._physics = getattr(mujoco, f"mj_{call}")
        self._inertias: dict[bytes, Arrays] = {}

    def __call__(self, parameters: Arrays, inputs: Arrays) -> Arrays:
        """Every array leads with the same batch axes. A world that MuJoCo gives up on is NaN."""
        batch = np.shape(inputs["time"])
        count = int(np.prod(batch))
        parameters, inputs = jax.tree.map(
            lambda x: np.asarray(x).reshape(count, -1), (parameters, inputs)
        )
        results = {k: np.empty((count, x.size), x.dtype) for k, x in self._outputs.items()}
        with _ONE_AT_A_TIME, without_warnings(), np.errstate(over="ignore"):
            model, data = self._own
            # These are views of MjData's memory, which a step writes in place.
            views = {k: getattr(data, k).reshape(-1) for k in {*inputs, *results} - {"time"}}
            for world in range(count):
                set_fields(model, {name: rows[world] for name, rows in parameters.items()})
                set_fields(model, self._inertia_of(model))
                views["time"] = np.zeros(1)
                for name, rows in inputs.items():
                    views[name][:] = rows[world]
                data.time = views["time"].item()
                is_healthy = self._ran(model, data)
                views["time"][:] = data.time
                for name, rows in results.items():
                    rows[world] = views[name] if is_healthy else np.nan
        return {k: results[k].reshape(batch + x.shape) for k, x in self._outputs.items()}

    def _ran(self, model: mujoco.MjModel, data: mujoco.MjData) -> bool:
        """After a blow-up MuJoCo warns and resets itself, which would pass for a healthy step."""
        with contextlib.suppress(mujoco.FatalError):
            self._physics(model, data)
            if not data.warning.number.any():
                return True
        mujoco.mj_resetData(model, data)
        return False

    @functools.cached_property
    def _own(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        """Made late, because most traces never run, and real meshes make a model large."""
        model = copy.copy(self._compiled)
        set_fields(model, self._shared)
        for short_cut, fields in _FRAMES.items():
            if self._changed.intersection(fields):
                getattr(model, short_cut)[:] = int(mujoco.mjtSameFrame.mjSAMEFRAME_NONE)
        if self._changed.intersection(_IN_THE_BVH):
            model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MIDPHASE)
        # What sleeps is not among the inputs, so one world would put the next to sleep.
        model.opt.enableflags &= ~int(mujoco.mjtEnableBit.mjENBL_SLEEP)
        return model, mujoco.MjData(model)

    def _inertia_of(self, model: mujoco.MjModel) -> Arrays:
        """The sums of masses that C reads, where MJX adds them up in every step."""
        masses = {name: getattr(model, name) for name in _MASSES if name in self._changed}
        key = b"".join(x.tobytes() for x in masses.values())
        if masses and key not in self._inertias:
            derived = copy.copy(self._compiled)
            set_fields(derived, masses)
            with contextlib.suppress(mujoco.FatalError):  # The step will fail too.
                mujoco.mj_setConst(derived, mujoco.MjData(derived))
            self._inertias[key] = {
                name: getattr(derived, name).copy() for name in ("dof_M0", "body_subtreemass")
            }
        return self._inertias.get(key, {})


def _get(model: mjx.Model | mujoco.MjModel, name: str) -> jax.Array | np.ndarray | None:
    section, _, field = name.rpartition(".")
    return getattr(model.opt if section else model, field, None)
