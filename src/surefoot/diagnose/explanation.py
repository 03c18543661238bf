"""`surefoot explain`: replays a fault, says where it began, and tries the cures."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

import mujoco

from surefoot.core import storage
from surefoot.core.env import Env
from surefoot.core.errors import SurefootError, one_line
from surefoot.core.nested import Settings
from surefoot.diagnose import c_mujoco, cures, lead_up, stages
from surefoot.diagnose.provenance import Origin
from surefoot.diagnose.recorded_model import RecordedModel
from surefoot.diagnose.replay import Replay, emulates_tf32
from surefoot.envs import recipes
from surefoot.faults import records
from surefoot.faults.detection import unhealthy
from surefoot.faults.recipes import recipe_of
from surefoot.faults.recorder import model_file
from surefoot.physics import buffers
from surefoot.upstream import envs
from surefoot.upstream.traits import traits_of
from surefoot.wrappers import Fault

_HOW_TO_GIVE_IT = "Name it with --env, or call surefoot.explain(record, env=your_env)."


@dataclasses.dataclass
class Explanation:
    """What `explain` found. `str()` gives the report.

    Attributes:
        record: the record's file.
        sources: the fault's sources, as recorded.
        reproduced: whether the replay went bad too.
        cause: "action", "physics", "env", "overflow", or "unknown" if it was not reproduced.
        where: the same, in a sentence.
        origin: for the env's own code, the operation and its source line.
        failure: for the physics, the substep, the stage and the part of the model.
        cures: every change that was considered.
        c_mujoco_is_healthy: whether C MuJoCo gets through the same physics steps.
        fix: the config keys to change, if a cure works.
        files: the state for MuJoCo's viewer, and the plot of the lead-up.
        notes: what else the reader should know.
    """

    record: Path
    sources: list[str]
    reproduced: bool = False
    cause: str = "unknown"
    where: str = ""
    origin: Origin | None = None
    failure: stages.Failure | None = None
    cures: list["cures.Cure"] = dataclasses.field(default_factory=list)
    c_mujoco_is_healthy: bool | None = None
    fix: Settings = dataclasses.field(default_factory=dict)
    files: list[Path] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{self.record}: {', '.join(self.sources)}", "", self.where]
        if self.cures:
            lines += ["", f"{'Cure':<32}{'Same step':<12}Whole episode"]
        verdicts = {True: "healthy", False: "still bad", None: "-"}
        for cure in self.cures:
            result = f"{verdicts[cure.same_step]:<12}{verdicts[cure.whole_episode]}"
            lines.append(f"{cure.name:<32}{f'not tried: {cure.note}' if cure.note else result}")
        if self.c_mujoco_is_healthy is not None:
            lines.append(f"{'C MuJoCo, for comparison':<32}{verdicts[self.c_mujoco_is_healthy]}")
        if self.fix:
            flags = " ".join(f"--config.{key}={value}" for key, value in self.fix.items())
            lines += ["", f"Change: {flags}"]
        return "\n".join([*lines, "", *self.notes, *(f"Saved {x}" for x in self.files)]).strip()


def find_records(path: str | os.PathLike[str]) -> list[Path]:
    """Takes a run, its `faults` folder or one record."""
    path = Path(path).expanduser()
    if not path.exists():
        raise SurefootError(f"There is no run or fault record at {path}.")
    if path.is_file():
        return [path]
    return sorted([*path.glob(records.PATTERN), *path.glob(f"faults/{records.PATTERN}")])


def explain(path: str | os.PathLike[str], env: Env | str | None = None) -> Explanation:
    """Explains one record, or a folder's first.

    Args:
        path: a run, a folder of records, or one record.
        env: the single env as it was given to `wrap` or `fit`, or its name. By default it is
            rebuilt as the record says, which runs the env's source file.
    """
    return _explain(path, env, thorough=True)


def locate(path: str | os.PathLike[str], env: Env | None) -> Explanation:
    """Like `explain`, but tries no cures and saves no files."""
    return _explain(path, env, thorough=False)


def _explain(path: str | os.PathLike[str], env: Env | str | None, thorough: bool) -> Explanation:
    found = find_records(path)
    if not found:
        raise SurefootError(f"{path} holds no fault records.")
    record = records.read_record(found[0])
    header = record.header
    sources = Fault.names(header.fault | (Fault.OVERFLOW if header.overflow else 0))
    report = Explanation(record.path, sources)
    if env is None or isinstance(env, str):
        env = _rebuilt(record, env, report)
    elif "added_by_config" not in recipe_of(env):  # As `fit` was given it.
        env = recipes.with_additions(env, header.recipe.get("added_by_config", {}))

    model = envs.mj_model_of(env)
    model = model and c_mujoco.with_recorded_parameters(model, record)
    replay = Replay(env, record)
    action = record.arrays["action"]
    if unhealthy(action, replay.bounds.action).any():
        report.reproduced, report.cause = True, "action"
        report.where = (
            f"The action was bad before the env ran: {action}. No physics setting can cure that. "
            "Look at the policy: its parameters, its learning rate and its observation normalizer."
        )
    else:
        trials = _find_cause(env, model, replay, report)
        if thorough and report.reproduced:
            _try_cures(trials, model, replay, report)
    if thorough:
        _save_files(env, model, record, report)
    return report


def _find_cause(
    env: Env, model: mujoco.MjModel | None, replay: Replay, report: Explanation
) -> cures.Trials:
    record, header = replay.record, replay.record.header
    if emulates_tf32(record) and header.settings.get("precision") == "default":
        report.notes.append(f"The TF32 matmuls of the {header.device} were emulated here.")
    starts = replay.starts()
    baseline = replay.run(starts, capture=True)
    at_reset = baseline.same_step & Fault.RESET
    if model is not None and not at_reset:
        report.failure = stages.first_failure(model, replay.substeps, replay.bounds)
    report.reproduced = bool(baseline.same_step)
    if not report.reproduced and header.fault & Fault.RESET and traits_of(env).curriculum:
        report.where = (
            "The start was bad, and the env's reset makes a healthy one from the same key. Look at "
            "its reset_from, which makes every start after the first and is not replayed."
        )
    elif not report.reproduced:
        report.where = (
            "Could not reproduce the fault: the recorded step is healthy here. It happened on "
            f"{header.device}, with jax {header.versions['jax']} and mujoco "
            f"{header.versions['mujoco']}, in a batch of {header.num_envs}. Try the same "
            "machine, and check that the env's code has not changed."
        )
    elif baseline.same_step & Fault.OVERFLOW and header.demand:
        report.cause = "overflow"
        report.where = buffers.advice(model, header.demand)
    elif failure := report.failure:
        report.cause = "physics"
        report.where = (
            f"It began in the physics, in substep {failure.substep} of {len(replay.substeps)}, at "
            f"the stage '{failure.stage}': {failure.field} of {failure.part} is "
            f"{failure.value:.3g}."
        ) + (f" The largest force there comes from {failure.driver}." if failure.driver else "")
    else:
        entry, report.origin = replay.origin_in_env()
        report.cause = "env"
        report.where = (
            f"It began in the env's own {'reset' if at_reset else 'step'}: {entry} is bad"
        )
        report.where += f", from {report.origin}" if report.origin else "."
    return cures.Trials(env, record, starts, baseline)


def _try_cures(
    trials: cures.Trials, model: mujoco.MjModel | None, replay: Replay, report: Explanation
) -> None:
    if report.cause == "overflow":
        report.cures = [*trials.of_buffers()]
    elif report.cause == "physics":
        report.cures = [*trials.of_precision(), *trials.of_physics(), *trials.of_buffers()]
        report.c_mujoco_is_healthy = c_mujoco.is_healthy(model, replay.substeps, replay.bounds)
    elif replay.substeps and "reset" not in report.sources:
        # Rounding can break an env's formula. Other settings would only move the state by luck.
        report.cures = [*trials.of_precision()]

    if cure := cures.best(report.cures):
        report.fix = cure.config
    elif report.cause == "env":
        report.notes.append("Change that code. If the value is large but right, raise its bound.")
    else:
        report.notes.append("No setting cures it. Look at that part of the model.")


def _rebuilt(record: records.FaultRecord, name: str | None, report: Explanation) -> Env:
    recipe = record.header.recipe | ({"env": name} if name else {})
    if wrappers := recipe["unknown_wrappers"]:
        report.notes.append(
            f"Your wrappers ({', '.join(wrappers)}) were left out. To include them, call "
            "surefoot.explain(record, env=your_env)."
        )
    try:
        env = recipes.build(recipe)
        if not name and _has_another_model(env, record):
            raise SurefootError("its model is not the one that was recorded")
        if not name and recipe.get("is_guess"):
            report.notes.append(
                "The env was made again from its class alone. If its constructor was given "
                f"arguments, that is another env. {_HOW_TO_GIVE_IT}"
            )
        return env
    except SurefootError as error:
        if name or not (record.header.model and "physics/qpos" in record.arrays):
            raise SurefootError(f"Cannot rebuild the env ({error}). {_HOW_TO_GIVE_IT}") from error
        report.notes.append(
            f"Only the saved model was replayed, because the env could not be rebuilt ({error}). "
            f"To replay its code too: {_HOW_TO_GIVE_IT}"
        )
        return RecordedModel(record)


def _has_another_model(env: Env, record: records.FaultRecord) -> bool:
    """Its XML may have been edited, or its constructor given arguments that no record holds."""
    header, model = record.header, envs.mj_model_of(env)
    if not header.model or header.versions["mujoco"] != storage.version_of("mujoco"):
        return False
    if model is not None and model_file(model)[0] == header.model:
        return False
    # Another processor can round a compiled model differently.
    saved = c_mujoco.saved_model(record)
    return model is None or not c_mujoco.are_alike(model, saved)


def _save_files(
    env: Env, model: mujoco.MjModel | None, record: records.FaultRecord, report: Explanation
) -> None:
    with _noting_failure(report):
        if model is not None and "physics/qpos" in record.arrays:
            report.files.append(c_mujoco.save_for_viewer(model, envs.innermost(env), record))
    with _noting_failure(report):
        report.files += filter(None, [lead_up.plot(record, model)])


@contextlib.contextmanager
def _noting_failure(report: Explanation) -> Iterator[None]:
    try:
        yield
    except (OSError, SurefootError) as error:
        report.notes.append(f"A file was not saved: {one_line(error)}")
