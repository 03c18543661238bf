"""A short-horizon actor-critic (Xu et al., 2022): gradients through a window, then a critic."""

from dataclasses import dataclass, field
from typing import Annotated, cast

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.distribution import NormalTanhDistribution
from brax.training.networks import FeedForwardNetwork
from ml_collections import ConfigDict

from surefoot.algorithms import brax_trainers, networks, own_trainers
from surefoot.algorithms.base import (
    Algorithm,
    Budget,
    HorizonAlgorithm,
    HorizonConfig,
    Job,
    Trainer,
)
from surefoot.algorithms.networks import Networks, Params
from surefoot.algorithms.own_trainers import ActorCritic
from surefoot.algorithms.shac_update import (
    Learner,
    Scheduled,
    Update,
)
from surefoot.config import keys
from surefoot.config.schema import (
    ABOVE_ZERO,
    SHAPES_POLICY,
    Count,
    Fraction,
    Limit,
    NonNegative,
    Positive,
    Size,
)
from surefoot.core.env import Env, Observation, Shapes
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree


@dataclass(frozen=True)
class _Networks(networks.NetworkConfig):
    policy_hidden_layer_sizes: networks.Layers = (64, 64)
    """The hidden layers of the policy."""
    value_hidden_layer_sizes: networks.Layers = (64, 64)
    """The hidden layers of the critic."""
    layer_norm: bool = True
    """After each hidden layer."""
    value_obs_key: str = "state"
    """The entry of a dict observation that the critic reads."""


@dataclass(frozen=True)
class SHACConfig(HorizonConfig, keys.Staggering, keys.Config):
    num_timesteps: Count = 1_000_000
    """Env steps to train for."""
    num_envs: keys.NumEnvs = 32
    """Training envs, over all devices."""
    discounting: Fraction = 0.99
    """For each action."""
    reward_scaling: Positive = 1.0
    """Multiplies the rewards that both networks learn from."""
    learning_rate: Positive = 2e-3
    """Adam's for the policy, at the first update."""
    critic_learning_rate: Positive = 2e-3
    """Adam's for the critic, at the first update."""
    noise: NonNegative = 0.4
    """The std of the actions before their tanh, at first."""
    entropy_cost: NonNegative = 0.0
    """Keeps actions off their limits, where they have no gradient."""
    decay_steps: Count = 1_000_000
    """Env steps over which the rates and the noise fall."""
    final_rate_share: Fraction = 0.05
    """What is left of both learning rates by then."""
    final_noise_share: Fraction = 0.5
    """What is left of the noise by then."""
    clip_quantile: Fraction = 0.5
    """Clip each env's gradient to this quantile of their norms."""
    max_gradient_norm: Limit = 1.0
    """Clip each network's mean gradient to this norm."""
    critic_steps: Size = 16
    """Gradient steps of the critic on each window."""
    td_lambda: Fraction = 0.95
    """Of the critic's targets."""
    tau: Annotated[Fraction, ABOVE_ZERO] = 0.2
    """How far the target critic moves at each update."""
    network_factory: Annotated[_Networks, SHAPES_POLICY] = field(default_factory=_Networks)


class SHAC(HorizonAlgorithm):
    name, Config, budget_key = "shac", SHACConfig, "num_timesteps"
    trial = Algorithm.trial | {"num_timesteps": 256, "horizon_length": 8}
    not_keys = brax_trainers.NOT_KEYS

    def check_env(self, config: ConfigDict, env: Env, obs_shapes: Shapes) -> None:
        super().check_env(config, env, obs_shapes)
        own_trainers.refuse_idle_obs_keys(config, obs_shapes, ("state",))

    def budget(self, config: ConfigDict) -> Budget:
        return Budget(config.num_timesteps, config.num_envs * config.horizon_length)

    def wrap_options(self, config: ConfigDict) -> Settings:
        return super().wrap_options(config) | {"stagger": config.stagger}

    def make_networks(
        self, config: ConfigDict, obs_shapes: Shapes, action_size: int
    ) -> ActorCritic:
        """Beside its weights, the policy's parameters hold the `noise` that was last scheduled."""
        means = own_trainers.mlp(config, obs_shapes, "policy", action_size)
        values = own_trainers.mlp(config, obs_shapes, "value", 1)

        def with_std(normalizer: PyTree, params: PyTree, obs: Observation) -> jax.Array:
            mean = means.apply(normalizer, {"params": params["params"]}, obs)
            std = params["noise"] + jnp.log(-jnp.expm1(-params["noise"]))  # Softplus, inverted.
            return jnp.concatenate([mean, jnp.broadcast_to(std, mean.shape)], axis=-1)

        return ActorCritic(
            FeedForwardNetwork(
                lambda key: means.init(key) | {"noise": jnp.float32(config.noise)}, with_std
            ),
            FeedForwardNetwork(values.init, lambda *inputs: values.apply(*inputs)[..., 0]),
            NormalTanhDistribution(action_size, min_std=0),
            (config.network_factory.policy_obs_key, networks.key_of(config, obs_shapes, "value")),
        )

    def abstract_params(self, config: ConfigDict, nets: Networks, obs_shapes: Shapes) -> Params:
        return cast(ActorCritic, nets).abstract_params(obs_shapes)

    def start(self, job: Job) -> Trainer:
        config, nets = job.config, cast(ActorCritic, job.networks)
        update = Update(job.env, config, nets)

        def new_learner(key: jax.Array) -> Learner:
            params = nets.abstract_params(job.obs_shapes) | nets.initial_weights(key)
            return update.new_learner(params)

        def schedule(steps: np.ndarray) -> Scheduled:
            noise = config.noise * own_trainers.falling_to(config, config.final_noise_share, steps)
            return Scheduled(own_trainers.falling_to(config, config.final_rate_share, steps), noise)

        steps = self.budget(config).steps_per_update
        return own_trainers.trainer(job, steps, new_learner, update, schedule)

    def params(self, learner: Learner) -> Params:
        return learner.params

    def with_params(self, job: Job, learner: Learner, params: Params, step: int) -> Learner:
        return learner._replace(params=params, target_value=params["value"])
