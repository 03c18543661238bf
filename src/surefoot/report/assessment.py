"""Runs a policy's trials, and sums them up."""

import dataclasses
import math
from typing import NamedTuple, TypedDict

import numpy as np
from scipy.stats import binomtest

from surefoot.config import keys
from surefoot.core import nested
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.envs.objects import short_name
from surefoot.physics import c_models
from surefoot.policy import evaluation
from surefoot.policy.loading import Policy
from surefoot.policy.remote import AXES, NO_PUSHES, OF_RANDOMIZATION, Remote
from surefoot.report import trials
from surefoot.report.conditions import MORE_LATENCY, Range, Variation, span, swept_values
from surefoot.report.mechanics import Foot, Joint, Mechanics
from surefoot.report.trials import Outcomes, Plan
from surefoot.runs.checkpoints import Checkpoint
from surefoot.upstream import envs, playground

_SECONDS, _MOST_SECONDS = 6, 30  # Of a trial.
_DELAY = "wrappers.action_delay"
_OF_RANGES = (*OF_RANDOMIZATION, "env_overrides.terrain")
_OF_PUSHES = ("wrappers.push", *(f"env_overrides.{x}" for x in playground.PUSHES))
_LATENCIES = {"action_delay", "observation_delay", "delay"}  # In an export's metadata.


class Count(TypedDict):
    count: int
    trials: int
    interval: Range  # Of their ratio: Wilson's, of 95%.


class Speed(TypedDict):
    axis: str
    commanded: float
    achieved: float
    std: float  # Between trials.


class Swept(TypedDict):
    value: float
    tracking_error: float | None
    fall_rate: float
    falls: Count


class Passage(TypedDict):
    kind: str
    height: float
    share: float
    passed: Count


@dataclasses.dataclass
class Results:
    """With the findings, this is what `surefoot report --json` prints."""

    env: str
    step: int
    impl: str
    seconds: float  # Of each trial.
    dt: float  # The seconds in a step of latency.
    trained: dict[str, Range]  # What training had of each thing that is swept, and of terrain.
    had_latency: bool  # Of any kind.
    falls: Count  # Under a steady command, with nothing varied.
    faults: Count
    commands: list[Speed]
    drift: dict[str, float]
    joints: list[Joint]
    feet: list[Foot]
    friction: float | None
    robustness: dict[str, list[Swept]]
    terrain: list[Passage]
    left_out: dict[str, str]  # Why, by part.


class Assessment(NamedTuple):
    results: Results
    mechanics: Mechanics
    env_keys: set[str]  # That `env_overrides` takes.


def assess(checkpoint: Checkpoint, overrides: Settings) -> Assessment:
    if pushes := [key for key in overrides if key.startswith(_OF_PUSHES)]:
        raise SurefootError(f"A report gives its own pushes, of every size. Remove {pushes[0]}.")
    policy = Policy(checkpoint)
    wrappers = policy.config.wrappers
    trained = {"latency": span(wrappers.action_delay), "push": span(wrappers.push_strength)}
    delays = span(
        keys.SHARED[_DELAY].checked(_DELAY, overrides.get(_DELAY, wrappers.action_delay[0]))
    )
    settings = NO_PUSHES | {"num_eval_envs": 32}
    if not policy.config.get("vision"):
        settings["impl"] = "c"
    settings |= overrides | {_DELAY: (0, max(wrappers.action_delay[-1] + MORE_LATENCY, delays[1]))}

    as_trained = {k: x for k, x in settings.items() if not k.startswith(_OF_RANGES)}
    if as_trained != settings:
        with evaluation.prepared(checkpoint, as_trained, policy=policy) as (_, env):
            trained |= Variation(env, policy.config, Remote(env)).ranges
    with evaluation.prepared(checkpoint, settings, policy=policy) as (_, env):
        config, remote = policy.config, Remote(env)
        is_stated = any(key.startswith(OF_RANDOMIZATION) for key in overrides)
        variation = Variation(env, config, remote, is_stated)
        trained = variation.ranges | trained
        if own_pushes := playground.stop_pushes(envs.config_of(env)):
            trained["push"] = span([*own_pushes, *filter(None, trained["push"])])
        swept, period = swept_values(trained), remote.dt * config.action_repeat
        to_pass = trials.seconds_on_terrain(remote)
        steps = math.ceil(max(_SECONDS, to_pass if to_pass < _MOST_SECONDS else 0) / period)
        if "episode_length" in overrides:
            steps = config.episode_length // config.action_repeat
        terrain = remote.terrain if steps >= to_pass / period else None
        plan = trials.planned(remote, swept, config.num_eval_envs, steps, terrain)
        outcomes = trials.run(plan, env, policy, remote, variation, delays, steps)
        model, _ = c_models.Models(remote.model).split(variation.nominal)

    mechanics = Mechanics(model, remote.base, outcomes.recordings())
    if mechanics.friction() is None:
        swept["friction"] = []
    commands, drift = _speeds(plan, outcomes) if remote.has_speed else ([], {})
    results = Results(
        env=short_name(config.eval_env or config.env),
        step=checkpoint.step,
        impl=config.impl,
        seconds=round(steps * period, 6),
        dt=remote.dt,
        trained=trained,
        had_latency=bool(
            trained["latency"][1] or _LATENCIES & {*(checkpoint.header.deployment or ())}
        ),
        falls=_count(outcomes.falls[:, plan.part == "command"]),
        faults=_count(outcomes.faults),
        commands=commands,
        drift=drift,
        joints=mechanics.joints(),
        feet=mechanics.feet(),
        friction=mechanics.friction(),
        robustness={k: [_swept(plan, outcomes, k, x, remote) for x in swept[k]] for k in swept},
        terrain=_passages(plan, outcomes, terrain.kinds) if terrain else [],
        left_out={},
    )
    results.left_out = _left_out(results, remote)
    return Assessment(results, mechanics, set(nested.flatten(envs.config_of(env))))


