"""Brax's PPO."""

import itertools
import math
import warnings
from collections.abc import Callable, Collection, Mapping

import jax
import numpy as np
import optax
from brax.training.agents.ppo import train as ppo
from brax.training.agents.ppo.networks import PPONetworks, make_ppo_networks
from ml_collections import ConfigDict

from surefoot.algorithms import brax_trainers, networks, vision
from surefoot.algorithms.base import Algorithm, Budget, Job, Metrics, Trainer, TrainState
from surefoot.algorithms.networks import UNSQUASHED, Params
from surefoot.config import keys, sizes
from surefoot.config.schema import COUNT, NON_NEGATIVE, POSITIVE, SHARE, Key, Schema
from surefoot.core.env import Env, Shapes, State, without
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.upstream import callers, trainers

_ADAPTIVE = ("learning_rate_schedule", "ADAPTIVE_KL")
_RESET_STREAM = 0x2E5E7A11  # Far from the small numbers that `jax.random.split` folds in.

# These go to Brax as they are.
_ARGUMENTS = {
    "num_envs": keys.num_envs(256),
    "batch_size": Key(32, "Unrolls in each minibatch.", COUNT),
    "num_minibatches": Key(8, "Minibatches in each batch.", COUNT),
    "unroll_length": Key(32, "Actions in each unroll.", COUNT),
    "num_updates_per_batch": Key(4, "Passes over each batch.", COUNT),
    "learning_rate": Key(1e-3, "Adam's.", POSITIVE),
    "learning_rate_schedule": Key(None, "Constant by default.", ("NONE", "ADAPTIVE_KL"), str),
    "learning_rate_schedule_min_lr": Key(1e-5, "Its lowest rate.", POSITIVE, only_with=_ADAPTIVE),
    "learning_rate_schedule_max_lr": Key(1e-2, "Its highest rate.", POSITIVE, only_with=_ADAPTIVE),
    "desired_kl": Key(
        0.01, "The KL divergence to aim for.", NON_NEGATIVE, only_with=_ADAPTIVE, only_warns=True
    ),
    "entropy_cost": Key(1e-2, "The weight of the entropy bonus."),
    "discounting": Key(0.97, "For each action.", SHARE),
    "reward_scaling": Key(1.0, "Multiplies the rewards that the critic learns."),
    "clipping_epsilon": Key(0.3, "How far the probability ratio may leave 1.", NON_NEGATIVE),
    "clipping_epsilon_value": Key(
        None,
        "How far the value may move, or a distributional critic's Huber threshold.",
        NON_NEGATIVE,
        float,
    ),
    "gae_lambda": Key(0.95, "Of generalized advantage estimation.", SHARE),
    "max_grad_norm": Key(None, "Clip the gradient to this norm.", POSITIVE, float),
    "normalize_advantage": Key(True, "Within each minibatch."),
    "normalize_observations_std_eps": Key(
        0.0, "Added to the normalizer's variance.", NON_NEGATIVE, shapes_policy=True
    ),
    "normalize_observations_mode": Key(
        "auto",
        "How the normalizer averages: welford, unless normalize_until_count needs ema.",
        ("auto", "welford", "ema"),
        shapes_policy=True,
    ),
    "normalize_until_count": Key(
        None,
        "Freeze the normalizer after this many observations.",
        COUNT,
        int,
        only_with=("normalize_observations_mode", "ema"),
    ),
    "vf_loss_coefficient": Key(0.5, "The weight of the critic's loss.", NON_NEGATIVE),
    "bootstrap_on_timeout": Key(False, 'Add the value to the reward at info["time_out"].'),
    "use_distributional_critic": Key(False, "Learn quantiles of the return.", shapes_policy=True),
    "vision": vision.KEY,
    "augment_pixels": Key(False, "Shift the pixels/* observations at random."),
}

_OWN_KEYS = {
    "num_timesteps": Key(2_000_000, "Env steps to train for.", COUNT),
    "stagger": keys.STAGGER,
    "refill": keys.REFILL,
    "num_resets_per_eval": Key(
        0,
        "Start all envs anew this often between evaluations. Kept state goes on.",
        NON_NEGATIVE,
    ),
    "restore_value_fn": Key(True, "With init_from, take the critic as well as the policy."),
}

