"""What is wrong with a policy, in words, each with the setting that addresses it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from surefoot.core.errors import shown
from surefoot.policy.remote import AXES
from surefoot.report.assessment import Assessment, Count, Results, Swept, share_of
from surefoot.report.mechanics import Foot, Joint

_NAMED = 4  # Joints or feet, in one finding.
_TERMS = "reward_config.scales"  # Playground's name for `reward_weights`.
# What to do, and the keys for it. Those that the env lacks are left out.
_FIXES = {
    "falls": ("Train for longer, with num_timesteps", ()),
    "faults": ("Find their cause with `surefoot check`", ()),
    "tracking": (
        "Train for longer, with num_timesteps, or pay more for tracking",
        ("reward_weights.speed", "reward_weights.turn", f"{_TERMS}.tracking_lin_vel"),
    ),
    "drift": (
        "Pay more for standing still",
        ("gait.standing_weight", "frequent_commands", f"{_TERMS}.stand_still"),
    ),
    "no torque limit": ("State the motors' limit, and train again", ("torque_limit",)),
    "torque": (
        "Check the limit against the motor's data sheet, or charge more for effort",
        ("torque_limit", "no_load_speed", "reward_weights.torque", f"{_TERMS}.torques"),
    ),
    "stops": (
        "Keep it nearer the middle of its range",
        ("pose", "action_scale", "reward_weights.pose", f"{_TERMS}.dof_pos_limits"),
    ),
    "shake": (
        "Charge more for changing the action",
        ("reward_weights.action_rate", f"{_TERMS}.action_rate"),
    ),
    "ice": ("Check the friction of the feet and the floor in the model", ("randomize.friction",)),
    "slip": (
        "Train with less friction, ask for less speed, or charge more for slip",
        ("randomize.friction", "command.limits", f"{_TERMS}.feet_slip"),
    ),
    "clearance": (
        "Ask for higher steps",
        ("gait.step_height", "reward_weights.lift", "reward_config.max_foot_height"),
    ),
    "friction": ("Train on a wider range, in the env's randomizer", ("randomize.friction",)),
    "payload": ("Train on a wider range, in the env's randomizer", ("randomize.payload",)),
    "latency": ("Train with more than the robot has, as in wrappers.action_delay=0,2", ()),
    "push": ("Train with harder ones, as in wrappers.push_strength=0.1,1", ()),
    "terrain": (
        "Train for longer, with num_timesteps, or on lower steps",
        ("terrain.step_height",),
    ),
}
_SWEPT = {  # What a value means.
    "friction": "a friction of {value:g} times the model's",
    "payload": "a payload of {value:g} times the trunk's mass",
    "latency": "a latency of {value:g} x {ms:g} ms",
    "push": "pushes of {value:g} m/s",
}
Fault = tuple[str, str]  # A key of `_FIXES`, and what was found.


class Finding(NamedTuple):
    name: str
    text: str
    fix: str


def findings(assessment: Assessment) -> list[Finding]:
    results, found = assessment.results, []
    parts = (_of_commands, _of_joints, _of_feet, _of_robustness, _of_terrain)
    for name, text in (fault for part in parts for fault in part(results)):
        advice, keys = _FIXES[name]
        settings = ", ".join(f"env_overrides.{x}" for x in keys if x in assessment.env_keys)
        found.append(Finding(name, text, f"{advice}: {settings}." if settings else f"{advice}."))
    return found


def counted(count: Count) -> str:
    return "{count} of {trials} ({:.0%} to {:.0%})".format(*count["interval"], **count)


def breaking_point(results: Results, part: str) -> str:
    """The first value at which it breaks, as things get harder."""
    rows = results.robustness[part]
    plain = _plain(results, part)
    at = rows.index(plain)
    harder = rows[:at][::-1] if part == "friction" else rows[at + 1 :]
    if _is_poor(plain):
        return f"It does poorly even at {_outcome(results, part, plain)}"
    for row in harder:
        if _breaks(part, row, plain):
            return f"It breaks at {_outcome(results, part, row)}"
    return f"It holds at {_outcome(results, part, harder[-1])}"


def _plain(results: Results, part: str) -> Swept:
    """The row with the model's own friction, or with none of the rest."""
    usual = 1 if part == "friction" else 0
    return next(x for x in results.robustness[part] if x["value"] == usual)


def _is_poor(row: Swept) -> bool:
    return row["fall_rate"] > 0.25 or (row["tracking_error"] or 0) > 0.75


def _breaks(part: str, row: Swept, plain: Swept) -> bool:
    """A push adds to the error whatever the robot does, so there only falls count."""
    added_error = (row["tracking_error"] or 0) - (plain["tracking_error"] or 0)
    falls_more = row["falls"]["interval"][0] > plain["fall_rate"] + 0.05
    return falls_more or (added_error > 0.2 and part != "push")


def _outcome(results: Results, part: str, row: Swept) -> str:
    case = _SWEPT[part].format(value=row["value"], ms=1000 * results.dt)
    text, error = f"{case}: {counted(row['falls'])} fall", row["tracking_error"]
    return f"{text}." if error is None else f"{text}, and the tracking error is {error:.2f}."


