"""What the algorithms' networks share: their keys, their inputs and how a policy acts."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal, Protocol, TypeVar

import jax
import jax.numpy as jnp
from brax.training import types
from brax.training.acme import running_statistics
from brax.training.acme.running_statistics import RunningStatisticsState
from brax.training.distribution import NormalDistribution, ParametricDistribution
from brax.training.networks import FeedForwardNetwork
from ml_collections import ConfigDict

from surefoot.config.schema import (
    AUTO,
    OneOf,
    OnlyWith,
    Positive,
    Size,
)
from surefoot.core.env import Observation, Shapes
from surefoot.core.errors import SurefootError, one_line, suggest
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree, cast_floats

Params = dict[str, PyTree]  # "normalizer" and "policy", and any other networks' parameters.

ACTIVATIONS = (  # `export` knows each.
    *("celu", "elu", "gelu", "hard_sigmoid", "hard_swish", "hard_tanh", "leaky_relu"),
    *("log_sigmoid", "mish", "relu", "relu6", "selu", "sigmoid", "soft_sign", "softplus"),
    *("swish", "tanh", "silu", "hard_silu"),
)
_SCALINGS = ("lecun", "glorot", "xavier", "he", "kaiming")
_INITIALIZERS = (
    *(f"{x}_{y}" for x in _SCALINGS for y in ("uniform", "normal")),
    *("orthogonal", "variance_scaling", "uniform", "normal", "truncated_normal"),
)
Activation = Annotated[str, OneOf(ACTIVATIONS)]
Initializer = Annotated[str, OneOf(_INITIALIZERS)]
Layers = tuple[Size, ...]
UNSQUASHED = OnlyWith("network_factory.distribution_type", "normal")
_PRIVILEGED = "privileged_state"  # As Playground's envs and ours name it.
_MIN_STD = 1e-3  # As in Brax's squashed distribution.


@dataclass(frozen=True)
class NetworkConfig:
    """The section `network_factory`, which is where Playground's configs have these."""

    activation: Activation = "elu"
    """Of the hidden layers."""
    policy_obs_key: str = "state"
    """The entry of a dict observation that the policy reads."""


@dataclass(frozen=True)
class StochasticNetworkConfig(NetworkConfig):
    distribution_type: Literal["tanh_normal", "normal"] = "tanh_normal"
    """Of the actions."""
    noise_std_type: Annotated[Literal["scalar", "log"], UNSQUASHED] = "scalar"
    """How their std is learned."""
    init_noise_std: Annotated[Positive, UNSQUASHED] = 1.0
    """Their std at the start."""
    state_dependent_std: Annotated[bool, UNSQUASHED] = False
    """Let the network give the std."""
    policy_network_kernel_init_fn: Initializer = "lecun_uniform"
    """The initializer of the policy's weights."""
    policy_network_kernel_init_kwargs: Settings = field(default_factory=dict)
    """Its arguments, such as scale."""


class Networks(Protocol):
    """The part of Brax's `PPONetworks` and its like that makes a policy."""

    @property
    def policy_network(self) -> FeedForwardNetwork: ...

    @property
    def parametric_action_distribution(self) -> ParametricDistribution: ...


N = TypeVar("N", bound=Networks)


class _NormalWithFloor(NormalDistribution):
    """Brax takes the network's output for the std as it is, and learning can push that below 0."""

    def __init__(self, event_size: int, min_std: float) -> None:
        super().__init__(event_size)
        self._min_std = min_std

    def create_dist(self, parameters: tuple[jax.Array, jax.Array]) -> object:
        mean, std = parameters
        # Reflected at the floor. Clipped, it would have no gradient by which to come back.
        floored = jnp.where(std < self._min_std, 2 * self._min_std - std, std)
        return super().create_dist((mean, floored))


def with_positive_std(config: ConfigDict, nets: N, action_size: int) -> N:
    """For Brax's PPO and SAC networks."""
    section = config.network_factory
    if section.distribution_type != "normal":
        return nets
    distribution = _NormalWithFloor(action_size, min(_MIN_STD, section.init_noise_std))
    return dataclasses.replace(nets, parametric_action_distribution=distribution)  # type: ignore[type-var]


def factory_arguments(config: ConfigDict) -> Settings:
    """The `network_factory` section, as Brax's functions take it."""
    arguments = config.network_factory.to_dict()
    arguments["activation"] = getattr(jax.nn, arguments["activation"])
    arguments["preprocess_observations_fn"] = _preprocessor(config)
    for key in [key for key in arguments if key.endswith("_init_fn")]:
        options = arguments.pop(key.replace("_fn", "_kwargs"))
        arguments[key] = _initializer(key, arguments[key], options)
    return arguments