def _left_out(results: Results, remote: Remote) -> dict[str, str]:
    reasons = {
        "commands": 'The env has no info["command"] of forward, sideways and turning speed.',
        "joints": "No actuator drives a hinge or a slide.",
        "feet": "The robot bears on no fixed ground, or only on wheels.",
        "friction": "The robot touches no fixed ground.",
        "terrain": "The env has no endless terrain with steps.",
    }
    if remote.has_speed:
        reasons["commands"] = "Every trial ended before the robot could get up to speed."
    if remote.terrain and remote.terrain.kinds != ["flat"]:
        reasons["terrain"] = "A trial is too short to get past six steps, at half the top speed."
    found = vars(results) | results.robustness
    return {part: reason for part, reason in reasons.items() if not found[part]}


def _speeds(plan: Plan, outcomes: Outcomes) -> tuple[list[Speed], dict[str, float]]:
    """Of each trial's mean, once it is up to speed. The drift is the size of that, at zero."""
    settled = len(outcomes.is_running) // 4
    is_running, commands = outcomes.is_running[settled:, :, None], plan.commands[:, 0]
    means = (outcomes.achieved[settled:] * is_running).sum(0) / is_running.sum(0).clip(min=1)
    is_measured = (plan.part == "command") & is_running[0, :, 0]
    rows, drift = [], {}
    for i, axis in enumerate(AXES):
        is_alone = is_measured & ~np.delete(commands, i, axis=1).any(axis=1)
        for value in np.unique(commands[is_alone, i]).tolist():
            own = means[is_alone & (commands[:, i] == value), i]
            rows.append(
                Speed(axis=axis, commanded=value, achieved=own.mean().item(), std=own.std().item())
            )
            if value == 0:
                drift[axis] = np.abs(own).mean().item()
    return rows, drift


def _swept(plan: Plan, outcomes: Outcomes, part: str, value: float, remote: Remote) -> Swept:
    is_own, error = (plan.part == part) & (plan.value == value), None
    if remote.has_speed:  # As `eval/tracking_error` is.
        is_counted = outcomes.is_running & is_own
        asked, achieved = outcomes.commanded[is_counted, :2], outcomes.achieved[is_counted, :2]
        if total := np.linalg.norm(asked, axis=1).sum():
            error = float(np.linalg.norm(achieved - asked, axis=1).sum() / total)
    falls = _count((outcomes.falls | outcomes.faults)[:, is_own])
    return Swept(value=value, tracking_error=error, fall_rate=share_of(falls), falls=falls)


def _passages(plan: Plan, outcomes: Outcomes, kinds: list[str]) -> list[Passage]:
    rows = []
    for kind, name in enumerate(kinds):
        is_own = (plan.part == "terrain") & (plan.kind == kind)
        for height in np.unique(plan.value[is_own]).tolist():
            passed = _count(outcomes.is_past[:, is_own & (plan.value == height)])
            rows.append(Passage(kind=name, height=height, share=share_of(passed), passed=passed))
    return rows


def _count(events: np.ndarray) -> Count:
    """Of the trials, in columns, that had one at any step."""
    count, total = int(events.any(axis=0).sum()), events.shape[1]
    low, high = binomtest(count, total).proportion_ci(method="wilson")
    return Count(count=count, trials=total, interval=(round(low, 3), round(high, 3)))


def share_of(count: Count) -> float:
    return count["count"] / count["trials"]
