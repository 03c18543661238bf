"""Brax's networks, built from a config."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from brax.training import types
from brax.training.acme import running_statistics
from brax.training.agents.apg import networks as apg_networks
from brax.training.agents.ppo import networks as ppo_networks

from surefoot.errors import SurefootError, suggest
from surefoot.physics.precision import cast_floats

Shapes = Any  # An observation's shape as a tuple, or a dict of them.


def build(config: Mapping[str, Any], obs_shapes: Shapes, action_size: int) -> Any:
    """Returns `PPONetworks` or `APGNetworks`. APG's take only the policy's own observation."""
    settings = dict(config["network_factory"])
    for name in ("policy_obs_key", "value_obs_key"):
        if name in settings:
            shape_of(obs_shapes, settings[name], name)
    settings["activation"] = getattr(jax.nn, settings["activation"])
    normalize: Callable[..., Any] = types.identity_observation_preprocessor
    if config["normalize_observations"]:
        normalize = running_statistics.normalize

    def preprocess(obs: Any, statistics: Any) -> Any:
        # In x64 mode the normalizer is float64, and would turn the whole network float64.
        return cast_floats(normalize(obs, statistics), jnp.float32)

    if config["algorithm"] == "ppo":
        return ppo_networks.make_ppo_networks(obs_shapes, action_size, preprocess, **settings)
    (size,) = shape_of(obs_shapes, settings.pop("policy_obs_key"))
    return apg_networks.make_apg_networks(size, action_size, preprocess, **settings)


def shape_of(obs_shapes: Shapes, key: str, setting: str = "policy_obs_key") -> tuple[int]:
    """Returns the shape of the observation that a network reads."""
    shape = obs_shapes
    if isinstance(obs_shapes, Mapping):
        if key not in obs_shapes:
            raise SurefootError(
                f"network_factory.{setting} is {key!r}, but the env's observation has the keys "
                f"{', '.join(obs_shapes)}. {suggest(key, obs_shapes)}"
            )
        shape = obs_shapes[key]
    if len(shape) != 1:
        raise SurefootError(
            f"The networks take a flat observation; got shape {tuple(shape)}. Flatten it first."
        )
    return (shape[0],)


def blank_normalizer(obs_shapes: Shapes, std_eps: float = 0.0) -> Any:
    obs = jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(tuple(shape[-1:]), jnp.float32),
        obs_shapes,
        is_leaf=lambda node: not isinstance(node, Mapping),
    )
    return running_statistics.init_state(obs, std_eps=std_eps)


def blank_params(network: Any) -> Any:
    """The shapes of a network's parameters."""
    return jax.eval_shape(network.init, jax.random.PRNGKey(0))


def with_starting_policy(networks: Any, params: Any) -> Any:
    """Makes the policy network initialize to `params`."""
    policy = dataclasses.replace(networks.policy_network, init=lambda _key: params)
    return networks.replace(policy_network=policy)
