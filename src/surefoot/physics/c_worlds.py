"""Steps a batch of worlds on C MuJoCo's thread pool, each with its own model parameters."""

import contextlib
import copy
import ctypes
import os
from collections.abc import Callable, Collection

import joblib
import mujoco
import mujoco.batch
import numpy as np

from surefoot.core.errors import SurefootError
from surefoot.physics.c_models import without_warnings
from surefoot.upstream.host_calls import Rows
from surefoot.upstream.patching import private

_FULL_ARENA = [int(mujoco.mjtWarning.mjWARN_CONTACTFULL), int(mujoco.mjtWarning.mjWARN_CNSTRFULL)]
_ARENA_ADVICE = 'its arena is full. Raise the model\'s <size memory="..."/>'
_MAX_THREADS = 4096


def thread_count() -> int:
    """`SUREFOOT_THREADS`, or else the cores that this process may use, within any CPU quota."""
    stated = os.environ.get("SUREFOOT_THREADS", "").strip()
    if not stated:
        return joblib.cpu_count()
    if not stated.isdecimal() or not 1 <= int(stated) <= _MAX_THREADS:
        raise SurefootError(
            f"SUREFOOT_THREADS must be a whole number from 1 to {_MAX_THREADS:,}; got {stated!r}."
        )
    return int(stated)


def require_supported(model: mujoco.MjModel) -> None:
    """Refuses what a batch cannot run, which would show only inside a compiled program."""
    if model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_IPC):
        raise SurefootError(
            'impl="c" cannot run IPC contacts, which keep a state of their own between steps. Take '
            '<flag ipc="enable"/> out of the model.'
        )
    for name in (x.removeprefix("get_") for x in dir(mujoco) if x.startswith("get_mjcb_")):
        callback = getattr(mujoco, f"get_{name}")()
        if callback is not None and not isinstance(callback, ctypes._CFuncPtr):  # type: ignore[attr-defined]
            raise SurefootError(
                f'impl="c" steps on threads that cannot call Python, and {name} is a Python '
                f"function. Call mujoco.set_{name}(None), and do its work in the env's step."
            )


def _time_stamps(model: mujoco.MjModel) -> np.ndarray:
    """Where `history` holds times. Each buffer has its last tick, a cursor, times and values."""
    starts = np.concatenate([model.actuator_historyadr, model.sensor_historyadr])
    counts = np.concatenate([model.actuator_history, model.sensor_history])[:, 0]
    buffers = [(at, n) for at, n in zip(starts, counts, strict=True) if n]
    return np.array([i for at, n in buffers for i in (at, *range(at + 2, at + 2 + n))], int)


