"""An off-policy actor-critic for many envs, with a privileged, distributional critic.

The ideas are those of FastSAC (arXiv 2512.01996) and FlashSAC (arXiv 2604.04539).
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Annotated, cast

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.distribution import NormalTanhDistribution
from brax.training.networks import FeedForwardNetwork
from ml_collections import ConfigDict

from surefoot.algorithms import brax_trainers, networks, own_trainers
from surefoot.algorithms.base import Algorithm, Budget, Job, Trainer
from surefoot.algorithms.fastsac_update import Experience, Learner, Update
from surefoot.algorithms.networks import Networks, Params
from surefoot.algorithms.own_trainers import ActorCritic
from surefoot.algorithms.replay import Replay
from surefoot.config import keys, resolution
from surefoot.config.schema import (
    ABOVE_ZERO,
    AUTO,
    FITS_INT32,
    OR_AUTO,
    SHAPES_POLICY,
    Count,
    Fraction,
    Must,
    NonNegative,
    OnCPU,
    Positive,
    Size,
)
from surefoot.core.env import Env, Observation, Shapes, State
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree, cast_floats
from surefoot.wrappers import AutoReset

_FIRST_STD = 0.2
# No distribution from -1 to 1 has the entropy of a normal one with a std of 0.484.
_Noise = Annotated[Positive, Must("at most 0.45", lambda x: x <= 0.45)]


@dataclass(frozen=True)
class _Networks(networks.NetworkConfig):
    activation: networks.Activation = "silu"
    policy_hidden_layer_sizes: Annotated[networks.Layers, OnCPU((128, 128))] = (256, 128, 128)
    """The hidden layers of the policy."""
    value_hidden_layer_sizes: Annotated[networks.Layers, OnCPU((256, 128))] = (512, 256, 128)
    """The hidden layers of each critic."""
    layer_norm: bool = True
    """After each hidden layer."""
    value_obs_key: str = AUTO
    """The entry of a dict observation that the critics read. Auto is privileged_state, where there
    is one, and otherwise the policy's."""
    num_critics: Annotated[Size, OnCPU(1)] = 2
    """The one that expects the least is believed."""
    num_atoms: Annotated[Size, Must("from 2 to 1,001", lambda x: 2 <= x <= 1001)] = 101
    """The returns to which a critic gives a probability."""
    symmetric: Annotated[bool, OR_AUTO] = AUTO  # type: ignore[assignment]
    """Mirror half of each batch, and average the policy with its mirror image. Auto does so for a
    legged robot whose left and right are alike."""


@dataclass(frozen=True)
class FastSACConfig(keys.Unrolling, keys.Config):
    num_timesteps: Count = 10_000_000
    """Env steps to train for."""
    num_envs: Annotated[keys.NumEnvs, OnCPU(256)] = 1024
    """Training envs, over all devices."""
    unroll_length: Size = 16
    """Actions between the rounds of learning."""
    batch_size: Annotated[Size, OnCPU(512)] = 2048
    """Transitions in each gradient step, over all devices."""
    grad_updates_per_step: Annotated[Size, OnCPU(2)] = 4
    """Gradient steps of the critics for each step of the envs."""
    policy_delay: Size = 2
    """Gradient steps of the critics for each of the policy."""
    max_replay_size: Annotated[Count, FITS_INT32, OnCPU(524_288)] = 3_072_000
    """Observations that the replay buffer holds, over all devices."""
    n_steps: Annotated[Size, Must("at most 100", lambda x: x <= 100), OnCPU(3)] = 1
    """Rewards in each target, before the critics' value takes over."""
    discounting: Fraction = 0.97
    """For each action."""
    learning_rate: Annotated[Positive, OnCPU(5e-4)] = 3e-4
    """Adam's for the policy, at the first update."""
    critic_learning_rate: Annotated[Positive, OnCPU(1e-3)] = 3e-4
    """Adam's for the critics and the weight of the entropy, at the first update."""
    decay_steps: Count = 10_000_000
    """Env steps over which both rates fall."""
    final_rate_share: Fraction = 0.5
    """What is left of them by then."""
    tau: Annotated[Fraction, ABOVE_ZERO, OnCPU(0.05)] = 0.02
    """How far the target critics move at each gradient step."""
    noise: _Noise = 0.15
    """The policy keeps the entropy of normal noise with this std."""
    init_alpha: Annotated[Positive, SHAPES_POLICY, OnCPU(0.002)] = 0.01
    """The weight of the entropy for new networks. It then adapts, to keep that noise."""
    action_cost: NonNegative = 0.0
    """Pulls the policy towards zero: the cost of an action's squared norm, where the largest return
    is 5. It guides a robot whose reward is mostly clipped to nothing."""
    network_factory: Annotated[_Networks, SHAPES_POLICY] = field(default_factory=_Networks)


