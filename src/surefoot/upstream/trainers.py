"""Sees the programs that Brax's trainers hand to `jax.jit` and `jax.pmap`.

So Surefoot's env knows which of them it is traced for, and a loop of ours can call the trainer's
own `training_epoch`. The networks, the optimizer and the learning are all Brax's.
"""

import contextlib
import contextvars
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import numpy as np

from surefoot.core import storage
from surefoot.core.env import Env, State
from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree
from surefoot.upstream.envs import traits_of
from surefoot.upstream.patching import assigned, hook_in_place, replaced

if TYPE_CHECKING:
    import optax

EpochFn = Callable[..., tuple[PyTree, ...]]
Programs = dict[str, EpochFn]  # Jitted functions, by name.

_RESET, _PREFILL, _EPOCH = "reset", "prefill_replay_buffer", "training_epoch"
_RESET_AGAIN = "reset_fn_donated_env_state"


class _Tracing(NamedTuple):
    trainer: str | None = None
    program: str | None = None
    state: State | None = None  # Of the envs, if the program takes or makes one.
    discounting: float | None = None


_tracing = contextvars.ContextVar("tracing", default=_Tracing())  # noqa: B039  It is immutable.
_intercept = contextvars.ContextVar[Callable[[str, EpochFn], EpochFn]]("intercept")


@functools.cache
def install() -> None:
    """Lasts for the process, and reaches a `train` that is already running, as it is in `wrap`."""
    for name in ("ppo", "apg", "sac", "ars", "es"):
        module = importlib.import_module(f"brax.training.agents.{name}.train")
        vars(module)["jax"] = _ObservedJax(name)
        hook_in_place(module, "train", _refuse_ignored_randomizer)


def trainer_at_work() -> str | None:
    """The one whose reset or epoch is being traced, such as "ppo"."""
    return _tracing.get().trainer


def discounting(otherwise: float) -> float:
    """That of the trainer whose epoch is being traced."""
    own = _tracing.get().discounting
    return otherwise if own is None else float(own)


def note_reset(state: State) -> None:
    """ARS and ES reset within their epoch, which so has no state to show whose env it is."""
    if (now := _tracing.get()).program == _EPOCH and now.state is None:
        _tracing.set(now._replace(state=state.replace(info=dict.fromkeys(state.info))))


def state_in_training() -> State | None:
    now = _tracing.get()
    return now.state if now.program in (_PREFILL, _EPOCH) else None


def state_being_reset() -> State | None:
    """The envs that PPO is starting anew between epochs, under `num_resets_per_eval`."""
    now = _tracing.get()
    return now.state if now.program == _RESET_AGAIN else None


def restarting(earlier: State) -> contextlib.AbstractContextManager[None]:
    """In a block, a `reset` goes on from the kept entries of these envs."""
    return assigned(_tracing, _Tracing("ppo", _RESET_AGAIN, earlier))


class _ObservedJax:
    """What the name `jax` stands for in one trainer's module."""

    def __init__(self, trainer: str) -> None:
        self._trainer = trainer

    def __getattr__(self, name: str) -> object:
        return getattr(jax, name)

    def jit(self, fn: EpochFn, **options: Any) -> EpochFn:
        return jax.jit(self._observed(fn), **options)

    def pmap(self, fn: EpochFn, **options: Any) -> EpochFn:
        # `train` is the caller. A hook on it would miss the call in which `wrap` first runs.
        discounting = sys._getframe(1).f_locals.get("discounting")
        mapped = jax.pmap(self._observed(fn, discounting), **options)
        return _intercept.get(lambda _name, mapped: mapped)(getattr(fn, "__name__", ""), mapped)

    def _observed(self, fn: EpochFn, discounting: float | None = None) -> EpochFn:
        if (name := getattr(fn, "__name__", "")) not in (_RESET, _RESET_AGAIN, _PREFILL, _EPOCH):
            return fn

        @functools.wraps(fn)
        def observed(*args: PyTree) -> tuple[PyTree, ...]:
            state = next((x for x in args if hasattr(x, "info")), None)
            with assigned(_tracing, _Tracing(self._trainer, name, state, discounting)):
                return fn(*args)

        return observed


def _refuse_ignored_randomizer(train: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    given = inspect.signature(train).bind(*args, **kwargs).arguments
    env = given.get("environment")
    if env is not None and given.get("randomization_fn") and not given.get("wrap_env", True):
        declared = {key.name for key in traits_of(env).info_keys}
        if "autoreset" in declared and "randomized" not in declared:
            raise SurefootError(
                "Brax ignores randomization_fn for an env that is already wrapped, so nothing "
                "would be randomized. Pass it to surefoot.wrap instead."
            )
    return train(*args, **kwargs)


class Epoch(NamedTuple):
    run: jax.stages.Wrapped
    arguments: tuple[PyTree, ...]  # Of its first call: the whole initial state.


class _Reached(Exception):
    """Leaves Brax's `train` before it has learned anything."""


def take_epoch(
    train: Callable[..., object],
    env: Env,
    programs: Programs,
    *,
    prefilling: Callable[[PyTree], PyTree] | None = None,
    **arguments: Any,
) -> Epoch:
    """Returns the one epoch that `train(env, **arguments)` would run. `env` is already wrapped.

    `prefilling` changes the learner with which SAC first fills its replay buffer. Brax's programs
    are put into `programs`, or taken from there: they do not depend on the seed.
    """

    def intercept(name: str, mapped: EpochFn) -> EpochFn:
        if name in (_RESET, _PREFILL, _EPOCH):
            mapped = programs.setdefault(name, mapped)
        if name == _PREFILL and prefilling:
            return lambda learner, *rest: mapped(prefilling(learner), *rest)

        def first_call(*state: PyTree) -> tuple[PyTree, ...]:
            raise _Reached(Epoch(cast(jax.stages.Wrapped, mapped), state))

        return first_call if name == _EPOCH else mapped

    own = {
        "num_evals": 1,
        "eval_env": _NoEvaluation(),
        "num_eval_envs": 1,
        "wrap_env_fn": lambda env, **_: env,  # With `wrap_env=False`, SAC never makes its key.
    }
    install()
    try:
        with assigned(_intercept, intercept):
            train(env, **arguments, **own)
    except _Reached as reached:
        return reached.args[0]
    raise SurefootError(
        f"{train.__module__} of brax {storage.version_of('brax')} hands no training_epoch to "
        "jax.pmap. Install a version that Surefoot supports; `surefoot doctor` names them."
    )


def scaled_desired_kl(factor: "optax.Schedule") -> contextlib.AbstractContextManager[None]:
    """In a block, PPO's `ADAPTIVE_KL` aims for `desired_kl` times this of the gradient steps."""
    import optax  # Importing it changes JAX, which importing `wrap` must not.

    module = importlib.import_module("brax.training.agents.ppo.optimizer")
    adapt = module.adaptive_kl_learning_rate

    def scaled(state: PyTree, kl: jax.Array, desired_kl: float, **limits: float) -> PyTree:
        (_, count), *_ = optax.tree_utils.tree_get_all_with_path(state, "count")
        return adapt(state, kl, desired_kl * factor(count), **limits)

    return replaced(module, "adaptive_kl_learning_rate", scaled)


class _NoEvaluation:
    """Brax resets an evaluation env before it trains. This one costs nothing to compile."""

    def reset(self, _rng: jax.Array) -> State:
        from brax import envs

        zero = np.zeros(1, np.float32)
        return envs.State(None, zero, zero, zero, {}, {})
