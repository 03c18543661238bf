"""Looks up the call stack for what Brax does not tell the env that it is resetting."""

import inspect
from collections.abc import Iterator, Mapping
from types import FrameType


def is_evaluator() -> bool:
    return any(frame.f_code.co_qualname == "EvalWrapper.reset" for frame in _frames())


def is_braxs_evaluation() -> bool:
    """Whether this is the rollout of Brax's `Evaluator`, which scores each env's first episode."""
    return any(
        frame.f_code.co_qualname.startswith("Evaluator.")
        and frame.f_globals.get("__name__") == "brax.training.acting"
        for frame in _frames()
    )


def is_trainer() -> bool:
    return any(map(_is_train, _frames()))


def trainer_arguments() -> Mapping[str, object]:
    """Those of the `train` that is resetting its training envs, or none."""
    for frame in () if is_evaluator() else _frames():
        if _is_train(frame):
            return frame.f_locals
    return {}


def _is_train(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return frame.f_code.co_qualname == "train" and module.startswith("brax.training.agents.")


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
