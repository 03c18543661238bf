"""Brax's PPO."""

import itertools
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from brax.training.agents.ppo import train as ppo
from brax.training.agents.ppo.networks import PPONetworks, make_ppo_networks
from brax.training.agents.ppo.networks_vision import make_ppo_networks_vision
from ml_collections import ConfigDict

from surefoot.algorithms import brax_trainers, networks
from surefoot.algorithms.base import Algorithm, Budget, Job, Metrics, Trainer, TrainState
from surefoot.algorithms.networks import UNSQUASHED, Params
from surefoot.config import keys, resolution, sizing
from surefoot.config.schema import (
    ABOVE_ZERO,
    AUTO,
    OR_AUTO,
    SHAPES_POLICY,
    Count,
    Finite,
    Fraction,
    Natural,
    NonNegative,
    OnlyWith,
    Positive,
    Size,
)
from surefoot.core.env import Env, Shapes, State, without
from surefoot.core.errors import SurefootError, SurefootWarning, one_line
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.upstream import envs, trainers

_ADAPTIVE = OnlyWith("learning_rate_schedule", "ADAPTIVE_KL")
_EMA = OnlyWith("normalize_observations_mode", "ema")
_NormalizerMode = Literal["auto", "welford", "ema"]
_VISION = OnlyWith("vision", True)
_RESET_STREAM = 0x2E5E7A11  # Far from the small numbers that `jax.random.split` folds in.


@dataclass(frozen=True)
class _Arguments:
    """These go to Brax as they are."""

    num_envs: Annotated[keys.NumEnvs, OR_AUTO] = 256
    """Training envs, over all devices. Auto is 256 on a CPU and 1,024 on a GPU."""
    batch_size: Annotated[Size, OR_AUTO] = 32
    """Unrolls in each minibatch. Auto makes a batch of num_envs unrolls, or of 256 at least."""
    num_minibatches: Size = 8
    """Minibatches in each batch."""
    unroll_length: Size = 32
    """Actions in each unroll."""
    num_updates_per_batch: Size = 4
    """Passes over each batch."""

    learning_rate: Positive = 1e-3
    """Adam's."""
    learning_rate_schedule: Literal["NONE", "ADAPTIVE_KL"] | None = None
    """Constant by default."""
    learning_rate_schedule_min_lr: Annotated[Positive, _ADAPTIVE] = 1e-5
    """Its lowest rate."""
    learning_rate_schedule_max_lr: Annotated[Positive, _ADAPTIVE] = 1e-2
    """Its highest rate."""
    desired_kl: Annotated[NonNegative, _ADAPTIVE] = 0.01
    """The KL divergence to aim for."""
    max_grad_norm: Positive | None = None
    """Clip the gradient to this norm."""

    entropy_cost: Annotated[Finite, OR_AUTO] = 1e-2
    """The weight of the entropy bonus. Auto is 0.002, or 0.004 for a quadruped on uneven ground."""
    discounting: Annotated[Fraction, OR_AUTO] = 0.97
    """For each action. Auto is 0.97, or 0.98 for a quadruped on uneven ground."""
    reward_scaling: Positive = 1.0
    """Multiplies the rewards that the critic learns."""
    clipping_epsilon: NonNegative = 0.3
    """How far the probability ratio may leave 1."""
    clipping_epsilon_value: NonNegative | None = None
    """How far the value may move, or a distributional critic's Huber threshold."""
    gae_lambda: Fraction = 0.95
    """Of generalized advantage estimation."""
    normalize_advantage: bool = True
    """Within each minibatch."""
    vf_loss_coefficient: NonNegative = 0.5
    """The weight of the critic's loss."""
    bootstrap_on_timeout: bool = False
    """Add the value to the reward at info["time_out"]."""
    use_distributional_critic: Annotated[bool, SHAPES_POLICY] = False
    """Learn quantiles of the return."""

    normalize_observations_std_eps: Annotated[NonNegative, SHAPES_POLICY] = 0.0
    """Added to the normalizer's variance."""
    normalize_observations_mode: Annotated[_NormalizerMode, SHAPES_POLICY] = "auto"
    """How the normalizer averages: welford, unless normalize_until_count needs ema."""
    normalize_until_count: Annotated[Count | None, _EMA] = None
    """Freeze the normalizer after this many observations."""
    vision: Annotated[bool, SHAPES_POLICY] = False
    """Use convolutional networks on the pixels/* observations, and turn on the env's `vision`."""
    augment_pixels: bool = False
    """Shift the pixels/* observations at random."""


