"""Builds an env from its name."""

import contextlib
import copy
import functools
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from mujoco_playground import registry

from surefoot.core import nested
from surefoot.core.env import Env
from surefoot.core.errors import (
    SurefootError,
    SurefootWarning,
    require_choice,
    require_count,
    suggest,
)
from surefoot.core.nested import Settings
from surefoot.core.python_files import explained
from surefoot.core.recipe import Snapshot
from surefoot.envs import assets as robot_assets
from surefoot.envs import (
    constructors,
    objects,
    parents,
    reference_robots,
    snapshots,
    source_files,
    user_files,
)
from surefoot.envs.catalogue import REFERENCE_ENVS, look_up
from surefoot.physics import buffers, c_backend
from surefoot.upstream import aero, brax_envs, envs, patches, playground, warp


def default_impl() -> str:
    return "warp" if jax.default_backend() == "gpu" else "jax"


def load(
    name: str | type[Env],
    impl: str | None = None,
    placeholder_meshes: bool = False,
    *,
    assets: str | os.PathLike[str] | None = None,
    num_envs: int | None = None,
    **overrides: Any,
) -> Env:
    """Builds an env, ready for `wrap`.

    Args:
        name: a name from `surefoot envs`, `path/to/file.py:Class`, or a class. Your own class is
            given only the arguments that its constructor takes.
        impl: "jax", "warp", or "c" for C MuJoCo. By default, Warp on a GPU or for `vision=True`,
            and JAX otherwise.
        placeholder_meshes: load a robot offline, with stand-ins for its visual meshes.
        assets: a clone of MuJoCo Menagerie. Without it, the first robot downloads one.
        num_envs: how many envs will share a device. It sizes the Warp contact buffer of an env
            from the catalogue or a variant of one, unless it or `overrides` sets `naconmax`. It
            also sizes the renderer.
        **overrides: for the env's config, nested or with dotted keys, or for its constructor.
    """
    if not isinstance(name, str | type):
        raise SurefootError(f"An env is named by text, such as 'CartpoleBalance'; got {name!r}.")
    if impl is not None:
        require_choice("impl", impl, envs.IMPLS)
    if num_envs is not None:
        require_count("num_envs", num_envs)
    if impl == "c" and nested.is_on(overrides.get("vision")):
        raise SurefootError(c_backend.NO_VISION)
    patches.place_models_locally()

    # For C, the env is built as for JAX, whose `Model` and `Data` then only hold the numbers.
    with c_backend.building() if impl == "c" else contextlib.nullcontext():
        env, name, cls, placeholder_meshes = _built(
            name, "jax" if impl == "c" else impl, placeholder_meshes, assets, num_envs, overrides
        )

    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise SurefootError(f"{name} is not an env: it needs reset and step methods.")
    aero.move_to_warp(env)
    envs.repair(env)
    if impl == "c":
        c_backend.move_to_c(env)
    actual = envs.impl_of(env)
    if impl not in (None, actual) and envs.model_of(env) is not None:
        message = f"{name} chooses its own backend, so it runs on {actual} and not on {impl}."
        warnings.warn(message, SurefootWarning, stacklevel=2)
    if actual == "warp":
        envs.set_model(env, warp.with_warnings(envs.model_of(env), warp.dropping_bits()))
    vars(env)["surefoot_recipe"] = {
        "env": None if objects.is_label(name) else user_files.absolute_name(name),
        "impl": actual,
        "placeholder_meshes": placeholder_meshes,
        "assets": assets and os.path.abspath(os.path.expanduser(assets)),
        "num_envs": num_envs,
        "overrides": overrides,
        "snapshot": _snapshot(env, name, cls, overrides),
    }
    if not objects.is_label(name):
        objects.note_as_loaded(env)
    return env


