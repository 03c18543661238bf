"""Resolves a config from its layers, and checks it before anything compiles."""

import json
import numbers
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from surefoot.config import schema, sizing, wrappers
from surefoot.config.keys import OF_TRAINING_ENVS
from surefoot.config.schema import MAX_COUNT, Keys
from surefoot.core import nested, python_files
from surefoot.core.env import Env, RandomizationFn, without
from surefoot.core.errors import SurefootError, SurefootWarning, suggest
from surefoot.core.nested import Settings
from surefoot.envs import Legged, loading, objects
from surefoot.envs.catalogue import (
    class_of,
    look_up,
    parents_of,
    randomizer,
    randomizer_of_object,
    tuned,
)
from surefoot.envs.objects import Objects
from surefoot.physics.precision import require_possible
from surefoot.upstream import envs, playground

# Playground resets every env between epochs to make up for its cached starts. Ours are fresh.
# The episode length is left to the env, so that overrides reach it.
_NOT_TAKEN_FROM_PLAYGROUND = ("num_resets_per_eval", "episode_length")
NOT_ENV_OVERRIDES = ("impl", "placeholder_meshes", "assets", "num_envs", "name", *OF_TRAINING_ENVS)
OF_WARP = ("physics.naconmax", "physics.njmax")
_WITHOUT_GRADIENTS = {"warp": "Warp", "c": "C MuJoCo"}
# Playground's batches fill a GPU. A CPU gains nothing past a few hundred envs, and waits longer.
_SIZES_FOR_A_CPU = {
    "ppo": {"num_envs": 256, "batch_size": 32, "num_minibatches": 8},
    "rsl": {"num_envs": 256},
}
_ENV_DEFAULTS = {"episode_length": 1000, "action_repeat": 1}


def resolve(
    algorithm: str,
    keys: Keys,
    given: Settings,
    own: Objects,
    needs_gradients: bool,
    unbounded: Collection[str],
) -> ConfigDict:
    """Lays the user's dotted settings over Playground's tuned ones and the defaults.

    The numbers of the `unbounded` keys need not be within their ranges.
    """
    given = schema.grouped(keys, given)
    if not (env := keys["env"].checked("env", given.get("env", ""))):
        raise SurefootError("The config names no env. Set `env`; `surefoot envs` lists them.")
    parents = parents_of(env if own.env is None else own.env, given["env_overrides"])
    if "vision" in keys:
        given |= _vision_keys(keys, given, own, parents)
    inherited = schema.grouped(keys, _tuned(algorithm, given, own, parents))
    given = inherited | {k: x for k, x in given.items() if not _yields_to_tuned(k, given)}
    values = {name: key.default for name, key in keys.items()}
    if jax.default_backend() == "cpu":
        values |= {name: key.on_cpu.value for name, key in keys.items() if key.on_cpu}
    values |= {name: checked(keys, name, x, name not in unbounded) for name, x in given.items()}
    _check_env_overrides(values["env_overrides"])
    values = sizing.sized(values, own.env)

    config = nested.as_config(nested.unflatten(values) | {"algorithm": algorithm})
    _settle_backend(config, needs_gradients)
    _settle_paths(config)
    wrappers.settle(config)
    _settle_randomization(config, own)
    return config.lock()


def checked(keys: Keys, name: str, value: Any, bounded: bool = True) -> Any:
    """Returns the value in the type of the key `name`, and refuses a name that is no key."""
    if name in keys and keys[name].kind is dict:
        return _storable(name, value)
    if name in keys:
        return keys[name].checked(name, value, bounded)
    if inner := [key for key in keys if key.startswith(f"{name}.")]:
        raise SurefootError(f"{name} is a section; got {value!r}. Set keys in it, like {inner[0]}.")
    choices = list(keys)
    if "." in name and name.split(".")[0] not in {key.split(".")[0] for key in choices}:
        choices.append(f"env_overrides.{name.partition('.')[2]}")
    raise SurefootError(f"The config has no key {name!r}. {suggest(name, choices)}")


