"""The envs, the networks and the programs of a run, which runs of other seeds can share."""

import copy
import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

import jax
from ml_collections import ConfigDict

from surefoot.algorithms import networks
from surefoot.algorithms.base import Algorithm, Job, Metrics, Trainer, TrainState
from surefoot.algorithms.networks import Params
from surefoot.config import sizes
from surefoot.config.resolution import settle_from_env
from surefoot.core.env import Env, Observation, Shapes, without
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.envs.objects import Objects
from surefoot.faults.recorder import FaultRecorder
from surefoot.runs import run_folder
from surefoot.train import backend, deployment, environments, memory, recorded_envs
from surefoot.train.evaluator import Evaluator
from surefoot.train.fault_counter import FaultCounter
from surefoot.train.recorded_envs import Recorded
from surefoot.upstream import envs
from surefoot.upstream.trainers import Programs
from surefoot.wrappers.episode_statistics import EpisodeStatistics


class Setup:
    """All of a run that does not depend on its seed. Making one settles the env's config keys."""

    def __init__(
        self, algorithm: Algorithm, config: ConfigDict, own: Objects, folder: Path, before: Recorded
    ) -> None:
        self._algorithm, self._config = algorithm, config
        self._programs: dict[int, Programs] = {}  # Both by the updates in an epoch.
        self._epochs: dict[int, Callable[[TrainState, int], tuple[TrainState, Metrics]]] = {}
        build = functools.partial(_singles, config, own, before)
        singles, self.why_not_c = backend.on_fastest(build, config, own)
        env, eval_env = singles[0], singles[-1]
        if own.eval_env is not None:  # An object stays on the backend that it was built for.
            eval_env = recorded_envs.single_for_evaluation(config, own, before)
        settle_from_env(config, env)

        self.single_env = env
        self.counter = FaultCounter(config.num_envs // jax.process_count(), config.faults.max_share)
        self._recorder = _recorder(config, folder)
        self.env, self._eval_env = self._wrapped(env, eval_env, own)
        obs = environments.observation_types(env, config.precision)
        self.obs_shapes = environments.shapes_of(obs)
        self.has_integer_obs = environments.is_integer(obs, config)
        algorithm.check_env(config, env, self.obs_shapes)
        if config.eval_env:
            _require_alike(config, env, self.obs_shapes, eval_env)
        self.recorded = recorded_envs.record(config, own, env, eval_env)

        self.networks = algorithm.make_networks(config, self.obs_shapes, env.action_size)
        self.blank_params = algorithm.blank_params(config, self.networks, self.obs_shapes)
        obs_size = networks.size_of(networks.policy_shapes(config, self.obs_shapes))
        budget = algorithm.budget(config)
        memory.require_room_for_learning(config, budget, self.blank_params, obs_size)

    def moved_to(self, config: ConfigDict, folder: Path, before: Recorded) -> Self | None:
        """Itself, ready for another run, or None if that differs in more than its seed."""
        settled = copy.deepcopy(config)
        settle_from_env(settled, self.single_env)
        ours, theirs = (without(x.to_dict(), ["seed"]) for x in (self._config, settled))
        is_alike = _same(ours, theirs) and _same(self.recorded, before or self.recorded)
        if not is_alike or config.impl not in ("auto", settled.impl):
            return None
        settle_from_env(config, self.single_env)
        self.counter.clear()
        self.evaluator.walltime = 0.0
        if self._recorder:
            self._recorder.move_to(folder / run_folder.FAULTS)
        return self

    def start(
        self, config: ConfigDict, seed: int, updates_per_epoch: int, params: Params | None
    ) -> tuple[Job, Trainer]:
        """A new initial state, with the epoch of the first run that had this length of epoch."""
        programs = self._programs.setdefault(updates_per_epoch, {})
        built = (self.env, config, self.networks, self.obs_shapes)
        job = Job(*built, seed, updates_per_epoch, params, programs)
        trainer = self._algorithm.start(job)
        if updates_per_epoch in self._epochs:
            return job, Trainer(trainer.state, self._epochs[updates_per_epoch])
        self._epochs[updates_per_epoch] = trainer.epoch
        return job, trainer

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        config = self._config

        def actor(params: Params, obs: Observation, key: jax.Array) -> jax.Array:
            noise = None if config.deterministic_eval else key
            return networks.act(self.networks, params, networks.policy_input(config, obs), noise)

        lengths = (config.episode_length, config.action_repeat)
        return Evaluator(self._eval_env, actor, config.num_eval_envs, *lengths)

    @functools.cached_property
    def deployment(self) -> Settings:
        is_dict = isinstance(self.obs_shapes, Mapping)
        key = self._config.network_factory.policy_obs_key if is_dict else None
        return deployment.describe(self.single_env, self._config, key)

    def _wrapped(self, env: Env, eval_env: Env, own: Objects) -> tuple[Env, Env]:
        config, counter, recorder = self._config, self.counter, self._recorder
        options = self._algorithm.wrap_options(config) | {"on_incident": counter.on_incident}
        if self._algorithm.schema.needs.gradients:
            options |= {"differentiable": True, "on_dropped": counter.on_dropped}
        training = environments.for_training(env, config, own, record_faults=recorder, **options)
        evaluation = environments.for_evaluation(
            eval_env, config, own, record_faults=recorder, on_incident=counter.advise
        )
        count, history = sizes.envs_per_device(config), config.faults.history
        memory.require_room_for_envs(training, count, "num_envs or faults.history", history)
        memory.require_room_for_envs(evaluation, config.num_eval_envs, "num_eval_envs", history)
        return EpisodeStatistics(training), evaluation


def _singles(config: ConfigDict, own: Objects, before: Recorded) -> list[Env]:
    """The env to train on, and the one to evaluate on if the config makes another."""
    recipe = environments.recipe(config, sizes.envs_per_device(config))
    env = recorded_envs.single(recipe, own.env, before)
    # Warp's contact buffer is sized by the batch.
    if own.eval_env is None and (config.eval_env or envs.uses_warp(env)):
        return [env, recorded_envs.single_for_evaluation(config, own, before)]
    return [env]


def _recorder(config: ConfigDict, folder: Path) -> FaultRecorder | None:
    if not config.faults.records:
        return None
    # Only process 0 writes, but all must run one program: otherwise jax 0.12 hangs on CPUs, and a
    # checkpoint could not gather their envs.
    limit = config.faults.records if jax.process_index() == 0 else 0
    return FaultRecorder(folder / run_folder.FAULTS, limit, config.faults.history)


def _require_alike(config: ConfigDict, env: Env, obs_shapes: Shapes, eval_env: Env) -> None:
    eval_shapes = environments.shapes_of(environments.observation_types(eval_env, config.precision))
    ours, theirs = (
        (networks.size_of(networks.policy_shapes(config, shapes)), single.action_size)
        for shapes, single in ((obs_shapes, env), (eval_shapes, eval_env))
    )
    if ours != theirs:
        raise SurefootError(
            "eval_env has {} observations and {} actions, where env has {} and {}. One policy "
            "must fit both.".format(*theirs, *ours)
        )


def _same(first: object, second: object) -> bool:
    """As they would be stored, where a tuple is a list."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)
