"""What Playground's and Brax's envs keep private: their layers, their model and their config."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, Self, TypeVar, cast

import jax
import mujoco
from ml_collections import ConfigDict
from mujoco import mjx

from surefoot.core.description import Archive, Description
from surefoot.core.env import BRAX_KEYS, Curriculum, Env, InfoKey, Lifetime
from surefoot.core.errors import SurefootError
from surefoot.core.terms import terms_by_key
from surefoot.core.trees import PyTree
from surefoot.upstream import mjx_fields, patches, rendering, stepping, warp, xla
from surefoot.upstream.patching import replaced

T = TypeVar("T")
IMPLS = ("jax", "warp", "c")
RANDOMIZING_WRAPPERS = {"DomainRandomizationVmapWrapper", "BraxDomainRandomizationVmapWrapper"}
_EPISODE_WRAPPERS = {"EpisodeWrapper", "AutoResetWrapper", "BraxAutoResetWrapper"}
_JITTED = type(jax.jit(abs))
# These count on Playground's wrapper never resetting `info`.
_CURRICULA = {"mujoco_playground.PandaRobotiqPushCube": ("curriculum_id",)}


def layers(env: Env) -> Iterator[Env]:
    """Yields `env` and everything that it wraps, outermost first."""
    yield env
    attributes = attributes_of(env)
    candidates = [attributes[name] for name in ("env", "_env") if name in attributes]
    for inner in (*candidates, getattr(env, "unwrapped", env)):
        if inner is not env and hasattr(inner, "step"):
            yield from layers(inner)
            return


def innermost(env: Env) -> Env:
    *_, last = layers(env)
    return last


def attributes_of(layer: Env) -> dict[str, Any]:
    """A layer's own, not those that it passes on from the env inside."""
    return getattr(layer, "__dict__", {})


def is_builtin(layer: Env) -> bool:
    """Whether it is one of Surefoot's own wrappers, and not a user's subclass of one."""
    return getattr(type(layer), "surefoot_builtin", False)


def only_keeps_books(layer: Env) -> bool:
    """Whether a wrapper of a batch steps it once, and reads nothing of its physics."""
    cls = type(layer)
    is_braxs = (cls.__module__, cls.__name__) == ("brax.envs.wrappers.training", "EvalWrapper")
    return is_braxs or vars(cls).get("only_keeps_books", False)


def users_part(env: Env) -> Env:
    """The outermost layer that is not one of Surefoot's own wrappers."""
    return next(layer for layer in layers(env) if not is_builtin(layer))


def with_layer(env: Env, old: Env, new: Env) -> Env:
    """A copy of `env` with `new` in the place of its layer `old`. Nothing is changed."""
    if env is old:
        return new
    _, inner, *_ = layers(env)
    new_inner, view = with_layer(inner, old, new), object.__new__(type(env))
    for name, value in vars(env).items():
        if inspect.ismethod(value) and value.__self__ is inner:
            value = getattr(new_inner, value.__name__)
        vars(view)[name] = new_inner if value is inner else value
    return view


def refuse_own_episodes(env: Env) -> None:
    """Their resets would come first, and hide the last state of each episode."""
    for cls in map(type, layers(env)):
        if cls.__name__ in _EPISODE_WRAPPERS and cls.__module__.startswith(("brax", "mujoco_play")):
            raise SurefootError(
                f"The env is already inside {cls.__name__}, which Surefoot replaces. Pass the bare "
                "env: for Brax, use envs.get_environment instead of envs.create."
            )


def refuse_fixed_batch(env: Env) -> None:
    """These take no key for each env, or tie each start to one env's model."""
    for layer in layers(env):
        name = type(layer).__name__
        if name in RANDOMIZING_WRAPPERS or (
            name == "VmapWrapper" and getattr(layer, "batch_size", None)
        ):
            raise SurefootError(f"AutoReset cannot make starts through this {name}. Use Batch.")


