"""Brax's APG, which follows the gradient of the reward through the physics."""

import math

import numpy as np
from brax.training.agents.apg import train as apg
from brax.training.agents.apg.networks import APGNetworks, make_apg_networks
from ml_collections import ConfigDict

from surefoot.algorithms import brax_trainers, horizons, networks
from surefoot.algorithms.base import Algorithm, Budget, Job, Metrics, Trainer, TrainState
from surefoot.algorithms.networks import Params
from surefoot.config import keys, sizes
from surefoot.config.schema import COUNT, LIMIT, POSITIVE, Key, Needs, Schema
from surefoot.core.env import Env, Shapes
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.upstream import trainers

# These go to Brax as they are.
_ARGUMENTS = {
    "learning_rate": Key(2e-3, "Adam's, at the first update.", POSITIVE),
    "use_schedule": Key(True, "Let the learning rate decay."),
    "schedule_decay": Key(
        0.997,
        "Its factor for each update.",
        POSITIVE,
        only_with=("use_schedule", True),
        only_warns=True,
    ),
    "max_gradient_norm": Key(1.0, "Clip the gradient to this norm.", LIMIT),
}

_OWN_KEYS = {
    "policy_updates": Key(200, "Updates to train for.", COUNT),
    "num_envs": keys.num_envs(32),
    **horizons.KEYS,
}

_NETWORK_KEYS = {
    "hidden_layer_sizes": networks.layer_sizes((32, 32), "the policy"),
    "activation": networks.activation("elu"),
    "layer_norm": Key(True, "After each hidden layer."),
    "policy_obs_key": networks.POLICY_OBS_KEY,
}


class APG(Algorithm):
    schema = Schema(
        "apg",
        keys.SHARED | _OWN_KEYS | _ARGUMENTS | networks.section(_NETWORK_KEYS),
        trial=keys.TRIAL | {"policy_updates": 4, "horizon_length": 8},
        needs=Needs(gradients=True, one_host=True),
        not_keys=brax_trainers.NOT_KEYS,
    )
    budget_key = "policy_updates"
    short_run = math.inf  # Compiling sooner does not slow a gradient through the physics.

    def settle(self, config: ConfigDict) -> None:
        horizons.require_two_decay_rates(config)

    def check_env(self, config: ConfigDict, env: Env, obs_shapes: Shapes) -> None:
        horizons.require_whole_actions(config)

    def budget(self, config: ConfigDict) -> Budget:
        per_update = config.num_envs * config.horizon_length
        return Budget(config.policy_updates * per_update, per_update)

    def wrap_options(self, config: ConfigDict) -> Settings:
        # Brax's APG staggers the clocks itself.
        return horizons.wrap_options(config)

    def make_networks(
        self, config: ConfigDict, obs_shapes: Shapes, action_size: int
    ) -> APGNetworks:
        arguments = networks.factory_arguments(config)
        (size,) = networks.shape_of(obs_shapes, arguments.pop("policy_obs_key"))
        return make_apg_networks(size, action_size, **arguments)

    def blank_params(self, config: ConfigDict, nets: APGNetworks, obs_shapes: Shapes) -> Params:
        shape = networks.shape_of(obs_shapes, config.network_factory.policy_obs_key)
        policy = networks.blank_params(nets.policy_network)
        return {"normalizer": networks.blank_normalizer(shape), "policy": policy}

    def start(self, job: Job) -> Trainer:
        run, initial = trainers.take_epoch(
            apg.train,
            brax_trainers.OneObservation(job),
            job.programs,
            policy_updates=job.updates_per_epoch,
            num_envs=trainers.PerDevice(sizes.envs_per_device(job.config)),
            **brax_trainers.arguments(job, [*_ARGUMENTS, "horizon_length", "adam_b"]),
        )

        def epoch(state: TrainState, _step: int) -> tuple[TrainState, Metrics]:
            learner, envs, metrics, next_keys = run(state.learner, state.envs, state.keys)
            return TrainState(learner, envs, next_keys), metrics

        return Trainer(TrainState(*initial), epoch, lambda state: run.lower(*state[:3]))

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
