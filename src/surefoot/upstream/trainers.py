"""Hooks into Brax's trainers, which have no callback that can stop or see everything."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
from brax.envs.wrappers.training import EvalWrapper
from brax.training import acting
from brax.training.acme import running_statistics
from brax.training.agents.ppo import train as ppo_train
from brax.training.types import UInt64

from surefoot.upstream.patching import replaced
from surefoot.upstream.replicate import pmap_sharding

# Gets the parameters and the training metrics; on processes other than 0, None and no metrics.
EpochHook = Callable[[Any, dict[str, Any]], None]


class Evaluator(acting.Evaluator):
    """Brax's evaluator, compiled once.

    Brax compiles a reset just to have a state to donate, and compiles its rollout again whenever
    that state's type or the parameters' sharding changes.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with replaced(EvalWrapper, "reset", lambda _self, _keys: ()):
            super().__init__(*args, **kwargs)
        rollout = self._generate_eval_unroll  # type: ignore[has-type]

        @jax.jit
        def evaluate(params: Any, key: jax.Array) -> Any:
            return rollout((), params, key).info["eval_metrics"]

        def books_only(_state: Any, params: Any, key: jax.Array) -> Any:
            return types.SimpleNamespace(
                info={"eval_metrics": evaluate(jax.device_get(params), key)}
            )

        self._generate_eval_unroll = books_only


@contextlib.contextmanager
def after_each_epoch(hook: EpochHook) -> Iterator[None]:
    """Calls `hook` in place of Brax's evaluations: on process 0 also once before the first epoch.

    Brax skips that first call when `num_evals` is 1.
    """

    class Relay:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            pass

        def run_evaluation(self, params: Any, training_metrics: dict[str, Any]) -> dict[str, Any]:
            hook(params, training_metrics)
            return training_metrics

    unpmap = ppo_train._unpmap

    def unpmap_and_relay(value: Any) -> Any:
        # Reading the step count is all that PPO does between epochs on the other processes.
        if isinstance(value, UInt64) and jax.process_index() != 0:
            hook(None, {})
        return unpmap(value)

    with replaced(acting, "Evaluator", Relay), replaced(ppo_train, "_unpmap", unpmap_and_relay):
        yield


class PerDevice(int):
    """APG runs `num_envs` on each device, yet asserts that the devices divide that number."""

    def __mod__(self, _devices: int) -> int:
        return 0


def steady_pmap() -> contextlib.AbstractContextManager[None]:
    """Gives APG's first epoch inputs like those of the later ones, so that it compiles once."""
    pmap = jax.pmap

    def steady(fn: Callable[..., Any], **kwargs: Any) -> Callable[..., Any]:
        mapped = pmap(fn, **kwargs)

        def call(*args: Any) -> Any:
            sharding = pmap_sharding(jax.local_devices()[: len(jax.tree.leaves(args)[0])])
            return mapped(*jax.device_put(args, sharding))

        return call

    return replaced(jax, "pmap", steady)


def starting_normalizer(state: Any) -> contextlib.AbstractContextManager[None]:
    """Makes APG, which cannot restore anything, begin with this normalizer."""
    return replaced(running_statistics, "init_state", lambda *_args, **_kwargs: state)
