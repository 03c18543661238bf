"""What the algorithms with an update of our own share: SHAC and FastSAC."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.acme import running_statistics
from brax.training.acme.running_statistics import RunningStatisticsState
from brax.training.distribution import NormalTanhDistribution
from brax.training.networks import MLP, FeedForwardNetwork, normalizer_select
from ml_collections import ConfigDict

from surefoot.algorithms import networks
from surefoot.algorithms.base import Job, Metrics, Trainer, TrainState
from surefoot.config import resolution
from surefoot.core.env import Observation, Shapes, State
from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree
from surefoot.upstream.normalizers import repaired_update

AXIS = "i"
# Both follow a gradient through the normalizer, so a constant observation must not have no std.
_VARIANCE_FLOOR = 1e-4
_HEAD_SCALE = 0.01  # So that a robot begins near its default pose.


@dataclass(frozen=True)
class ActorCritic:
    policy_network: FeedForwardNetwork
    value_network: FeedForwardNetwork
    parametric_action_distribution: NormalTanhDistribution
    obs_keys: tuple[str, str]  # The policy's and the critic's.

    def entries(self, obs: PyTree) -> PyTree:
        """Those of an observation, or of its shapes, that either network reads."""
        return {key: obs[key] for key in self.obs_keys} if isinstance(obs, Mapping) else obs

    def abstract_params(self, obs_shapes: Shapes) -> networks.Params:
        return {
            "normalizer": networks.init_normalizer(self.entries(obs_shapes), _VARIANCE_FLOOR),
            "policy": networks.abstract_params(self.policy_network),
            "value": networks.abstract_params(self.value_network),
        }

    def initial_weights(self, key: jax.Array) -> networks.Params:
        policy_key, value_key = jax.random.split(key)
        return {
            "policy": self.policy_network.init(policy_key),
            "value": self.value_network.init(value_key),
        }


def mlp(
    config: ConfigDict, obs_shapes: Shapes, whose: str, outputs: int, action_size: int = 0
) -> FeedForwardNetwork:
    """The "policy" or the "value" network. With an `action_size`, it also takes an action."""
    settings = networks.factory_arguments(config)
    obs_key = networks.key_of(config, obs_shapes, whose)
    (size,) = networks.shape_of(obs_shapes, obs_key, f"{whose}_obs_key")
    module = MLP(
        layer_sizes=[*settings[f"{whose}_hidden_layer_sizes"], outputs],
        activation=settings["activation"],
        output_kernel_init=jax.nn.initializers.orthogonal(_HEAD_SCALE),
        layer_norm=settings["layer_norm"],
    )

    def init(key: jax.Array) -> PyTree:
        return module.init(key, jnp.zeros(size + action_size, jnp.float32))

    def apply(normalizer: PyTree, params: PyTree, obs: Observation, *more: jax.Array) -> jax.Array:
        if isinstance(normalizer.mean, dict):
            normalizer = normalizer_select(normalizer, obs_key)
        own = settings["preprocess_observations_fn"](networks.entry_of(obs, obs_key), normalizer)
        return module.apply(params, jnp.concatenate([own, *more], axis=-1))

    return FeedForwardNetwork(init, apply)


def refuse_idle_obs_keys(config: ConfigDict, obs_shapes: Shapes, usual: Iterable[str]) -> None:
    for key in ("policy_obs_key", "value_obs_key"):
        entry = config.network_factory[key]
        if entry not in usual and not isinstance(obs_shapes, Mapping):
            raise SurefootError(
                f"network_factory.{key} is {entry!r}, but the env's observation is not a dict. "
                "Remove that key."
            )


def updated_normalizer(
    config: ConfigDict, normalizer: RunningStatisticsState, obs: Observation
) -> RunningStatisticsState:
    if not config.normalize_observations:
        return normalizer
    updated = repaired_update(running_statistics.update, normalizer, obs, pmap_axis_name=AXIS)
    return jax.tree.map(lambda x, y: x.astype(y.dtype), updated, normalizer)


def falling_to(config: ConfigDict, fraction: float, steps: np.ndarray) -> np.ndarray:
    """It does not depend on `num_timesteps`, so a run that is made longer equals a longer run."""
    return np.interp(steps, (0, config.decay_steps), (1, fraction)).astype(np.float32)


def trainer(
    job: Job,
    steps_per_update: int,
    new_learner: Callable[[jax.Array], PyTree],
    update: Callable[[TrainState, PyTree], tuple[TrainState, Metrics]],
    schedule: Callable[[np.ndarray], PyTree],
    new_replay: Callable[[State], PyTree] = lambda _: None,
) -> Trainer:
    """`update` runs on each device, with what `schedule` makes of the steps taken before it."""
    devices = resolution.local_device_count(job.config)

    def initial(shared_key: jax.Array, key: jax.Array) -> TrainState:
        key, env_key = jax.random.split(key)
        envs = job.env.reset(jax.random.split(env_key, resolution.envs_per_device(job.config)))
        # A weak type would be gone after the first epoch, and the second would compile again.
        learner = jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), new_learner(shared_key))
        return TrainState(learner, envs, key, new_replay(envs))

    run = jax.pmap(lambda *xs: jax.lax.scan(update, *xs), AXIS, donate_argnums=0)

    def epoch(state: TrainState, step: int) -> tuple[TrainState, Metrics]:
        steps = step + np.arange(job.updates_per_epoch) * steps_per_update
        return run(state, schedule(np.tile(steps, (devices, 1))))

    shared_key, key = jax.random.split(jax.random.PRNGKey(job.seed))
    own_keys = jax.random.split(jax.random.fold_in(key, jax.process_index()), devices)
    begin = job.programs.setdefault("initial", jax.pmap(initial, AXIS))
    return Trainer(TrainState(*begin(jnp.tile(shared_key, (devices, 1)), own_keys)), epoch)
