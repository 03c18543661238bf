"""Compares evaluations: only those of one task, and never so that a fault pays."""

import json
import math
from collections.abc import Sequence

from surefoot import algorithms
from surefoot.core.nested import Settings
from surefoot.envs.objects import short_name
from surefoot.runs.logs import RETURN, TRACKING_ERROR, Line

_OF_THE_TASK = (
    *("env", "eval_env", "episode_length", "action_repeat", "randomization", "deterministic_eval"),
    *("wrappers.", "physics.i", "physics.ls", "physics.substeps", "faults.inject."),
)
_LENGTH, _FAULTS = "eval/avg_episode_length", "eval/episode_fault"


def is_same_task(first: Settings, second: Settings) -> bool:
    """Of two runs' configs."""
    return first == second or _task(first) == _task(second)


def ranks(evaluations: Sequence[tuple[Line | None, Settings]]) -> list[tuple[float, float]]:
    """For each log line and its config, a score and then what breaks a tie. Higher is better.

    Where rewards are negative, the steps that faults cut off count at the worst rate among them.
    """
    lines = [line or {} for line, _ in evaluations]
    rate = min([0, *(x[RETURN] / max(x.get(_LENGTH, 1), 1) for x in lines if RETURN in x)])
    found = []
    for line, (_, config) in zip(lines, evaluations, strict=True):
        limit, faults = config.get("episode_length") or 0, line.get(_FAULTS, 0)
        cut_off = max(min(faults * limit, limit - line.get(_LENGTH, 0)), 0)
        found.append((line.get(RETURN, -math.inf) + rate * cut_off, -faults))
    return found


def best(evaluations: Sequence[tuple[Line | None, Settings]]) -> int:
    """The index of the last with the highest score, unless one about as high tracks far better."""
    ranked = ranks(evaluations)
    top = max(range(len(ranked)), key=lambda i: (ranked[i], i))
    highest, config = evaluations[top]
    if not highest or TRACKING_ERROR not in highest:
        return top
    errors = {
        i: line[TRACKING_ERROR]
        for i, (line, _) in enumerate(evaluations)
        if line
        and line.get(TRACKING_ERROR, math.inf) < 0.9 * highest[TRACKING_ERROR]
        and not is_clearly_better(highest, line, config, by=0.03)
    }
    return min(errors, key=errors.__getitem__, default=top)


def is_clearly_better(first: Line, second: Line, config: Settings, by: float = 0.1) -> bool:
    """By more than that share, and by more than chance. Of two evaluations of one task."""
    (high, _), (low, _) = ranks([(first, config), (second, config)])
    stds = (line.get(f"{RETURN}_std", 0) for line in (first, second))
    standard_error = math.hypot(*stds) / math.sqrt(config.get("num_eval_envs", 1))
    return high - low > max(by * abs(high), 2 * standard_error)


def reaches_target(line: Line | None, config: Settings) -> bool:
    ((score, minus_faults),) = ranks([(line, config)])
    if (target := config.get("target_return")) is None:
        return False
    return score >= target and (target > 0 or minus_faults > -1)


def _task(config: Settings) -> str:
    values = algorithms.named(config["algorithm"]).filled(config)
    task = {name: x for name, x in values.items() if name.startswith(_OF_THE_TASK)}
    for name in ("env", "eval_env", "randomization_fn"):  # Their files may have moved.
        task[name] = short_name(str(task[name]))
    task["wrappers.own"] = [short_name(str(name)) for name in task["wrappers.own"]]
    return json.dumps(task, sort_keys=True, default=str)