class FastSAC(Algorithm):
    name, Config, budget_key = "fastsac", FastSACConfig, "num_timesteps"
    trial = Algorithm.trial | {
        "num_timesteps": 640,
        "unroll_length": 10,
        "batch_size": 16,
        "max_replay_size": 1024,
    }
    not_keys = brax_trainers.NOT_KEYS | {
        "reward_scaling": "rewards are scaled by the size of the returns",
        "min_replay_size": "learning begins after the first unroll",
    }
    saves_replay_only_at_stops = True

    def check_training(self, config: ConfigDict) -> None:
        super().check_training(config)
        resolution.require_shared_evenly(config, "batch_size")
        needed = config.num_envs * (max(config.unroll_length, config.n_steps) + 1)
        if config.max_replay_size < needed:
            raise SurefootError(
                f"max_replay_size={config.max_replay_size} cannot hold unroll_length or n_steps "
                f"steps of each env. Set max_replay_size={needed} or more."
            )
        if (count := config.unroll_length * config.grad_updates_per_step) % config.policy_delay:
            raise SurefootError(
                f"policy_delay={config.policy_delay} must divide unroll_length * "
                f"grad_updates_per_step = {count}. Change one of them."
            )

    def check_env(self, config: ConfigDict, env: Env, obs_shapes: Shapes) -> None:
        own_trainers.refuse_idle_obs_keys(config, obs_shapes, ("state", AUTO))

    def replay_bytes(self, config: ConfigDict, obs_shapes: Shapes, action_size: int) -> int:
        shapes = self.make_networks(config, obs_shapes, action_size).entries(obs_shapes)
        return 4 * config.max_replay_size * (networks.size_of(shapes) + action_size + 2)

    def budget(self, config: ConfigDict) -> Budget:
        actions = config.num_envs * config.unroll_length
        return Budget(config.num_timesteps, actions * config.action_repeat)

    def wrap_options(self, config: ConfigDict) -> Settings:
        return {"stagger": config.stagger, "refill": config.refill}

    def make_networks(
        self, config: ConfigDict, obs_shapes: Shapes, action_size: int
    ) -> ActorCritic:
        section = config.network_factory
        policy = own_trainers.mlp(config, obs_shapes, "policy", 2 * action_size)
        critic = own_trainers.mlp(config, obs_shapes, "value", section.num_atoms, action_size)
        # The distribution takes the softplus of the second half of the outputs for their std.
        offset = np.repeat([0, np.log(np.expm1(_FIRST_STD))], action_size).astype(np.float32)

        def init_critics(key: jax.Array) -> PyTree:
            return jax.vmap(critic.init)(jax.random.split(key, section.num_critics))

        def critics(normalizer: PyTree, params: PyTree, *inputs: Observation) -> jax.Array:
            return jax.vmap(lambda own: critic.apply(normalizer, own, *inputs))(params)

        return ActorCritic(
            FeedForwardNetwork(policy.init, lambda *inputs: policy.apply(*inputs) + offset),
            FeedForwardNetwork(init_critics, critics),
            NormalTanhDistribution(action_size),
            (section.policy_obs_key, networks.key_of(config, obs_shapes, "value")),
        )

    def abstract_params(self, config: ConfigDict, nets: Networks, obs_shapes: Shapes) -> Params:
        log_alpha = np.log(np.float32(config.init_alpha))
        scalars = {"log_alpha": log_alpha, "return_bound": np.float32(0)}
        return cast(ActorCritic, nets).abstract_params(obs_shapes) | scalars

    def start(self, job: Job) -> Trainer:
        config, nets = job.config, cast(ActorCritic, job.networks)

        def new_learner(key: jax.Array) -> Learner:
            params = self.abstract_params(config, nets, job.obs_shapes)
            return Learner.new(params | nets.initial_weights(key))

        def new_replay(envs: State) -> Experience:
            rows = config.max_replay_size // config.num_envs
            obs = cast_floats(nets.entries(envs.obs), jnp.float32)
            buffer = Replay.empty(obs, job.env.action_size, rows)
            return Experience(buffer, jnp.zeros(len(envs.done), jnp.float32))

        def rate_fraction(steps: np.ndarray) -> np.ndarray:
            return own_trainers.falling_to(config, config.final_rate_share, steps)

        # After `init_from`, a new term may have no mirror. Its image would be false data.
        names = {term["name"] for terms in job.terms.values() for term in terms}
        mirror = job.mirror if job.mirror and names <= job.mirror.terms.keys() else None
        update = Update(cast(AutoReset, job.env), config, nets, mirror, job.terms)
        steps = self.budget(config).steps_per_update
        return own_trainers.trainer(job, steps, new_learner, update, rate_fraction, new_replay)

    def params(self, learner: Learner) -> Params:
        return learner.params

    def left_out_of_init_from(self, config: ConfigDict) -> Collection[str]:
        return ("return_bound",)  # The new task's rewards may be of any size.

    def with_params(self, job: Job, learner: Learner, params: Params, step: int) -> Learner:
        return learner._replace(params=params, target_value=params["value"])