def _built(
    name: str | type[Env],
    impl: str | None,
    placeholder_meshes: bool,
    assets: str | os.PathLike[str] | None,
    num_envs: int | None,
    overrides: Settings,
) -> tuple[Env, str, Callable[..., Env] | None, bool]:
    """Returns the env, its name as text, its class if known, and whether it has placeholders."""
    cls: Callable[..., Env] | None = None
    if isinstance(name, type):
        cls, name = name, user_files.name_of(name) or objects.label(name)
    elif user_files.is_file_name(name):
        cls = user_files.find_class(name)
    elif name in reference_robots.MODULES:
        cls = reference_robots.class_named(name)

    if cls is not None:
        placeholder_meshes |= assets is None and reference_robots.derives_from_one(cls)
        build = functools.partial(_construct, cls, impl, overrides, num_envs)
        with explained(f"Could not build {name}", name.rpartition(":")[0]):
            env = robot_assets.build_variant(
                objects.short_name(name),
                playground.robot_of(cls),
                build,
                placeholder_meshes,
                assets,
            )
        if (parent := parents.of_class(cls, overrides)) and _has_buffer_of(parent, env):
            _size_as_tuned(env, parent, num_envs, overrides)
    elif (entry := look_up(name)).suite == "brax":
        if impl == "warp":
            raise SurefootError(f'Brax\'s {name} does not run on Warp. Use impl="jax".')
        cls = brax_envs.class_named(name)
        env = _construct(cls, "jax", {"backend": "mjx"} | overrides)
    elif entry.suite == "surefoot":
        reference = REFERENCE_ENVS[name]
        env = reference(_configured(reference.default_config(), impl, overrides))
        _size_contacts(env, reference.contacts_per_env, num_envs, overrides)
    else:
        build = functools.partial(_from_playground, name, impl, overrides, num_envs)
        if not entry.needs_assets:
            env = build()
        elif placeholder_meshes:
            env = robot_assets.build_with_placeholders(name, build)
        else:
            env = robot_assets.build_with_assets(name, build, assets)
        if (parent := parents.of_name(name, overrides)) == name or _has_buffer_of(parent, env):
            _size_as_tuned(env, str(parent), num_envs, overrides)
        if kept := envs.kept_by(env):
            vars(env)["keep"] = tuple(kept)
    return env, name, cls, placeholder_meshes


def _snapshot(env: Env, name: str, cls: Callable[..., Env] | None, overrides: Settings) -> Snapshot:
    named = constructors.parameters(cls)[0] if cls else {}
    arguments = {key: overrides.get(key, p.default) for key, p in named.items()}
    arguments.pop("config_overrides", None)
    return Snapshot(
        env=user_files.absolute_name(name),
        overrides=overrides,
        settings=snapshots.plain(arguments | nested.flatten(envs.config_of(env))),
        sources=source_files.of_env(env) | source_files.of_code([cls]),
    )


def _from_playground(name: str, impl: str | None, overrides: Settings, num_envs: int | None) -> Env:
    config = registry.get_default_config(name)
    aero.add_backend_keys(playground.registrations()[name].cls, config)
    config = _configured(config, impl, overrides, num_envs)
    # Given twice, because some constructors write over their config before they apply overrides.
    try:
        return registry.load(name, config, _flat_overrides(config, overrides))
    except NotImplementedError as error:
        if not config.get("vision"):
            raise
        raise SurefootError(
            f"Playground's {name} has no vision; its cartpoles and PandaPickCubeCartesian do. Turn "
            "`vision` off."
        ) from error


def _has_buffer_of(parent: str | None, env: Env) -> bool:
    """A variant that sets a size of its own keeps it."""
    if parent is None:
        return False
    config = parents.config_as_built(parent)
    aero.add_backend_keys(type(env), config)
    return envs.config_of(env).get("naconmax") == config.get("naconmax")


