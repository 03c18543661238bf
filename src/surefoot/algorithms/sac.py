"""Brax's SAC."""

import functools
from dataclasses import dataclass, field, fields
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.agents.sac import train as sac
from brax.training.agents.sac.networks import SACNetworks, make_sac_networks
from ml_collections import ConfigDict

from surefoot.algorithms import brax_trainers, networks
from surefoot.algorithms.base import Algorithm, Budget, Job, Metrics, Trainer, TrainState
from surefoot.algorithms.networks import Params
from surefoot.config import keys, resolution
from surefoot.config.schema import (
    ABOVE_ZERO,
    FITS_INT32,
    SHAPES_POLICY,
    Count,
    Fraction,
    Natural,
    Positive,
    Size,
)
from surefoot.core.env import Env, Shapes
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.upstream import trainers

_MAX_UPDATES_PER_EPOCH = 64  # An update is one step of the envs, so it is short.


@dataclass(frozen=True)
class _Arguments:
    """These go to Brax as they are."""

    num_envs: keys.NumEnvs = 128
    """Training envs, over all devices."""
    batch_size: Size = 512
    """Transitions in each gradient step."""
    grad_updates_per_step: Size = 8
    """Gradient steps for each step of the envs."""
    learning_rate: Positive = 1e-3
    """Adam's, for the policy and the critics."""
    discounting: Fraction = 0.99
    """For each action."""
    reward_scaling: Positive = 1.0
    """Multiplies the rewards that the critics learn."""
    tau: Annotated[Fraction, ABOVE_ZERO] = 0.005
    """How far the target critics move at each gradient step."""
    min_replay_size: Annotated[Natural, FITS_INT32] = 8192
    """Transitions to collect before learning."""
    max_replay_size: Annotated[Count, FITS_INT32] = 1_048_576
    """Transitions that the replay buffer holds."""


@dataclass(frozen=True)
class _Networks(networks.StochasticNetworkConfig):
    activation: networks.Activation = "relu"
    policy_obs_key: str = "state"
    """The entry of a dict observation that all networks read."""
    hidden_layer_sizes: networks.Layers = (256, 256)
    """The hidden layers of the policy and of each critic."""
    policy_network_layer_norm: bool = False
    """After each hidden layer of the policy."""
    q_network_layer_norm: bool = False
    """After each hidden layer of the critics."""
    q_network_kernel_init_fn: networks.Initializer = "lecun_uniform"
    """The initializer of the critics' weights."""
    q_network_kernel_init_kwargs: Settings = field(default_factory=dict)
    """Its arguments, such as scale."""


@dataclass(frozen=True)
class SACConfig(_Arguments, keys.Staggering, keys.Config):
    num_timesteps: Count = 1_000_000
    """Env steps to train for."""
    network_factory: Annotated[_Networks, SHAPES_POLICY] = field(default_factory=_Networks)


_ARGUMENTS = [x.name for x in fields(_Arguments)]


