"""Builds an env from its name and its arguments, and writes its env spec."""

import contextlib
import copy
import functools
import inspect
import os
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from mujoco_playground import registry

from surefoot.core import nested, python_files, trusted
from surefoot.core.env import Env
from surefoot.core.errors import (
    SurefootError,
    SurefootWarning,
    require_choice,
    require_count,
    suggest,
)
from surefoot.core.nested import Settings
from surefoot.envs import objects
from surefoot.envs.catalogue import Builder, class_of, look_up, parents_of
from surefoot.faults.env_spec import EnvSpec, loaded_spec, plain
from surefoot.physics import buffers, c_backend
from surefoot.robots import archives
from surefoot.robots.assets import on_menagerie, on_placeholders
from surefoot.upstream import envs, patches, playground, warp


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
        placeholder_meshes: load a robot offline, with placeholders for its visual meshes.
        assets: a clone of MuJoCo Menagerie. Without it, the first robot downloads one.
        num_envs: how many envs will share a device. It sizes the Warp contact buffer of an env
            from the catalogue or a variant of one, unless it or `overrides` sets `naconmax`. It
            also sizes the renderer.
        **overrides: for the env's config, nested or with dotted keys, or for its constructor.
    """
    env = construct(name, impl, placeholder_meshes, assets, num_envs, overrides)
    if ":" in (found := loaded_spec(env)["env"] or ""):
        trusted.note_as_own(found)
    return env


def construct(
    name: str | type[Env],
    impl: str | None,
    placeholder_meshes: bool,
    assets: str | os.PathLike[str] | None,
    num_envs: int | None,
    overrides: Settings,
) -> Env:
    """`load`, for a name that may be from a stored run, and so not the user's own."""
    if not isinstance(name, str | type):
        raise SurefootError(f"An env is named by text, such as 'CartpoleBalance'; got {name!r}.")
    if impl is not None:
        require_choice("impl", impl, envs.IMPLS)
    if num_envs is not None:
        require_count("num_envs", num_envs)
    if impl == "c" and nested.is_on(overrides.get("vision")):
        raise SurefootError(c_backend.NO_VISION)
    patches.place_models_locally()

    if isinstance(name, type):
        cls: Builder = name
        text = python_files.name_of(name) or objects.label(name)
    else:
        cls, text = class_of(name), name
    spec = EnvSpec(
        env=None if objects.is_label(text) else python_files.absolute_name(text),
        impl="jax" if impl == "c" else impl,  # For C, `Model` and `Data` only hold the numbers.
        placeholder_meshes=placeholder_meshes
        or (assets is None and getattr(cls, "_loads_offline", False)),
        assets=os.path.abspath(os.path.expanduser(assets)) if assets else None,
        num_envs=num_envs,
        overrides=overrides,
    )
    with c_backend.building() if impl == "c" else contextlib.nullcontext():
        env = _built(text, cls, spec)
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise SurefootError(f"{text} is not an env: it needs reset and step methods.")
    _size_contacts(env, name, spec)
    _put_on_backend(env, text, impl)

    arguments = {key: overrides.get(key, p.default) for key, p in _parameters(cls)[0].items()}
    if text in playground.registrations():  # Its name stands for its arguments.
        arguments = {}
    arguments.pop("config_overrides", None)
    vars(env)["surefoot_spec"] = spec | EnvSpec(
        impl=envs.impl_of(env),
        settings=plain(arguments | nested.flatten(envs.config_of(env))),
        sources=sources_of(env, cls),
    )
    if archive := envs.description_of(env).archive:
        vars(env)["surefoot_spec"]["robot"] = archive.name
    if spec["env"]:
        objects.note_as_loaded(env)
    return env


def sources_of(env: Env, *others: object) -> dict[str, str]:
    """Digests of the user's files that define an env, its wrappers and `others`, and its model."""
    classes = (cls for layer in envs.layers(env) for cls in type(layer).__mro__)
    files = python_files.files_of([*classes, *others])
    with contextlib.suppress(
        AttributeError, NotImplementedError, TypeError, OSError, SurefootError
    ):
        xml = Path(envs.innermost(env).xml_path).resolve()  # type: ignore[attr-defined]
        files |= archives.files_of(xml) if python_files.is_the_users(xml) else set()
    return python_files.digests(filter(python_files.is_the_users, files))


