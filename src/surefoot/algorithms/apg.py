"""Brax's APG, which follows the gradient of the reward through the physics."""

from dataclasses import dataclass, field, fields
from typing import Annotated

import numpy as np
from brax.training.agents.apg import train as apg
from brax.training.agents.apg.networks import APGNetworks, make_apg_networks
from ml_collections import ConfigDict

from surefoot.algorithms import brax_trainers, networks
from surefoot.algorithms.base import (
    Algorithm,
    Budget,
    HorizonAlgorithm,
    HorizonConfig,
    Job,
    Metrics,
    Trainer,
    TrainState,
)
from surefoot.algorithms.networks import Params
from surefoot.config import keys, resolution
from surefoot.config.schema import (
    ABOVE_ZERO,
    SHAPES_POLICY,
    Count,
    Fraction,
    Limit,
    OnlyWith,
    Positive,
)
from surefoot.core.env import Shapes
from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree
from surefoot.upstream import trainers


@dataclass(frozen=True)
class _Arguments:
    """These go to Brax as they are."""

    learning_rate: Positive = 2e-3
    """Adam's, at the first update."""
    use_schedule: bool = True
    """Let the learning rate decay."""
    schedule_decay: Annotated[Fraction, ABOVE_ZERO, OnlyWith("use_schedule", True)] = 0.997
    """Its factor for each update."""
    max_gradient_norm: Limit = 1.0
    """Clip the gradient to this norm."""


@dataclass(frozen=True)
class _Networks(networks.NetworkConfig):
    hidden_layer_sizes: networks.Layers = (32, 32)
    """The hidden layers of the policy."""
    layer_norm: bool = True
    """After each hidden layer."""


@dataclass(frozen=True)
class APGConfig(_Arguments, HorizonConfig, keys.Config):
    policy_updates: Count = 200
    """Updates to train for."""
    num_envs: keys.NumEnvs = 32
    """Training envs, over all devices. Brax staggers their episodes."""
    network_factory: Annotated[_Networks, SHAPES_POLICY] = field(default_factory=_Networks)


_ARGUMENTS = [x.name for x in fields(_Arguments)]


class APG(HorizonAlgorithm):
    name, Config, budget_key = "apg", APGConfig, "policy_updates"
    trial = Algorithm.trial | {"policy_updates": 4, "horizon_length": 8}
    not_keys = brax_trainers.NOT_KEYS
    needs_one_host = True

    def check_training(self, config: ConfigDict) -> None:
        """Brax runs its `num_envs` on each device, and also asserts that the devices divide it."""
        devices = resolution.device_count(config)
        if config.num_envs % devices**2:
            nearest = resolution.nearest_multiple(config.num_envs, devices**2)
            raise SurefootError(
                f"num_envs={config.num_envs} does not divide among {devices} devices: Brax's APG "
                f"needs a multiple of {devices} on each. The nearest that works is "
                f"num_envs={nearest}, or set max_devices_per_host=1."
            )

    def budget(self, config: ConfigDict) -> Budget:
        per_update = config.num_envs * config.horizon_length
        return Budget(config.policy_updates * per_update, per_update)

    def make_networks(
        self, config: ConfigDict, obs_shapes: Shapes, action_size: int
    ) -> APGNetworks:
        arguments = networks.factory_arguments(config)
        (size,) = networks.shape_of(obs_shapes, arguments.pop("policy_obs_key"))
        return make_apg_networks(size, action_size, **arguments)

    def abstract_params(self, config: ConfigDict, nets: APGNetworks, obs_shapes: Shapes) -> Params:
        shape = networks.shape_of(obs_shapes, config.network_factory.policy_obs_key)
        policy = networks.abstract_params(nets.policy_network)
        return {"normalizer": networks.init_normalizer(shape), "policy": policy}

    def start(self, job: Job) -> Trainer:
        run, initial = trainers.take_epoch(
            apg.train,
            brax_trainers.OneObservation(job),
            job.programs,
            policy_updates=job.updates_per_epoch,
            num_envs=resolution.envs_per_device(job.config),
            **brax_trainers.arguments(job, [*_ARGUMENTS, "horizon_length", "adam_b"]),
        )

        def epoch(state: TrainState, _step: int) -> tuple[TrainState, Metrics]:
            learner, envs, metrics, next_keys = run(state.learner, state.envs, state.keys)
            return TrainState(learner, envs, next_keys), metrics

        return Trainer(TrainState(*initial), epoch)

    def params(self, learner: PyTree) -> Params:
        return {"normalizer": learner.normalizer_params, "policy": learner.policy_params}

    def with_params(self, job: Job, learner: PyTree, params: Params, step: int) -> PyTree:
        clipping, (adam, schedule) = learner.optimizer_state
        if job.config.use_schedule:  # The learning rate has decayed over the updates so far.
            updates = step // self.budget(job.config).steps_per_update
            schedule = schedule._replace(count=np.int32(updates))
        return learner.replace(
            normalizer_params=params["normalizer"],
            policy_params=params["policy"],
            optimizer_state=(clipping, (adam, schedule)),
        )
