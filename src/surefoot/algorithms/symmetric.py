"""Networks that are averaged with their mirror images. The mirror comes before the normalizer."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from brax.training.agents.ppo.networks import PPONetworks
from brax.training.networks import FeedForwardNetwork
from ml_collections import ConfigDict

from surefoot.algorithms.networks import Networks
from surefoot.core.env import Observation
from surefoot.core.mirror import Mirror
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree


def averaged(
    nets: Networks, config: ConfigDict, mirror: Mirror | None, terms: Mapping[str, list[Settings]]
) -> Networks:
    """`terms` are by observation. Without a mirror, the networks stay as they are."""
    if mirror is None:
        return nets

    def on_both(network: FeedForwardNetwork, key: str, merge: Callable[..., PyTree]) -> PyTree:
        def apply(normalizer: PyTree, params: PyTree, obs: Observation) -> PyTree:
            own = obs[key] if isinstance(obs, Mapping) else obs
            # With one batch axis, XLA takes a third less time for the gradient on a CPU.
            rows = own.reshape(-1, own.shape[-1])
            rows = jnp.concatenate(
                [rows, mirror.of_observation(terms[key], own.shape[-1]).of(rows)]
            )
            both = network.apply(
                normalizer, params, {key: rows} if isinstance(obs, Mapping) else rows
            )
            return merge(jax.tree.map(lambda x: x.reshape(2, *own.shape[:-1], *x.shape[1:]), both))

        return FeedForwardNetwork(network.init, apply)

    def mean_action(outputs: PyTree) -> PyTree:
        is_joined = not isinstance(outputs, tuple)  # As for a squashed distribution.
        mean, std = jnp.split(outputs, 2, axis=-1) if is_joined else outputs
        mean = (mean[0] + mirror.action.of(mean[1])) / 2
        std = (std[0] + std[1][..., jnp.array(mirror.action.order)]) / 2
        return jnp.concatenate([mean, std], axis=-1) if is_joined else (mean, std)

    def mean_value(outputs: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.mean(axis=0), outputs)

    section = config.network_factory
    both = {"policy_network": on_both(nets.policy_network, section.policy_obs_key, mean_action)}
    if isinstance(nets, PPONetworks):  # A critic of actions learns from mirrored batches instead.
        both["value_network"] = on_both(nets.value_network, section.value_obs_key, mean_value)
    return dataclasses.replace(nets, **both)  # type: ignore[type-var]