def defaults_of(name: str) -> Settings:
    """The keys of its config, or else its arguments, without building it."""
    if name in playground.registrations():
        return nested.flatten(registry.get_default_config(name))
    parameters = _parameters(cls := class_of(name))[0]
    own = {k: x.default for k, x in parameters.items() if k not in ("config", "config_overrides")}
    return own | nested.flatten(_default_config(cls, parameters) or {})


def takes_config(name: str) -> bool:
    return "config" in _parameters(class_of(name))[0]


def _built(name: str, cls: Builder, spec: EnvSpec) -> Env:
    """Calls the constructor, with the meshes that the spec asks for."""
    impl, overrides, num_envs = spec["impl"], spec["overrides"], spec["num_envs"]
    is_listed = not (python_files.is_file_name(name) or objects.is_label(name))
    entry = look_up(name) if is_listed else None
    if entry and entry.suite == "brax":
        if impl == "warp":
            raise SurefootError(f'Brax\'s {name} does not run on Warp. Use impl="jax".')
        return _instantiate(cls, "jax", {"backend": "mjx"} | overrides)
    if entry and entry.suite != "surefoot":
        build = functools.partial(_from_playground, name, impl, overrides, num_envs)
    else:
        build = functools.partial(_instantiate, cls, impl, overrides, num_envs)

    robot, short = playground.robot_of(cls), objects.short_name(name)
    is_robot = robot or (entry and entry.needs_assets)
    explained = python_files.explained(f"Could not build {name}", name.rpartition(":")[0])
    with contextlib.nullcontext() if entry else explained:
        if entry and not (is_robot or "xml" in overrides):
            return build()
        if spec["placeholder_meshes"]:
            return on_placeholders(short, build, robot)
        return on_menagerie(short, build, spec["assets"]) if is_robot or spec["assets"] else build()


def _from_playground(name: str, impl: str | None, overrides: Settings, num_envs: int | None) -> Env:
    config, registered = registry.get_default_config(name), playground.registrations()[name]
    playground.add_backend_keys(registered.cls, config)
    config = _configured(config, impl, overrides, num_envs)
    # Given twice, because some constructors write over their config before they apply overrides.
    try:
        return registered.make(config=config, config_overrides=_flat_overrides(config, overrides))
    except NotImplementedError as error:
        if not config.get("vision"):
            raise
        raise SurefootError(
            f"Playground's {name} has no vision; its cartpoles and PandaPickCubeCartesian do. Turn "
            "`vision` off."
        ) from error


