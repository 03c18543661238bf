"""What policies climb, and what endless terrain costs."""

import json
import resource
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.spatial.transform import Rotation

import surefoot
from benchmarks import harness, learning
from surefoot.envs import Joystick

ROBOT = harness.ROOT / "examples/quadruped.xml"


class SixSteps(Joystick):
    """Told to walk straight at a flight, with no steering. It ends once every foot is past it."""

    terrain_kinds: ClassVar = {
        "up": lambda x, y, random: jnp.round(x).clip(0, 6),
        "down": lambda x, y, random: -jnp.round(x).clip(0, 6),
    }

    def start_pose(self, rng: jax.Array) -> jax.Array:
        """Facing the steps, from several distances, so that it meets them in any phase."""
        base = self.robot.base_qpos
        standing = Rotation.from_quat(np.roll(self.robot.qpos[base[3:]], -1))
        x, y, _ = standing.apply(self.robot.axes[:, 0])
        facing = Rotation.from_euler("z", -jnp.arctan2(y, x)) * standing
        qpos = super().start_pose(rng).at[base[3:]].set(jnp.roll(facing.as_quat(), 1))
        return qpos.at[base[:2]].set(jax.random.uniform(rng) * np.array([-0.15, 0]))

    def first_info(self, rng: jax.Array) -> dict[str, jax.Array]:
        return super().first_info(rng) | {"command": jnp.array([0.5, 0, 0])}

    def next_info(self, info: dict[str, jax.Array], rng: jax.Array) -> dict[str, jax.Array]:
        return {}

    def reset(self, rng: jax.Array) -> Any:
        state = super().reset(rng)
        return state.replace(metrics=state.metrics | dict.fromkeys(("past", "fell"), jnp.zeros(())))

    def step(self, state: Any, action: jax.Array) -> Any:
        state = super().step(state, action)
        # A little behind each foot, so that none is still on the edge.
        behind = state.data.site_xpos[self.robot.feet, :2] - np.array([0.05, 0])
        steps = jnp.abs(self.ground.heights(behind, state.info)) / state.info["terrain_step"]
        past = (steps.min() > 5.5) * (1 - state.done)
        metrics = state.metrics | {"past": past, "fell": state.done}
        return state.replace(done=state.done + past, metrics=metrics)


def climbed(run: Path, kind: str, height: float, tries: int) -> str:
    terrain = {"kinds": [kind], "step_height": height, "tread": 0.3, "levels": 1}
    settings = {"episodes": tries, "episode_length": 500, "seed": 1000}
    found = surefoot.evaluate(
        run, f"{__file__}:SixSteps", env_overrides={"terrain": terrain}, **settings
    )
    return "{past:.0%} ({fell:.0%})".format(**found["metrics"])


def deployed(run: Path, height: float, seconds: int) -> str:
    (kept,) = run.glob("robot-*.mjz")
    command = [sys.executable, harness.ROOT / "examples/deploy.py", run / "policy.onnx", kept]
    command += ["--command", "0.5", "0", "0", "--stairs", str(height), "--seconds", str(seconds)]
    report = json.loads(subprocess.check_output(command).splitlines()[-1])
    return f"{report['climbed']:.2f} m" + ", fell" * report["fell"]


def stairs(
    robots: Sequence[Path] = (ROBOT,),
    seeds: Sequence[int] = learning.SEEDS,
    heights: Sequence[float] = (0.08, 0.12, 0.15),
    blind: bool = False,
    out: Path = learning.OUT,
    trial: bool = False,
) -> None:
    tries, heights = (2, heights[:1]) if trial else (128, heights)

    def row(robot: Path, run: Path) -> list[object]:
        level = {"terrain": {"kinds": ["flat"]}}
        flat = surefoot.evaluate(run, episodes=tries, seed=1000, env_overrides=level)
        subprocess.run([sys.executable, "-m", "surefoot", "export", str(run)], check=True)
        last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        seconds = sum(
            last[x] for x in ("training/compile_time", "training/walltime", "eval/walltime")
        )
        cells = [robot.stem, run.name, f"{flat['step']:,}", f"{seconds / 60:.0f}"]
        cells.append(f"{flat['eval/tracking_error']:.2f}")
        for x in heights:
            flights = [climbed(run, kind, x, tries) for kind in ("up", "down")]
            cells.append("; ".join([*flights, deployed(run, x, 1 if trial else 12)]))
        return cells

    rows = []
    for robot in robots:
        keys = {"env_overrides.xml": robot, "placeholder_meshes": True}
        keys |= {"env_overrides.terrain.scan": False} if blind else {}
        folder = out / f"{robot.stem}-{'blind' if blind else 'rough'}"
        rows += [
            row(robot, x)
            for x in learning.trained("ppo", "rough_ppo", folder, seeds, trial, **keys)
        ]
    header = ["Robot", "Run", "Steps", "Minutes", "Flat error", *(f"{x:g} m" for x in heights)]
    title = "Past six steps (and falls) up; the same down; and the rise under deploy.py:"
    harness.print_table(title, header, rows)


