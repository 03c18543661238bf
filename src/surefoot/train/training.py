"""One training run, from a resolved config to a finished folder."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from surefoot.algorithms.base import Algorithm, Trainer
from surefoot.algorithms.networks import Params
from surefoot.core import nested
from surefoot.core.nested import Settings
from surefoot.envs.objects import NO_OBJECTS, Objects
from surefoot.physics import c_worlds
from surefoot.runs import checkpoints, run_folder, scores
from surefoot.runs.checkpoints import Checkpoint
from surefoot.runs.writer import RunWriter
from surefoot.train import devices, introduction, memory, recorded_envs, resuming, seeds
from surefoot.train.loop import Loop
from surefoot.train.progress import CompileClock, Progress
from surefoot.train.reporter import Reporter
from surefoot.train.schedule import Schedule
from surefoot.train.setup import Setup
from surefoot.train.signals import StopRequest
from surefoot.train.statistics import TrainingStatistics
from surefoot.upstream import envs, xla


class Finished(NamedTuple):
    signal: int  # That stopped the run, or 0.
    setup: Setup


@memory.exhaustion_explained("num_envs, num_eval_envs or the batch's sizes")
def train(
    algorithm: Algorithm,
    config: ConfigDict,
    folder: Path,
    resume: bool = False,
    own: Objects = NO_OBJECTS,
    earlier: Setup | None = None,
    from_source: Settings | None = None,
) -> Finished:
    """`earlier` is the setup of a run of another seed, so that this one need not compile.

    `from_source` is what `--config` said, which the checkpoints keep for a resume to compare with.
    """
    is_writer = jax.process_index() == 0
    if is_writer and not resume:
        run_folder.require_free(folder)
    before = {}
    if resume and checkpoints.folders_in(folder):
        before = recorded_envs.for_resuming(checkpoints.find(folder), config)
    setup = earlier and earlier.moved_to(config, folder, before)
    setup = setup or Setup(algorithm, config, own, folder, before)

    with contextlib.ExitStack() as stack:
        if is_writer:
            stack.enter_context(run_folder.writing(folder, resume))
        last = resuming.latest_checkpoint(folder) if resume else None
        params = resuming.starting_params(algorithm, config, last, setup.blank_params)
        schedule = Schedule(algorithm.budget(config), config.num_evals, last.step if last else 0)
        conclusion = _already_done(algorithm, config, schedule, last)
        if is_writer:
            env_config = nested.unflatten(nested.flatten(envs.config_of(setup.env)))
            writer = stack.enter_context(RunWriter(folder, config, env_config, last))
            changed = resuming.changes(algorithm, config, last) if last else {}
            print(
                conclusion or introduction.of(config, own, setup, folder, schedule, changed),
                flush=True,
            )
        if conclusion:
            return Finished(0, setup)

        clock = stack.enter_context(CompileClock())
        stop_request = stack.enter_context(StopRequest())
        reporter = None
        if is_writer:
            reporter = Reporter(
                algorithm,
                config,
                _header(setup, config, _first_folder(folder, config, last), from_source),
                setup.evaluator,
                writer,
                stack.enter_context(contextlib.closing(Progress(schedule))),
                clock,
                TrainingStatistics(last.header if last else None),
            )
        loop = Loop(schedule, setup.counter, stop_request, clock, reporter)
        outcome = loop.run(
            _started(algorithm, setup, config, schedule, last, params), is_resumed=last is not None
        )
    if is_writer:
        print(f"{outcome.message} The run is in {folder}", flush=True)
    return Finished(outcome.signal or stop_request.number, setup)


def _started(
    algorithm: Algorithm,
    setup: Setup,
    config: ConfigDict,
    schedule: Schedule,
    last: Checkpoint | None,
    params: Params | None,
) -> Trainer:
    # Envs that a resumed run starts afresh must not replay the numbers that it began with.
    seed = (seeds.narrowed(config.seed) + schedule.first_step) % 2**31
    job, trainer = setup.start(config, seed, schedule.updates_per_epoch, params)
    state = trainer.state
    if last and params:
        state = resuming.resumed(algorithm, job, state, last, params)
    elif params:
        state = resuming.with_params(algorithm, job, state, params)
    return trainer._replace(state=devices.placed(state))


def _first_folder(folder: Path, config: ConfigDict, last: Checkpoint | None) -> Path:
    """Where the run was when its env was named. A copy of it may have been resumed since."""
    is_same_env = last and last.header.config["env"] == config.env
    return last.move.trained_in if last and last.move and is_same_env else folder


def _header(
    setup: Setup, config: ConfigDict, folder: Path, from_source: Settings | None
) -> checkpoints.Header:
    # MJX's physics runs on XLA's threads too, and should get a larger machine's.
    keeps_threads = config.impl == "c" and jax.default_backend() == "cpu"
    return checkpoints.Header(
        step=0,
        config=config.to_dict(),
        obs_shapes=setup.obs_shapes,
        action_size=int(setup.env.action_size),
        matmul_precision=xla.jax_option("default_matmul_precision"),
        snapshots=setup.recorded,
        deployment=setup.deployment,
        xla_threads=xla.cpu_threads(c_worlds.thread_count()) if keeps_threads else None,
        folder=str(folder.resolve()),
        from_source=from_source,
        has_integer_obs=setup.has_integer_obs,
    )


def _already_done(
    algorithm: Algorithm, config: ConfigDict, schedule: Schedule, last: Checkpoint | None
) -> str | None:
    if schedule.first_step >= schedule.budget.total_steps:
        limit = algorithm.budget_key
    elif (
        last
        and scores.is_same_task(last.header.config, config.to_dict())
        and scores.reaches_target(last.header.metrics, config.to_dict())
    ):
        limit = "target_return"
    else:
        return None
    changed = [x for x in resuming.changes(algorithm, config, last) if x != limit] if last else []
    unsaved = f" Until then, {', '.join(changed)} will stay as before." if changed else ""
    return f"The run is complete at step {schedule.first_step:,}. Raise {limit} to go on.{unsaved}"
