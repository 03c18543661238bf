"""A trained policy, as a function from observation to action."""

import os
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from surefoot import algorithms
from surefoot.algorithms import networks
from surefoot.core.env import Env
from surefoot.core.errors import SurefootError
from surefoot.envs import objects, recipes
from surefoot.faults.detection import representable
from surefoot.runs import checkpoints
from surefoot.train import environments, recorded_envs
from surefoot.wrappers import Episode, Precision, ReportOverflow, Sanitize, TerminateOnFault

Observations = ArrayLike | Mapping[str, ArrayLike]


class Policy:
    """Maps observations to deterministic actions, with any leading batch axes or none.

    It holds the normalizer and the matmul precision of training. An observation that training would
    have called a fault gets the safe action, all zeros; `with_flag` tells you when.

    Attributes:
        config: the run's config.
        step: how many env steps it was trained for.
        obs_key: the entry of a dict observation that it reads, or None for flat observations.
        obs_size: the length of that observation.
        action_size: the length of an action.
        params: the `normalizer` of that observation, and the `policy` network's parameters.
    """

    def __init__(self, checkpoint: checkpoints.Checkpoint) -> None:
        header = checkpoint.header
        algorithm = algorithms.named(header.config["algorithm"])
        self.checkpoint = checkpoint
        self.step = checkpoint.step
        self.config = algorithm.stored(header.config)
        self.action_size = header.action_size
        self._precision = header.matmul_precision

        shapes, key = header.obs_shapes, self.config.network_factory.policy_obs_key
        self.obs_key: str | None = key if isinstance(shapes, Mapping) else None
        (self.obs_size,) = networks.shape_of(shapes, key)
        self._networks = algorithm.make_networks(self.config, shapes, self.action_size)
        stored = checkpoint.fill(algorithm.blank_params(self.config, self._networks, shapes))
        self.params = networks.policy_params(stored, key)
        self._act = jax.jit(self._guarded)

    def __call__(self, obs: Observations) -> jax.Array:
        return self.with_flag(obs)[0]

    def with_flag(self, obs: Observations) -> tuple[jax.Array, jax.Array]:
        """Returns the action, and for each observation whether it was replaced by the safe one.

        A dict observation needs only the policy's own entry, which may also be passed bare.
        """
        return self._act(self._own_entry(obs))

    def sample(self, obs: Observations, key: jax.Array) -> jax.Array:
        """Returns an action with training's exploration noise, and the same guard."""
        return self._act(self._own_entry(obs), key)[0]

    def _own_entry(self, obs: Observations) -> jax.Array:
        if isinstance(obs, Mapping):
            if self.obs_key is None or self.obs_key not in obs:
                wanted = f"the entry {self.obs_key!r}" if self.obs_key else "a flat array"
                raise SurefootError(f"This policy reads {wanted}; got the keys {list(obs)}.")
            obs = obs[self.obs_key]
        obs = jnp.asarray(obs, jnp.float32)
        if obs.shape[-1:] != (self.obs_size,):
            raise SurefootError(
                f"This policy reads {self.obs_size} values in the last axis; got shape {obs.shape}."
            )
        return obs

    def make_env(self, env: Env | None = None) -> Env:
        """Returns one unbatched env with the run's wrappers, precision, guard and action repeat.

        `env` is the one that `fit` was given, where the run cannot rebuild it.
        """
        recipe = environments.recipe(self.config, 1) | {"inject": {}}
        if env is not None:
            env = recipes.without_repeats(env, recipe)
            recipe["env"] = objects.env_label(env)
        env = recorded_envs.single(recipe, env, recorded_envs.recorded_in(self.checkpoint))
        options = environments.guard_options(self.config)
        env = ReportOverflow(Precision(env, self.config.precision))
        env = Sanitize(TerminateOnFault(env, **options), options["bounds"])
        return Episode(env, self.config.episode_length, self.config.action_repeat)

    @property
    def obs_bound(self) -> float:
        return representable(self.config.faults.bounds.obs, np.float32(0))

    def _guarded(self, obs: jax.Array, key: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        bad = ~(jnp.abs(obs) <= self.obs_bound).all(axis=-1, keepdims=True)
        with jax.default_matmul_precision(self._precision):
            action = networks.act(self._networks, self.params, jnp.where(bad, 0, obs), key)
        bad |= ~jnp.isfinite(action).all(axis=-1, keepdims=True)
        return jnp.where(bad, 0, action), bad[..., 0]


def load_policy(run: str | os.PathLike[str], checkpoint: checkpoints.Which = "latest") -> Policy:
    """Opens a run's "latest" or "best" policy. `run` may also be one checkpoint's folder."""
    return Policy(checkpoints.find(run, checkpoint))