def _scattered(env: Joystick, state: Any, distance: float) -> Any:
    """Over three metres of ground, that far along x and y from the platform."""

    def moved(data: Any, info: dict[str, jax.Array], key: jax.Array) -> Any:
        place = distance + jax.random.uniform(key, (2,), maxval=3)
        around = place + env.robot.length * (np.indices((5, 5)).reshape(2, -1).T - 2) / 2
        shift = jnp.append(place, env.ground.heights(around, info).max())
        qpos = data.qpos.at[env.robot.base_qpos[:3]].add(shift)
        return env.ground.follow(data.replace(qpos=qpos, geom_xpos=data.geom_xpos + shift), info)

    info = {name: x for name, x in state.info.items() if name.startswith("terrain_")}
    if info:
        info["terrain_levels"] = jnp.ones_like(info["terrain_levels"])
    keys = jax.random.split(jax.random.key(0), len(state.done))
    return state.replace(data=jax.vmap(moved)(state.data, info, keys), info=state.info | info)


def terrain(robots: Sequence[Path] = (ROBOT,), rounds: int = 15, trial: bool = False) -> None:
    count, length, rounds = (2, 2, 1) if trial else (256, 24, rounds)

    def samplers(
        robot: Path, cheap: bool, kinds: str | None, *distances: float
    ) -> list[Callable[[], float]]:
        settings = {"xml": str(robot), "cheap_physics": cheap, "terrain": {"kinds": kinds}}
        env = surefoot.envs.load("Joystick", "c", True, **settings, terrain_curriculum=bool(kinds))
        wrapped = surefoot.wrap(env, 500, randomization_fn=env.domain_randomize)
        actions = 0.3 * jax.random.normal(jax.random.key(0), (length, count, env.action_size))

        def steps(state: Any) -> Any:
            last, _ = jax.lax.scan(lambda x, u: (wrapped.step(x, u), None), state, actions)
            return last

        first = jax.jit(wrapped.reset)(jax.random.split(jax.random.PRNGKey(0), count))
        unroll = harness.Program(steps, first)
        landed = [unroll(_scattered(env.unwrapped, first, x)) for x in distances]
        return [lambda state=state: harness.timed(unroll, state)[0] for state in landed]

    def megabytes() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    def row(robot: Path, cheap: bool) -> list[object]:
        (flat,) = samplers(robot, cheap, None, 0)
        near, far = samplers(robot, cheap, "auto", 0, 1000)
        harness.interleaved({"flat": flat, "near": near}, 2)
        before = megabytes()
        times = harness.interleaved({"flat": flat, "near": near, "far": far}, rounds)
        micros = [np.median(x) / count / length * 1e6 for x in times.values()]
        ratios = (times["near"] / times["flat"], times["far"] / times["near"])
        cells = [harness.listed(micros, ".0f"), *map(harness.quartiles, ratios)]
        return [robot.stem, "Cheap" if cheap else "Its own", *cells, f"{megabytes() - before:.0f}"]

    header = [
        "Robot",
        "Physics",
        "Microseconds: flat, terrain, a kilometre on",
        "Terrain over flat",
    ]
    header += ["Far over near", "MB that the process grew"]
    rows = (row(robot, cheap) for robot in robots for cheap in (False, True))
    harness.print_table("A wrapped step in C:", header, rows)