def repair(env: Env) -> None:
    """Applies the lasting repairs that this env needs in order to trace."""
    patches.restore_clip_names(type(innermost(env)))
    xla.keep_cpu_backend()
    if (castable := mjx_fields.castable(model := model_of(env))) is not model:
        set_model(env, castable)
    if uses_warp(env):
        warp.repair_large_scalars()
    if renders(env):
        rendering.repair()


def model_of(env: Env) -> PyTree:
    """Returns the env's `mjx.Model` (Brax's `System` is one), or None if it has none."""
    base = innermost(env)
    for name in ("mjx_model", "sys", "_mjx_model"):
        with contextlib.suppress(NotImplementedError):
            if (model := getattr(base, name, None)) is not None:
                return model
    return None


def mj_model_of(env: Env) -> mujoco.MjModel | None:
    """Returns the env's `mujoco.MjModel`, or None if it has none."""
    for owner in (innermost(env), model_of(env)):
        with contextlib.suppress(NotImplementedError):
            if (model := getattr(owner, "mj_model", None)) is not None:
                return model
    return None


def config_of(env: Env) -> ConfigDict:
    """Returns a Playground env's config, or an empty mapping."""
    config = getattr(innermost(env), "_config", None)
    return config if hasattr(config, "get") else {}


def description_of(env: Env) -> Description:
    """A wrapper may change observations and actions, so those are the outermost layer's to tell."""
    base = innermost(env)

    def stated(name: str, kind: type[T]) -> T | None:
        """An env may use the name for something else."""
        value = getattr(env, name, getattr(base, name, None))
        return value if isinstance(value, kind) else None

    return Description(
        observation_terms=terms_by_key(getattr(env, "observation_terms", None)),
        action_scale=getattr(env, "action_scale", config_of(env).get("action_scale")),
        default_pose=getattr(env, "default_pose", None),
        onnx_metadata=getattr(env, "onnx_metadata", {}),
        policy_depends_on=getattr(base, "policy_depends_on", ()),
        command_limits=getattr(env, "command_limits", None),
        base_body=stated("base_body", int),
        velocity_sensor=stated("velocity_sensor", str),
        contacts_per_env=stated("contacts_per_env", int) or 0,
        archive=stated("archive", Archive),
        summary=stated("summary", dict) or {},
        find_mirror=getattr(base, "find_mirror", None),
    )


def substeps_of(env: Env) -> int:
    """How many physics steps Playground or Brax takes for each env step."""
    base = innermost(env)
    return int(getattr(base, "n_substeps", getattr(base, "_n_frames", 1)))


def c_physics_of(env: Env) -> stepping.Engine | None:
    """C MuJoCo, where that takes the place of the backend that the env's model is for."""
    found = (attributes_of(layer).get("surefoot_c_physics") for layer in layers(env))
    return next(filter(None, found), None)


def runs_on_mjx(env: Env) -> bool:
    """Brax's older pipelines hold an `mjx.Model` too."""
    is_braxs_own = attributes_of(innermost(env)).get("_backend", "mjx") != "mjx"
    return isinstance(model_of(env), mjx.Model) and not (c_physics_of(env) or is_braxs_own)


def uses_warp(env: Env) -> bool:
    return impl_of(env) == "warp"


def impl_of(env: Env) -> str:
    if c_physics_of(env):
        return "c"
    model = model_of(env)
    return "warp" if isinstance(model, mjx.Model) and model.impl == mjx.Impl.WARP else "jax"


def assets_of(env: Env) -> dict[str, bytes]:
    """The files that a Playground env's XML refers to, by name."""
    return getattr(env, "_model_assets", None) or {}


@contextlib.contextmanager
def using_model(env: Env, model: PyTree) -> Iterator[None]:
    """Gives the env another model for a block, while all its wrappers keep running."""
    with contextlib.ExitStack() as stack:
        for layer, name in _holders_of_model(env):
            stack.enter_context(replaced(layer, name, model))
        for method in _jitted_methods(env):  # Or it would keep the model of its first call.
            method.clear_cache()
            stack.callback(method.clear_cache)
        yield