def shape_of(obs_shapes: Shapes, key: str, setting: str = "policy_obs_key") -> tuple[int]:
    """Returns the shape of the observation that a network reads."""
    if isinstance(obs_shapes, Mapping) and key not in obs_shapes:
        hint = "Images need PPO with vision=true." if all(map(is_image, obs_shapes)) else ""
        raise SurefootError(
            f"network_factory.{setting} is {key!r}, but the env's observation has the keys "
            f"{', '.join(obs_shapes)}. {hint or suggest(key, obs_shapes)}"
        )
    shape = obs_shapes[key] if isinstance(obs_shapes, Mapping) else obs_shapes
    if len(shape) != 1:
        raise SurefootError(
            f"The networks take a flat observation; got shape {tuple(shape)}. Flatten it first, or "
            "name it pixels/NAME and train PPO with vision=true."
        )
    return (shape[0],)


def key_of(config: ConfigDict, obs_shapes: Shapes, whose: str) -> str:
    """The entry of a dict observation that the "policy" or the "value" network reads."""
    key = config.network_factory[f"{whose}_obs_key"]
    if key != AUTO or (isinstance(obs_shapes, Mapping) and key in obs_shapes):
        return key
    has_own = whose == "value" and isinstance(obs_shapes, Mapping) and _PRIVILEGED in obs_shapes
    return _PRIVILEGED if has_own else config.network_factory.policy_obs_key


def entry_of(obs: Observation, key: str) -> jax.Array:
    return obs[key] if isinstance(obs, Mapping) else obs


def is_image(key: str) -> bool:
    return key.startswith("pixels/")


def policy_input(config: ConfigDict, obs: PyTree) -> PyTree:
    """The part of an observation that the policy reads. With vision, that is a dict."""
    key = config.network_factory.policy_obs_key
    if config.get("vision") and isinstance(obs, Mapping):
        return {name: x for name, x in obs.items() if is_image(name) or name == key}
    return entry_of(obs, key)


def policy_shapes(config: ConfigDict, obs_shapes: Shapes) -> Shapes:
    """Those of `policy_input`, checked."""
    if not (config.get("vision") and isinstance(obs_shapes, Mapping)):
        return shape_of(obs_shapes, config.network_factory.policy_obs_key)
    return {name: tuple(shape) for name, shape in policy_input(config, obs_shapes).items()}


def size_of(shapes: Shapes) -> int:
    return sum(map(size_of, shapes.values())) if isinstance(shapes, Mapping) else math.prod(shapes)


def policy_params(config: ConfigDict, params: Params) -> Params:
    """The policy's parameters, and the normalizer of `policy_input`."""
    normalizer, obs_key = params["normalizer"], config.network_factory.policy_obs_key
    if isinstance(normalizer.mean, Mapping) and not config.get("vision"):
        parts = ("mean", "std", "summed_variance")
        normalizer = normalizer.replace(**{x: getattr(normalizer, x)[obs_key] for x in parts})
    return {"normalizer": normalizer, "policy": params["policy"]}


def act(networks: Networks, params: Params, obs: Observation, key: jax.Array | None) -> jax.Array:
    """Takes `policy_params`. Without a key, the action is deterministic."""
    output = networks.policy_network.apply(params["normalizer"], params["policy"], obs)
    distribution = networks.parametric_action_distribution
    return distribution.mode(output) if key is None else distribution.sample(output, key)


def init_normalizer(
    obs_shapes: Shapes, std_eps: float = 0.0, mode: str = "welford"
) -> RunningStatisticsState:
    obs = jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(tuple(shape[-1:]), jnp.float32),
        obs_shapes,
        is_leaf=lambda node: not isinstance(node, Mapping),
    )
    return running_statistics.init_state(obs, std_eps=std_eps, mode=mode)


def abstract_params(network: FeedForwardNetwork) -> PyTree:
    """The shapes of a network's parameters."""
    return jax.eval_shape(network.init, jax.random.PRNGKey(0))


def _preprocessor(config: ConfigDict) -> Callable[[jax.Array, PyTree], jax.Array]:
    normalize = types.identity_observation_preprocessor
    if config.normalize_observations:
        normalize = running_statistics.normalize
    # In x64 mode the normalizer is float64. A robot's, and so every policy's, is float32.
    return lambda obs, statistics: normalize(*cast_floats((obs, statistics), jnp.float32))


def _initializer(key: str, name: str | None, options: Settings) -> Callable[..., object] | None:
    if name is None:
        if options:
            raise SurefootError(f"Set network_factory.{key}, which its arguments are for.")
        return None
    try:
        initializer = getattr(jax.nn.initializers, name)(**options)
        jax.eval_shape(lambda: initializer(jax.random.PRNGKey(0), (2, 2)))
    except (TypeError, ValueError) as error:
        raise SurefootError(
            f"network_factory.{key}={name} does not take {options} ({one_line(error)}). See "
            f"jax.nn.initializers.{name}."
        ) from error
    # Already bound, because Brax's SAC passes the arguments as one positional dict.
    return lambda *_: initializer