@dataclass(frozen=True)
class _Convolutions:
    cnn_output_channels: Annotated[tuple[Count, ...], _VISION] = (32, 64, 64)
    """Of each convolution."""
    cnn_kernel_size: Annotated[tuple[Count, ...], _VISION] = (8, 4, 3)
    """Of each convolution."""
    cnn_stride: Annotated[tuple[Count, ...], _VISION] = (4, 2, 1)
    """Of each convolution."""
    cnn_padding: Annotated[Literal["zeros", "valid"], _VISION] = "zeros"
    """Of the images."""
    cnn_activation: Annotated[networks.Activation, _VISION] = "relu"
    """Of the convolutions."""
    cnn_max_pool: Annotated[bool, _VISION] = False
    """Halve the image after each convolution."""
    cnn_global_pool: Annotated[Literal["avg", "max", "spatial_softmax", "none"], _VISION] = "avg"
    """After the last."""
    normalise_channels: Annotated[bool, _VISION] = False
    """Standardize each channel of an image."""
    cnn_kernel_init_fn: Annotated[networks.Initializer, _VISION] = "lecun_normal"
    """The initializer of the convolutions' weights."""
    cnn_kernel_init_kwargs: Annotated[Settings, _VISION] = field(default_factory=dict)
    """Its arguments, such as scale."""
    output_kernel_init_fn: Annotated[networks.Initializer | None, _VISION] = None
    """The initializer of the output layer's weights."""
    output_kernel_init_kwargs: Annotated[Settings, _VISION] = field(default_factory=dict)
    """Its arguments, such as scale."""


@dataclass(frozen=True)
class _MLPs(networks.StochasticNetworkConfig):
    activation: networks.Activation = "swish"
    policy_hidden_layer_sizes: networks.Layers = (32,) * 4
    """The hidden layers of the policy."""
    value_hidden_layer_sizes: networks.Layers = (256,) * 5
    """The hidden layers of the critic."""
    value_obs_key: str = "state"
    """The entry that the critic reads."""
    symmetric: Annotated[bool, OR_AUTO] = AUTO  # type: ignore[assignment]
    """Average the policy and the critic with their mirror images. Auto does so for a legged robot
    whose left and right are alike."""
    num_quantiles: Annotated[Size, OnlyWith("use_distributional_critic", True)] = 32
    """Of the critic."""
    value_network_kernel_init_fn: networks.Initializer = "lecun_uniform"
    """The initializer of the critic's weights."""
    value_network_kernel_init_kwargs: Settings = field(default_factory=dict)
    """Its arguments, such as scale."""
    mean_clip_scale: Annotated[Positive | None, UNSQUASHED] = None
    """Softly bound the mean action."""
    mean_kernel_init_fn: Annotated[networks.Initializer | None, UNSQUASHED] = None
    """The initializer of the weights that give the mean action."""
    mean_kernel_init_kwargs: Annotated[Settings, UNSQUASHED] = field(default_factory=dict)
    """Its arguments, such as scale."""


@dataclass(frozen=True)
class _Networks(_Convolutions, _MLPs):
    pass


