"""A short-horizon actor-critic (Xu et al., 2022): gradients through a window, then a critic."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, cast

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.distribution import NormalTanhDistribution
from brax.training.networks import MLP, FeedForwardNetwork, normalizer_select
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
from surefoot.algorithms.networks import Networks, Params
from surefoot.algorithms.shac_update import (
    AXIS,
    Learner,
    Scheduled,
    SHACNetworks,
    Update,
    read_entries,
)
from surefoot.config import keys, resolution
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
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree

# The gradient is divided by each observation's std, so a constant one must not have none.
_VARIANCE_FLOOR = 1e-4
_HEAD_SCALE = 0.01  # So that a robot begins near its default pose.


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
        for key in ("policy_obs_key", "value_obs_key"):
            entry = config.network_factory[key]
            if entry != getattr(_Networks, key) and not isinstance(obs_shapes, Mapping):
                raise SurefootError(
                    f"network_factory.{key} is {entry!r}, but the env's observation is not a dict. "
                    "Remove that key."
                )

    def budget(self, config: ConfigDict) -> Budget:
        return Budget(config.num_timesteps, config.num_envs * config.horizon_length)

    def wrap_options(self, config: ConfigDict) -> Settings:
        return super().wrap_options(config) | {"stagger": config.stagger}

    def make_networks(
        self, config: ConfigDict, obs_shapes: Shapes, action_size: int
    ) -> SHACNetworks:
        means = _mlp(config, obs_shapes, "policy", action_size)
        values = _mlp(config, obs_shapes, "value", 1)

        def with_std(normalizer: PyTree, params: PyTree, obs: Observation) -> jax.Array:
            mean = means.apply(normalizer, {"params": params["params"]}, obs)
            std = params["noise"] + jnp.log(-jnp.expm1(-params["noise"]))  # Softplus, inverted.
            return jnp.concatenate([mean, jnp.broadcast_to(std, mean.shape)], axis=-1)

        return SHACNetworks(
            FeedForwardNetwork(
                lambda key: means.init(key) | {"noise": jnp.float32(config.noise)}, with_std
            ),
            FeedForwardNetwork(values.init, lambda *inputs: values.apply(*inputs)[..., 0]),
            NormalTanhDistribution(action_size, min_std=0),
        )

    def abstract_params(self, config: ConfigDict, nets: Networks, obs_shapes: Shapes) -> Params:
        assert isinstance(nets, SHACNetworks)
        shapes = read_entries(config, obs_shapes)
        return {
            "normalizer": networks.init_normalizer(shapes, _VARIANCE_FLOOR),
            "policy": networks.abstract_params(nets.policy_network),
            "value": networks.abstract_params(nets.value_network),
        }

    def start(self, job: Job) -> Trainer:
        config, devices = job.config, resolution.local_device_count(job.config)
        nets = cast(SHACNetworks, job.networks)
        update = Update(job.env, config, nets)

        def initial(shared_key: jax.Array, key: jax.Array) -> TrainState:
            policy_key, value_key = jax.random.split(shared_key)
            params = self.abstract_params(config, nets, job.obs_shapes) | {
                "policy": nets.policy_network.init(policy_key),
                "value": nets.value_network.init(value_key),
            }
            key, env_key = jax.random.split(key)
            envs = job.env.reset(jax.random.split(env_key, resolution.envs_per_device(config)))
            # A weak type would be gone after the first epoch, and the second would compile again.
            learner = jax.tree.map(
                lambda x: jnp.array(x, jnp.result_type(x)), update.new_learner(params)
            )
            return TrainState(learner, envs, key)

        run = jax.pmap(lambda *xs: jax.lax.scan(update, *xs), AXIS, donate_argnums=0)

        def schedule(step: int) -> Scheduled:
            steps = step + np.arange(job.updates_per_epoch) * self.budget(config).steps_per_update
            return _scheduled(config, np.tile(steps, (devices, 1)))

        def epoch(state: TrainState, step: int) -> tuple[TrainState, Metrics]:
            return run(state, schedule(step))

        shared_key, key = jax.random.split(jax.random.PRNGKey(job.seed))
        own_keys = jax.random.split(jax.random.fold_in(key, jax.process_index()), devices)
        begin = job.programs.setdefault("initial", jax.pmap(initial, AXIS))
        state = TrainState(*begin(jnp.tile(shared_key, (devices, 1)), own_keys))
        return Trainer(state, epoch)

    def params(self, learner: Learner) -> Params:
        return learner.params

    def with_params(self, job: Job, learner: Learner, params: Params, step: int) -> Learner:
        return learner._replace(params=params, target_value=params["value"])


def _mlp(config: ConfigDict, obs_shapes: Shapes, whose: str, outputs: int) -> FeedForwardNetwork:
    settings = networks.factory_arguments(config)
    obs_key = settings[f"{whose}_obs_key"]
    shape = networks.shape_of(obs_shapes, obs_key, f"{whose}_obs_key")
    module = MLP(
        layer_sizes=[*settings[f"{whose}_hidden_layer_sizes"], outputs],
        activation=settings["activation"],
        output_kernel_init=jax.nn.initializers.orthogonal(_HEAD_SCALE),
        layer_norm=settings["layer_norm"],
    )

    def apply(normalizer: PyTree, params: PyTree, obs: Observation) -> jax.Array:
        if isinstance(normalizer.mean, dict):
            normalizer = normalizer_select(normalizer, obs_key)
        own = networks.entry_of(obs, obs_key)
        return module.apply(params, settings["preprocess_observations_fn"](own, normalizer))

    return FeedForwardNetwork(lambda key: module.init(key, jnp.zeros(shape, jnp.float32)), apply)


def _scheduled(config: ConfigDict, steps: np.ndarray) -> Scheduled:
    """It does not depend on `num_timesteps`, so a run that is made longer equals a longer run."""

    def falling_to(fraction: float) -> np.ndarray:
        return np.interp(steps, (0, config.decay_steps), (1, fraction)).astype(np.float32)

    noise = config.noise * falling_to(config.final_noise_share)
    return Scheduled(falling_to(config.final_rate_share), noise)