def _size_contacts(env: Env, name: str | type[Env], spec: EnvSpec) -> None:
    """Playground sizes Warp's buffer for the thousands of envs that it was tuned with."""
    config, overrides = envs.config_of(env), spec["overrides"]
    size = config.get("naconmax") or 0
    parents = parents_of(name, overrides)
    # A variant that sets a size of its own keeps it.
    if parent := next((x for x in parents if x == name or playground.naconmax_of(x) == size), None):
        per_env = -(-size // playground.tuned("ppo", parent)["num_envs"])
    elif not (per_env := buffers.declared_share(env)):
        return
    if per_env and "naconmax" not in overrides:
        if spec["num_envs"]:
            config.naconmax = per_env * spec["num_envs"] + buffers.SPARE_CONTACTS
        vars(env)["surefoot_contacts"] = (config.naconmax, per_env)  # For a larger batch.
    if config.get("naccdmax") and "naccdmax" not in overrides:
        config.naccdmax = config.naconmax


def _put_on_backend(env: Env, name: str, impl: str | None) -> None:
    playground.move_aero_to_warp(env)
    envs.repair(env)
    if impl == "c":
        c_backend.move_to_c(env)
    actual = envs.impl_of(env)
    if impl not in (None, actual) and envs.model_of(env) is not None:
        message = f"{name} chooses its own backend, so it runs on {actual} and not on {impl}."
        warnings.warn(message, SurefootWarning, stacklevel=4)
    if actual == "warp":
        envs.set_model(env, warp.with_warnings(envs.model_of(env), warp.dropping_bits()))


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
    for key in [key for key, default in known.items() if default is None]:  # It may take a dict.
        if inner := [name for name in flat if name.startswith(f"{key}.")]:
            flat[key] = nested.unflatten({x.removeprefix(f"{key}."): flat.pop(x) for x in inner})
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


def _instantiate(
    cls: Builder, impl: str | None, overrides: Settings, num_envs: int | None = None
) -> Env:
    signature = inspect.signature(cls)
    config = _default_config(cls, _parameters(cls)[0])
    named, takes_any = _parameters(cls, overrides.keys() - set(config or ()))
    arguments = {
        k: _like(named[k].default, fitted_argument(named[k], x))
        for k, x in overrides.items()
        if k in named
    }
    rest = {key: value for key, value in overrides.items() if key not in named}
    if "impl" in named:
        arguments["impl"] = impl or default_impl()

    if config is not None:
        playground.add_backend_keys(cls, config)
        arguments["config"] = _configured(config, impl, rest, num_envs)
        if rest and "config_overrides" in named and playground.robot_of(cls):
            # As in `_from_playground`: its parent may write over the config.
            arguments["config_overrides"] = _flat_overrides(config, rest)
    elif "config_overrides" in named:
        arguments["config_overrides"] = nested.flatten(rest)
        if "impl" not in named:
            with _defaults_copied(cls):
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
    with _defaults_copied(cls):
        return cls(**arguments)


def _default_config(cls: Builder, parameters: dict[str, inspect.Parameter]) -> ConfigDict | None:
    """A copy, because Playground's envs write their overrides into the shared default."""
    if "config" not in parameters:
        return None
    config = parameters["config"].default
    if not isinstance(config, ConfigDict):
        owners: tuple[object, ...] = (cls, inspect.getmodule(cls))
        factories = [owner.default_config for owner in owners if hasattr(owner, "default_config")]
        config = factories[0]() if factories else None
    return copy.deepcopy(config) if isinstance(config, ConfigDict) else None


def _with_impl_override(cls: Builder, arguments: Settings, impl: str) -> Env:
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


def _parameters(
    cls: Builder, asked_for: Collection[str] = ()
) -> tuple[dict[str, inspect.Parameter], bool]:
    """The arguments that a class takes, through `**kwargs` too, and whether it takes any at all.

    Of a base class's, only a default config is sure not to be passed by the subclass itself. So
    the others are left out unless they are `asked_for`.
    """
    named: dict[str, inspect.Parameter] = {}
    for owner in getattr(cls, "__mro__", (cls, object))[:-1]:
        listed = inspect.signature(owner).parameters.values()
        starred = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
        own = {p.name: p for p in listed if p.kind not in starred}
        inherited = {
            k: p for k, p in own.items() if k in asked_for or isinstance(p.default, ConfigDict)
        }
        named = (own if owner is cls else inherited) | named
        if not any(p.kind == p.VAR_KEYWORD for p in listed):
            return named, owner is not cls
    return named, True


def fitted_argument(parameter: inspect.Parameter, value: object) -> object:
    """To Python, the text "no" is true."""
    stated = re.findall(r"\w+", str(parameter.annotation))
    is_switch = (isinstance(parameter.default, bool) or "bool" in stated) and not any(
        kind in stated for kind in ("str", "Literal")
    )
    return (
        nested.fitted(parameter.name, value, False)
        if is_switch and isinstance(value, str)
        else value
    )


@contextlib.contextmanager
def _defaults_copied(cls: Builder) -> Iterator[None]:
    """Playground's envs keep the config that is their default argument, and write into it."""
    inits = (vars(owner).get("__init__") for owner in getattr(cls, "__mro__", ()))
    shared = {x: x.__defaults__ for x in inits if inspect.isfunction(x) and x.__defaults__}
    for init, defaults in shared.items():
        init.__defaults__ = tuple(
            copy.deepcopy(x) if isinstance(x, ConfigDict) else x for x in defaults
        )
    try:
        yield
    finally:
        for init, defaults in shared.items():
            init.__defaults__ = defaults
