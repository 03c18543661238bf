"""RSL-RL's PPO. Only training needs torch: the policy has a twin in JAX, for all the rest."""

import importlib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from types import ModuleType
from typing import Annotated, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from brax.training import distribution
from brax.training.acme.running_statistics import NestedMeanStd
from brax.training.networks import FeedForwardNetwork, make_policy_network
from ml_collections import ConfigDict

from surefoot.algorithms import networks
from surefoot.algorithms.base import Algorithm, Budget, Job, Trainer
from surefoot.algorithms.networks import Params
from surefoot.config import keys
from surefoot.config.schema import (
    SHAPES_POLICY,
    Count,
    Fraction,
    Must,
    NonNegative,
    OneOf,
    OnlyWith,
    Positive,
    Size,
)
from surefoot.core.env import Env, Shapes
from surefoot.core.errors import SurefootError, optional
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.upstream import rsl


@dataclass(frozen=True)
class _Arguments:
    """These go to RSL-RL's PPO as they are, and have its defaults."""

    num_learning_epochs: Size = 5
    """Passes over each batch."""
    num_mini_batches: Size = 4
    """Minibatches in each batch."""
    learning_rate: Positive = 1e-3
    """The optimizer's, at the start."""
    schedule: Literal["adaptive", "fixed"] = "adaptive"
    """Of the learning rate."""
    desired_kl: Annotated[Positive, OnlyWith("schedule", "adaptive")] = 0.01
    """The KL divergence to aim for."""
    optimizer: Literal["adam", "adamw", "sgd", "rmsprop"] = "adam"
    """One of torch's."""
    gamma: Fraction = 0.99
    """The discount for each action."""
    lam: Fraction = 0.95
    """Of generalized advantage estimation."""
    clip_param: Positive = 0.2
    """How far the probability ratio may leave 1."""
    use_clipped_value_loss: bool = True
    """Let the value move no further than clip_param."""
    value_loss_coef: NonNegative = 1.0
    """The weight of the critic's loss."""
    entropy_coef: NonNegative = 0.01
    """The weight of the entropy bonus."""
    max_grad_norm: Positive = 1.0
    """Clip each network's gradient to this norm."""
    normalize_advantage_per_mini_batch: bool = False
    """In place of over the whole batch."""
    use_mixed_precision: bool = False
    """Update the networks in bfloat16."""


@dataclass(frozen=True)
class _Networks(networks.NetworkConfig):
    activation: Annotated[str, OneOf(tuple(sorted(rsl.ACTIVATIONS)))] = "elu"
    policy_hidden_layer_sizes: networks.Layers = (128, 128)
    """The hidden layers of the actor."""
    value_hidden_layer_sizes: networks.Layers = (128, 128)
    """The hidden layers of the critic."""
    value_obs_key: str = "state"
    """The entry that the critic reads."""
    init_noise_std: Positive = 1.0
    """The std of the actions at the start."""
    noise_std_type: Literal["scalar", "log"] = "scalar"
    """How that is learned."""


@dataclass(frozen=True)
class RSLConfig(_Arguments, keys.Unrolling, keys.Config):
    max_iterations: Count = 300
    """Updates to train for."""
    num_envs: keys.NumEnvs = 256
    """Training envs."""
    num_steps_per_env: Size = 24
    """Actions that each env takes for an update."""
    clip_actions: Annotated[Positive | None, SHAPES_POLICY] = 1.0
    """Bound each action, as Playground's wrapper does. The saved policy does so too."""
    max_devices_per_host: Annotated[int, Must("1", lambda x: x == 1)] = 1
    """RSL-RL's runner has one."""
    network_factory: Annotated[_Networks, SHAPES_POLICY] = field(default_factory=_Networks)


_ARGUMENTS = [x.name for x in fields(_Arguments)]
_OTHER_NAMES = rsl.OTHER_NAMES | {f"algorithm.{name}": name for name in _ARGUMENTS}
_OTHER_NAMES |= {
    "num_timesteps": "max_iterations, each of num_envs * num_steps_per_env actions",
    "unroll_length": "num_steps_per_env",
    "discounting": "gamma",
    "entropy_cost": "entropy_coef",
    "save_interval": "num_evals, since each evaluation saves a checkpoint",
}


class _ClippedNormal(distribution.NormalDistribution):
    def __init__(self, action_size: int, bound: float | None) -> None:
        super().__init__(action_size)
        self._bound = bound

    def postprocess(self, event: jax.Array) -> jax.Array:
        return event if self._bound is None else jnp.clip(event, -self._bound, self._bound)


class _Twin(NamedTuple):
    policy_network: FeedForwardNetwork
    parametric_action_distribution: _ClippedNormal


