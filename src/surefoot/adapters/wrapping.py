"""Builds the batched env that an adapter steps, and checks its options."""

import inspect
from numbers import Integral

import jax

from surefoot.core.env import Env
from surefoot.core.errors import SurefootError, suggest
from surefoot.core.nested import Settings
from surefoot.envs import load
from surefoot.upstream import envs, warp
from surefoot.upstream.envs import traits_of
from surefoot.wrappers import AutoReset, Episode, TerminateOnFault, wrap

_OF_GRADIENTS = ("differentiable", "max_cotangent_norm", "remat", "on_dropped")
_OF_LOADING = ("placeholder_meshes", "assets")
_OPTIONS = [x for x in inspect.signature(wrap).parameters if x not in ("env", *_OF_GRADIENTS)]


def wrapped(
    env: Env | str, num_envs: int, device: jax.Device, options: Settings
) -> tuple[Env, bool]:
    """Returns the batched env, and whether it staggers only so that its time limits can move."""
    for name, value in options.items():
        if name in _OF_GRADIENTS and value:
            raise SurefootError(
                f"{name} does nothing here: no gradient passes through a stateful env. Remove it, "
                "or differentiate the steps of surefoot.wrap."
            )
        if name in _OF_LOADING:
            raise SurefootError(
                f"{name} belongs to the env. Pass surefoot.envs.load(name, {name}=...)."
            )
        if name not in (*_OPTIONS, *_OF_GRADIENTS):
            raise SurefootError(f"There is no option {name!r}. {suggest(name, _OPTIONS)}")
    is_off_the_gpu = device.platform == "cpu" != jax.default_backend()
    if isinstance(env, str):
        impl = options.get("impl") or ("jax" if is_off_the_gpu else None)
        with jax.default_device(device):
            env = load(env, impl, num_envs=num_envs)
    if is_off_the_gpu and envs.uses_warp(env):
        envs.set_model(env, warp.without_graphs(envs.model_of(env)))
    if is_wrapped := traits_of(env).is_batched:
        _require_whole_stack(env, options)
    else:
        own: Settings = options | {"stagger": True}
        env = wrap(env, **own)
    if not isinstance(size := getattr(env, "action_size", None), Integral):
        raise SurefootError(f"The env's action_size must be a whole number; got {size!r}.")
    return env, not (is_wrapped or options.get("stagger"))


def _require_whole_stack(env: Env, options: Settings) -> None:
    outer = next(x for x in envs.layers(env) if not envs.only_keeps_books(x))
    kinds = {type(layer) for layer in envs.layers(outer)}
    if type(outer) is not AutoReset or not {Episode, TerminateOnFault} <= kinds:
        raise SurefootError(
            f"This env is already batched, and {type(outer).__name__} is not what surefoot.wrap "
            "returns. Pass the single env, with your own wrappers around it."
        )
    if options:
        raise SurefootError(
            f"This env is already wrapped, so {next(iter(options))} would do nothing. Pass it to "
            "surefoot.wrap, or pass the single env here."
        )
