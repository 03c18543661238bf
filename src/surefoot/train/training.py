"""One training run, from a resolved config to a finished folder."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from surefoot.algorithms import networks
from surefoot.algorithms.base import Algorithm, Job, Trainer
from surefoot.config import sizes
from surefoot.config.resolution import settle_from_env
from surefoot.core import nested
from surefoot.core.env import Env, Observation, Shapes
from surefoot.core.errors import SurefootError
from surefoot.envs.objects import NO_OBJECTS, Objects
from surefoot.faults.recorder import FaultRecorder
from surefoot.runs import checkpoints, run_folder
from surefoot.runs.checkpoints import Checkpoint
from surefoot.runs.writer import RunWriter
from surefoot.train import devices, environments, memory, recorded_envs, resuming
from surefoot.train.evaluator import Evaluator
from surefoot.train.fault_counter import FaultCounter
from surefoot.train.loop import Loop
from surefoot.train.progress import CompileClock, Progress
from surefoot.train.reporter import Reporter
from surefoot.train.schedule import Schedule
from surefoot.train.signals import StopRequest
from surefoot.train.statistics import TrainingStatistics
from surefoot.upstream import envs, jax_config
from surefoot.wrappers.episode_statistics import EpisodeStatistics


class _Envs(NamedTuple):
    """Wrapped and batched."""

    training: Env
    evaluation: Env
    obs_shapes: Shapes
    recorded: recorded_envs.Recorded


@memory.exhaustion_explained("num_envs, num_eval_envs or the batch's sizes")
def train(
    algorithm: Algorithm,
    config: ConfigDict,
    folder: Path,
    resume: bool = False,
    own: Objects = NO_OBJECTS,
) -> int:
    """Returns the signal that stopped the run, or 0."""
    is_writer = jax.process_index() == 0
    if is_writer and not resume:
        run_folder.require_free(folder)
    counter = FaultCounter(config.num_envs // jax.process_count(), config.faults.max_share)
    before = {}
    if resume and checkpoints.folders_in(folder):
        before = recorded_envs.for_resuming(checkpoints.find(folder), config)
    env, eval_env, obs_shapes, recorded = _wrapped_envs(
        algorithm, config, own, folder, counter, before
    )
    nets = algorithm.make_networks(config, obs_shapes, env.action_size)
    blank = algorithm.blank_params(config, nets, obs_shapes)
    (obs_size,) = networks.shape_of(obs_shapes, config.network_factory.policy_obs_key)
    memory.require_room_for_learning(config, algorithm.budget(config), blank, obs_size)

    with contextlib.ExitStack() as stack:
        if is_writer:
            stack.enter_context(run_folder.writing(folder, resume))
        last = resuming.latest_checkpoint(folder) if resume else None
        params = resuming.starting_params(algorithm, config, last, blank)
        schedule = Schedule(algorithm.budget(config), config.num_evals, last.step if last else 0)
        conclusion = _already_done(algorithm, config, schedule, last)
        if is_writer:
            env_config = nested.unflatten(nested.flatten(envs.config_of(env)))
            writer = stack.enter_context(RunWriter(folder, config, env_config, last))
            print(conclusion or _introduction(config, folder, schedule), flush=True)
        if conclusion:
            return 0

        clock = stack.enter_context(CompileClock())
        stop_request = stack.enter_context(StopRequest())
        # Envs that a resumed run starts afresh must not replay the numbers that it began with.
        seed = (config.seed + schedule.first_step) % 2**31
        job = Job(env, config, nets, obs_shapes, seed, schedule.updates_per_epoch, params)
        reporter = None
        if is_writer:
            reporter = Reporter(
                algorithm,
                config,
                _header(job, recorded),
                _evaluator(job, eval_env),
                writer,
                stack.enter_context(contextlib.closing(Progress(schedule))),
                clock,
                TrainingStatistics(last.header if last else None),
            )
        loop = Loop(schedule, counter, stop_request, clock, reporter)
        outcome = loop.run(_started(algorithm, job, last), is_resumed=last is not None)
    if is_writer:
        print(f"{outcome.message} The run is in {folder}", flush=True)
    return outcome.signal or stop_request.number


def _wrapped_envs(
    algorithm: Algorithm,
    config: ConfigDict,
    own: Objects,
    folder: Path,
    counter: FaultCounter,
    before: recorded_envs.Recorded,
) -> _Envs:
    """Also settles the config keys that the env decides."""
    recipe = environments.recipe(config, sizes.envs_per_device(config))
    env = eval_env = recorded_envs.single(recipe, own.env, before)
    if config.eval_env or envs.uses_warp(env):  # Warp's contact buffer is sized by the batch.
        eval_env = recorded_envs.single_for_evaluation(config, own, before)
    settle_from_env(config, env)

    recorder = None
    if config.faults.records:
        # Only process 0 writes, but all must run one program: otherwise jax 0.12 hangs on CPUs, and
        # a checkpoint could not gather their envs.
        limit = config.faults.records if jax.process_index() == 0 else 0
        recorder = FaultRecorder(folder / run_folder.FAULTS, limit, config.faults.history)
    options = algorithm.wrap_options(config) | {"on_incident": counter.on_incident}
    if algorithm.schema.needs.gradients:
        options |= {"differentiable": True, "on_dropped": counter.on_dropped}
    training = environments.for_training(env, config, own, record_faults=recorder, **options)
    evaluation = environments.for_evaluation(
        eval_env, config, own, record_faults=recorder, on_incident=counter.advise
    )
    obs_shapes = environments.observation_shapes(env, config.precision)
    algorithm.check_env(config, env, obs_shapes)
    if config.eval_env:
        _require_alike(config, env, obs_shapes, eval_env)
    count, history = sizes.envs_per_device(config), config.faults.history
    memory.require_room_for_envs(training, count, "num_envs or faults.history", history)
    memory.require_room_for_envs(evaluation, config.num_eval_envs, "num_eval_envs", history)
    recorded = recorded_envs.record(config, own, env, eval_env)
    return _Envs(EpisodeStatistics(training), evaluation, obs_shapes, recorded)


def _require_alike(config: ConfigDict, env: Env, obs_shapes: Shapes, eval_env: Env) -> None:
    key = config.network_factory.policy_obs_key
    eval_shapes = environments.observation_shapes(eval_env, config.precision)
    ours = (*networks.shape_of(obs_shapes, key), env.action_size)
    theirs = (*networks.shape_of(eval_shapes, key), eval_env.action_size)
    if ours != theirs:
        raise SurefootError(
            "eval_env has {} observations and {} actions, where env has {} and {}. One policy "
            "must fit both.".format(*theirs, *ours)
        )


def _started(algorithm: Algorithm, job: Job, last: Checkpoint | None) -> Trainer:
    trainer = algorithm.start(job)
    state = trainer.state
    if last and job.params:
        state = resuming.resumed(algorithm, job, state, last, job.params)
    elif job.params:
        state = resuming.with_params(algorithm, job, state, job.params)
    return trainer._replace(state=devices.placed(state))


def _evaluator(job: Job, eval_env: Env) -> Evaluator:
    config = job.config

    def actor(params: networks.Params, obs: Observation, key: jax.Array) -> jax.Array:
        own = networks.entry_of(obs, config.network_factory.policy_obs_key)
        return networks.act(job.networks, params, own, None if config.deterministic_eval else key)

    lengths = (config.episode_length, config.action_repeat)
    return Evaluator(eval_env, actor, config.num_eval_envs, *lengths)


def _header(job: Job, recorded: recorded_envs.Recorded) -> checkpoints.Header:
    return checkpoints.Header(
        step=0,
        config=job.config.to_dict(),
        obs_shapes=job.obs_shapes,
        action_size=int(job.env.action_size),
        matmul_precision=jax_config.current("default_matmul_precision"),
        snapshots=recorded,
    )


def _already_done(
    algorithm: Algorithm, config: ConfigDict, schedule: Schedule, last: Checkpoint | None
) -> str | None:
    if schedule.first_step >= schedule.budget.total_steps:
        limit = algorithm.budget_key
    elif last and config.target_return is not None and last.score >= config.target_return:
        limit = "target_return"
    else:
        return None
    changed = [x for x in resuming.changes(algorithm, config, last) if x != limit] if last else []
    unsaved = f" Until then, {', '.join(changed)} will stay as before." if changed else ""
    return f"The run is complete at step {schedule.first_step:,}. Raise {limit} to go on.{unsaved}"


def _introduction(config: ConfigDict, folder: Path, schedule: Schedule) -> str:
    start = f", from step {schedule.first_step:,}" if schedule.first_step else ""
    hardware = f"{sizes.device_count(config)} x {jax.local_devices()[0].device_kind}"
    return (
        f"{config.algorithm.upper()} on {config.env} ({config.impl}, {config.num_envs} envs, "
        f"{hardware}){start}, into {folder}"
    )
