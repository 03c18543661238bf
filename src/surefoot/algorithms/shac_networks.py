"""SHAC's policy and critic, which are Brax's MLPs with an optional LayerNorm."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from brax.training.distribution import NormalTanhDistribution
from brax.training.networks import MLP, FeedForwardNetwork, normalizer_select
from ml_collections import ConfigDict

from surefoot.algorithms import networks
from surefoot.core.env import Observation, Shapes
from surefoot.core.trees import PyTree

_HEAD_SCALE = 0.01  # So that a robot begins near its default pose.


class SHACNetworks(NamedTuple):
    """Beside its weights, the policy's parameters hold the `noise` that the schedule last set."""

    policy_network: FeedForwardNetwork
    value_network: FeedForwardNetwork
    parametric_action_distribution: NormalTanhDistribution


def make(config: ConfigDict, obs_shapes: Shapes, action_size: int) -> SHACNetworks:
    means = _mlp(config, obs_shapes, "policy", action_size)
    values = _mlp(config, obs_shapes, "value", 1)

    def with_spread(normalizer: PyTree, params: PyTree, obs: Observation) -> jax.Array:
        mean = means.apply(normalizer, {"params": params["params"]}, obs)
        spread = params["noise"] + jnp.log(-jnp.expm1(-params["noise"]))  # Softplus, inverted.
        return jnp.concatenate([mean, jnp.broadcast_to(spread, mean.shape)], axis=-1)

    return SHACNetworks(
        FeedForwardNetwork(
            lambda key: means.init(key) | {"noise": jnp.float32(config.noise)}, with_spread
        ),
        FeedForwardNetwork(values.init, lambda *inputs: values.apply(*inputs)[..., 0]),
        NormalTanhDistribution(action_size, min_std=0),
    )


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