def _of_commands(results: Results) -> Iterator[Fault]:
    if results.faults["count"]:
        yield "faults", f"The simulation blew up in {counted(results.faults)} trials."
    if share_of(results.falls) > 0.01:
        yield "falls", f"It falls in {counted(results.falls)} trials with nothing to disturb it."
    gains, drifts = {}, []
    for axis, unit in AXES.items():
        rows = [(x["commanded"], x["achieved"]) for x in results.commands if x["axis"] == axis]
        asked, achieved = np.reshape(rows, (-1, 2)).T
        if asked.any():
            gains[axis] = asked @ achieved / (asked @ asked)
            if results.drift.get(axis, 0) > 0.1 * np.abs(asked).max():
                drifts.append(f"{results.drift[axis]:.2f} {unit} {axis}")
    amiss = ", ".join(f"{x:z.0%} {axis}" for axis, x in gains.items() if abs(x - 1) > 0.25)
    if gains and max(gains.values()) < 0.2 and share_of(results.falls) < 0.25:
        yield "tracking", f"It only stands. Of the commanded speed, it reaches {amiss}."
    elif amiss:
        yield "tracking", f"It misses the commanded speed, and reaches {amiss}."
    if drifts:
        yield "drift", f"Told to stand, it drifts by {', '.join(drifts)}."


def _of_joints(results: Results) -> Iterator[Fault]:
    joints = sorted(results.joints, key=lambda joint: -joint["at_torque_limit"])
    if free := [x for x in joints if x["torque_limit"] is None]:
        peak = max(x["torque_peak"] for x in free)
        yield "no torque limit", f"Nothing limits the torque of {_names(free)}, up to {peak:.3g}."
    if weak := [x for x in joints if x["at_torque_limit"] > 0.02]:
        time = f"up to {weak[0]['at_torque_limit']:.0%} of the time"
        yield "torque", f"The torque limit is reached {time}, in {_names(weak)}."
    if stopped := [x for x in joints if x["at_stop"] > 0.05]:
        time = f"Up to {max(x['at_stop'] for x in stopped):.0%} of the time"
        yield "stops", f"{time} is spent at a stop, in {_names(stopped)}."
    if shaky := [x for x in joints if x["shake_torque"] > 0.2 * (x["torque_limit"] or np.inf)]:
        yield "shake", f"The action shakes by over a fifth of the torque limit, in {_names(shaky)}."


def _of_feet(results: Results) -> Iterator[Fault]:
    speeds = (abs(x["commanded"]) for x in results.commands if x["axis"] != "turn")
    top_speed = max(speeds, default=0)
    slip = f"slip at up to {max([0, *(x['slip'] for x in results.feet)]):.2f} m/s"
    if results.friction is not None and results.friction < 0.3:
        text = f"The ground is as slippery as ice, with a friction of {results.friction:.2g}."
        yield "ice", f"{text} Feet {slip}." if results.feet else text
    elif sliding := [x for x in results.feet if x["slip"] > 0.2 * np.clip(top_speed, 0.5, 1)]:
        yield "slip", f"Feet {slip}: {_names(sliding)}."
    if low := [x for x in results.feet if x["frequency"] > 1 and (x["clearance"] or 0) < 0.005]:
        yield "clearance", f"Feet rise under 5 mm in a step, and would trip: {_names(low)}."


def _of_robustness(results: Results) -> Iterator[Fault]:
    for part, rows in results.robustness.items():
        if part == "latency" and not results.had_latency:  # Every robot has some.
            yield part, f"It was trained with no latency. {breaking_point(results, part)}"
        elif rows and not _is_poor(plain := _plain(results, part)):
            expected = _expected_of_it(rows, *results.trained[part])
            if broken := [x for x in expected if _breaks(part, x, plain)]:
                worst = max(broken, key=lambda row: row["fall_rate"])
                trained = "Training had {:g} to {:g}".format(*results.trained[part])
                yield part, f"{trained}, and it breaks at {_outcome(results, part, worst)}"


def _expected_of_it(rows: list[Swept], low: float, high: float) -> list[Swept]:
    """Those within the range of training. If that is one value, its neighbours too."""
    within = [i for i, row in enumerate(rows) if low <= row["value"] <= high]
    margin = int(low == high)
    return rows[max(within[0] - margin, 0) : within[-1] + 1 + margin]


def _of_terrain(results: Results) -> Iterator[Fault]:
    failed: dict[str, str] = {}
    for row in results.terrain:  # The lowest come first.
        if row["height"] <= results.trained["terrain"][1] and row["passed"]["interval"][1] < 0.8:
            text = f"{counted(row['passed'])} get past {shown(row['kind'])} of {row['height']:g} m"
            failed.setdefault(row["kind"], text)
    if failed:
        yield "terrain", f"Within the range of training, {'; '.join(failed.values())}."


def _names(parts: Sequence[Joint | Foot]) -> str:
    names = ", ".join(shown(part["name"]) for part in parts[:_NAMED])
    return f"{names} and {len(parts) - _NAMED} more" if len(parts) > _NAMED else names
