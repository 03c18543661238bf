"""Makes a record's env again."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
import numpy as np
from mujoco import mjx

from surefoot.core import storage, trusted
from surefoot.core.env import Env, State, physics_of
from surefoot.core.errors import SurefootError
from surefoot.core.python_files import source_file
from surefoot.envs import building, kept_robot
from surefoot.faults import records
from surefoot.faults.env_spec import AddedWrapper, spec_of
from surefoot.faults.recorder import model_file
from surefoot.physics import c_backend, c_models
from surefoot.upstream import envs
from surefoot.wrappers.in_c import on_backend

_HOW_TO_GIVE_IT = "Name it with --env, or call surefoot.explain(record, env=your_env)."
_OPTIONS = ("timestep", "integrator", "iterations", "ls_iterations")


def env_of(record: records.FaultRecord, given: Env | str | None, notes: list[str]) -> Env:
    """Adds to `notes` whatever may differ from the env that made the record."""
    if given is None or isinstance(given, str):
        return _rebuilt(record, given, notes)
    env = _with_additions(record, given)
    return on_backend(env, "c") if record.header.recipe.get("impl") == "c" else env


def _with_additions(record: records.FaultRecord, given: Env) -> Env:
    if "added_by_config" in spec_of(given):
        return given
    # As `fit` was given it.
    additions = record.header.recipe.get("added_by_config", {})
    known = _known_wrappers(additions.get("wrappers", []))
    inner, wrappers = building.without_repeats(given, {**additions, "wrappers": known})
    return building.with_additions(inner, {**additions, "wrappers": wrappers})


def _rebuilt(record: records.FaultRecord, name: str | None, notes: list[str]) -> Env:
    spec = record.header.recipe.copy()
    named_now = [source_file(name.rpartition(":")[0]).resolve()] if name and ":" in name else []
    spec["env"] = name or (spec["env"] and _known(spec["env"], "--env"))
    spec["wrappers"] = _known_wrappers(spec.get("wrappers", []), named_now)
    if wrappers := spec["unknown_wrappers"]:
        notes.append(
            f"Your wrappers ({', '.join(wrappers)}) were left out. To include them, call "
            "surefoot.explain(record, env=your_env)."
        )
    recorded = kept_robot.of_record(record.header.recipe, record.path.absolute().parent.parent)
    try:
        env = building.build(spec, recorded)
        if not name and _has_another_model(env, record):
            _restore_model(env, record.saved_model(), is_same_robot="robot" in recorded)
        if not name and spec.get("is_guess"):
            notes.append(
                "The env was made again from its class alone. If its constructor was given "
                f"arguments, that is another env. {_HOW_TO_GIVE_IT}"
            )
        return env
    except SurefootError as error:
        if name or not (record.header.model and "physics/qpos" in record.arrays):
            raise SurefootError(f"Cannot rebuild the env ({error}). {_HOW_TO_GIVE_IT}") from error
        notes.append(
            f"Only the saved model was replayed, because the env could not be rebuilt ({error}). "
            f"To replay its code too: {_HOW_TO_GIVE_IT}"
        )
        return building.with_additions(_RecordedModel(record), {"physics": spec.get("physics", {})})


def _known_wrappers(
    wrappers: list[AddedWrapper], named_now: Collection[Path] = ()
) -> list[AddedWrapper]:
    return [{**added, "name": _known(added["name"], None, named_now)} for added in wrappers]


def _known(name: str, flag: str | None, named_now: Collection[Path] = ()) -> str:
    """By its absolute path: once an env is loaded, a module's name may find another file.

    A file that is not there runs nothing, and leaves the saved model to replay.
    """
    file, colon, attribute = name.rpartition(":")
    if not colon:
        return name
    try:
        found = f"{source_file(file).resolve()}:{attribute}"
    except SurefootError:
        return f"{os.path.join(os.getcwd(), file)}:{attribute}"
    trusted.require(found, flag, named_now)
    return found


def _has_another_model(env: Env, record: records.FaultRecord) -> bool:
    """Its XML may have been edited, or its constructor given arguments that no record holds."""
    header, model = record.header, envs.mj_model_of(env)
    if not header.model or header.versions["mujoco"] != storage.version_of("mujoco"):
        return False
    if model is not None and model_file(model)[0] == header.model:
        return False
    # Another processor can round a compiled model differently.
    saved = record.saved_model()
    if model is None:
        return True
    pairs = [(getattr(model, name), getattr(saved, name)) for name in dir(model)]
    pairs = [(a, b) for a, b in pairs if isinstance(a, np.ndarray) and a.dtype.kind == "f"]
    pairs += [(getattr(model.opt, name), getattr(saved.opt, name)) for name in _OPTIONS]
    return not all(np.shape(a) == np.shape(b) and np.allclose(a, b, atol=1e-6) for a, b in pairs)


def _restore_model(env: Env, saved: mujoco.MjModel, *, is_same_robot: bool) -> None:
    """Another release may make another model of the same robot, such as one with another floor."""
    own, model = envs.mj_model_of(env), envs.model_of(env)
    if not (is_same_robot and own and c_models.Models(own).fits(saved)):
        raise SurefootError("its model is not the one that was recorded")
    differing = c_models.differences(model, saved)[0].keys() - c_models.differences(model, own)[0]
    for name in [x for x in differing if not x.startswith(("name_", "opt."))]:
        old = getattr(model, name)
        value = getattr(saved, name).astype(old.dtype).reshape(old.shape)
        model = model.replace(**{name: jnp.array(value) if isinstance(old, jax.Array) else value})
    envs.set_model(env, model)


class _RecordedModel:
    """Steps the saved model under the controls that the env applied. It has no reward."""

    def __init__(self, record: records.FaultRecord) -> None:
        self.mj_model = record.saved_model()
        in_c = record.header.recipe["impl"] == "c"
        self._impl = "jax" if in_c else record.header.recipe["impl"]
        self._record = record
        self.action_size = len(record.action)
        with c_backend.building() if in_c else contextlib.nullcontext():
            self.mjx_model = mjx.put_model(self.mj_model, impl=self._impl)
        if in_c:
            c_backend.move_to_c(self)

    def reset(self, rng: jax.Array) -> State:
        data = mjx.make_data(self.mj_model, impl=self._impl)
        return playground.State(data, {}, jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state: State, action: jax.Array) -> State:
        ctrl = jnp.asarray(
            self._record.arrays.get("applied_ctrl", ()), physics_of(state).ctrl.dtype
        )
        substeps = self._record.header.substeps
        return state.replace(
            data=playground.step(self.mjx_model, physics_of(state), ctrl, substeps)
        )