class SAC(Algorithm):
    name, Config, budget_key = "sac", SACConfig, "num_timesteps"
    trial = Algorithm.trial | {
        "num_timesteps": 640,
        "batch_size": 16,
        "grad_updates_per_step": 1,
        "min_replay_size": 64,
        "max_replay_size": 1024,
    }
    not_keys = brax_trainers.NOT_KEYS

    def check_training(self, config: ConfigDict) -> None:
        super().check_training(config)
        resolution.require_shared_evenly(config, "batch_size")
        needed = max(_prefill(config), config.num_envs)
        if config.max_replay_size < needed:
            raise SurefootError(
                f"max_replay_size={config.max_replay_size} cannot hold min_replay_size in whole "
                f"steps of num_envs. Set max_replay_size={needed} or more."
            )

    def check_env(self, config: ConfigDict, env: Env, obs_shapes: Shapes) -> None:
        if (warmup := self.budget(config).warmup_steps) >= config.num_timesteps:
            raise SurefootError(
                f"Filling the replay buffer takes {warmup} env steps, which leaves none of "
                f"num_timesteps={config.num_timesteps}. Raise that, or lower min_replay_size."
            )

    def replay_bytes(self, config: ConfigDict, obs_shapes: Shapes, action_size: int) -> int:
        (size,) = networks.shape_of(obs_shapes, config.network_factory.policy_obs_key)
        return 4 * config.max_replay_size * (size + 2)

    def budget(self, config: ConfigDict) -> Budget:
        return Budget(
            total_steps=config.num_timesteps,
            steps_per_update=config.num_envs * config.action_repeat,
            max_updates_per_epoch=_MAX_UPDATES_PER_EPOCH,
            warmup_steps=_prefill(config) * config.action_repeat,
        )

    def wrap_options(self, config: ConfigDict) -> Settings:
        return {"stagger": config.stagger}

    def make_networks(
        self, config: ConfigDict, obs_shapes: Shapes, action_size: int
    ) -> SACNetworks:
        arguments = networks.factory_arguments(config)
        (size,) = networks.shape_of(obs_shapes, arguments.pop("policy_obs_key"))
        nets = make_sac_networks(size, action_size, **arguments)
        return networks.with_positive_std(config, nets, action_size)

    def abstract_params(self, config: ConfigDict, nets: SACNetworks, obs_shapes: Shapes) -> Params:
        shape = networks.shape_of(obs_shapes, config.network_factory.policy_obs_key)
        return {
            "normalizer": networks.init_normalizer(shape),
            "policy": networks.abstract_params(nets.policy_network),
            "q": networks.abstract_params(nets.q_network),
            "log_alpha": jax.ShapeDtypeStruct((), jnp.float32),
        }

    def start(self, job: Job) -> Trainer:
        budget = self.budget(job.config)
        run, (learner, envs, replay, first_keys) = trainers.take_epoch(
            sac.train,
            brax_trainers.OneObservation(job),
            job.programs,
            prefilling=functools.partial(_with_saved_policy, job.params) if job.params else None,
            num_timesteps=budget.warmup_steps + job.updates_per_epoch * budget.steps_per_update,
            **brax_trainers.arguments(job, _ARGUMENTS),
        )
        advance = brax_trainers.key_after_epoch(job, splits=2)

        def epoch(state: TrainState, _step: int) -> tuple[TrainState, Metrics]:
            learner, envs, replay, metrics = run(
                state.learner, state.envs, state.replay, state.keys
            )
            return TrainState(learner, envs, advance(state.keys), replay), metrics

        return Trainer(TrainState(learner, envs, first_keys, replay), epoch)

    def params(self, learner: PyTree) -> Params:
        return {
            "normalizer": learner.normalizer_params,
            "policy": learner.policy_params,
            "q": learner.q_params,
            "log_alpha": learner.alpha_params,
        }

    def with_params(self, job: Job, learner: PyTree, params: Params, step: int) -> PyTree:
        return learner.replace(
            normalizer_params=params["normalizer"],
            policy_params=params["policy"],
            q_params=params["q"],
            target_q_params=params["q"],
            alpha_params=params["log_alpha"],
        )


def _with_saved_policy(params: Params, learner: PyTree) -> PyTree:
    """Trained critics should not begin on the transitions of a random policy."""

    def placed(saved: np.ndarray, new: jax.Array) -> jax.Array:
        return jax.device_put(np.broadcast_to(saved, new.shape).astype(new.dtype), new.sharding)

    return learner.replace(
        normalizer_params=jax.tree.map(placed, params["normalizer"], learner.normalizer_params),
        policy_params=jax.tree.map(placed, params["policy"], learner.policy_params),
    )


def _prefill(config: ConfigDict) -> int:
    """Brax collects `min_replay_size` transitions in whole steps of all envs."""
    return -(-config.min_replay_size // config.num_envs) * config.num_envs
