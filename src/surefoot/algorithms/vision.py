"""Brax's convolutional networks, for PPO on observations named `pixels/*`."""

from collections.abc import Mapping

import jax
from brax.training.agents.ppo.networks_vision import PPONetworks, make_ppo_networks_vision
from ml_collections import ConfigDict

from surefoot.algorithms import networks
from surefoot.config import sizes
from surefoot.config.schema import COUNT, Key
from surefoot.core.env import Env, Shapes, without
from surefoot.core.errors import SurefootError, one_line
from surefoot.upstream import envs

_ON = ("vision", True)
KEY = Key(
    False,
    "Use convolutional networks on the pixels/* observations, and turn on the env's own `vision`.",
    shapes_policy=True,
)
NETWORK_KEYS = {
    "cnn_output_channels": Key((32, 64, 64), "Of each convolution.", COUNT, only_with=_ON),
    "cnn_kernel_size": Key((8, 4, 3), "Of each convolution.", COUNT, only_with=_ON),
    "cnn_stride": Key((4, 2, 1), "Of each convolution.", COUNT, only_with=_ON),
    "cnn_padding": Key("zeros", "Of the images.", ("zeros", "valid"), only_with=_ON),
    "cnn_activation": Key("relu", "Of the convolutions.", networks.ACTIVATIONS, only_with=_ON),
    "cnn_max_pool": Key(False, "Halve the image after each convolution.", only_with=_ON),
    "cnn_global_pool": Key(
        "avg", "After the last.", ("avg", "max", "spatial_softmax", "none"), only_with=_ON
    ),
    "normalise_channels": Key(False, "Standardize each channel of an image.", only_with=_ON),
    **networks.initializer_keys("cnn", "lecun_normal", _ON),
    **networks.initializer_keys("output", None, _ON),
}


def settle(config: ConfigDict) -> None:
    if config.use_distributional_critic:
        raise SurefootError("Brax has no distributional critic for vision. Turn one of them off.")
    layers = ("cnn_output_channels", "cnn_kernel_size", "cnn_stride")
    if len({len(config.network_factory[key]) for key in layers}) > 1:
        raise SurefootError(f"network_factory's {', '.join(layers)} must be equally long.")


def check_env(config: ConfigDict, env: Env) -> None:
    if config.action_repeat != 1:
        raise SurefootError(
            "With vision, action_repeat would render frames that nobody sees. Set it to 1, and "
            "raise the env's ctrl_dt."
        )
    if envs.renders(env) and sizes.local_device_count(config) > 1:
        raise SurefootError("The env's renderer lives on one device. Set max_devices_per_host=1.")


def make_networks(config: ConfigDict, obs_shapes: Shapes, action_size: int) -> PPONetworks:
    if not (isinstance(obs_shapes, Mapping) and any(map(networks.is_image, obs_shapes))):
        raise SurefootError("vision needs an observation named pixels/*, and this env has none.")
    for key in ("policy_obs_key", "value_obs_key"):
        if config.network_factory[key]:
            networks.shape_of(obs_shapes, config.network_factory[key], key)
    arguments = without(networks.factory_arguments(config), {"num_quantiles"})
    shapes = {key: tuple(shape) for key, shape in obs_shapes.items()}
    made = make_ppo_networks_vision(shapes, action_size, **arguments)
    try:
        jax.eval_shape(made.policy_network.init, jax.random.PRNGKey(0))
    except (ZeroDivisionError, TypeError, ValueError) as error:
        raise SurefootError(
            f"The convolutions do not fit the images, {shapes} ({one_line(error)}). Each must be "
            "(height, width, channels), and large enough for network_factory.cnn_stride."
        ) from error
    return made
