"""Brax's SAC."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.agents.sac import train as sac
from brax.training.agents.sac.networks import SACNetworks, make_sac_networks
from ml_collections import ConfigDict

from surefoot.algorithms import brax_trainers, networks
from surefoot.algorithms.base import Algorithm, Budget, Job, Metrics, Trainer, TrainState
from surefoot.algorithms.networks import Params
from surefoot.config import keys, sizes
from surefoot.config.schema import COUNT, NON_NEGATIVE, POSITIVE, SHARE, Key, Schema
from surefoot.core.env import Env, Shapes
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.upstream import trainers

_MAX_UPDATES_PER_EPOCH = 64  # An update is one step of the envs, so it is short.

# These go to Brax as they are.
_ARGUMENTS = {
    "num_envs": keys.num_envs(128),
    "batch_size": Key(512, "Transitions in each gradient step.", COUNT),
    "grad_updates_per_step": Key(8, "Gradient steps for each step of the envs.", COUNT),
    "learning_rate": Key(1e-3, "Adam's, for the policy and the critics.", POSITIVE),
    "discounting": Key(0.99, "For each action.", SHARE),
    "reward_scaling": Key(1.0, "Multiplies the rewards that the critics learn."),
    "tau": Key(0.005, "How far the target critics move at each gradient step.", SHARE),
    "min_replay_size": Key(8192, "Transitions to collect before learning.", NON_NEGATIVE),
    "max_replay_size": Key(1_048_576, "Transitions that the replay buffer holds.", COUNT),
}

_OWN_KEYS = {
    "num_timesteps": Key(1_000_000, "Env steps to train for.", COUNT),
    "stagger": keys.STAGGER,
}

_NETWORK_KEYS = {
    "hidden_layer_sizes": networks.layer_sizes((256, 256), "the policy and of each critic"),
    "activation": networks.activation("relu"),
    "policy_network_layer_norm": Key(False, "After each hidden layer of the policy."),
    "q_network_layer_norm": Key(False, "After each hidden layer of the critics."),
    "policy_obs_key": Key("state", "The entry of a dict observation that all networks read."),
    **networks.DISTRIBUTION_KEYS,
    **networks.initializer_keys("policy_network", "lecun_uniform"),
    **networks.initializer_keys("q_network", "lecun_uniform"),
}


class SAC(Algorithm):
    schema = Schema(
        "sac",
        keys.SHARED | _OWN_KEYS | _ARGUMENTS | networks.section(_NETWORK_KEYS),
        trial=keys.TRIAL
        | {
            "num_timesteps": 640,
            "batch_size": 16,
            "grad_updates_per_step": 1,
            "min_replay_size": 64,
            "max_replay_size": 1024,
        },
        not_keys=brax_trainers.NOT_KEYS,
    )
    budget_key = "num_timesteps"

    def check_sizes(self, config: ConfigDict) -> None:
        sizes.require_shared_evenly(config, "batch_size")
        needed = max(_prefill(config), config.num_envs)
        if config.max_replay_size < needed:
            raise SurefootError(
                f"max_replay_size={config.max_replay_size} cannot hold min_replay_size in whole "
                f"steps of num_envs. Set max_replay_size={needed} or more."
            )

    def check_env(self, config: ConfigDict, env: Env, obs_shapes: Shapes) -> None:
        if (warmup := self.budget(config).warmup_steps) >= config.num_timesteps:
            raise SurefootError(
                f"Filling the replay buffer takes {warmup} env steps, which leaves none of "
                f"num_timesteps={config.num_timesteps}. Raise that, or lower min_replay_size."
            )

    def budget(self, config: ConfigDict) -> Budget:
        return Budget(
            total_steps=config.num_timesteps,
            steps_per_update=config.num_envs * config.action_repeat,
            max_updates_per_epoch=_MAX_UPDATES_PER_EPOCH,
            warmup_steps=_prefill(config) * config.action_repeat,
        )

    def wrap_options(self, config: ConfigDict) -> Settings:
        return {"stagger": config.stagger}

    def make_networks(
        self, config: ConfigDict, obs_shapes: Shapes, action_size: int
    ) -> SACNetworks:
        arguments = networks.factory_arguments(config)
        (size,) = networks.shape_of(obs_shapes, arguments.pop("policy_obs_key"))
        return make_sac_networks(size, action_size, **arguments)

    def blank_params(self, config: ConfigDict, nets: SACNetworks, obs_shapes: Shapes) -> Params:
        shape = networks.shape_of(obs_shapes, config.network_factory.policy_obs_key)
        return {
            "normalizer": networks.blank_normalizer(shape),
            "policy": networks.blank_params(nets.policy_network),
            "q": networks.blank_params(nets.q_network),
            "log_alpha": jax.ShapeDtypeStruct((), jnp.float32),
        }

    def start(self, job: Job) -> Trainer:
        budget = self.budget(job.config)
        run, (learner, envs, replay, first_keys) = trainers.take_epoch(
            sac.train,
            brax_trainers.OneObservation(job),
            job.programs,
            prefilling=functools.partial(_with_saved_policy, job.params) if job.params else None,
            num_timesteps=budget.warmup_steps + job.updates_per_epoch * budget.steps_per_update,
            **brax_trainers.arguments(job, _ARGUMENTS),
        )
        advance = brax_trainers.key_after_epoch(job, splits=2)

        def epoch(state: TrainState, _step: int) -> tuple[TrainState, Metrics]:
            learner, envs, replay, metrics = run(
                state.learner, state.envs, state.replay, state.keys
            )
            return TrainState(learner, envs, advance(state.keys), replay), metrics

        def lower(state: TrainState) -> jax.stages.Lowered:
            return run.lower(state.learner, state.envs, state.replay, state.keys)

        return Trainer(TrainState(learner, envs, first_keys, replay), epoch, lower)

    def params(self, learner: PyTree) -> Params:
        return {
            "normalizer": learner.normalizer_params,
            "policy": learner.policy_params,
            "q": learner.q_params,
            "log_alpha": learner.alpha_params,
        }

    def with_params(self, job: Job, learner: PyTree, params: Params, step: int) -> PyTree:
        return learner.replace(
            normalizer_params=params["normalizer"],
            policy_params=params["policy"],
            q_params=params["q"],
            target_q_params=params["q"],
            alpha_params=params["log_alpha"],
        )


def _with_saved_policy(params: Params, learner: PyTree) -> PyTree:
    """Trained critics should not begin on the transitions of a random policy."""

    def placed(saved: np.ndarray, new: jax.Array) -> jax.Array:
        return jax.device_put(np.broadcast_to(saved, new.shape).astype(new.dtype), new.sharding)

    return learner.replace(
        normalizer_params=jax.tree.map(placed, params["normalizer"], learner.normalizer_params),
        policy_params=jax.tree.map(placed, params["policy"], learner.policy_params),
    )


def _prefill(config: ConfigDict) -> int:
    """Brax collects `min_replay_size` transitions in whole steps of all envs."""
    return -(-config.min_replay_size // config.num_envs) * config.num_envs
