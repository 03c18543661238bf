"""`surefoot explain`: replays a fault, finds its cause, and tries the fixes."""

import copy
import dataclasses
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import mujoco
import numpy as np

from surefoot.core import storage
from surefoot.core.env import Env
from surefoot.core.errors import SurefootError, one_line
from surefoot.core.nested import Settings
from surefoot.diagnose import fixes, forces, provenance, rebuilding, stability, stages, viewer
from surefoot.diagnose.replay import CALM, FAST, Outcome, Replay, onset
from surefoot.faults import records
from surefoot.faults.detection import Fault, unhealthy
from surefoot.physics import buffers
from surefoot.physics.c_models import with_values
from surefoot.upstream import envs, stepping

_GROWING = 1.1  # The least factor, in one step, that is taken for a growth.
_VERDICTS = {True: "healthy", False: "still bad", None: "-"}


@dataclasses.dataclass(frozen=True)
class Growth:
    """How the speed grew before a fault.

    Attributes:
        steps: how many steps it grew for, the failing one included.
        first_step: the first of those, counted from 1 in the episode.
        rate: its typical factor for each step.
        start: the speed before it.
        seen_in: the "record", or where that has too short a history, a "replay" of the episode.
        may_be_earlier: it was under way at the first step that is known.
    """

    steps: int
    first_step: int
    rate: float
    start: float
    seen_in: Literal["record", "replay"]
    may_be_earlier: bool

    def __str__(self) -> str:
        if self.steps == 1 and not self.may_be_earlier:
            return f"The growth began in that very step, step {self.first_step} of the episode."
        when = "before" if self.may_be_earlier else "at about" if self.seen_in == "replay" else "at"
        hint = " For earlier steps, raise faults.history, or FaultRecorder's history."
        return (
            f"The growth began {when} step {self.first_step} of the episode: {self.rate:.3g} times "
            f"a step, from {self.start:.3g}.{hint if self.may_be_earlier else ''}"
        )


@dataclasses.dataclass(frozen=True)
class Culprit:
    """The forces that cause a blow-up.

    Attributes:
        kinds: such as "actuators". Several, if no one kind's removal fixes it.
        elements: a set whose removal fixes it, and of which each is needed for that.
        ranges: how far their gains must change, where that is known.
    """

    kinds: list[str]
    elements: list[str]
    ranges: list[stability.StableRange]


@dataclasses.dataclass
class Explanation:
    """What `explain` found. `str()` gives the report.

    Attributes:
        record: the record's file.
        sources: the fault's sources, as recorded.
        reproduced: whether the replay went bad too.
        cause: "action", "physics", "env", "overflow", or "unknown" if it was not reproduced.
        where: the same, in a sentence or two.
        origin: for the env's own code, the operation and its source line.
        failure: for the physics, the substep, the stage and the part of the model.
        cures: every change that was considered.
        c_mujoco_is_healthy: whether C MuJoCo gets through the same step.
        fix: the config keys to change, if a change works.
        files: the state for MuJoCo's viewer.
        notes: what else the reader should know.
        growth: when the blow-up began to grow, and how fast.
        removals: for the physics, each kind of force, and whether it is healthy without.
        culprit: the elements that cause it, and the stable range of their gains.
        fix_in_python: `fix`, for a script.
        lines: the report.
    """

    record: Path
    sources: list[str]
    reproduced: bool = False
    cause: str = "unknown"
    where: str = ""
    origin: provenance.Origin | None = None
    failure: stages.Failure | None = None
    cures: list[fixes.Fix] = dataclasses.field(default_factory=list)
    c_mujoco_is_healthy: bool | None = None
    fix: Settings = dataclasses.field(default_factory=dict)
    files: list[Path] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    growth: Growth | None = None
    removals: list[tuple[str, bool]] = dataclasses.field(default_factory=list)
    culprit: Culprit | None = None
    fix_in_python: str = ""
    lines: list[str] = dataclasses.field(default_factory=list, repr=False)

    @property
    def summary(self) -> str:
        """The cause and the stable ranges, on one line."""
        ranges = self.culprit.ranges if self.culprit else []
        return " ".join([*self.where.splitlines(), *(f"{x}." for x in ranges)])

    def __str__(self) -> str:
        return "\n".join(self.lines)


def find_records(path: str | os.PathLike[str]) -> list[Path]:
    """Takes a run, its `faults` folder or one record."""
    path = Path(path).expanduser()
    if not path.exists():
        raise SurefootError(f"There is no run or fault record at {path}.")
    if path.is_file():
        return [path]
    storage.require_inside(path, [path / "faults"])  # A replay saves its state beside the record.
    return sorted([*path.glob(records.PATTERN), *path.glob(f"faults/{records.PATTERN}")])


