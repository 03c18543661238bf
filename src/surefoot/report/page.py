"""A report as one self-contained page, and as a few lines for the terminal.

Names from the model are only ever HTML's text, which the template escapes. No plot has one.
"""

import base64
import io
from importlib import resources
from typing import TYPE_CHECKING, cast

import jinja2
import numpy as np

from surefoot.core.errors import optional, shown
from surefoot.policy.remote import AXES
from surefoot.report.assessment import Assessment, Count, Results, share_of
from surefoot.report.findings import Finding, breaking_point, counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_GAIT_SECONDS = 2
_UNITS = {"friction": "times the model's", "payload": "trunks", "latency": "steps", "push": "m/s"}


def summary(results: Results, findings: list[Finding]) -> str:
    lines = [f"{shown(results.env)} at step {results.step:,}: {_verdict(findings)}"]
    for finding in findings:
        lines += [f"  - {finding.text}", f"    {finding.fix}"]
    if results.joints:
        busiest = max(
            results.joints, key=lambda x: x["torque_peak"] / (x["torque_limit"] or np.inf)
        )
        peak = f"{busiest['torque_peak']:.3g} of {busiest['torque_limit'] or np.inf:.3g}"
        lines.append(f"torque    It peaks at {peak}, in {shown(busiest['name'])}.")
    if results.feet:
        lines.append(f"slip      Up to {max(x['slip'] for x in results.feet):.2f} m/s.")
    lines += [f"{part:<10}{breaking_point(results, part)}" for part in _swept(results)]
    highest = {x["kind"]: x["height"] for x in results.terrain if x["share"] >= 0.8}
    if results.terrain:
        passed = ", ".join(f"{shown(kind)} of {x:g} m" for kind, x in highest.items())
        lines.append(f"terrain   Four in five get past {passed or 'none of it'}.")
    lines += [f"{part:<10}Left out. {reason}" for part, reason in results.left_out.items()]
    return "\n".join(lines)


def html(assessment: Assessment, findings: list[Finding]) -> str:
    results, mechanics, _ = assessment
    axes = {row["axis"]: AXES[row["axis"]] for row in results.commands if row["commanded"]}
    kinds = dict.fromkeys(row["kind"] for row in results.terrain)
    shown_steps = round(_GAIT_SECONDS / mechanics.timestep)
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        **vars(results),
        findings=findings,
        verdict=_verdict(findings),
        counted=counted,
        units=AXES,
        speed_plots=[_speeds(results, axis, unit) for axis, unit in axes.items()],
        joint_plots=[_joint(assessment, i) for i in range(len(results.joints))],
        gait=[
            mechanics.is_down(mechanics.motions[0], x)[-shown_steps:]
            for x in mechanics.geoms_of_feet
        ],
        sweeps={x: (_sweep(results, x), breaking_point(results, x)) for x in _swept(results)},
        terrain_plots={kind: _terrain(results, kind) for kind in kinds},
    )


def _swept(results: Results) -> list[str]:
    return [part for part, rows in results.robustness.items() if rows]


def _verdict(findings: list[Finding]) -> str:
    return f"{len(findings)} to fix before hardware." if findings else "nothing wrong was found."


def _speeds(results: Results, axis: str, unit: str) -> str:
    rows = [
        (x["commanded"], x["achieved"], x["std"]) for x in results.commands if x["axis"] == axis
    ]
    plot = _new_plot(f"Commanded {axis} ({unit})", "Achieved")
    plot.axline((0, 0), slope=1, color="0.7")
    plot.errorbar(*np.transpose(rows), marker=".")
    return _as_image(plot)


def _joint(assessment: Assessment, column: int) -> str:
    joint, whole = assessment.results.joints[column], assessment.mechanics.whole
    plot = _new_plot("Speed", "Torque")
    plot.plot(whole.speed[:, column], whole.torque[:, column], ".", markersize=1.5, alpha=0.25)
    limit, top_speed = joint["torque_limit"], joint["speed_limit"]
    if limit:
        reach = top_speed or joint["speed_peak"]
        speeds, torques = np.array([[-reach, 0, reach], [limit, limit, 0 if top_speed else limit]])
        plot.plot(speeds, torques, -speeds, -torques, color="C3")
    return _as_image(plot)


def _sweep(results: Results, part: str) -> str:
    rows = results.robustness[part]
    values = [row["value"] for row in rows]
    plot = _new_plot(f"{part.title()} ({_UNITS[part]})", "")
    _shares(plot, values, [row["falls"] for row in rows], results.trained[part], "Fall rate")
    errors = np.array([row["tracking_error"] for row in rows], float)
    if np.isfinite(errors).any():
        plot.plot(values, errors, ".-", color="C1", label="Tracking error")
    if part == "friction":
        plot.set_xscale("log")
        plot.xaxis.set_major_formatter("{x:g}")
    plot.legend(fontsize="small")
    return _as_image(plot)


def _terrain(results: Results, kind: str) -> str:
    rows = [row for row in results.terrain if row["kind"] == kind]
    plot = _new_plot("Step height (m)", "Share that gets past")
    heights, counts = [row["height"] for row in rows], [row["passed"] for row in rows]
    _shares(plot, heights, counts, results.trained["terrain"], "")
    return _as_image(plot)


def _shares(
    plot: "Axes", values: list[float], counts: list[Count], trained: tuple[float, float], label: str
) -> None:
    plot.axvspan(*trained, color="C2", alpha=0.2, linewidth=3)
    plot.vlines(values, *np.transpose([x["interval"] for x in counts]), alpha=0.5)
    plot.plot(values, list(map(share_of, counts)), ".-", label=label)
    plot.update_datalim([(values[0], 0), (values[0], 1)])


def _new_plot(across: str, up: str) -> "Axes":
    figure = optional("matplotlib.figure", "plot").Figure((3.2, 2.3), layout="constrained")
    plot = figure.add_subplot(xlabel=across, ylabel=up)
    plot.grid(alpha=0.3)
    return plot


def _as_image(plot: "Axes") -> str:
    cast("Figure", plot.figure).savefig(image := io.BytesIO(), format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
