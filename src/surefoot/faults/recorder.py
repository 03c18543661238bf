"""Decides what to save about a fault, and saves it."""

import dataclasses
import gzip
import hashlib
import os
import threading
import warnings
from collections.abc import Iterable
from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.core import storage
from surefoot.core.env import Env, Info, InfoKey, Lifetime, State, physics_of, without
from surefoot.core.errors import SurefootWarning, one_line, require_count
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree, named_leaves, storable
from surefoot.faults import records
from surefoot.faults.env_spec import spec_of
from surefoot.faults.events import Offender
from surefoot.physics.buffers import Demand
from surefoot.physics.worlds import per_world
from surefoot.upstream import envs, xla
from surefoot.upstream.envs import Traits
from surefoot.upstream.mjx_fields import STATE_FIELDS

START_KEY = InfoKey("start_key", Lifetime.EPISODE, identifies_start=True)
HISTORY = InfoKey("fault_history", Lifetime.EPISODE)
_SAVING = threading.Lock()


class FaultRecorder:
    """Saves fault records for `surefoot explain`. Pass it to `wrap` as `record_faults`.

    Args:
        folder: where the records go. It is made at the first fault.
        limit: the most records that the folder may hold. One of them can be a mere overflow.
        history: how many earlier steps' positions, velocities and actions to include.
    """

    INFO_KEYS = (START_KEY.name, HISTORY.name)

    def __init__(self, folder: str | os.PathLike[str], limit: int = 10, history: int = 0) -> None:
        require_count("limit", limit, minimum=0)
        require_count("history", history, minimum=0)
        self._history, self.limit = history, limit
        self.move_to(folder)

    def move_to(self, folder: str | os.PathLike[str]) -> None:
        """Sends the records from now on to another folder, which has a limit of its own."""
        self.folder = Path(folder).absolute()
        self._room, self._has_overflow = self.limit, False

    def begin(self, state: State, rng: jax.Array, env: Env) -> Info:
        """The `info` entries that a start needs for its records."""
        entries = {"start_key": jnp.copy(storable(rng))}
        if self._history:
            action = jnp.zeros((len(rng), env.action_size), state.reward.dtype)
            entries["fault_history"] = jax.tree.map(
                lambda x: jnp.zeros((len(x), self._history, *x.shape[1:]), x.dtype),
                _frame(state, action),
            )
        return entries

    def advance(self, state: State, action: jax.Array) -> Info:
        entries = {"start_key": state.info["start_key"]}
        if self._history:
            entries["fault_history"] = jax.tree.map(
                lambda past, now: jnp.concatenate([past[:, 1:], now[:, None]], 1, past.dtype),
                state.info["fault_history"],
                _frame(state, action),
            )
        return entries

    def evidence(
        self, state: State, action: jax.Array, after: State, traits: Traits | None = None
    ) -> dict[str, jax.Array]:
        """Every env's inputs to a step, by name."""
        tree = replay_inputs(state, traits or Traits()) | {
            "action": action,
            "applied_ctrl": getattr(physics_of(after), "ctrl", None),
            "steps": state.info.get("steps"),
            "history": state.info.get("fault_history"),
        }
        return {name: storable(leaf) for name, leaf in named_leaves(per_world(tree)).items()}

    def save(
        self,
        env: Env,
        settings: Settings,
        offenders: Iterable[Offender],
        num_envs: int,
        demand: Demand | None,
    ) -> None:
        with _SAVING:
            if self._room > 0:  # Brax wraps an env twice, so two recorders may share the folder.
                self._room = self.limit - len(list(self.folder.glob(records.PATTERN)))
            for index, fault, overflow, inputs in offenders:
                if self._room <= 0 or not (fault or (overflow and not self._has_overflow)):
                    continue
                self._room -= 1
                self._has_overflow |= bool(overflow)
                header = records.RecordHeader(
                    fault=fault,
                    overflow=overflow,
                    env_index=index,
                    num_envs=num_envs,
                    demand=demand if overflow else None,
                    recipe=spec_of(env),
                    settings=settings,
                    device=jax.local_devices()[0].device_kind,
                    tf32=xla.has_tf32(jax.local_devices()[0]),
                    substeps=envs.substeps_of(env),
                    versions=storage.versions(),
                    model=None,
                )
                self._write(env, header, inputs)

    def _write(self, env: Env, header: records.RecordHeader, arrays: dict[str, np.ndarray]) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            header = dataclasses.replace(header, model=self._saved_model(env))
            records.write_record(self.folder, header, arrays)
        except OSError as error:  # An exception here would take the training run down with it.
            self._room = 0
            message = f"Cannot save fault records in {self.folder}: {one_line(error)}"
            warnings.warn(message, SurefootWarning, stacklevel=1)

    def _saved_model(self, env: Env) -> str | None:
        model = envs.mj_model_of(env)
        if not isinstance(model, mujoco.MjModel):
            return None
        name, contents = model_file(model)
        path = self.folder / name
        if not path.exists():
            storage.write_atomically(path, gzip.compress(contents, compresslevel=3))
        return path.name


def model_file(model: mujoco.MjModel) -> tuple[str, bytes]:
    """Returns the name under which records keep a model, which is its digest, and its bytes."""
    contents = np.empty(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, contents)
    # The model has the meshes themselves. Their paths would only tell of this machine.
    saved = contents.tobytes().replace(model.paths, bytes(len(model.paths)))
    return f"model-{hashlib.sha256(saved).hexdigest()[:12]}.mjb.gz", saved


def replay_inputs(state: State, traits: Traits) -> dict[str, PyTree]:
    """The parts of a state that a record holds."""
    physics = physics_of(state)
    if isinstance(physics, mjx.Data):
        physics = _recorded_part(physics)
    info = without(state.info, (traits.outliving_reset - traits.identifying_start) | {HISTORY.name})
    signals = {name: getattr(state, name) for name in ("obs", "reward", "metrics")}
    return {"physics": physics, "info": info, **signals}


def _recorded_part(data: mjx.Data) -> dict[str, PyTree]:
    # Brax's subclass adds the link poses and velocities that its envs read.
    added = {f.name for f in data.fields()} - {f.name for f in mjx.Data.fields()}
    names = (*STATE_FIELDS, "sensordata", *sorted(added - {"contact"}))
    return {name: getattr(data, name) for name in names}


def _frame(state: State, action: jax.Array) -> dict[str, jax.Array]:
    physics = physics_of(state)
    names = ("qpos", "qvel", "act") if isinstance(physics, mjx.Data) else ()
    return {"action": action} | {name: getattr(physics, name) for name in names}
