"""Looks up the call stack for what Brax does not tell the env that it is resetting."""

import contextlib
import contextvars
import inspect
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import cast

from surefoot.core.env import State

_EVALUATORS = ("brax.training.acting", "surefoot.train.evaluator")
_taken: contextvars.ContextVar[Mapping[str, object]] = contextvars.ContextVar("taken")


def is_evaluator() -> bool:
    return any(frame.f_code.co_qualname == "EvalWrapper.reset" for frame in _frames())


def is_evaluation() -> bool:
    """Whether this is the rollout of an `Evaluator`, which scores each env's first episode."""
    return any(
        frame.f_code.co_qualname.startswith("Evaluator.")
        and frame.f_globals.get("__name__") in _EVALUATORS
        for frame in _frames()
    )


def is_trainer() -> bool:
    return any(map(_is_train, _frames()))


def trainer_arguments() -> Mapping[str, object]:
    """Those of the `train` that is at work on its training envs, or none."""
    for frame in () if is_evaluator() else _frames():
        if _is_train(frame):
            return frame.f_locals
    return _taken.get({})


@contextlib.contextmanager
def as_if_called_by(arguments: Mapping[str, object]) -> Iterator[None]:
    """For an epoch that was taken out of its `train`."""
    token = _taken.set(arguments)
    try:
        yield
    finally:
        _taken.reset(token)


def resetting(earlier: State) -> contextlib.AbstractContextManager[None]:
    return as_if_called_by({"env_state_donated": earlier})


def state_being_reset() -> State | None:
    """The envs that PPO is starting anew between epochs, under `num_resets_per_eval`."""
    for frame in _frames():
        if frame.f_code.co_qualname == "train.<locals>.reset_fn_donated_env_state":
            return frame.f_locals["env_state_donated"]
    return cast(State | None, _taken.get({}).get("env_state_donated"))


def _is_train(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return frame.f_code.co_qualname == "train" and module.startswith("brax.training.agents.")


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
