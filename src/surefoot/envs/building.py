"""Builds an env from its env spec: as it was recorded, and with its wrappers."""

import contextlib
import inspect
import math
import os
import warnings
from collections.abc import Callable, Collection
from pathlib import Path

from surefoot.core import nested, python_files, trusted
from surefoot.core.env import Env, without
from surefoot.core.errors import SurefootError, SurefootWarning, suggest
from surefoot.core.nested import Settings
from surefoot.envs import kept_robot, objects
from surefoot.envs.loading import construct, fitted_argument, sources_of, takes_config
from surefoot.faults.env_spec import AddedWrapper, EnvSpec, loaded_spec, plain
from surefoot.upstream import envs, warp
from surefoot.wrappers import InjectFaults, TunePhysics, Wrapper
from surefoot.wrappers.sim_to_real import WRAPPERS

Changes = dict[str, tuple[object, object]]  # The recorded value and today's, by key.
# The backend, and Warp's buffers.
_NOT_OF_THE_TASK = ("impl", "naconmax", "naccdmax", "njmax", "vision_config.nworld")
_FEW = 2


def build(spec: EnvSpec, recorded: EnvSpec | None = None, *, strict: bool = False) -> Env:
    """Returns the single env, with its physics settings, wrappers and injected faults.

    Where the env's defaults have changed since `recorded`, it gets those that it had, and a warning
    says so. The spec's overrides are meant, and come first. If it is `strict`, a default that
    cannot be set back is refused.
    """
    if (name := spec["env"]) is None:
        raise SurefootError("its class is defined in a script or a notebook")

    def loaded(overrides: Settings) -> Env:
        options = (spec.get("impl"), spec.get("placeholder_meshes", False), spec.get("assets"))
        return construct(name, *options, spec.get("num_envs"), overrides)

    if recorded and is_of(recorded, name):
        env = _as_recorded(recorded, spec, loaded, strict)
    else:
        env = loaded(spec.get("overrides", {}))
    if ":" in name:  # So that the records of its faults open.
        trusted.note_as_named(name)
    return with_additions(env, spec)


def _as_recorded(
    recorded: EnvSpec, spec: EnvSpec, loaded: Callable[[Settings], Env], strict: bool
) -> Env:
    asked = overrides = spec.get("overrides", {})
    before = recorded.get("overrides", {})
    if "robot" in recorded and takes_config(spec["env"] or ""):
        overrides, before = (kept_robot.in_overrides(recorded, x) for x in (asked, before))

    changes = _changes(recorded, env := loaded(overrides), overrides)
    depended_on = _settable(recorded, overrides, policy_keys(env))
    if changes and plain(overrides) != plain(before):
        # Some may only follow from the new overrides, such as a gain that is twice a mass.
        pinned = {key: x for key, x in changes.items() if key in depended_on}
        with contextlib.suppress(SurefootError):
            changes = _changes(recorded, loaded(before), overrides) | pinned
    restored: Settings = {}
    if changes.keys() & depended_on:  # They follow each other, as a pose does its joints' order.
        env, restored = _set_back(recorded, loaded, overrides, depended_on) or (env, restored)
    for keys in [list(changes), *([key] for key in changes if len(changes) > 1)]:  # Else singly.
        if not restored.keys() >= set(keys):
            values = restored | {key: changes[key][0] for key in keys}
            env, restored = _set_back(recorded, loaded, overrides, values) or (env, restored)

    if strict and (lost := without(changes, restored)):
        raise SurefootError(
            f"{_name_of(recorded, env)} differs from the recorded env: {listed(lost)}. Surefoot "
            f"cannot set that back. Restore it in the env's files, or state env_overrides."
            f"{next(iter(lost))} if the change is meant."
        )
    if overrides != asked:
        _note_original_files(recorded, env)
    _warn(recorded, env, changes, restored)
    return env


def _set_back(
    recorded: EnvSpec, loaded: Callable[[Settings], Env], overrides: Settings, values: Settings
) -> tuple[Env, Settings] | None:
    """The env with these values, and them. None if its constructor does not take them."""
    try:
        env = loaded(overrides | values)
    except (ValueError, TypeError):
        return None
    return None if _changes(recorded, env, overrides).keys() & values.keys() else (env, values)


def _note_original_files(recorded: EnvSpec, env: Env) -> None:
    """An env on a run's kept robot still has its source in the files that were packed."""
    packed = {k: x for k, x in recorded.get("sources", {}).items() if not k.lower().endswith(".py")}
    own = loaded_spec(env)["sources"]
    for path in _changed_files(without(packed, own), {}):
        _say(
            f"{path} has changed, and the run keeps the robot that it was trained on. To use the "
            "changed one, set env_overrides.xml to its MJCF."
        )
    own |= packed


