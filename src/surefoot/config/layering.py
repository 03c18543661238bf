"""Lays new settings and a program's objects over a run's own."""

import json

from surefoot.config import keys, schema, wrappers
from surefoot.config.sources import of_python, parsed, require_small
from surefoot.core import nested
from surefoot.core.env import Env, RandomizationFn
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.envs import building, objects
from surefoot.envs.objects import NO_OBJECTS, Objects
from surefoot.faults.env_spec import loaded_spec
from surefoot.robots import robot
from surefoot.upstream import envs

_BUILT_IN_TO_AN_ENV = ("env", "impl", "placeholder_meshes", "assets", "env_overrides")
_DEFAULTS = (("impl", "auto"), ("placeholder_meshes", False), ("assets", None))


def from_python(
    env: Env | None,
    eval_env: Env | str | None,
    randomization_fn: RandomizationFn | str | None,
    settings: Settings,
) -> tuple[Settings, Objects]:
    """Sorts the arguments of `fit` or `evaluate` into dotted settings and objects."""
    require_small(settings)
    flat = of_python(settings)
    if env is not None:
        _refuse_keys_of_wrappers(env, flat)
    if env is not None and eval_env is None:  # Or the config's wrappers would go around that too.
        env, flat = _with_wrappers_as_keys(env, flat)
    if isinstance(eval_env, str):
        flat["eval_env"], eval_env = eval_env, None
    if isinstance(randomization_fn, str):
        flat["randomization_fn"], randomization_fn = randomization_fn, None
    for name, value in (("env", env), ("eval_env", eval_env)):
        if value is not None:
            objects.require_single_env(name, value)
    if not (randomization_fn is None or callable(randomization_fn)):
        raise SurefootError(
            f"randomization_fn must be a function of `model` and `rng`; got {randomization_fn!r}."
        )
    return flat, Objects(env, eval_env, randomization_fn)


def keys_of(own: Objects) -> Settings:
    """The config keys that these objects take the place of."""
    return {key: None for key, value in own._asdict().items() if value is not None}


def _with_wrappers_as_keys(env: Env, given: Settings) -> tuple[Env, Settings]:
    """So that the run can build them again, and an evaluation can change them."""
    inner, added = building.peeled(env)
    keys = wrappers.as_settings(added)
    return (inner, given | keys) if keys else (env, given)


def _refuse_keys_of_wrappers(env: Env, given: Settings) -> None:
    """Such a key would add a second wrapper, and leave the first as it is."""
    for layer in envs.layers(env):
        keys = wrappers.as_settings(building.peeled(layer)[1][-1:]) or ()
        for name in given:
            if any(f"{name}.".startswith(f"{key}.") for key in keys):
                raise SurefootError(f"{name} is also set by a wrapper around the env. Remove one.")


def layered(stored: Settings, given: Settings, own: Objects = NO_OBJECTS) -> Settings:
    """`stored` is the config of a run, in which the keys that follow others are filled in."""
    require_small(given)
    given = dict(given)
    if own.env is not None:
        described = _described(own.env)
        # C MuJoCo can take over an env that is already built.
        if given.get("impl", stored.get("impl")) == "c":
            described["impl"] = "c"
        _refuse_changes_to(described, given, own.env)
        stored = {k: v for k, v in stored.items() if not _is_built_in(k)}
        given |= described
    if own.eval_env is not None:
        given["eval_env"] = objects.env_label(own.eval_env)
    if own.randomization_fn is not None:
        given["randomization_fn"] = objects.label(own.randomization_fn)
    if parsed(given.get("randomization_fn")) is not None:
        if given.get("randomization") == "off":
            raise SurefootError(
                "randomization=off would never call randomization_fn. Set randomization=auto, or "
                "randomization_fn=None."
            )
        if stored.get("randomization") == "off":
            given.setdefault("randomization", "auto")
    if "wrappers.own" in given:
        stored = wrappers.without_stale_arguments(stored, given["wrappers.own"])
    return overlaid(stored | dict.fromkeys(_unsettled(stored, given)), given)


def overlaid(under: Settings, over: Settings) -> Settings:
    """As `under | over`, for an env's setting that is one value or a dict of globs.

    New globs come before the old, so that they match first. An old number stays for the rest.
    """
    require_small(over)
    ours, theirs = (_of_env(x) for x in (over, under))
    rest = {k: x for k, x in (under | over).items() if k.partition(".")[0] != "env_overrides"}
    sections = {key.rpartition(".")[0] for key in ours}
    kept = {
        key: x
        for key, x in theirs.items()
        if key not in ours and key not in sections and key.rpartition(".")[0] not in ours
    }
    for key in sections & {f"env_overrides.{name}" for name in robot.KEYS}:
        if isinstance(theirs.get(key), int | float) and f"{key}.*" not in ours:
            kept[f"{key}.*"] = theirs[key]
    return rest | ours | kept


def _of_env(settings: Settings) -> Settings:
    """Its overrides, by dotted key down to each glob."""
    entries = schema.grouped({"env_overrides": keys.SHARED["env_overrides"]}, settings)
    return nested.flatten(entries["env_overrides"], "env_overrides.")


def _unsettled(stored: Settings, given: Settings) -> list[str]:
    """The stored keys that follow one that is changed, and so must be worked out again."""
    overrides = nested.flatten({k: parsed(v) for k, v in given.items() if _is_built_in(k)})
    found = [
        key
        for key in ("episode_length", "action_repeat")
        if (name := f"env_overrides.{key}") in overrides and overrides[name] != stored.get(name)
    ]
    is_one_length = stored.get("train_episode_length") == stored.get("episode_length")
    if is_one_length and ("episode_length" in given or "episode_length" in found):
        found.append("train_episode_length")
    return [key for key in found if key in stored]


def _described(env: Env) -> Settings:
    """The keys that say what an env object is."""
    spec = loaded_spec(env)
    described: Settings = {"env": objects.env_label(env), "impl": envs.impl_of(env)}
    if not spec:
        return described
    described |= {"placeholder_meshes": spec["placeholder_meshes"], "assets": spec["assets"]}
    overrides = nested.flatten(spec["overrides"], "env_overrides.")
    if objects.is_as_loaded(env) and _is_json(overrides):
        return described | overrides | {"env": spec["env"]}
    return described


def _refuse_changes_to(described: Settings, given: Settings, env: Env) -> None:
    for key, value in given.items():
        if _is_built_in(key) and (key, value) not in (*_DEFAULTS, *described.items()):
            raise SurefootError(
                f"{key}={value!r} cannot be applied to a {type(env).__name__} that is already "
                "built. Build the env with that setting, or give its name instead of the object."
            )


def _is_built_in(key: str) -> bool:
    return key.partition(".")[0] in _BUILT_IN_TO_AN_ENV


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True
