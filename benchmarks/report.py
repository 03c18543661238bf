"""Whether `surefoot report` names planted faults, how true it is, and how long it takes."""

import json
import runpy
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import mujoco
import numpy as np

from benchmarks import harness, learning

_UNPAID = ("speed", "speed_error", "turn", "turn_error", "stride", "lift", "tuck", "unload")
_ONLY_STANDS = {f"env_overrides.reward_weights.{name}": 0 for name in _UNPAID}


def reported(run: Path, *flags: str) -> tuple[dict, float]:
    began = time.monotonic()
    command = [sys.executable, "-m", "surefoot", "report", str(run), "--json", *flags]
    return json.loads(subprocess.check_output(command)), time.monotonic() - began


def in_plain_mujoco(policy: Path, robot: Path, found: dict) -> dict[str, np.ndarray]:
    """The report's commands once more, with none of its code: `deploy.py`, with sensor noise."""
    deploy = runpy.run_path(str(harness.ROOT / "examples/deploy.py"))
    axes = ["forward", "sideways", "turn"]
    held = {tuple(np.eye(3)[axes.index(x["axis"])] * x["commanded"]) for x in found["commands"]}
    rng, torques, speeds = np.random.default_rng(0), [], []
    slid_and_borne = defaultdict(lambda: np.zeros(2))
    for command in sorted(held):
        controller = deploy["Controller"](str(policy))
        plain = deploy["Simulation"](str(robot), meta := controller.meta)
        substeps, plain.substeps = plain.substeps, 1
        for step in range(steps := round(found["seconds"] / meta["control_period"])):
            readings = plain.readings()
            for term in (x for x in meta["observation_terms"] if x["name"] in readings):
                readings[term["name"]] = rng.normal(readings[term["name"]], term["noise"])
            ctrl = controller.step(readings, np.array(command))
            for _ in range(substeps):
                plain.step(ctrl)
                if step > steps // 10:  # As the report leaves out the start.
                    torques.append(plain.output.copy())
                    speeds.append(plain.data.qvel[plain.qvel])
                    _add_slip(plain.model, plain.data, slid_and_borne)
    order = [plain.motor_names.index(joint["name"]) for joint in found["joints"]]
    torques, speeds = np.array(torques)[:, order], np.array(speeds)[:, order]
    return {
        "torque_rms": np.sqrt(np.mean(torques**2, axis=0)),
        "torque_p99": np.percentile(np.abs(torques), 99, axis=0),
        "speed_rms": np.sqrt(np.mean(speeds**2, axis=0)),
        "slip": np.array([np.divide(*slid_and_borne[foot["name"]]) for foot in found["feet"]]),
    }


def _add_slip(model: mujoco.MjModel, data: mujoco.MjData, totals: dict[str, np.ndarray]) -> None:
    """On a level floor, which is each contact's first geom."""
    force, velocity = np.zeros(6), np.zeros(6)
    for i, (geom, place) in enumerate(zip(data.contact.geom2, data.contact.pos, strict=True)):
        mujoco.mj_contactForce(model, data, i, force)
        mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_GEOM, geom, velocity, 0)
        mujoco.mju_cross(turning := np.zeros(3), velocity[:3], place - data.geom_xpos[geom])
        slip = np.hypot(*(velocity[3:] + turning)[:2])
        totals[model.geom(geom).name] += force[0] * slip, force[0]


def gaps(found: dict, plain: dict[str, np.ndarray]) -> dict[str, float]:
    """The largest of any joint or foot, as a share."""
    parts = [*found["joints"], *found["feet"]]
    ratios = {key: [x[key] for x in parts if key in x] / theirs for key, theirs in plain.items()}
    return {key: np.abs(x - 1).max() for key, x in ratios.items()}


def report(
    robots: Sequence[Path] = (harness.ROOT / "examples/quadruped.xml",),
    seeds: Sequence[int] = learning.SEEDS,
    out: Path = learning.OUT,
    trial: bool = False,
) -> None:
    short = ["--episodes=2", "--config.episode_length=10"] * trial
    planted, agreement = [], []

    def trained(robot: Path, suffix: str, count: int | None, keys: dict) -> list[Path]:
        keys = {"env_overrides.xml": robot, "placeholder_meshes": True} | keys
        folder = out / f"{robot.stem}{suffix}"
        return learning.trained("ppo", "joystick_ppo", folder, seeds[:count], trial, **keys)

    def judge(robot: Path, fault: str, run: Path, *flags: str) -> dict:
        found, seconds = reported(run, *flags, *short)
        names = ", ".join(x["name"] for x in found["findings"]) or "None"
        planted.append([robot.stem, run.name, fault, names, f"{seconds:.0f}"])
        return found

    for robot in robots:
        for run in trained(robot, "", None, {}):
            found = judge(robot, "None", run)
            subprocess.run([sys.executable, "-m", "surefoot", "export", str(run)], check=True)
            (kept,) = run.glob("robot-*.mjz")
            worst = gaps(found, in_plain_mujoco(run / "policy.onnx", kept, found))
            agreement.append([robot.stem, run.name, *(f"{x:.0%}" for x in worst.values())])
        weak = 1.25 * max(joint["torque_rms"] for joint in found["joints"])
        key = "--config.env_overrides"
        judge(robot, f"A torque limit of {weak:.2g}", run, f"{key}.torque_limit={weak:.2g}")
        judge(robot, "Ice", run, f"{key}.randomize.friction=0.15")
        (run,) = trained(robot, "-no-latency", 1, {"wrappers.action_delay": 0})
        judge(robot, "Trained with no latency", run)
        (run,) = trained(robot, "-stands", 1, _ONLY_STANDS | {"num_timesteps": 400_000})
        judge(robot, "Paid only to stand", run)

    header = ["Robot", "Run", "Planted", "Findings", "Seconds"]
    harness.print_table("What the report finds:", header, planted)
    header = ["Robot", "Run", "RMS torque", "Its 99th percentile", "RMS speed", "Slip"]
    harness.print_table("The largest gap to plain MuJoCo, of any joint or foot:", header, agreement)
