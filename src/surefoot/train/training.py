"""One training run, from a resolved config to a finished folder."""

import contextlib
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from surefoot import nested
from surefoot.envs import recipes
from surefoot.errors import SurefootError
from surefoot.train import algorithms, checkpoints, environments, networks, run_folder
from surefoot.train.config import device_count, recipe, settle_from_env
from surefoot.train.journal import Journal
from surefoot.train.ledger import Ledger
from surefoot.train.supervisor import Stop, Supervisor
from surefoot.upstream import envs, jax_config, trainers
from surefoot.wrappers import FaultRecorder

_FIXED_ON_RESUME = ("algorithm", "network_factory", "normalize_observations")


def train(config: ConfigDict, folder: Path, resume: bool = False) -> None:
    is_writer = jax.process_index() == 0
    if is_writer and not resume:
        run_folder.require_free(folder)
    env, eval_env = _build_envs(config)
    counts = Ledger(config.num_envs // jax.process_count(), config.faults.max_share)
    recorder = None
    if is_writer and config.faults.records:
        limit, history = config.faults.records, config.faults.history
        recorder = FaultRecorder(folder / run_folder.FAULTS, limit, history)
    train_env = environments.for_training(
        env,
        config,
        record_faults=recorder,
        on_incident=counts.on_incident,
        **algorithms.wrap_options(config, counts.on_dropped),
    )
    obs_shapes = environments.observation_shapes(env, config.precision)
    nets = networks.build(config, obs_shapes, env.action_size)

    with contextlib.ExitStack() as stack:
        if is_writer:
            stack.enter_context(run_folder.writing(folder, resume))
        last = checkpoints.find(folder) if resume and checkpoints.folders_in(folder) else None
        restored = _starting_params(config, last, algorithms.blank_params(config, nets, obs_shapes))
        schedule = algorithms.schedule_of(config, last.step if last else 0)
        conclusion = _already_done(config, schedule, last)
        journal = None
        if is_writer:
            env_config = nested.unflatten(nested.flatten(envs.config_of(env)))
            journal = stack.enter_context(Journal(folder, config, env_config, last))
            print(conclusion or _introduction(config, folder, schedule), flush=True)
        if conclusion:
            return

        # A resumed run must not replay the random numbers that it began with.
        seed = (config.seed + schedule.first_step) % 2**31
        supervisor = Supervisor(config, schedule, counts, journal, last)
        supervisor.header = {
            "obs_shapes": obs_shapes,
            "action_size": int(env.action_size),
            "matmul_precision": jax_config.current("default_matmul_precision"),
        }
        supervisor.evaluator = environments.evaluator(
            eval_env,
            config,
            algorithms.policy_maker(config, nets),
            seed + 1,
            record_faults=recorder,
            on_incident=counts.advise,
        )
        job = algorithms.Job(train_env, config, schedule, seed, nets, obs_shapes, restored)
        try:
            with supervisor.watching(), trainers.after_each_epoch(supervisor.after_epoch):
                algorithms.TRAINERS[config.algorithm](job)
            outcome = f"Finished at step {supervisor.step:,}."
        except Stop as stop:
            outcome = str(stop)
        if is_writer:
            print(f"{outcome} The run is in {folder}", flush=True)


def _build_envs(config: ConfigDict) -> tuple[Any, Any]:
    """Returns the training and evaluation envs, and settles the config keys that they decide."""
    env = eval_env = recipes.build(recipe(config, config.num_envs // device_count(config)))
    if envs.uses_warp(env):  # Its contact buffer is sized by the batch.
        eval_env = recipes.build(recipe(config, config.num_eval_envs))
    settle_from_env(config, env)
    if config.get("bootstrap_on_timeout"):
        environments.require_time_out(env)
    return env, eval_env


def _starting_params(
    config: ConfigDict, last: checkpoints.Checkpoint | None, blank: dict[str, Any]
) -> dict[str, Any] | None:
    if last is None and config.init_from is None:
        return None
    source = last or checkpoints.find(config.init_from)
    theirs, ours = nested.flatten(source.header["config"]), nested.flatten(config)
    for key, value in theirs.items():
        value = tuple(value) if isinstance(value, list) else value
        if key.startswith(_FIXED_ON_RESUME) and ours.get(key, value) != value:
            raise SurefootError(
                f"{source.path} was trained with {key}={value}, and this config has {ours[key]}. "
                "Its policy only works with the same value."
            )
    if last and theirs["env"].rpartition(":")[2] != config.env.rpartition(":")[2]:
        raise SurefootError(
            f"This run trains {theirs['env']}, not {config.env}. To carry its policy over, start a "
            f"new run with --config.init_from={last.run}"
        )
    return source.fill(blank)


def _already_done(
    config: ConfigDict, schedule: algorithms.Schedule, last: checkpoints.Checkpoint | None
) -> str | None:
    if not schedule.epochs:
        limit = "num_timesteps" if config.algorithm == "ppo" else "policy_updates"
    elif last and config.target_return is not None and last.score >= config.target_return:
        limit = "target_return"
    else:
        return None
    return f"The run is complete at step {schedule.first_step:,}. Raise {limit} to go on."


def _introduction(config: ConfigDict, folder: Path, schedule: algorithms.Schedule) -> str:
    start = f", from step {schedule.first_step:,}" if schedule.first_step else ""
    return (
        f"{config.algorithm.upper()} on {config.env} ({config.impl}, {config.num_envs} envs, "
        f"{device_count(config)} x {jax.local_devices()[0].device_kind}){start}, into {folder}"
    )
