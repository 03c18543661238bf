"""Makes a record's env again."""

import contextlib

from surefoot.core import storage, trust
from surefoot.core.env import Env
from surefoot.core.errors import SurefootError
from surefoot.core.python_files import source_file
from surefoot.core.recipe import AddedWrapper
from surefoot.diagnose import c_mujoco
from surefoot.diagnose.recorded_model import RecordedModel
from surefoot.envs import recipes
from surefoot.faults import records
from surefoot.faults.recipes import recipe_of
from surefoot.faults.recorder import model_file
from surefoot.upstream import envs
from surefoot.wrappers.in_c import on_backend

_HOW_TO_GIVE_IT = "Name it with --env, or call surefoot.explain(record, env=your_env)."


def env_of(record: records.FaultRecord, given: Env | str | None, notes: list[str]) -> Env:
    """Adds to `notes` whatever may differ from the env that made the record."""
    if given is None or isinstance(given, str):
        return _rebuilt(record, given, notes)
    env = _with_additions(record, given)
    return on_backend(env, "c") if record.header.recipe.get("impl") == "c" else env


def _with_additions(record: records.FaultRecord, given: Env) -> Env:
    if "added_by_config" in recipe_of(given):
        return given
    # As `fit` was given it.
    additions = record.header.recipe.get("added_by_config", {})
    _require_known(additions.get("wrappers", []))
    inner, wrappers = recipes.without_repeats(given, additions)
    return recipes.with_additions(inner, {**additions, "wrappers": wrappers})


def _rebuilt(record: records.FaultRecord, name: str | None, notes: list[str]) -> Env:
    recipe = record.header.recipe | ({"env": name} if name else {})
    _require_known(recipe.get("wrappers", []), recipe["env"], is_named=bool(name))
    if wrappers := recipe["unknown_wrappers"]:
        notes.append(
            f"Your wrappers ({', '.join(wrappers)}) were left out. To include them, call "
            "surefoot.explain(record, env=your_env)."
        )
    try:
        env = recipes.build(recipe)
        if not name and _has_another_model(env, record):
            raise SurefootError("its model is not the one that was recorded")
        if not name and recipe.get("is_guess"):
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
        return recipes.with_additions(RecordedModel(record), {"physics": recipe.get("physics", {})})


def _require_known(
    wrappers: list[AddedWrapper], env: str | None = None, is_named: bool = False
) -> None:
    """A file that is not there runs nothing, and leaves the saved model to replay."""
    flags = {added["name"]: None for added in wrappers} | {env or "": "--env"}
    files = {}
    for name in (x for x in flags if ":" in x):
        with contextlib.suppress(SurefootError):
            files[name] = source_file(name.rpartition(":")[0]).resolve()
    named_now = [file for name, file in files.items() if is_named and name == env]
    for name in files:
        trust.require(name, flags[name], named_now)


def _has_another_model(env: Env, record: records.FaultRecord) -> bool:
    """Its XML may have been edited, or its constructor given arguments that no record holds."""
    header, model = record.header, envs.mj_model_of(env)
    if not header.model or header.versions["mujoco"] != storage.version_of("mujoco"):
        return False
    if model is not None and model_file(model)[0] == header.model:
        return False
    # Another processor can round a compiled model differently.
    saved = c_mujoco.saved_model(record)
    return model is None or not c_mujoco.are_alike(model, saved)
