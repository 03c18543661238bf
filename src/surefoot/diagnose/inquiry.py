"""Decides, from a record's replays, whether the action, the env or the physics is to blame."""

import copy
import itertools
from collections.abc import Callable

import mujoco
import numpy as np

from surefoot.core.env import Env
from surefoot.core.nested import Settings
from surefoot.diagnose import c_mujoco, cures, env_code, onset, stability, stages
from surefoot.diagnose.ablation import Ablation
from surefoot.diagnose.account import Explanation
from surefoot.diagnose.replay import Outcome, Replay, Starts, emulates_tf32
from surefoot.faults.detection import Fault, unhealthy
from surefoot.faults.records import FaultRecord
from surefoot.physics import buffers
from surefoot.physics.c_models import with_values
from surefoot.upstream import envs, stepping
from surefoot.upstream.envs import traits_of

_GROWING = 1.1  # The least factor, in one step, that is taken for a growth.
_C_REPEATS = 30
_SOLVED_WITH_SOLREF = {"contacts", "equalities", "limits"}


class Inquiry:
    """Fills in a report, and calls `narrate` whenever there is more in it.

    Attributes:
        model: the env's `MjModel`, with the parameters that the recorded step ran with.
    """

    def __init__(
        self, env: Env, record: FaultRecord, report: Explanation, narrate: Callable[[], None]
    ) -> None:
        self._env, self._record = env, record
        self._report, self._narrate = report, narrate
        self._replay = Replay(env, record)
        self._starts: Starts
        self._baseline: Outcome
        self._within_bounds = False  # Whether the physics was, while it grew.
        model = envs.mj_model_of(env)
        self.model: mujoco.MjModel = model and c_mujoco.with_recorded_parameters(model, record)

    def find_cause(self) -> None:
        report, replay, header = self._report, self._replay, self._record.header
        if unhealthy(action := self._record.action, replay.bounds.action).any():
            report.reproduced, report.cause = True, "action"
            report.where = (
                f"The action was bad before the env ran: {' '.join(str(action).split())}. No "
                "physics setting can cure that. Look at the policy: its parameters, its learning "
                "rate and its observation normalizer."
            )
            return
        if emulates_tf32(self._record) and header.settings.get("precision") == "default":
            report.notes.append(f"The TF32 matmuls of the {header.device} were emulated here.")
        self._starts = replay.starts()
        self._baseline = replay.run(self._starts, capture=True)
        if self.model is not None and replay.substeps:
            self.model = with_values(self.model, replay.substeps[0].options)
        given_up = None
        if envs.c_physics_of(self._env):
            replay.substeps[:] = [c_mujoco.with_results(self.model, x) for x in replay.substeps]
            given_up = c_mujoco.why_given_up(self.model, replay.substeps)
        fault = self._baseline.step.fault
        report.reproduced = bool(fault)
        if not fault:
            report.where = self._why_not_reproduced()
        elif fault & Fault.OVERFLOW and header.demand:
            report.cause, report.where = "overflow", buffers.advice(self.model, header.demand)
        elif given_up:
            report.cause, report.where = "physics", f"C MuJoCo gave up on the step: {given_up}."
        elif not fault & Fault.RESET and self._env_speeds_it_up():
            self._blame_env_for_growth()
        elif not fault & Fault.RESET and (failure := self._failure()):
            self._blame_physics(failure)
        elif fault & Fault.RUNAWAY:
            self._blame_env_for_growth()
        else:
            self._blame_env()
        self._narrate()

    def try_cures(self) -> None:
        report, replay = self._report, self._replay
        if not report.reproduced or report.cause == "action":
            return
        trials = cures.Trials(
            self._env,
            self._record,
            self._starts,
            self._baseline,
            self._within_bounds,
            self._leaves_unstable,
        )
        kinds = []
        if report.cause == "overflow":
            kinds = [trials.of_buffers()]
        elif report.cause == "physics":
            kinds = [trials.of_precision(), trials.of_physics(), trials.of_buffers()]
        elif replay.substeps and not report.growth and "reset" not in report.sources:
            # Rounding can break an env's formula. Other settings would only move the state by luck.
            kinds = [trials.of_precision()]
        for cure in itertools.chain(*kinds):
            report.cures.append(cure)
            self._narrate()
        if report.cause == "physics" and not envs.c_physics_of(self._env):
            repeats = _C_REPEATS if self._within_bounds else 1
            healthy = c_mujoco.is_healthy(self.model, replay.substeps, replay.bounds, repeats)
            report.c_mujoco_is_healthy = healthy

        if best := cures.best(report.cures):
            report.fix = best.config
            report.fix_in_python = cures.in_python(best.config, self._record)
        report.notes += filter(None, [self._advice()])
        self._narrate()

    def _leaves_unstable(self, physics: Settings) -> bool:
        if not (self._report.culprit and self._report.culprit.ranges):
            return False
        model, handed = copy.copy(self.model), self._replay.substeps[0].before
        model.opt.timestep /= physics.get("substeps", 1)
        if "integrator" in physics:
            model.opt.integrator = int(stepping.integrator_named(physics["integrator"]))
        return not stability.is_stable(model, handed["qpos"], handed["ctrl"])

    def _advice(self) -> str | None:
        report, culprit = self._report, self._report.culprit
        by_solver = {"physics.iterations", "precision"} & report.fix.keys()
        if culprit and not culprit.ranges and not by_solver:
            if _SOLVED_WITH_SOLREF.intersection(culprit.kinds):
                least = 2 * self.model.opt.timestep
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
        return "No setting cures it. Look at that part of the model."

    def _why_not_reproduced(self) -> str:
        header = self._record.header
        if header.fault & Fault.RESET and traits_of(self._env).curriculum:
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

    def _env_speeds_it_up(self) -> bool:
        """Whether the env's own code multiplies `qvel`, around or between the physics steps."""
        if not self._replay.substeps:
            return False
        first, last = self._baseline.step.sizes
        handed, made = (
            [np.abs(getattr(x, side)["qvel"]).max(initial=0) for x in self._replay.substeps]
            for side in ("before", "after")
        )
        return any(
            _GROWING * old < new < np.inf and new > max(onset.FAST, old + onset.CALM)
            for old, new in zip([first, *made], [*handed, last], strict=True)
        )

    def _failure(self) -> stages.Failure | None:
        replay = self._replay
        if self.model is None or not replay.substeps:
            return None
        if failure := stages.first_failure(self.model, replay.substeps, replay.bounds):
            return failure
        # A reward that squares a speed meets its bound long before the speed does.
        before, after = self._baseline.step.sizes
        grows = np.isfinite(after) and after > max(before, onset.CALM)
        if stages.bad_input(self.model, replay.substeps, replay.bounds):
            return None
        self._within_bounds = bool(grows and self._baseline.onward.fault)
        if self._within_bounds or self._baseline.step.fault & Fault.RUNAWAY:
            return stages.fastest(self.model, replay.substeps)
        return None

    def _find_growth(self) -> None:
        step, episode, _ = self._baseline
        replayed = episode.sizes if episode.fault else None
        self._report.growth = onset.of_fault(self._record, step.sizes, replayed)

    def _blame_physics(self, failure: stages.Failure) -> None:
        report, replay = self._report, self._replay
        report.cause, report.failure = "physics", failure
        # The solver's largest force is often a mere answer to another's, so it goes unnamed.
        part = "" if failure.field.startswith("efc") else f" of {failure.part}"
        report.where = (
            f"It showed in the physics, in substep {failure.substep} of {len(replay.substeps)}, at "
            f"the stage '{failure.stage}': {failure.field}{part} is {failure.value:.3g}."
        )
        self._find_growth()
        self._narrate()
        if self._baseline.step.fault == Fault.RUNAWAY and not self._baseline.onward.fault:
            report.notes.append(
                "With the action held, the growth stops by itself. If that speed is right for "
                "this env, raise bounds.runaway."
            )
        drawn = self._record.group("info/randomized")
        if broken := [name for name, value in drawn.items() if np.isnan(value).any()]:
            report.where += f"\nThe cause is a NaN in the randomized {', '.join(broken)}."
            return
        with replay.without_forces() as follow:
            ablation = Ablation(self.model, follow)
            if not ablation.begin(replay.scenes(self._starts)):
                report.where += (
                    f"\nNo force was found whose removal cures it. Look at {failure.part}: at its "
                    "mass, inertia and geometry, and at the state that the env gives it."
                )
                return
            for removal in ablation.removals():
                report.removals.append(removal)
                self._narrate()
            report.culprit = ablation.culprit(replay.substeps[0].before)
        report.failure = failure._replace(driver=report.culprit.in_short())
        report.where += f"\n{report.culprit}"
        if drawn:
            report.where += f" It ran with this episode's randomized {', '.join(drawn)}."

    def _blame_env_for_growth(self) -> None:
        report = self._report
        entry, report.origin = env_code.of_growth(self._replay, self._baseline)
        report.cause, report.where = "env", f"It began in the env's own step: {entry} grows"
        report.where += f", from {report.origin}" if report.origin else "."
        self._find_growth()

    def _blame_env(self) -> None:
        report, replay = self._report, self._replay
        at_reset = self._baseline.step.fault & Fault.RESET
        entry, report.origin = env_code.of_bad_entry(replay, self._baseline)
        what = f"{'reset' if at_reset else 'step'}: {entry} is bad"
        handed = self.model and stages.bad_input(self.model, replay.substeps, replay.bounds)
        if handed and not at_reset:
            field, part = handed
            entry = f"{field} of {part}" if part else field
            what = f"step: {entry} is bad"
            if not np.isfinite(self._record.arrays.get(f"physics/{field}", 0)).all():
                what = f"code, before this step: {entry} is bad"
                report.origin = (
                    env_code.of_stale_field(replay, self._baseline, field) or report.origin
                )
        before, after = self._baseline.step.sizes
        if onset.FAST < _GROWING * before < after < np.inf:
            self._find_growth()
        report.cause, report.where = "env", f"It began in the env's own {what}"
        report.where += f", from {report.origin}" if report.origin else "."