def policy_keys(env: Env) -> Collection[str]:
    """The config keys on which the env says that a policy depends."""
    return envs.description_of(env).policy_depends_on


def settings_of(env: Env) -> Settings:
    """Of any env, now. Only `load` knows the constructor's arguments."""
    return loaded_spec(env).get("settings", {}) | plain(nested.flatten(envs.config_of(env)))


def as_it_is(env: Env, *code: object) -> EnvSpec:
    """The settings and the robot of any env, and its sources with those of more `code`."""
    sources = sources_of(env, *code) | loaded_spec(env).get("sources", {})
    spec = EnvSpec(settings=settings_of(env), sources=sources)
    if archive := envs.description_of(env).archive:
        spec["robot"] = archive.name
    return spec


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


def _settable(recorded: EnvSpec, overrides: Settings, keys: Collection[str]) -> Settings:
    """The recorded values of those of `keys` that the overrides leave open."""
    # A constructor's argument may be a dict, and is then one setting.
    meant = {part for key in nested.flatten(overrides) for part in (key, key.partition(".")[0])}
    before = without(recorded.get("settings", {}), {*meant, *_NOT_OF_THE_TASK})
    return {key: x for key, x in before.items() if key in keys}


def _changes(recorded: EnvSpec, env: Env, overrides: Settings) -> Changes:
    now = settings_of(env)
    before = _settable(recorded, overrides, now)
    return {key: (x, now[key]) for key, x in before.items() if _differ(x, now[key])}


def _differ(before: object, now: object) -> bool:
    if before is None and isinstance(now, float):  # Strict JSON has null for an infinity.
        return math.isfinite(now)
    if isinstance(before, str) and isinstance(now, str) and os.path.isabs(before):
        has_moved = not os.path.exists(before) and Path(before).name == Path(now).name
        return before != now and not has_moved
    return before != now and repr(before) != repr(now)  # NaN is unequal to itself.


def _warn(recorded: EnvSpec, env: Env, changes: Changes, restored: Collection[str]) -> None:
    name = _name_of(recorded, env)
    # Older runs trained on the XML itself, and their kept robot has six digits.
    own = {k: x for k, x in changes.items() if k in restored and not nested.is_close(*x)}
    if held := {k: x for k, x in own.items() if k in policy_keys(env)}:
        _say(f"{listed(held)}. Using the recorded values, since the policy depends on them.")
    if free := without(own, held):
        key, (_, new) = next(iter(free.items()))
        _say(
            f"The defaults of {name} have changed: {listed(free)}. Using the recorded values. To "
            f"take a new one, set it, as in env_overrides.{key}={new!r}."
        )
    if others := without(changes, restored):
        _say(
            f"{name} differs from the recorded env: {listed(others)}. Surefoot cannot set that "
            "back, so results may differ."
        )
    if files := changed_sources(recorded, env):
        _say(
            f"The source of {name} has changed since it was recorded: {', '.join(files)}. Results "
            "may differ."
        )


def _name_of(recorded: EnvSpec, env: Env) -> str:
    return objects.short_name(recorded["env"] or objects.env_label(env))


def listed(changes: Changes) -> str:
    return "; ".join(f"{key} {_told(old, new)}" for key, (old, new) in changes.items())


def _told(old: object, new: object) -> str:
    """Of two long lists, it gives the first few items that differ."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) > _FEW:
        places = [i for i in range(len(old)) if not nested.is_close(old[i], new[i])]
        before, now = ([values[i] for i in places[:_FEW]] for values in (old, new))
        if places:
            return f"was {before} and is now {now} ({len(places)} differ, from item {places[0]})"
    return f"was {old!r} and is now {new!r}"


def _say(message: str) -> None:
    warnings.warn(message, SurefootWarning, stacklevel=1)


def changed_sources(recorded: EnvSpec, env: Env) -> list[str]:
    return _changed_files(recorded.get("sources") or {}, as_it_is(env)["sources"])


def _changed_files(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """One that has moved with its project is found by its name."""
    by_name = {Path(path).name: path for path in now}
    paths = {old: old if old in now else by_name.get(Path(old).name, old) for old in before}
    now = python_files.digests(map(Path, paths.values())) | now
    return [path for old, path in paths.items() if now.get(path, before[old]) != before[old]]


def with_additions(env: Env, spec: EnvSpec) -> Env:
    """Wraps an env in what a config adds to it, and notes that for its fault records."""
    if spec.get("deterministic") and envs.uses_warp(env):
        env = envs.with_model(env, warp.deterministic(envs.model_of(env)))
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
        trusted.note_as_named(name)  # So that the records of its faults open.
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
