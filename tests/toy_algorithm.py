"""The least that the training loop needs of an algorithm. It compiles in a moment."""

from dataclasses import dataclass, field
from typing import Annotated

import jax
import jax.numpy as jnp
from brax.training.agents.apg.networks import make_apg_networks

from surefoot.algorithms import networks
from surefoot.algorithms.base import Algorithm, Budget, Trainer, TrainState
from surefoot.config import keys, resolution
from surefoot.config.schema import SHAPES_POLICY, Count, Finite


@dataclass(frozen=True)
class Networks(networks.NetworkConfig):
    activation: networks.Activation = "tanh"
    hidden_layer_sizes: networks.Layers = (2,)
    """The hidden layers of the policy."""


@dataclass(frozen=True)
class GreedyConfig(keys.Staggering, keys.Config):
    num_timesteps: Count = 1280
    """Env steps to train for."""
    num_envs: keys.NumEnvs = 16
    """Training envs, over all devices."""
    learning_rate: Finite = 0.3
    """Of the gradient ascent."""
    network_factory: Annotated[Networks, SHAPES_POLICY] = field(default_factory=Networks)


class Greedy(Algorithm):
    """Climbs the gradient of the very next reward, with momentum. It is made for `Slider`."""

    name, Config, budget_key = "toy", GreedyConfig, "num_timesteps"

    def budget(self, config):
        return Budget(config.num_timesteps, config.num_envs * config.action_repeat)

    def wrap_options(self, config):
        return {"stagger": config.stagger}

    def make_networks(self, config, obs_shapes, action_size):
        arguments = networks.factory_arguments(config)
        (size,) = networks.shape_of(obs_shapes, arguments.pop("policy_obs_key"))
        return make_apg_networks(size, action_size, layer_norm=False, **arguments)

    def abstract_params(self, config, nets, obs_shapes):
        shape = networks.shape_of(obs_shapes, config.network_factory.policy_obs_key)
        policy = networks.abstract_params(nets.policy_network)
        return {"normalizer": networks.init_normalizer(shape), "policy": policy}

    def start(self, job):
        blank = self.abstract_params(job.config, job.networks, job.obs_shapes)

        def initial(key):
            normalizer = blank["normalizer"].replace(mean=blank["normalizer"].mean + 100)
            policy = jax.tree.map(lambda x: jnp.full(x.shape, 0.3), blank["policy"])
            params = {"normalizer": normalizer, "policy": policy}
            learner = {"params": params, "momentum": jax.tree.map(jnp.zeros_like, policy)}
            envs = job.env.reset(jax.random.split(key, resolution.envs_per_device(job.config)))
            return TrainState(jax.tree.map(lambda x: x + jnp.zeros_like(x), learner), envs, key)

        def update(state, _):
            key, noise = jax.random.split(state.keys)
            params = state.learner["params"]

            def reward(policy):
                obs = networks.entry_of(state.envs.obs, job.config.network_factory.policy_obs_key)
                action = networks.act(job.networks, params | {"policy": policy}, obs, noise)
                envs = job.env.step(state.envs, action)
                return envs.reward.mean(), envs

            gradient, envs = jax.grad(reward, has_aux=True)(params["policy"])
            gradient = jax.lax.pmean(jax.tree.map(jnp.nan_to_num, gradient), "i")
            momentum = jax.tree.map(lambda m, g: 0.8 * m + g, state.learner["momentum"], gradient)
            rate = job.config.learning_rate
            policy = jax.tree.map(lambda x, m: x + rate * m, params["policy"], momentum)
            learner = {"params": params | {"policy": policy}, "momentum": momentum}
            return TrainState(learner, envs, key), {"reward": envs.reward.mean()}

        epoch = jax.pmap(lambda x: jax.lax.scan(update, x, length=job.updates_per_epoch), "i")
        key = jax.random.fold_in(jax.random.PRNGKey(job.seed), jax.process_index())
        state = jax.pmap(initial, "i")(
            jax.random.split(key, resolution.local_device_count(job.config))
        )
        return Trainer(state, lambda state, _step: epoch(state))

    def params(self, learner):
        return learner["params"]

    def with_params(self, job, learner, params, step):
        return learner | {"params": params}