def settle_from_env(config: ConfigDict, env: Env) -> None:
    """Fills in the keys that are left to the env."""
    own = envs.config_of(env)
    config.impl = envs.impl_of(env)
    # An env that has no config may take its length as an argument.
    length = own.get("episode_length", config.env_overrides.get("episode_length"))
    for key, value in (("episode_length", length), ("action_repeat", own.get("action_repeat"))):
        if config[key] is None:
            config[key] = _ENV_DEFAULTS[key] if value is None else _count_of_env(key, value)
        elif key in config.env_overrides and value not in (None, config[key]):
            warnings.warn(
                f"env_overrides.{key}={value} reaches only the env's own code, because the config "
                f"also has {key}={config[key]}. Set {key}={value} too.",
                SurefootWarning,
                stacklevel=1,
            )
    config.train_episode_length = config.train_episode_length or config.episode_length


def randomizer_of(config: ConfigDict, own: Objects) -> RandomizationFn | None:
    if own.randomization_fn is not None:
        return own.randomization_fn
    if config.randomization_fn:
        objects.refuse(config.randomization_fn, "randomization_fn")
        return python_files.find_class(config.randomization_fn)
    if own.env is None:
        return randomizer(config.env, config.assets)
    return randomizer_of_object(own.env, config.assets)


def refuse_idle_ranges(config: ConfigDict, own: Objects, given: Collection[str]) -> None:
    """A legged robot's `randomize` keys are read by its own randomizer alone."""
    stated = [key for key in given if key.startswith("env_overrides.randomize")]
    if not stated:
        return
    cls = class_of(config.env) if own.env is None else type(envs.innermost(own.env))
    used = None if config.randomization == "off" else randomizer_of(config, own)
    if Legged in getattr(cls, "__mro__", ()) and used is not Legged.domain_randomize:
        raise SurefootError(
            f"{stated[0]} does nothing with randomization=off, or under a randomizer of your own. "
            "Remove one or the other."
        )


def local_device_count(config: ConfigDict) -> int:
    return min(jax.local_device_count(), config.max_devices_per_host or jax.local_device_count())


def device_count(config: ConfigDict) -> int:
    return local_device_count(config) * jax.process_count()


def envs_per_device(config: ConfigDict) -> int:
    return config.num_envs // device_count(config)


def require_shared_evenly(config: ConfigDict, key: str) -> None:
    if config[key] % (devices := device_count(config)):
        raise SurefootError(
            f"{key}={config[key]} does not divide among {devices} devices. The nearest that does "
            f"is {key}={nearest_multiple(config[key], devices)}."
        )


def nearest_multiple(value: int, unit: int) -> int:
    return unit * max(1, round(value / unit))


def _count_of_env(key: str, value: float) -> int:
    if not (isinstance(value, numbers.Real) and 1 <= value <= MAX_COUNT):
        raise SurefootError(
            f"The env's {key} is {value!r}, and must be from 1 to {MAX_COUNT:,}, the "
            f"limit. Set {key}."
        )
    return int(value)


def _vision_keys(keys: Keys, given: Settings, own: Objects, parents: list[str]) -> Settings:
    """The networks' `vision` and the env's own each turn the other on, unless that is set too."""
    overrides = given["env_overrides"]
    renders = nested.is_on(overrides.get("vision")) if own.env is None else envs.renders(own.env)
    if "vision" not in given:
        return {"vision": True} if renders else {}
    vision = keys["vision"].checked("vision", given["vision"])
    if vision and own.env is None and any(map(playground.has_vision_switch, parents)):
        overrides = {"vision": True} | overrides
    return {"vision": vision, "env_overrides": overrides}


def _yields_to_tuned(name: str, given: Settings) -> bool:
    """Whether it is the empty arguments of an initializer that was not chosen either."""
    is_empty = name.endswith("_init_kwargs") and given[name] == {}
    return is_empty and name.replace("_kwargs", "_fn") not in given