class Worlds:
    """A call's results follow from its arguments alone, at any number of threads.

    Every world brings its whole state and its parameters to every call. What is kept between calls
    only saves deriving the constants of unchanged parameters again.

    Attributes:
        failure: why the last call lost a world, unless that merely blew up.
    """

    def __init__(self, model: mujoco.MjModel, count: int) -> None:
        model = copy.copy(model)
        # Whether a body sleeps is not part of the state.
        model.opt.enableflags &= ~int(mujoco.mjtEnableBit.mjENBL_SLEEP)
        # The reset keeps NaN out of later substeps, and its warning marks the world as lost.
        model.opt.disableflags &= ~int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)
        self._batch = mujoco.batch.Batch(model, count, min(count, thread_count()))
        self._of_constants = set(private("mujoco:MjModel._setconst_inputs", 'impl="c"'))
        self._timestep, self._stamps = model.opt.timestep, _time_stamps(model)
        self._moved_anchors = None
        if model.neq:
            derived = copy.copy(model)
            with without_warnings(), contextlib.suppress(mujoco.FatalError):
                mujoco.mj_setConst(derived, mujoco.MjData(derived))
            if not np.allclose(derived.eq_data, model.eq_data, atol=1e-6):
                self._moved_anchors = model.eq_data
        self._views: dict[str, np.ndarray] = {}
        self._parameters: dict[str, np.ndarray] = {}
        self._has_bad_model = np.zeros(count, bool)
        self.failure: str | None = None

    def changed(self, parameters: Rows) -> np.ndarray:
        """Marks the worlds whose parameters are not those of the last call."""
        marks = np.zeros(self._batch.nsim, bool)
        for name, rows in parameters.items():
            if name not in self._parameters:
                return ~np.zeros_like(marks)
            if (differs := rows != self._parameters[name]).any():
                marks |= differs.any(axis=1)
        return marks

    def run(self, steps: int, state: Rows, parameters: Rows, results: Rows) -> None:
        """Takes `steps` steps, or with 0 runs `mj_forward`. A world that is lost gets NaN."""
        batch, self.failure = self._batch, None
        with without_warnings(), np.errstate(over="ignore", invalid="ignore"):
            self._take(parameters)
            self._bind([*state, *results])
            for name, rows in state.items():
                self._views[name][...] = rows
            if "history" in state:
                self._restore_clocks(parameters.get("opt.timestep", self._timestep))
            batch.warning[...] = 0
            is_lost = self._has_bad_model.copy()
            if steps:
                is_lost |= self._raised(lambda: batch.step(~is_lost, nstep=steps))
            else:  # Unlike a step, it does not look at its input.
                is_lost |= ~np.isfinite(batch.state).all(axis=1)
                is_lost |= self._raised(lambda: batch.forward(~is_lost))
            if (warned := batch.warning[..., 1] != 0).any():
                is_lost |= warned.any(axis=1)
                if warned[:, _FULL_ARENA].any():
                    self.failure = _ARENA_ADVICE
            lost = np.flatnonzero(is_lost)
            for name, rows in results.items():
                rows[...] = self._views[name]
                if lost.size:
                    rows[lost] = np.nan

    def _restore_clocks(self, timestep: float | np.ndarray) -> None:
        """Rounded to float32, a delay of five steps would mostly be one of six."""

        def on_grid(times: np.ndarray) -> np.ndarray:
            nearest = np.round(times / timestep) * timestep
            return np.where(np.isclose(times, nearest, rtol=1e-6, atol=0), nearest, times)

        time, history = self._views["time"], self._views["history"]
        time[...] = on_grid(time)
        # A little early, so that a sample that is due now is never just ahead.
        history[:, self._stamps] = on_grid(history[:, self._stamps]) - 1e-8

    def _bind(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self._views:
                self._views[name] = self._batch.bind(name).reshape(self._batch.nsim, -1)

    def _take(self, parameters: Rows) -> None:
        if not (changed := self.changed(parameters)).any():
            return
        batch, ids = self._batch, np.flatnonzero(changed)

        def write(names: Collection[str]) -> None:
            for name in names:
                field = batch.expand(name)
                field[ids] = parameters[name][ids].reshape(-1, *field.shape[1:])

        write(parameters)
        if any(name in self._of_constants or name.startswith("opt.") for name in parameters):
            self._has_bad_model[ids] = self._raised(lambda: batch.set_const(ids))[ids]
            if self._moved_anchors is not None:  # What is stated prevails over what is derived.
                batch.expand("eq_data")[ids] = self._moved_anchors
            write(parameters)
        for name, rows in parameters.items():
            self._parameters.setdefault(name, np.empty_like(rows))[ids] = rows[ids]

    def _raised(self, call: Callable[[], None]) -> np.ndarray:
        """Marks the worlds in which MuJoCo raised an error. It goes on with the others."""
        marks = np.zeros(self._batch.nsim, bool)
        try:
            call()
        except mujoco.batch.SimulationError as error:
            marks[error.ids] = True
            message = " ".join(self._batch.error(int(error.ids[0])).split())
            self.failure = _ARENA_ADVICE if "out of memory" in message else message
        return marks