class RSL(Algorithm):
    """Its `params` are torch's "actor" and "critic", and the twin's, which follow from them."""

    name, Config, budget_key = "rsl", RSLConfig, "max_iterations"
    trial = Algorithm.trial | {
        "max_iterations": 4,
        "num_steps_per_env": 20,
        "num_mini_batches": 2,
        "num_learning_epochs": 1,
    }
    not_keys: ClassVar = {name: f"set {own}" for name, own in _OTHER_NAMES.items()}
    needs_one_host = True
    short_run = 500

    def settle(self, config: ConfigDict) -> None:
        for key in ("policy_hidden_layer_sizes", "value_hidden_layer_sizes"):
            if not config.network_factory[key]:
                raise SurefootError(f"RSL-RL needs at least one layer in network_factory.{key}.")

    def check_training(self, config: ConfigDict) -> None:
        if os.environ.get("WORLD_SIZE", "1") != "1":
            raise SurefootError(
                "WORLD_SIZE is set, and `surefoot rsl` runs as one process. Under torchrun, give "
                "your own runner a surefoot.adapters.RslRlEnv for each GPU."
            )
        if (batch := config.num_envs * config.num_steps_per_env) < config.num_mini_batches:
            raise SurefootError(
                f"num_mini_batches={config.num_mini_batches} is more than the batch, num_envs * "
                f"num_steps_per_env = {batch}. Lower it."
            )

    def check_env(self, config: ConfigDict, env: Env, obs_shapes: Shapes) -> None:
        _torch_side()  # Before anything is written. A config alone resolves without torch.

    def budget(self, config: ConfigDict) -> Budget:
        steps = config.num_envs * config.num_steps_per_env * config.action_repeat
        return Budget(config.max_iterations * steps, steps)

    def wrap_options(self, config: ConfigDict) -> Settings:
        return {"stagger": config.stagger, "refill": config.refill}

    def make_networks(self, config: ConfigDict, obs_shapes: Shapes, action_size: int) -> _Twin:
        arguments = networks.factory_arguments(config)
        normalize = arguments["preprocess_observations_fn"]
        policy = make_policy_network(
            action_size,
            _input_size(config, obs_shapes, "policy"),
            # Unlike Brax, RSL-RL normalizes integers too.
            lambda obs, statistics: normalize(obs.astype(jnp.float32), statistics),
            arguments["policy_hidden_layer_sizes"],
            arguments["activation"],
            distribution_type="normal",
        )
        return _Twin(policy, _ClippedNormal(action_size, config.clip_actions))

    def abstract_params(
        self, config: ConfigDict, nets: networks.Networks, obs_shapes: Shapes
    ) -> Params:
        section = config.network_factory

        def model(role: str, outputs: int, noise_type: str | None) -> rsl.StateDict:
            hidden = section[f"{role}_hidden_layer_sizes"]
            widths = (_input_size(config, obs_shapes, role), *hidden, outputs)
            return rsl.blank_model(widths, config.normalize_observations, noise_type)

        features = jax.ShapeDtypeStruct((_input_size(config, obs_shapes, "policy"),), np.float32)
        actions = nets.parametric_action_distribution.param_size
        return {
            "actor": model("policy", actions, section.noise_std_type),
            "critic": model("value", 1, None),
            "normalizer": NestedMeanStd(features, features),
            "policy": networks.abstract_params(nets.policy_network),
        }

    def start(self, job: Job) -> Trainer:
        return _torch_side().start(job, _train_cfg(job.config, job.obs_shapes))

    def params(self, learner: PyTree) -> Params:
        actor = learner["actor"]
        *hidden, last = ({"kernel": w.T, "bias": bias} for w, bias in rsl.layers_of(actor))
        noise = rsl.noise_of(actor)
        layers = {f"hidden_{i}": layer for i, layer in enumerate(hidden)}
        policy = {"MLP_0": layers, "Dense_0": last, "std_param": {"value": noise.clip(1e-6)}}
        ones = np.ones(len(hidden[0]["kernel"]), np.float32)
        normalizer = NestedMeanStd(0 * ones, ones)
        if rsl.MEAN in actor:
            normalizer = NestedMeanStd(actor[rsl.MEAN][0], actor[rsl.STD][0] + rsl.NORMALIZER_EPS)
        twin = {"normalizer": normalizer, "policy": {"params": policy}}
        return {"actor": actor, "critic": learner["critic"]} | twin

    def with_params(self, job: Job, learner: PyTree, params: Params, step: int) -> PyTree:
        return learner | {"actor": params["actor"], "critic": params["critic"]}

    def with_changes(self, config: ConfigDict, learner: PyTree, changed: Collection[str]) -> PyTree:
        if "learning_rate" not in changed and config.schedule == "adaptive":
            return learner
        return learner | {"learning_rate": rsl.halves(config.learning_rate, np.float64)}

    def own_files(
        self, config: ConfigDict, obs_shapes: Shapes, learner: PyTree, step: int
    ) -> dict[str, bytes]:
        updates = step // self.budget(config).steps_per_update
        return _torch_side().as_saved(learner, _train_cfg(config, obs_shapes), updates)


def _torch_side() -> ModuleType:
    optional("rsl_rl.runners", "rsl")
    return importlib.import_module("surefoot.algorithms.rsl_runner")


def _train_cfg(config: ConfigDict, obs_shapes: Shapes) -> Settings:
    return rsl.train_cfg(config.to_dict(), _ARGUMENTS, isinstance(obs_shapes, Mapping))


def _input_size(config: ConfigDict, obs_shapes: Shapes, role: str) -> int:
    key = f"{role}_obs_key"
    return networks.shape_of(obs_shapes, config.network_factory[key], key)[0]