def explain(
    path: str | os.PathLike[str],
    env: Env | str | None = None,
    *,
    on_line: Callable[[str], None] | None = None,
) -> Explanation:
    """Explains one record, or a folder's first.

    Args:
        path: a run, a folder of records, or one record.
        env: the single env as it was given to `wrap` or `fit`, or its name. By default it is
            rebuilt as the record says, from files that you have named before or passed to `trust`.
        on_line: called with each line of the report as it is found, such as `print`.
    """
    diagnosis = _Diagnosis(path, env, on_line)
    diagnosis.find_cause()
    diagnosis.try_fixes()
    diagnosis.save_state()
    return diagnosis.report


def locate(path: str | os.PathLike[str], env: Env | None) -> Explanation:
    """Like `explain`, but tries no fixes and saves no file."""
    diagnosis = _Diagnosis(path, env, None)
    diagnosis.find_cause()
    return diagnosis.report


class _Diagnosis:
    """Fills in a report, and passes on each line as it is found."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        env: Env | str | None,
        on_line: Callable[[str], None] | None,
    ) -> None:
        if not (found := find_records(path)):
            raise SurefootError(f"{path} holds no fault records.")
        self._record = record = records.read_record(found[0])
        mask = record.header.fault | (Fault.OVERFLOW if record.header.overflow else 0)
        self.report, self._on_line = Explanation(record.path, Fault.names(mask)), on_line
        self._say(f"{record.path}: {', '.join(self.report.sources)}")
        self._env = rebuilding.env_of(record, env, self.report.notes)
        self._say(*self.report.notes)
        self._replay = Replay(self._env, record)
        self._baseline: Outcome
        self._within_bounds = False  # Whether the physics was, while it grew.
        model = envs.mj_model_of(self._env)
        self._model: mujoco.MjModel = model and with_values(model, record.randomized)

    def find_cause(self) -> None:
        record = self._record
        if unhealthy(record.action, record.bounds.action).any():
            return self._blame(
                "action",
                f"The action was bad before the env ran: {' '.join(str(record.action).split())}. "
                "No physics setting can fix that. Look at the policy: its parameters, its learning "
                "rate and its observation normalizer.",
            )
        if self._replay.emulates_tf32:
            self._note(f"The TF32 matmuls of the {record.header.device} were emulated here.")
        self._baseline = self._replay.run(observe=True)
        fault, substeps = self._baseline.step.fault, self._baseline.substeps
        if substeps:
            self._model = with_values(self._model, substeps[0].parameters)
        if not fault:
            self._blame("unknown", self._why_not_reproduced())
        elif fault & Fault.OVERFLOW and record.header.demand:
            self._blame("overflow", buffers.advice(self._model, record.header.demand))
        elif envs.c_physics_of(self._env) and (error := stages.error_in_c(self._model, substeps)):
            self._blame("physics", f"C MuJoCo gave up on the step: {error}.")
        elif not fault & Fault.RESET and self._env_multiplies_speed():
            self._blame_env_for_growth()
        elif not fault & Fault.RESET and (failure := self._physics_failure()):
            self._blame_physics(failure)
        elif fault & Fault.RUNAWAY:
            self._blame_env_for_growth()
        else:
            self._blame_env()

    def try_fixes(self) -> None:
        report = self.report
        if report.cause in ("action", "unknown"):
            return
        trials = fixes.Trials(
            self._env, self._record, self._baseline, self._within_bounds, self._leaves_unstable
        )
        kinds = []
        if report.cause == "overflow":
            kinds = [trials.of_buffers()]
        elif report.cause == "physics":
            kinds = [trials.of_precision(), trials.of_physics(), trials.of_buffers()]
        elif self._baseline.substeps and not report.growth and "reset" not in report.sources:
            # Rounding can break an env's formula. Other settings would only move the state by luck.
            kinds = [trials.of_precision()]
        if kinds:
            self._say("", f"{'Fix':<32}{'Same step':<12}Whole episode")
        for fix in itertools.chain(*kinds):
            report.cures.append(fix)
            result = f"{_VERDICTS[fix.same_step]:<12}{_VERDICTS[fix.whole_episode]}"
            self._say(f"{fix.name:<32}{f'not tried: {fix.note}' if fix.note else result}")
        if report.cause == "physics" and (in_c := trials.is_healthy_in_c()) is not None:
            report.c_mujoco_is_healthy = in_c
            self._say(f"{'C MuJoCo, for comparison':<32}{_VERDICTS[in_c]}")

        if best := fixes.cheapest(report.cures):
            report.fix = best.config
            report.fix_in_python = fixes.in_python(best.config, self._record)
            flags = " ".join(f"--config.{key}={value}" for key, value in report.fix.items())
            self._say("", f"Change: {flags}", f"In Python: {report.fix_in_python}")
        if advice := self._advice():
            self._note(advice)

    def save_state(self) -> None:
        if self._model is None or "physics/qpos" not in self._record.arrays:
            return
        try:
            path = viewer.save(self._model, envs.innermost(self._env), self._record)
        except OSError as error:
            return self._note(f"The state was not saved: {one_line(error)}")
        self.report.files.append(path)
        self._say("", f"Saved {path}")

    def _say(self, *lines: str) -> None:
        for line in lines:
            self.report.lines.append(line)
            if self._on_line:
                self._on_line(line)

    def _note(self, text: str) -> None:
        self.report.notes.append(text)
        self._say("", text)

    def _blame(self, cause: str, sentence: str) -> None:
        report = self.report
        report.cause, report.reproduced = cause, cause != "unknown"
        report.where = f"{report.where}\n{sentence}".lstrip()
        self._say("", sentence)

    def _why_not_reproduced(self) -> str:
        header = self._record.header
        if header.fault & Fault.RESET and envs.traits_of(self._env).curriculum:
            return (
                "The start was bad, and the env's reset makes a healthy one from the same key. "
                "Look at its reset_from, which makes every start after the first and is not "
                "replayed."
            )
        return (
            "Could not reproduce the fault: the recorded step is healthy here. It happened on "
            f"{header.device}, with jax {header.versions['jax']} and mujoco "
            f"{header.versions['mujoco']}, in a batch of {header.num_envs}. Try the same "
            "machine, and check that the env's code has not changed."
        )

    def _env_multiplies_speed(self) -> bool:
        """Whether the env's own code multiplies `qvel`, around or between the physics steps."""
        (first, last), substeps = self._baseline.step.speeds, self._baseline.substeps
        handed = [np.abs(x.before["qvel"]).max(initial=0) for x in substeps]
        made = [np.abs(x.after["qvel"]).max(initial=0) for x in substeps]
        return bool(substeps) and any(
            _GROWING * old < new < np.inf and new > max(FAST, old + CALM)
            for old, new in zip([first, *made], [*handed, last], strict=True)
        )

    def _physics_failure(self) -> stages.Failure | None:
        baseline, bounds = self._baseline, self._record.bounds
        if failure := stages.first_failure(self._model, baseline.substeps, bounds):
            return failure
        if not baseline.substeps or stages.bad_input(self._model, baseline.substeps, bounds):
            return None
        # A reward that squares a speed meets its bound long before the speed does.
        before, after = baseline.step.speeds
        self._within_bounds = bool(max(before, CALM) < after < np.inf and baseline.onward.fault)
        if self._within_bounds or baseline.step.fault & Fault.RUNAWAY:
            return stages.fastest(self._model, baseline.substeps)
        return None

    def _blame_physics(self, failure: stages.Failure) -> None:
        report, baseline, randomized = self.report, self._baseline, self._record.randomized
        report.failure = failure
        self._blame(
            "physics",
            f"It showed in the physics, in substep {failure.substep} of {len(baseline.substeps)}, "
            f"at the stage '{failure.stage}': {failure.field} of {failure.part} is "
            f"{failure.value:.3g}.",
        )
        self._find_growth()
        if baseline.step.fault == Fault.RUNAWAY and not baseline.onward.fault:
            self._note(
                "With the action held, the growth stops by itself. If that speed is right for "
                "this env, raise bounds.runaway."
            )
        if broken := ", ".join(name for name, x in randomized.items() if np.isnan(x).any()):
            return self._blame("physics", f"The cause is a NaN in the randomized {broken}.")
        if not (culprit := self._culprit()):
            return self._blame(
                "physics",
                f"No force was found whose removal fixes it. Look at {failure.part}: at its mass, "
                "inertia and geometry, and at the state that the env gives it.",
            )
        kinds, more = " and the ".join(culprit.kinds), len(culprit.elements[8:])
        names = ", ".join(culprit.elements[:8]) + (f" and {more} more" if more else "")
        report.culprit, report.failure = culprit, failure._replace(driver=f"the {kinds} ({names})")
        sentence = f"The cause is the {kinds}: it is healthy without {names}."
        if randomized:
            sentence += f" It ran with this episode's randomized {', '.join(randomized)}."
        self._blame("physics", sentence)
        self._say(*stability.describe(self._model, culprit.ranges))

    def _culprit(self) -> Culprit | None:
        handed = self._baseline.substeps[0].before
        with self._replay.settings() as (_, guarded):
            ablation = forces.Ablation(self._model, self._replay, guarded)
            if not (start := ablation.begin(self._replay.scenarios(self._baseline.starts))):
                return None
            self._say("", f"{'Without':<32}From where it began")
            for kind, is_healthy in ablation.removals():
                self.report.removals.append((kind, is_healthy))
                self._say(f"{kind:<32}{_VERDICTS[is_healthy]}")
            poses = [np.asarray(start.qpos), handed["qpos"]]
            candidates = [
                (kinds, elements, stability.ranges(self._model, elements, poses, handed["ctrl"]))
                for kinds, elements in ablation.candidates()
            ]
            # A gain that is out of range is surely a cause.
            kinds, elements, ranges = max(candidates, key=lambda x: bool(x[2]))
            return Culprit(kinds, ablation.names(elements), ranges)

    def _blame_env_for_growth(self) -> None:
        with self._replay.settings() as (env, _):
            entry, origin = provenance.of_growth(env, self._baseline.step.inputs[-1], FAST)
        self._blame_code(f"step: {entry} grows", origin)
        self._find_growth()

    def _blame_env(self) -> None:
        replay, baseline, record = self._replay, self._baseline, self._record
        if replay.worlds:
            return self._blame_code("step: its state is bad", None)
        at_reset = baseline.step.fault & Fault.RESET
        place = "reset" if at_reset else "step"
        with replay.settings() as (env, _):
            inputs = (replay.key,) if at_reset else baseline.step.inputs[-1]
            entry, origin = provenance.of_bad_entry(env, inputs, record.bounds)
            handed = stages.bad_input(self._model, baseline.substeps, record.bounds)
            if handed and not at_reset:
                field, entry = handed
                if not np.isfinite(record.arrays.get(f"physics/{field}", 0)).all():
                    place, earlier = "code, before this step", baseline.episode.inputs
                    origin = provenance.of_stale_field(env, replay.key, earlier, field) or origin
        self._blame_code(f"{place}: {entry} is bad", origin)
        before, after = baseline.step.speeds
        if FAST < _GROWING * before < after < np.inf:
            self._find_growth()

    def _blame_code(self, what: str, origin: provenance.Origin | None) -> None:
        self.report.origin = origin
        self._blame(
            "env", f"It began in the env's own {what}{f', from {origin}' if origin else '.'}"
        )

    def _find_growth(self) -> None:
        record, episode = self._record, self._baseline.episode
        past = [np.abs(row).max() for row in record.history.get("qvel", ())]
        speeds, last = [*past, *self._baseline.step.speeds], record.age + 1
        grown = speeds[onset(speeds) :]
        is_cut = len(grown) == len(speeds) <= last and (len(grown) > 2 or grown[0] > CALM)
        replayed = episode.speeds[onset(episode.speeds) :]
        if by_replay := bool(is_cut and episode.fault and len(replayed) > len(grown)):
            grown, is_cut = replayed, False
        if peak := int(np.argmax(np.nan_to_num(grown, posinf=0))):
            rate = float(np.median(grown[1 : peak + 1] / np.maximum(grown[:peak], 1e-3)))
            steps = min(len(grown) - 1, last)
            self.report.growth = Growth(
                steps,
                last + 1 - steps,
                rate,
                float(grown[0]),
                "replay" if by_replay else "record",
                is_cut,
            )
            self._say(str(self.report.growth))

    def _leaves_unstable(self, physics: Settings) -> bool:
        if not (self.report.culprit and self.report.culprit.ranges):
            return False
        model, handed = copy.copy(self._model), self._baseline.substeps[0].before
        model.opt.timestep /= physics.get("substeps", 1)
        if "integrator" in physics:
            model.opt.integrator = int(stepping.integrator_named(physics["integrator"]))
        return not stability.is_stable(model, handed["qpos"], handed["ctrl"])

    def _advice(self) -> str | None:
        report, culprit = self.report, self.report.culprit
        by_solver = {"physics.iterations", "precision"} & report.fix.keys()
        if culprit and not culprit.ranges and not by_solver:
            if {"contacts", "equalities", "limits"}.intersection(culprit.kinds):
                least = 2 * self._model.opt.timestep
                return f'Soften its solref. At this time step, "{least:.3g} 1" is the stiffest.'
            if culprit.kinds == ["actuators"]:
                return (
                    "No gain in the model was found out of range. Look at the gears and at how the "
                    "env computes `ctrl`: feedback there is as slow as the env's own step."
                )
        if report.fix:
            return None
        if report.cause == "env" and "runaway" in report.sources:
            return "Change that code. If the growth is right, raise bounds.runaway."
        if report.cause == "env":
            return "Change that code. If the value is large but right, raise its bound."
        return "No setting fixes it. Look at that part of the model."
