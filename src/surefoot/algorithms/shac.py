"""A short-horizon actor-critic (Xu et al., 2022): gradients through a window, then a critic."""

import math
from collections.abc import Mapping
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from surefoot.algorithms import brax_trainers, horizons, networks, shac_networks
from surefoot.algorithms.base import Algorithm, Budget, Job, Metrics, Trainer, TrainState
from surefoot.algorithms.networks import Networks, Params
from surefoot.algorithms.shac_networks import SHACNetworks
from surefoot.algorithms.shac_update import AXIS, Learner, Scheduled, Update, read_entries
from surefoot.config import keys, sizes
from surefoot.config.schema import COUNT, LIMIT, NON_NEGATIVE, POSITIVE, SHARE, Key, Needs, Schema
from surefoot.core.env import Env, Shapes
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings

# The gradient is divided by each observation's spread, so a constant one must not have none.
_VARIANCE_FLOOR = 1e-4

_KEYS = {
    "num_timesteps": Key(1_000_000, "Env steps to train for.", COUNT),
    "num_envs": keys.num_envs(32),
    "stagger": keys.STAGGER,
    **horizons.KEYS,
    "discounting": Key(0.99, "For each action.", SHARE),
    "reward_scaling": Key(1.0, "Multiplies the rewards that both networks learn from."),
    "learning_rate": Key(2e-3, "Adam's for the policy, at the first update.", POSITIVE),
    "critic_learning_rate": Key(2e-3, "Adam's for the critic, at the first update.", POSITIVE),
    "noise": Key(0.4, "The spread of the actions before their tanh, at first.", NON_NEGATIVE),
    "entropy_cost": Key(
        0.0, "Keeps actions off their limits, where they have no slope.", NON_NEGATIVE
    ),
    "decay_steps": Key(1_000_000, "Env steps over which the rates and the noise fall.", COUNT),
    "final_rate_share": Key(0.05, "What is left of both learning rates by then.", SHARE),
    "final_noise_share": Key(0.5, "What is left of the noise by then.", SHARE),
    "clip_quantile": Key(0.5, "Clip each env's gradient to this quantile of their norms.", SHARE),
    "max_gradient_norm": Key(1.0, "Clip each network's mean gradient to this norm.", LIMIT),
    "critic_steps": Key(16, "Gradient steps of the critic on each window.", COUNT),
    "td_lambda": Key(0.95, "Of the critic's targets.", SHARE),
    "tau": Key(0.2, "How far the target critic moves at each update.", SHARE),
}

_NETWORK_KEYS = {
    "policy_hidden_layer_sizes": networks.layer_sizes((64, 64), "the policy"),
    "value_hidden_layer_sizes": networks.layer_sizes((64, 64), "the critic"),
    "activation": networks.activation("elu"),
    "layer_norm": Key(True, "After each hidden layer."),
    "policy_obs_key": networks.POLICY_OBS_KEY,
    "value_obs_key": Key("state", "The entry of a dict observation that the critic reads."),
}


class SHAC(Algorithm):
    schema = Schema(
        "shac",
        keys.SHARED | _KEYS | networks.section(_NETWORK_KEYS),
        trial=keys.TRIAL | {"num_timesteps": 256, "horizon_length": 8},
        needs=Needs(gradients=True),
        not_keys=brax_trainers.NOT_KEYS,
    )
    budget_key = "num_timesteps"
    short_run = math.inf  # Compiling sooner does not slow a gradient through the physics.

    def settle(self, config: ConfigDict) -> None:
        horizons.require_two_decay_rates(config)

    def check_env(self, config: ConfigDict, env: Env, obs_shapes: Shapes) -> None:
        horizons.require_whole_actions(config)
        for key in ("policy_obs_key", "value_obs_key"):
            entry = config.network_factory[key]
            if entry != _NETWORK_KEYS[key].default and not isinstance(obs_shapes, Mapping):
                raise SurefootError(
                    f"network_factory.{key} is {entry!r}, but the env's observation is not a dict. "
                    "Remove that key."
                )

    def budget(self, config: ConfigDict) -> Budget:
        return Budget(config.num_timesteps, config.num_envs * config.horizon_length)

    def wrap_options(self, config: ConfigDict) -> Settings:
        return horizons.wrap_options(config) | {"stagger": config.stagger}

    def make_networks(
        self, config: ConfigDict, obs_shapes: Shapes, action_size: int
    ) -> SHACNetworks:
        return shac_networks.make(config, obs_shapes, action_size)

    def blank_params(self, config: ConfigDict, nets: Networks, obs_shapes: Shapes) -> Params:
        assert isinstance(nets, SHACNetworks)
        shapes = read_entries(config, obs_shapes)
        return {
            "normalizer": networks.blank_normalizer(shapes, _VARIANCE_FLOOR),
            "policy": networks.blank_params(nets.policy_network),
            "value": networks.blank_params(nets.value_network),
        }

    def start(self, job: Job) -> Trainer:
        config, devices = job.config, sizes.local_device_count(job.config)
        nets = cast(SHACNetworks, job.networks)
        update = Update(job.env, config, nets)

        def initial(shared_key: jax.Array, key: jax.Array) -> TrainState:
            policy_key, value_key = jax.random.split(shared_key)
            params = self.blank_params(config, nets, job.obs_shapes) | {
                "policy": nets.policy_network.init(policy_key),
                "value": nets.value_network.init(value_key),
            }
            key, env_key = jax.random.split(key)
            envs = job.env.reset(jax.random.split(env_key, sizes.envs_per_device(config)))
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
        return Trainer(state, epoch, lambda state: run.lower(state, schedule(0)))

    def params(self, learner: Learner) -> Params:
        return learner.params

    def with_params(self, job: Job, learner: Learner, params: Params, step: int) -> Learner:
        return learner._replace(params=params, target_value=params["value"])


def _scheduled(config: ConfigDict, steps: np.ndarray) -> Scheduled:
    """It does not depend on `num_timesteps`, so a run that is made longer equals a longer run."""

    def falling_to(share: float) -> np.ndarray:
        return np.interp(steps, (0, config.decay_steps), (1, share)).astype(np.float32)

    noise = config.noise * falling_to(config.final_noise_share)
    return Scheduled(falling_to(config.final_rate_share), noise)
