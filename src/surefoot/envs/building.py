"""Builds an env from its env spec: as it was recorded, and with its wrappers."""

import contextlib
import inspect
import math
import warnings
from collections.abc import Collection
from pathlib import Path

from surefoot.core import nested, python_files
from surefoot.core.env import Env, without
from surefoot.core.errors import SurefootError, SurefootWarning, suggest
from surefoot.core.nested import Settings
from surefoot.envs import objects
from surefoot.envs.loading import fitted_argument, load, sources_of, takes_config
from surefoot.faults.env_spec import AddedWrapper, EnvSpec, loaded_spec, plain
from surefoot.upstream import envs
from surefoot.wrappers import InjectFaults, TunePhysics, Wrapper
from surefoot.wrappers.sim_to_real import WRAPPERS

Changes = dict[str, tuple[object, object]]  # The recorded value and today's, by key.
# The backend, and Warp's buffers.
_NOT_OF_THE_TASK = ("impl", "naconmax", "naccdmax", "njmax", "vision_config.nworld")


def build(spec: EnvSpec, recorded: EnvSpec | None = None) -> Env:
    """Returns the single env, with its physics settings, wrappers and injected faults.

    Where the env's defaults have changed since `recorded`, it gets those that it had, and a warning
    says so. The spec's overrides are meant, and come first.
    """
    if (name := spec["env"]) is None:
        raise SurefootError("its class is defined in a script or a notebook")
    overrides = spec.get("overrides", {})

    def loaded(given: Settings) -> Env:
        options = (spec.get("impl"), spec.get("placeholder_meshes", False))
        return load(
            name, *options, assets=spec.get("assets"), num_envs=spec.get("num_envs"), **given
        )

    if not (recorded and is_of(recorded, name)):
        return with_additions(loaded(overrides), spec)
    if recorded.get("robot") and takes_config(name):
        recorded, overrides = _on_kept_robot(recorded, overrides)

    changes = _changes(recorded, env := loaded(overrides), overrides)
    if changes and plain(overrides) != plain(recorded["overrides"]):
        # Some may only follow from the new overrides, such as a gain that is twice a mass.
        pinned = {k: x for k, x in changes.items() if k in getattr(env, "policy_depends_on", ())}
        with contextlib.suppress(SurefootError):
            changes = _changes(recorded, loaded(recorded["overrides"]), overrides) | pinned
    restored: Settings = {}
    for keys in [list(changes), *([key] for key in changes if len(changes) > 1)]:  # Else singly.
        if restored.keys() >= set(keys):
            continue
        values = restored | {key: changes[key][0] for key in keys}
        with contextlib.suppress(ValueError, TypeError):  # Its constructor does not take them.
            rebuilt = loaded(overrides | values)
            if not _changes(recorded, rebuilt, overrides).keys() & values.keys():
                env, restored = rebuilt, values
    _warn(recorded, env, changes, restored)
    return with_additions(env, spec)


def _on_kept_robot(recorded: EnvSpec, overrides: Settings) -> tuple[EnvSpec, Settings]:
    """Both with the run's own copy of its robot, unless the overrides name another."""
    kept, sources = {"xml": recorded["robot"]}, recorded.get("sources", {})
    code = {path: digest for path, digest in sources.items() if path.endswith(".py")}
    on_kept = recorded | EnvSpec(overrides=recorded["overrides"] | kept, sources=code)
    if overrides.get("xml") != recorded["overrides"].get("xml"):
        return on_kept, overrides
    for path in _changed_files(without(sources, code), {}):
        warnings.warn(
            f"{path} has changed, and the run keeps the robot that it was trained on. To use the "
            f"file instead, set env_overrides.xml={path}.",
            SurefootWarning,
            stacklevel=1,
        )
    return on_kept, overrides | kept


def as_it_is(env: Env, *code: object) -> EnvSpec:
    """The settings of any env now, and its sources with those of more `code`."""
    loaded = loaded_spec(env)  # Only `load` knows the constructor's arguments.
    return EnvSpec(
        settings=loaded.get("settings", {}) | plain(nested.flatten(envs.config_of(env))),
        sources=sources_of(env, *code) | loaded.get("sources", {}),
    )


def is_of(recorded: EnvSpec, name: str) -> bool:
    """Whether it is of the env with this name or label. Its file may have moved, or be a copy."""
    before = recorded["env"] or name
    if before == name or objects.short_name(before) != objects.short_name(name):
        return before == name
    file, other = (Path(x.rpartition(":")[0]) for x in (before, name))
    return objects.is_label(name) or file.name == other.name or not file.is_file()


def warn_if_changed(recorded: EnvSpec, env: Env) -> None:
    """For an env object, which cannot be set back."""
    _warn(recorded, env, _changes(recorded, env, loaded_spec(env).get("overrides", {})), ())


def _changes(recorded: EnvSpec, env: Env, overrides: Settings) -> Changes:
    # A constructor's argument may be a dict, and is then one setting.
    meant = {part for key in nested.flatten(overrides) for part in (key, key.partition(".")[0])}
    before, now = recorded.get("settings", {}), as_it_is(env)["settings"]
    keys = (key for key in before if key in now and key not in (*meant, *_NOT_OF_THE_TASK))
    return {key: (before[key], now[key]) for key in keys if _differ(before[key], now[key])}