@dataclass(frozen=True)
class PPOConfig(_Arguments, keys.Unrolling, keys.Config):
    num_timesteps: Annotated[Count, OR_AUTO] = 2_000_000
    """Env steps to train for. Auto follows a legged robot's feet and joints."""
    num_resets_per_eval: Natural = 0
    """Start all envs anew this often between evaluations. Kept state goes on."""
    desired_kl_decay: Annotated[Fraction, ABOVE_ZERO, _ADAPTIVE] = 1.0
    """Over the last third of the run, desired_kl falls to this fraction of itself."""
    restore_value_fn: bool = True
    """With init_from, take the critic as well as the policy."""
    network_factory: Annotated[_Networks, SHAPES_POLICY] = field(default_factory=_Networks)


_ARGUMENTS = [x.name for x in fields(_Arguments)]


class PPO(Algorithm):
    name, Config, budget_key = "ppo", PPOConfig, "num_timesteps"
    trial = Algorithm.trial | {
        "num_timesteps": 640,
        "batch_size": 4,
        "num_minibatches": 2,
        "unroll_length": 20,
        "num_updates_per_batch": 1,
    }
    not_keys = brax_trainers.NOT_KEYS
    short_run = sizing.MOST_STEPS  # Compiling sooner slows a small learner by a sixth.

    def settle(self, config: ConfigDict) -> None:
        if config.normalize_observations_mode == "auto":  # Brax freezes only an "ema".
            freezes = config.normalize_until_count is not None
            config.normalize_observations_mode = "ema" if freezes else "welford"
        if config.use_distributional_critic and config.clipping_epsilon_value is None:
            raise SurefootError(
                "use_distributional_critic needs clipping_epsilon_value, the threshold of its "
                "Huber loss. Try 1."
            )
        if config.vision:
            _settle_vision(config)
        if config.learning_rate_schedule_min_lr > config.learning_rate_schedule_max_lr:
            raise SurefootError("learning_rate_schedule_min_lr must not be above its max_lr.")
        if not (config.restore_value_fn or config.init_from):
            raise SurefootError("restore_value_fn=false does nothing without init_from.")
        if config.num_resets_per_eval and config.shaping.steps:
            raise SurefootError("num_resets_per_eval would start the shaping over. Set one to 0.")

    def check_training(self, config: ConfigDict) -> None:
        super().check_training(config)
        if config.learning_rate_schedule == "ADAPTIVE_KL" and config.desired_kl == 0:
            raise SurefootError("desired_kl must be above zero, or the rate only falls. Try 0.01.")
        if config.clipping_epsilon_value == 0 and config.use_distributional_critic:
            raise SurefootError(
                "clipping_epsilon_value must be above zero for a distributional critic. Try 1."
            )
        if config.entropy_cost < 0:
            message = (
                "entropy_cost is below zero, so it penalizes exploration. A bonus is positive."
            )
            warnings.warn(message, SurefootWarning, stacklevel=1)
        _require_whole_batches(config)

    def check_env(self, config: ConfigDict, env: Env, obs_shapes: Shapes) -> None:
        if config.augment_pixels and _without_pixels(obs_shapes) == obs_shapes:
            raise SurefootError("augment_pixels needs an observation named pixels/*. Turn it off.")
        if config.vision:
            _check_vision_env(config, env)
        if not config.bootstrap_on_timeout:
            return
        if "time_out" not in jax.eval_shape(lambda: env.reset(jax.random.PRNGKey(0))).info:
            raise SurefootError(
                'bootstrap_on_timeout needs info["time_out"], which this env does not have. Turn '
                "it off: PPO already treats the time limit as a truncation."
            )

    def budget(self, config: ConfigDict) -> Budget:
        actions = config.batch_size * config.num_minibatches * config.unroll_length
        budget = Budget(config.num_timesteps, actions * config.action_repeat)
        if config.num_resets_per_eval:  # The envs can only be reset between epochs.
            between = budget.total_steps // (budget.steps_per_update * _resets(config))
            longest = min(max(between, 1), budget.max_updates_per_epoch)
            return budget._replace(max_updates_per_epoch=longest)
        return budget

    def wrap_options(self, config: ConfigDict) -> Settings:
        return {"stagger": config.stagger, "refill": config.refill}

    def make_networks(
        self, config: ConfigDict, obs_shapes: Shapes, action_size: int
    ) -> PPONetworks:
        if config.vision:
            nets = _vision_networks(config, obs_shapes, action_size)
        else:
            nets = _mlp_networks(config, obs_shapes, action_size)
        return networks.with_positive_std(config, nets, action_size)

    def abstract_params(self, config: ConfigDict, nets: PPONetworks, obs_shapes: Shapes) -> Params:
        std_eps, mode = config.normalize_observations_std_eps, config.normalize_observations_mode
        return {
            "normalizer": networks.init_normalizer(_without_pixels(obs_shapes), std_eps, mode),
            "policy": networks.abstract_params(nets.policy_network),
            "value": networks.abstract_params(nets.value_network),
        }

    def start(self, job: Job) -> Trainer:
        steps = job.updates_per_epoch * self.budget(job.config).steps_per_update
        arguments = brax_trainers.arguments(job, _ARGUMENTS)
        if count := arguments["normalize_until_count"]:  # JAX takes no int beyond 32 bits.
            arguments["normalize_until_count"] = float(count)
        taken = trainers.take_epoch(
            ppo.train, job.env, job.programs, num_timesteps=steps, **arguments
        )
        advance, reset = brax_trainers.key_after_epoch(job, splits=3), _reset_of(job)
        run, resets, total = taken.run, _resets(job.config), job.config.num_timesteps

        def epoch(state: TrainState, step: int) -> tuple[TrainState, Metrics]:
            is_due = step * resets // total > max(step - steps, 0) * resets // total
            envs = reset(state.envs, state.keys) if is_due else state.envs
            with trainers.scaled_desired_kl(_kl_decay(job.config)):
                learner, envs, metrics = run(state.learner, envs, state.keys)
            return TrainState(learner, envs, advance(state.keys)), metrics

        return Trainer(TrainState(*taken.arguments), epoch)

    def params(self, learner: PyTree) -> Params:
        nets = learner.params
        return {"normalizer": learner.normalizer_params, "policy": nets.policy, "value": nets.value}

    def left_out_of_init_from(self, config: ConfigDict) -> Collection[str]:
        critic = ("network_factory.value_", "network_factory.num_quantiles", "use_distributional")
        its_keys = [name for name in self.keys if name.startswith(critic)]
        return () if config.restore_value_fn else ("value", *its_keys)

    def with_params(self, job: Job, learner: PyTree, params: Params, step: int) -> PyTree:
        nets = learner.params.replace(policy=params["policy"], value=params["value"])
        return learner.replace(normalizer_params=params["normalizer"], params=nets)

    def with_changes(self, config: ConfigDict, learner: PyTree, changed: Collection[str]) -> PyTree:
        if "learning_rate" not in changed or config.learning_rate_schedule != "ADAPTIVE_KL":
            return learner
        rate = np.float32(config.learning_rate)
        optimizer = optax.tree_utils.tree_set(learner.optimizer_state, learning_rate=rate)
        return learner.replace(optimizer_state=optimizer)


