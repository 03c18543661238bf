"""What Playground's and Brax's envs keep private: their layers, their model and their config."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from mujoco import mjx

from surefoot.errors import SurefootError
from surefoot.upstream import clip, warp
from surefoot.upstream.patching import replaced

_RANDOMIZING_WRAPPERS = {"DomainRandomizationVmapWrapper", "BraxDomainRandomizationVmapWrapper"}
_BATCHING_WRAPPERS = {"VmapWrapper", *_RANDOMIZING_WRAPPERS}
_EPISODE_WRAPPERS = {"EpisodeWrapper", "AutoResetWrapper", "BraxAutoResetWrapper"}


def layers(env: Any) -> Iterator[Any]:
    """Yields `env` and everything that it wraps, outermost first."""
    while env is not None:
        yield env
        attributes = getattr(env, "__dict__", {})
        inner = [attributes[name] for name in ("env", "_env") if name in attributes]
        unwrapped = getattr(env, "unwrapped", env)
        env = next((x for x in (*inner, unwrapped) if x is not env and hasattr(x, "step")), None)


def innermost(env: Any) -> Any:
    *_, last = layers(env)
    return last


def is_batched(env: Any) -> bool:
    return any(
        type(layer).__name__ in _BATCHING_WRAPPERS or getattr(type(layer), "batches", False)
        for layer in layers(env)
    )


def refuse_own_episodes(env: Any) -> None:
    """Their resets would come first, and hide the last state of each episode."""
    for cls in map(type, layers(env)):
        if cls.__name__ in _EPISODE_WRAPPERS and cls.__module__.startswith(("brax", "mujoco_play")):
            raise SurefootError(
                f"The env is already inside {cls.__name__}, which Surefoot replaces. Pass the bare "
                "env: for Brax, use envs.get_environment instead of envs.create."
            )


def refuse_fixed_batch(env: Any) -> None:
    """These take no key for each env, or tie each start to one env's model."""
    for layer in layers(env):
        name = type(layer).__name__
        if name in _RANDOMIZING_WRAPPERS or (name == "VmapWrapper" and layer.batch_size):
            raise SurefootError(f"AutoReset cannot make starts through this {name}. Use Batch.")


def repair(env: Any) -> None:
    """Applies the lasting repairs that this env needs in order to trace."""
    clip.repair(type(innermost(env)))
    if uses_warp(env):
        warp.repair_large_scalars()


def model_of(env: Any) -> Any:
    """Returns the env's `mjx.Model` (Brax's `System` is one), or None if it has none."""
    base = innermost(env)
    for name in ("mjx_model", "sys", "_mjx_model"):
        with contextlib.suppress(NotImplementedError):
            if (model := getattr(base, name, None)) is not None:
                return model
    return None


def mj_model_of(env: Any) -> Any:
    """Returns the env's `mujoco.MjModel`, or None if it has none."""
    for owner in (innermost(env), model_of(env)):
        with contextlib.suppress(NotImplementedError):
            if (model := getattr(owner, "mj_model", None)) is not None:
                return model
    return None


def config_of(env: Any) -> Any:
    """Returns a Playground env's config, or an empty mapping."""
    config = getattr(innermost(env), "_config", None)
    return config if hasattr(config, "get") else {}


def substeps_of(env: Any) -> int:
    """How many physics steps Playground or Brax takes for each env step."""
    base = innermost(env)
    return int(getattr(base, "n_substeps", getattr(base, "_n_frames", 1)))


def uses_warp(env: Any) -> bool:
    model = model_of(env)
    return isinstance(model, mjx.Model) and model.impl == mjx.Impl.WARP


def impl_of(env: Any) -> str:
    return "warp" if uses_warp(env) else "jax"


def assets_of(env: Any) -> dict[str, bytes]:
    """The files that a Playground env's XML refers to, by name."""
    return getattr(env, "_model_assets", None) or {}


@contextlib.contextmanager
def using_model(env: Any, model: Any) -> Iterator[None]:
    """Gives the env another model for a block, while all its wrappers keep running."""
    with contextlib.ExitStack() as stack:
        for layer, name in _holders_of_model(env):
            stack.enter_context(replaced(layer, name, model))
        yield


def set_model(env: Any, model: Any) -> None:
    for layer, name in _holders_of_model(env):
        vars(layer)[name] = model


def _holders_of_model(env: Any) -> list[tuple[Any, str]]:
    model = model_of(env)
    holders = [
        (layer, name)
        for layer in layers(env)
        for name, value in getattr(layer, "__dict__", {}).items()
        if value is model
    ]
    if not holders:
        raise SurefootError(
            f"Cannot swap the model of {type(innermost(env)).__name__}: no attribute holds it. "
            "Store it as `self._mjx_model` and return that from `mjx_model`."
        )
    return holders


def called_by_evaluator() -> bool:
    """Whether Brax's `EvalWrapper` is on the call stack; it gives its env no other sign."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname == "EvalWrapper.reset":
            return True
        frame = frame.f_back
    return False


def refuse_vision(config: Any) -> None:
    if config.get("vision"):
        raise SurefootError(
            "vision=True envs are not supported: their renderer is built for one fixed number of "
            "worlds, while evaluation and resets use other batch sizes. Use vision=False."
        )