def _differ(before: object, now: object) -> bool:
    if before is None and isinstance(now, float):  # Strict JSON has null for an infinity.
        return math.isfinite(now)
    return before != now and repr(before) != repr(now)  # NaN is unequal to itself.


def _warn(recorded: EnvSpec, env: Env, changes: Changes, restored: Collection[str]) -> None:
    def say(message: str) -> None:
        warnings.warn(message, SurefootWarning, stacklevel=1)

    def listed(keys: list[str]) -> str:
        return "; ".join("{} was {!r} and is now {!r}".format(key, *changes[key]) for key in keys)

    name = objects.short_name(recorded["env"] or objects.env_label(env))
    if own := [key for key in changes if key in restored]:
        say(
            f"The defaults of {name} have changed: {listed(own)}. Using the recorded values. To "
            f"take a new one, set it, as in env_overrides.{own[0]}={changes[own[0]][1]!r}."
        )
    if others := [key for key in changes if key not in restored]:
        say(
            f"{name} differs from the recorded env: {listed(others)}. Surefoot cannot set that "
            "back, so results may differ."
        )
    if files := _changed_files(recorded.get("sources") or {}, as_it_is(env)["sources"]):
        say(
            f"The source of {name} has changed since it was recorded: {', '.join(files)}. Results "
            "may differ."
        )


def _changed_files(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """One that has moved with its project is found by its name."""
    by_name = {Path(path).name: path for path in now}
    paths = {old: old if old in now else by_name.get(Path(old).name, old) for old in before}
    now = python_files.digests(map(Path, paths.values())) | now
    return [path for old, path in paths.items() if now.get(path, before[old]) != before[old]]


def with_additions(env: Env, spec: EnvSpec) -> Env:
    """Wraps an env in what a config adds to it, and notes that for its fault records."""
    bare = env
    physics = {key: x for key, x in spec.get("physics", {}).items() if x is not None}
    num_envs, largest = spec.get("num_envs"), spec.get("largest_batch")
    if physics or envs.uses_warp(env):
        env = TunePhysics(env, num_envs=num_envs, largest_batch=largest, **physics)
    for added in (wrappers := spec.get("wrappers", [])):
        ours = WRAPPERS.get(added["name"])
        env = ours(env, **added["arguments"]) if ours else Named(env, added)
    if (inject := spec.get("inject", {})).get("rate"):
        env = InjectFaults(env, **inject)
    if env is not bare:
        vars(env)["surefoot_spec"]["added_by_config"] = EnvSpec(
            physics=physics,
            wrappers=wrappers,
            inject=inject,
            num_envs=num_envs,
            largest_batch=largest,
        )
    return env


def peeled(env: Env) -> tuple[Env, list[AddedWrapper]]:
    """Takes off the sim-to-real wrappers that are outermost, and lists them innermost first."""
    if type(env) not in WRAPPERS.values():
        return env, []
    inner, wrappers = peeled(vars(env)["env"])
    return inner, [*wrappers, *vars(env)["surefoot_spec"]["wrappers"]]


def without_repeats(env: Env, spec: EnvSpec) -> tuple[Env, list[AddedWrapper]]:
    """Splits an env as `fit` was given it, whose outer sim-to-real wrappers became config keys.

    Returns the env inside those, and the spec's wrappers with those in place of their like.
    """
    inner, given = peeled(env)
    listed = spec.get("wrappers", [])
    names = {added["name"] for added in listed}
    merged = [added for added in given if added["name"] not in names]
    for added in listed:
        merged += [x for x in given if x["name"] == added["name"]] or [added]
    return inner, merged


class Named(Wrapper, builtin=True):
    """Calls a user's wrapper by its name, and marks the layers that it adds as its work."""

    def __init__(self, env: Env, added: AddedWrapper) -> None:
        name, short = added["name"], objects.short_name(added["name"])
        make = python_files.find_class(name)
        signature = inspect.signature(make)
        named = signature.parameters
        try:
            signature.bind(env, **added["arguments"])
        except TypeError as error:
            unknown = [key for key in added["arguments"] if key not in named]
            hint = suggest(unknown[0], list(named)[1:]) if unknown else ""
            raise SurefootError(
                f"Cannot call {short}(env, ...): {error}. Its arguments are the keys in "
                f"wrappers.own_arguments.{short}. {hint}".strip()
            ) from error
        given = added["arguments"].items()
        arguments = {k: fitted_argument(named[k], x) if k in named else x for k, x in given}
        with python_files.explained(f"Could not build {name}", name.rpartition(":")[0]):
            wrapped = make(env, **arguments)
        objects.require_single_env(f"What {short} returns", wrapped)
        depth = next((i for i, layer in enumerate(envs.layers(wrapped)) if layer is env), None)
        if depth is None:
            raise SurefootError(f"{short} must keep the env that it wraps as its attribute `env`.")
        super().__init__(wrapped)
        self.surefoot_spec = {"wrappers": [added]}
        self.surefoot_own_layers = depth