def _jitted_methods(env: Env) -> Iterator[Any]:
    for layer in layers(env):
        for attributes in (attributes_of(layer), *map(vars, type(layer).__mro__)):
            yield from (x for x in attributes.values() if isinstance(x, _JITTED))


def set_model(env: Env, model: PyTree) -> None:
    for layer, name in _holders_of_model(env):
        vars(layer)[name] = model


def with_model(env: Env, model: PyTree) -> Env:
    """A copy of the env, with its wrappers, that has another model. Nothing is changed."""
    base = innermost(env)
    set_model(view := with_layer(env, base, copy.copy(base)), model)
    return view


def _holders_of_model(env: Env) -> list[tuple[Env, str]]:
    model = model_of(env)
    holders = [
        (layer, name)
        for layer in layers(env)
        for name, value in attributes_of(layer).items()
        if value is model
    ]
    if not holders:
        raise SurefootError(
            f"Cannot swap the model of {type(innermost(env)).__name__}: no attribute holds it. "
            "Store it as `self._mjx_model` and return that from `mjx_model`."
        )
    return holders


def kept_by(env: Env) -> Iterable[str]:
    """The `info` keys that the env itself wants to survive a reset."""
    ours = getattr(innermost(env), "surefoot_keep", ())  # Beside a subclass's own `keep`.
    if (own := getattr(env, "keep", None)) is not None:
        return [*([own] if isinstance(own, str) else own), *ours]
    names = (
        f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(innermost(env)).__mro__
    )
    return [*(key for name in names for key in _CURRICULA.get(name, ())), *ours]


def renders(env: Env) -> bool:
    """Whether the env holds one of Warp's render contexts."""
    return any(rendering.contexts_among(attributes_of(x).values()) for x in layers(env))


_BATCHING_WRAPPERS = {"VmapWrapper", *RANDOMIZING_WRAPPERS}


@dataclasses.dataclass(frozen=True)
class Traits:
    """Of one layer and all beneath it.

    Attributes:
        is_batched: whether its keys, states and actions have an env axis.
        uses_warp: whether its physics runs on Warp.
        curriculum: the outermost layer that defines the `reset_from` hook.
        info_keys: the `info` entries that Brax and the layers declare.
    """

    is_batched: bool = False
    uses_warp: bool = False
    curriculum: Curriculum | None = None
    info_keys: tuple[InfoKey, ...] = BRAX_KEYS

    def around(self, layer: Env, declared: Iterable[InfoKey] = ()) -> Self:
        """The traits with one more layer outside."""
        cls = type(layer)
        batches = cls.__name__ in _BATCHING_WRAPPERS or getattr(cls, "batches", False)
        return dataclasses.replace(
            self,
            is_batched=self.is_batched or batches,
            curriculum=cast(Curriculum, layer) if hasattr(cls, "reset_from") else self.curriculum,
            info_keys=(*self.info_keys, *declared),
        )

    @property
    def outliving_reset(self) -> frozenset[str]:
        """The entries of a step or of an env: all that are not part of the episode's state."""
        return frozenset(x.name for x in self.info_keys if x.lifetime != Lifetime.EPISODE)

    @property
    def restarting_at_zero(self) -> frozenset[str]:
        return frozenset(x.name for x in self.info_keys if x.restarts_at_zero)

    @property
    def identifying_start(self) -> frozenset[str]:
        return frozenset(x.name for x in self.info_keys if x.identifies_start)


def traits_of(env: Env) -> Traits:
    """Looks only at the layers outside the first that knows its own."""
    unknown = []
    for layer in layers(env):
        if isinstance(traits := attributes_of(layer).get("_traits"), Traits):
            break
        unknown.append(layer)
    else:
        traits = Traits(uses_warp=uses_warp(env))
    for layer in reversed(unknown):
        traits = traits.around(layer)
    return traits