def _size_as_tuned(env: Env, name: str, num_envs: int | None, overrides: Settings) -> None:
    """Playground sizes the buffer for the thousands of envs that it was tuned with."""
    tuned_envs = playground.tuned("ppo", name)["num_envs"]
    per_env = -(-(envs.config_of(env).get("naconmax") or 0) // tuned_envs)
    _size_contacts(env, per_env, num_envs, overrides)


def _size_contacts(env: Env, per_env: int, num_envs: int | None, overrides: Settings) -> None:
    config = envs.config_of(env)
    if per_env and "naconmax" not in overrides:
        if num_envs:
            config.naconmax = per_env * num_envs + buffers.SPARE_CONTACTS
        vars(env)["surefoot_contacts"] = (config.naconmax, per_env)  # For a larger batch.
    if config.get("naccdmax") and "naccdmax" not in overrides:
        config.naccdmax = config.naconmax


def _configured(
    config: ConfigDict, impl: str | None, overrides: Settings, num_envs: int | None = None
) -> ConfigDict:
    if "impl" in config:
        config.impl = impl or default_impl()
    with config.ignore_type():
        config.update_from_flattened_dict(_flat_overrides(config, overrides))
    if config.get("vision") and "nworld" in config.get("vision_config", ()):
        _prepare_renderer(config, impl, num_envs, overrides)
    return config


def _prepare_renderer(
    config: ConfigDict, impl: str | None, num_envs: int | None, overrides: Settings
) -> None:
    if impl == "jax":
        raise SurefootError('With vision=True, the env needs Warp to render. Use impl="warp".')
    config.impl = "warp"
    if num_envs and "vision_config.nworld" not in nested.flatten(overrides):
        config.vision_config.nworld = num_envs


def _flat_overrides(config: ConfigDict, overrides: Settings) -> Settings:
    known, flat = nested.flatten(config), nested.flatten(overrides)
    for key, value in flat.items():
        if key not in known:
            raise SurefootError(f"The env's config has no key {key!r}. {suggest(key, known)}")
        # A default such as `scale=0` or `Kp=35` does not mean that 0.5 is wrong.
        fractional = type(known[key]) is int and isinstance(value, float) and value % 1 != 0
        if fractional and key not in ("naconmax", "njmax", "episode_length", "action_repeat"):
            continue
        flat[key] = _like(known[key], nested.fitted(f"The env's {key}", value, known[key]))
    return flat


def _like(default: object, value: object) -> object:
    """JSON and the command line have only lists for tuples and arrays."""
    if not isinstance(value, list):
        return value
    if isinstance(default, jax.Array):
        return jnp.asarray(value)
    if isinstance(default, np.ndarray):
        return np.asarray(value)
    return tuple(value) if type(default) is tuple else value


def _construct(
    cls: Callable[..., Env], impl: str | None, overrides: Settings, num_envs: int | None = None
) -> Env:
    signature = inspect.signature(cls)
    config = _default_config(cls, constructors.parameters(cls)[0])
    named, takes_any = constructors.parameters(cls, overrides.keys() - set(config or ()))
    arguments = {
        k: _like(named[k].default, constructors.fitted(named[k], x))
        for k, x in overrides.items()
        if k in named
    }
    rest = {key: value for key, value in overrides.items() if key not in named}
    if "impl" in named:
        arguments["impl"] = impl or default_impl()

    if config is not None:
        aero.add_backend_keys(cls, config)
        arguments["config"] = _configured(config, impl, rest, num_envs)
        if rest and "config_overrides" in named and playground.robot_of(cls):
            # As in `_from_playground`: its parent may write over the config.
            arguments["config_overrides"] = _flat_overrides(config, rest)
    elif "config_overrides" in named:
        arguments["config_overrides"] = nested.flatten(rest)
        if "impl" not in named:
            with constructors.defaults_copied(cls):
                return _with_impl_override(cls, arguments, impl or default_impl())
    elif takes_any:
        arguments |= rest
    elif rest:
        key = next(iter(rest))
        raise SurefootError(f"{cls.__name__} takes no argument {key!r}. {suggest(key, named)}")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise SurefootError(f"{cls.__name__} is {error}. Give it as an override.") from error
    with constructors.defaults_copied(cls):
        return cls(**arguments)


def _default_config(
    cls: Callable[..., Env], parameters: dict[str, inspect.Parameter]
) -> ConfigDict | None:
    """A copy, because Playground's envs write their overrides into the shared default."""
    if "config" not in parameters:
        return None
    config = parameters["config"].default
    if not isinstance(config, ConfigDict):
        owners: tuple[object, ...] = (cls, inspect.getmodule(cls))
        factories = [owner.default_config for owner in owners if hasattr(owner, "default_config")]
        config = factories[0]() if factories else None
    return copy.deepcopy(config) if isinstance(config, ConfigDict) else None


def _with_impl_override(cls: Callable[..., Env], arguments: Settings, impl: str) -> Env:
    """Builds a class whose config cannot be seen beforehand, and so may have no `impl`."""
    overrides = arguments.pop("config_overrides")
    build = functools.partial(cls, **arguments)
    try:
        return build(config_overrides=overrides | {"impl": impl})
    except (KeyError, AttributeError):
        try:
            return build(config_overrides=overrides)
        except (KeyError, AttributeError) as error:
            message = f"{cls.__name__} refused its overrides: {' '.join(str(error).split())}"
            raise SurefootError(message) from error
