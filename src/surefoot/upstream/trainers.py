"""Takes the compiled epoch out of one of Brax's trainers, so that a loop of ours can call it.

Brax's PPO, APG and SAC each build a `training_epoch` and hand it to `jax.pmap`. Their own `train`
runs up to the first call of it. So the networks, the optimizer and the learning are all Brax's.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from brax import envs

from surefoot.core import storage
from surefoot.core.env import Env, State
from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree
from surefoot.upstream import callers
from surefoot.upstream.patching import replaced

EpochFn = Callable[..., tuple[PyTree, ...]]
Programs = dict[str, EpochFn]  # Jitted functions, by name.
_PROGRAMS = ("reset", "prefill_replay_buffer", "training_epoch")
_TAKING = threading.Lock()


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

    def pmap(fn: EpochFn, *args: Any, **kwargs: Any) -> EpochFn:
        name = getattr(fn, "__name__", None) if threading.get_ident() == thread else None
        if name == "training_epoch":
            fn = callers.as_if_called_by(arguments | {"env": env})(fn)
        mapped = plain_pmap(fn, *args, **kwargs)
        if name in _PROGRAMS:
            mapped = programs.setdefault(name, mapped)
        if name == "prefill_replay_buffer" and prefilling:
            return lambda learner, *rest: mapped(prefilling(learner), *rest)
        if name != "training_epoch":
            return mapped

        def first_call(*state: PyTree) -> tuple[PyTree, ...]:
            raise _Reached(Epoch(cast(jax.stages.Wrapped, mapped), state))

        return first_call

    own = {
        "num_evals": 1,
        "eval_env": _NoEvaluation(),
        "num_eval_envs": 1,
        "wrap_env_fn": lambda env, **_: env,  # With `wrap_env=False`, SAC never makes its key.
    }
    with _TAKING:
        plain_pmap, thread = jax.pmap, threading.get_ident()
        try:
            with replaced(jax, "pmap", pmap):
                train(env, **arguments, **own)
        except _Reached as reached:
            return reached.args[0]
    raise SurefootError(
        f"{train.__module__} of brax {storage.version_of('brax')} hands no training_epoch to "
        "jax.pmap. Install a version that Surefoot supports; `surefoot doctor` names them."
    )


class PerDevice(int):
    """APG runs `num_envs` on each device, yet asserts that the devices divide that number."""

    def __mod__(self, _devices: int) -> int:
        return 0


class _NoEvaluation:
    """Brax resets an evaluation env before it trains. This one costs nothing to compile."""

    def reset(self, _rng: jax.Array) -> State:
        zero = np.zeros(1, np.float32)
        return envs.State(None, zero, zero, zero, {}, {})