_NETWORK_KEYS = {
    "policy_hidden_layer_sizes": networks.layer_sizes((32,) * 4, "the policy"),
    "value_hidden_layer_sizes": networks.layer_sizes((256,) * 5, "the critic"),
    "activation": networks.activation("swish"),
    "policy_obs_key": networks.POLICY_OBS_KEY,
    "value_obs_key": Key("state", "The entry that the critic reads."),
    **networks.DISTRIBUTION_KEYS,
    "mean_clip_scale": Key(None, "Softly bound the mean action.", POSITIVE, float, UNSQUASHED),
    "num_quantiles": Key(
        32, "Of the critic.", COUNT, only_with=("use_distributional_critic", True)
    ),
    **networks.initializer_keys("policy_network", "lecun_uniform"),
    **networks.initializer_keys("value_network", "lecun_uniform"),
    **networks.initializer_keys("mean", None, UNSQUASHED),
    **vision.NETWORK_KEYS,
}


class PPO(Algorithm):
    schema = Schema(
        "ppo",
        keys.SHARED | _OWN_KEYS | _ARGUMENTS | networks.section(_NETWORK_KEYS),
        trial=keys.TRIAL
        | {
            "num_timesteps": 640,
            "batch_size": 4,
            "num_minibatches": 2,
            "unroll_length": 20,
            "num_updates_per_batch": 1,
        },
        not_keys=brax_trainers.NOT_KEYS,
    )
    budget_key = "num_timesteps"
    short_run = 10_000_000  # Compiling sooner slows a small learner by a sixth.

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
            vision.settle(config)
        if config.learning_rate_schedule_min_lr > config.learning_rate_schedule_max_lr:
            raise SurefootError("learning_rate_schedule_min_lr must not be above its max_lr.")
        if not (config.restore_value_fn or config.init_from):
            raise SurefootError("restore_value_fn=false does nothing without init_from.")

    def check_training(self, config: ConfigDict) -> None:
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

    def check_sizes(self, config: ConfigDict) -> None:
        devices, unrolls = sizes.device_count(config), config.batch_size * config.num_minibatches
        if not (unrolls % config.num_envs or config.batch_size % devices):
            return
        unit = config.num_envs // math.gcd(config.num_envs, config.num_minibatches)
        fixes = [f"batch_size={sizes.nearest_multiple(config.batch_size, math.lcm(unit, devices))}"]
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

    def check_env(self, config: ConfigDict, env: Env, obs_shapes: Shapes) -> None:
        if config.augment_pixels and _without_pixels(obs_shapes) == obs_shapes:
            raise SurefootError("augment_pixels needs an observation named pixels/*. Turn it off.")
        if config.vision:
            vision.check_env(config, env)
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
            return vision.make_networks(config, obs_shapes, action_size)
        for key in ("policy_obs_key", "value_obs_key"):
            networks.shape_of(obs_shapes, config.network_factory[key], key)
        return make_ppo_networks(
            obs_shapes,
            action_size,
            use_distributional_critic=config.use_distributional_critic,
            **without(networks.factory_arguments(config), vision.NETWORK_KEYS),
        )

    def blank_params(self, config: ConfigDict, nets: PPONetworks, obs_shapes: Shapes) -> Params:
        std_eps, mode = config.normalize_observations_std_eps, config.normalize_observations_mode
        return {
            "normalizer": networks.blank_normalizer(_without_pixels(obs_shapes), std_eps, mode),
            "policy": networks.blank_params(nets.policy_network),
            "value": networks.blank_params(nets.value_network),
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
            learner, envs, metrics = run(state.learner, envs, state.keys)
            return TrainState(learner, envs, advance(state.keys)), metrics

        return Trainer(TrainState(*taken.arguments), epoch, lambda state: run.lower(*state[:3]))

    def params(self, learner: PyTree) -> Params:
        nets = learner.params
        return {"normalizer": learner.normalizer_params, "policy": nets.policy, "value": nets.value}

    def left_out_of_init_from(self, config: ConfigDict) -> Collection[str]:
        critic = ("network_factory.value_", "network_factory.num_quantiles", "use_distributional")
        its_keys = [name for name in self.schema.keys if name.startswith(critic)]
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


def _divisors(number: int) -> set[int]:
    small = (n for n in range(1, math.isqrt(number) + 1) if number % n == 0)
    return {divisor for n in small for divisor in (n, number // n)}


def _resets(config: ConfigDict) -> int:
    return config.num_resets_per_eval * max(config.num_evals - 1, 1)


def _reset_of(job: Job) -> Callable[[State, jax.Array], State]:
    def reset(earlier: State, key: jax.Array) -> State:
        key = jax.random.fold_in(key, _RESET_STREAM)
        with callers.resetting(earlier):
            return job.env.reset(jax.random.split(key, sizes.envs_per_device(job.config)))

    return jax.pmap(reset, axis_name="i")


def _without_pixels(obs_shapes: Shapes) -> Shapes:
    """As in Brax, pixels are not normalized."""
    if not isinstance(obs_shapes, Mapping):
        return obs_shapes
    return {key: shape for key, shape in obs_shapes.items() if not networks.is_image(key)}