def _require_whole_batches(config: ConfigDict) -> None:
    devices, unrolls = resolution.device_count(config), config.batch_size * config.num_minibatches
    if not (unrolls % config.num_envs or config.batch_size % devices):
        return
    unit = config.num_envs // math.gcd(config.num_envs, config.num_minibatches)
    fixes = [
        f"batch_size={resolution.nearest_multiple(config.batch_size, math.lcm(unit, devices))}"
    ]
    if config.batch_size % devices:
        problem = f"batch_size={config.batch_size} does not divide among {devices} devices"
    else:
        problem = (
            f"num_envs={config.num_envs} does not divide batch_size * num_minibatches = "
            f"{config.batch_size} * {config.num_minibatches} = {unrolls}"
        )
        factors = (_divisors(config.batch_size // devices), _divisors(config.num_minibatches))
        divisors = sorted({devices * a * b for a, b in itertools.product(*factors)})
        fixes.insert(0, f"num_envs={min(divisors, key=lambda n: abs(n - config.num_envs))}")
    raise SurefootError(f"{problem}. The nearest that works is {' or '.join(fixes)}.")


def _divisors(number: int) -> set[int]:
    small = (n for n in range(1, math.isqrt(number) + 1) if number % n == 0)
    return {divisor for n in small for divisor in (n, number // n)}


def _kl_decay(config: ConfigDict) -> optax.Schedule:
    """Long steps learn quickly, and leave a policy that is off by one of them."""
    per_step = config.batch_size * config.unroll_length * config.action_repeat
    third = max(config.num_timesteps * config.num_updates_per_batch // per_step // 3, 1)
    final = config.desired_kl_decay
    return lambda count: final ** jnp.clip(count / float(third) - 2, 0, 1)


def _resets(config: ConfigDict) -> int:
    return config.num_resets_per_eval * max(config.num_evals - 1, 1)


def _reset_of(job: Job) -> Callable[[State, jax.Array], State]:
    def reset(earlier: State, key: jax.Array) -> State:
        key = jax.random.fold_in(key, _RESET_STREAM)
        with trainers.restarting(earlier):
            return job.env.reset(jax.random.split(key, resolution.envs_per_device(job.config)))

    return jax.pmap(reset, axis_name="i")


def _without_pixels(obs_shapes: Shapes) -> Shapes:
    """As in Brax, pixels are not normalized."""
    if not isinstance(obs_shapes, Mapping):
        return obs_shapes
    return {key: shape for key, shape in obs_shapes.items() if not networks.is_image(key)}


def _settle_vision(config: ConfigDict) -> None:
    if config.use_distributional_critic:
        raise SurefootError("Brax has no distributional critic for vision. Turn one of them off.")
    layers = ("cnn_output_channels", "cnn_kernel_size", "cnn_stride")
    if len({len(config.network_factory[key]) for key in layers}) > 1:
        raise SurefootError(f"network_factory's {', '.join(layers)} must be equally long.")


def _check_vision_env(config: ConfigDict, env: Env) -> None:
    if config.action_repeat != 1:
        raise SurefootError(
            "With vision, action_repeat would render frames that nobody sees. Set it to 1, and "
            "raise the env's ctrl_dt."
        )
    if envs.renders(env) and resolution.local_device_count(config) > 1:
        raise SurefootError("The env's renderer lives on one device. Set max_devices_per_host=1.")


def _mlp_networks(config: ConfigDict, obs_shapes: Shapes, action_size: int) -> PPONetworks:
    for key in ("policy_obs_key", "value_obs_key"):
        networks.shape_of(obs_shapes, config.network_factory[key], key)
    unused = ["symmetric", *(x.name for x in fields(_Convolutions))]
    return make_ppo_networks(
        obs_shapes,
        action_size,
        use_distributional_critic=config.use_distributional_critic,
        **without(networks.factory_arguments(config), unused),
    )


def _vision_networks(config: ConfigDict, obs_shapes: Shapes, action_size: int) -> PPONetworks:
    if not (isinstance(obs_shapes, Mapping) and any(map(networks.is_image, obs_shapes))):
        raise SurefootError("vision needs an observation named pixels/*, and this env has none.")
    for key in ("policy_obs_key", "value_obs_key"):
        if config.network_factory[key]:
            networks.shape_of(obs_shapes, config.network_factory[key], key)
    arguments = without(networks.factory_arguments(config), {"num_quantiles", "symmetric"})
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