def _tuned(algorithm: str, given: Settings, own: Objects, parents: list[str]) -> Settings:
    skipped = {*_NOT_TAKEN_FROM_PLAYGROUND}
    if own.env is not None or "action_repeat" in given["env_overrides"]:
        skipped.add("action_repeat")
    trainer = f"vision_{algorithm}" if given.get("vision") else algorithm
    found = tuned(trainer, parents, {*given, *skipped})
    if found and algorithm == "ppo":
        found["num_timesteps"] = playground.ppo_steps_spent(found)
    sizes = _SIZES_FOR_A_CPU.get(algorithm, {})
    # They must divide each other, so whoever sets one gets Playground's for the rest.
    if found and jax.default_backend() == "cpu" and not sizes.keys() & given.keys():
        if "max_iterations" in found:  # For as many steps in all.
            found["max_iterations"] *= found["num_envs"] // sizes["num_envs"]
        found |= sizes
    if given.get("vision"):  # As in Brax, such networks read only the images unless told otherwise.
        found = {f"network_factory.{x}_obs_key": "" for x in ("policy", "value")} | found
    return without(found, skipped)


def _storable(name: str, entries: Settings) -> Settings:
    for key, value in nested.flatten(entries).items():
        try:
            json.dumps(value)
        except TypeError as error:
            raise SurefootError(
                f"{name}.{key} must be a number, text or a list, so that config.json can hold it; "
                f"got {value!r}."
            ) from error
    return entries


def _check_env_overrides(overrides: Settings) -> None:
    """The rest of their keys are checked when the env is loaded."""
    for key in NOT_ENV_OVERRIDES:
        if key in overrides:
            top_level = "env" if key == "name" else key
            raise SurefootError(f"Set {top_level} at the top of the config, not in env_overrides.")


def _settle_backend(config: ConfigDict, needs_gradients: bool) -> None:
    """On a CPU, "auto" may remain. It is then JAX, unless training finds C MuJoCo faster."""
    of_warp = [name for name in OF_WARP if config[name] is not None]
    if config.impl == "auto" and nested.is_on(config.env_overrides.get("vision")):
        config.impl = "warp"
    elif config.impl == "auto":
        needs_jax = needs_gradients or config.precision == "float64"
        is_brax = not python_files.is_file_name(config.env) and look_up(config.env).suite == "brax"
        if needs_jax or is_brax:
            config.impl = "jax"
        elif jax.default_backend() != "cpu" or of_warp:
            config.impl = loading.default_impl()
    require_possible(config.precision, config.impl)
    if needs_gradients and config.impl in _WITHOUT_GRADIENTS:
        name, backend = config.algorithm.upper(), _WITHOUT_GRADIENTS[config.impl]
        raise SurefootError(f'{name} needs gradients, and {backend} has none. Use impl="jax".')
    if config.impl == "c" and of_warp:
        raise SurefootError(f"{of_warp[0]} is for Warp, and C MuJoCo sizes its own. Remove it.")


def _settle_paths(config: ConfigDict) -> None:
    """So that the run opens from any working folder."""
    for key in ("env", "eval_env", "randomization_fn"):
        config[key] = config[key] and python_files.absolute_name(config[key])
    for key in ("assets", "init_from"):
        if config[key] is not None and not config[key].strip():
            raise SurefootError(f"{key} is empty. Name a folder, or set {key}=None.")
        config[key] = config[key] and str(Path(config[key]).expanduser().absolute())


def _settle_randomization(config: ConfigDict, own: Objects) -> None:
    if config.randomization == "off":
        return
    has_randomizer = randomizer_of(config, own) is not None
    if config.randomization == "auto":
        config.randomization = "episode" if has_randomizer else "off"
    elif not has_randomizer:
        raise SurefootError(
            f"{config.env} has no randomizer. Set randomization=off, or give your env's class a "
            "static method `domain_randomize(model, rng)`, or its file such a function."
        )
