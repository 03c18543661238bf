"""The env spec: what an env is, as plain data that a checkpoint or a fault record can hold.

`envs.load` writes the env's part, and each wrapper that can be built again writes its own.
`spec_of` collects them, and `envs/building.py` makes an env of them again.
"""

import contextlib
import inspect
import json
from pathlib import Path
from typing import TypedDict, cast

from mujoco import mjx

from surefoot.core import nested, trusted
from surefoot.core.env import Env, without
from surefoot.core.nested import Settings
from surefoot.upstream import envs


class AddedWrapper(TypedDict):
    name: str  # Of one of the sim-to-real wrappers, or `path/to/file.py:Class`.
    arguments: Settings


class EnvSpec(TypedDict, total=False):
    # The arguments of `load`.
    env: str | None  # None for a class in a script or a notebook.
    impl: str | None
    placeholder_meshes: bool
    assets: str | None
    num_envs: int | None
    overrides: Settings
    # What they came to, so that a later change to the env's files does not go unnoticed.
    settings: Settings  # Its whole config and its constructor's arguments, by dotted key.
    sources: dict[str, str]  # The SHA-256 of the user's files, by path.
    robot: str  # The file in a run's folder that takes the place of its `xml`.
    # What goes around it, innermost first.
    physics: Settings  # The arguments of `TunePhysics`.
    largest_batch: int | None
    deterministic: bool  # On Warp.
    wrappers: list[AddedWrapper]
    inject: Settings  # The arguments of `InjectFaults`.
    added_by_config: "EnvSpec"  # Those of the above that the env given to `fit` lacked.
    # What it leaves out.
    unknown_wrappers: list[str]  # The user's own, put on by hand.
    is_guess: bool  # Not made by `load`, so its constructor's arguments are unknown.


def spec_of(env: Env) -> EnvSpec:
    """Says how to build an env again, with its wrappers."""
    spec: EnvSpec = {}
    unknown: list[str] = []
    layers = envs.layers(env)
    for layer in layers:
        for _ in range(vars(layer).get("surefoot_own_layers", 0)):  # Its part covers them.
            next(layers)
        if part := vars(layer).get("surefoot_spec"):
            spec = _around(spec, part)
            if "env" in part:
                return spec | {"unknown_wrappers": unknown, "impl": envs.impl_of(env)}
        elif not envs.is_builtin(layer):
            unknown.append(type(layer).__name__)
    config = nested.unflatten(nested.flatten(envs.config_of(env)))
    return spec | {
        "env": _name_of(type(envs.innermost(env))),
        "impl": envs.impl_of(env) if isinstance(envs.model_of(env), mjx.Model) else None,
        "overrides": without(config, {"impl"}),
        "unknown_wrappers": unknown[:-1],
        "is_guess": True,
    }


def loaded_spec(env: Env) -> EnvSpec:
    """The part that `load` wrote for the env beneath all wrappers. Empty for any other env."""
    parts = (envs.attributes_of(x).get("surefoot_spec", {}) for x in envs.layers(env))
    return next((part for part in parts if "env" in part), EnvSpec())


def plain(settings: Settings) -> Settings:
    """As JSON would give them back, without those that it cannot hold."""
    found = {}
    for key, value in settings.items():
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            found[key] = json.loads(json.dumps(value, default=lambda array: array.tolist()))
    return found


def from_format_1(stored: Settings) -> EnvSpec:
    """A fault record of format 1 has `settings` and `sources` under "snapshot", if at all."""
    snapshot = without(stored.get("snapshot") or {}, {"env", "overrides"})
    return cast(EnvSpec, without(stored, {"snapshot"}) | snapshot)


def _around(outer: EnvSpec, inner: EnvSpec) -> EnvSpec:
    spec, ours, theirs = outer | inner, outer.get("physics", {}), inner.get("physics", {})
    if ours:
        spec["physics"] = theirs | ours
    if "substeps" in ours and "substeps" in theirs:
        spec["physics"]["substeps"] *= theirs["substeps"]
    if wrappers := [*inner.get("wrappers", []), *outer.get("wrappers", [])]:
        spec["wrappers"] = wrappers
    return spec


def _name_of(cls: type) -> str | None:
    if cls.__module__ == "__main__":  # Importing that would start the training again.
        return None
    try:
        file = Path(inspect.getfile(cls)).absolute()
    except (TypeError, OSError):
        return None
    name = f"{file}:{cls.__qualname__}"
    if file.is_file():
        trusted.note_as_own(name)  # This user is running it now.
    return name
