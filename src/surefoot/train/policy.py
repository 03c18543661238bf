"""A trained policy, as a function from observation to action."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from surefoot import nested
from surefoot.envs import recipes
from surefoot.errors import SurefootError
from surefoot.train import algorithms, checkpoints, defaults, environments, networks
from surefoot.train.config import recipe
from surefoot.wrappers import Episode, Precision, ReportOverflow, Sanitize, TerminateOnFault
from surefoot.wrappers.faults import representable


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
        self.checkpoint = checkpoint
        self.step: int = checkpoint.step
        self.config = _with_defaults(header["config"])
        self.action_size: int = header["action_size"]
        self._precision = header["matmul_precision"]

        shapes, key = header["obs_shapes"], self.config.network_factory.policy_obs_key
        self.obs_key: str | None = key if isinstance(shapes, Mapping) else None
        (self.obs_size,) = networks.shape_of(shapes, key)
        whole = networks.build(self.config, shapes, self.action_size)
        stored = checkpoint.fill(algorithms.blank_params(self.config, whole, shapes))
        normalizer = stored["normalizer"]
        if isinstance(normalizer.mean, Mapping):
            parts = ("mean", "std", "summed_variance")
            normalizer = normalizer.replace(**{x: getattr(normalizer, x)[key] for x in parts})
        self.params = {"normalizer": normalizer, "policy": stored["policy"]}
        self._networks = networks.build(self.config, (self.obs_size,), self.action_size)
        self._act = jax.jit(self._guarded)

    def __call__(self, obs: Any) -> jax.Array:
        return self.with_flag(obs)[0]

    def with_flag(self, obs: Any) -> tuple[jax.Array, jax.Array]:
        """Returns the action, and for each observation whether it was replaced by the safe one.

        A dict observation needs only the policy's own entry, which may also be passed bare.
        """
        if isinstance(obs, Mapping):
            if self.obs_key not in obs:
                wanted = f"the entry {self.obs_key!r}" if self.obs_key else "a flat array"
                raise SurefootError(f"This policy reads {wanted}; got the keys {list(obs)}.")
            obs = obs[self.obs_key]
        obs = jnp.asarray(obs, jnp.float32)
        if obs.shape[-1:] != (self.obs_size,):
            raise SurefootError(
                f"This policy reads {self.obs_size} values in the last axis; got shape {obs.shape}."
            )
        return self._act(obs)

    def make_env(self) -> Any:
        """Returns one unbatched env with the run's precision, guard and action repeat."""
        env = recipes.build(recipe(self.config, 1) | {"inject": {}})
        options = environments.guard_options(self.config)
        env = ReportOverflow(Precision(env, self.config.precision))
        env = Sanitize(TerminateOnFault(env, **options), options["bounds"])
        return Episode(env, self.config.episode_length, self.config.action_repeat)

    @property
    def obs_bound(self) -> float:
        return representable(self.config.faults.bounds.obs, np.float32(0))

    def _guarded(self, obs: jax.Array) -> tuple[jax.Array, jax.Array]:
        bad = ~(jnp.abs(obs) <= self.obs_bound).all(axis=-1, keepdims=True)
        with jax.default_matmul_precision(self._precision):
            output = self._networks.policy_network.apply(
                self.params["normalizer"], self.params["policy"], jnp.where(bad, 0, obs)
            )
        action = self._networks.parametric_action_distribution.mode(output)
        bad |= ~jnp.isfinite(action).all(axis=-1, keepdims=True)
        return jnp.where(bad, 0, action), bad[..., 0]


def load_policy(run: str | os.PathLike[str], checkpoint: checkpoints.Which = "latest") -> Policy:
    """Opens a run's "latest" or "best" policy. `run` may also be one checkpoint's folder."""
    return Policy(checkpoints.find(run, checkpoint))


def _with_defaults(stored: dict[str, Any]) -> ConfigDict:
    """Fills in the keys that were added after the run was written."""
    values = defaults.values(stored["algorithm"]) | nested.flatten(stored)
    return ConfigDict({"env_overrides": {}} | nested.unflatten(values))
