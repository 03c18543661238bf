"""A trained policy, as a function from observation to action."""

import functools
import os
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from surefoot import algorithms
from surefoot.algorithms import networks, symmetric
from surefoot.config import stored_code
from surefoot.config.resolution import settle_from_env
from surefoot.core import nested
from surefoot.core.env import Env, Observation
from surefoot.core.errors import SurefootError
from surefoot.core.mirror import Mirror
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree, is_float
from surefoot.envs import building, objects
from surefoot.faults.detection import representable
from surefoot.runs import checkpoints
from surefoot.train import deployment, environments, transfer
from surefoot.train.interface import Interface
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
            A policy with vision also reads every entry named `pixels/*`.
        obs_size: the number of values that it reads.
        action_size: the length of an action.
        mirror: with whose image the network is averaged, or None.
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
        self.obs_key: str | None = key if key and isinstance(shapes, Mapping) else None
        self.obs_shapes = networks.policy_shapes(self.config, shapes)
        self.obs_size = networks.size_of(self.obs_shapes)
        self.networks = algorithm.make_networks(self.config, shapes, self.action_size)
        self.mirror = Mirror.from_json(header.mirror) if header.mirror else None
        self.networks = symmetric.averaged(
            self.networks, self.config, self.mirror, header.observation_terms
        )
        template = algorithm.abstract_params(self.config, self.networks, shapes)
        stored = checkpoint.fill({part: template[part] for part in ("normalizer", "policy")})
        self.params = networks.policy_params(self.config, stored)
        self._act = jax.jit(self._guarded, static_argnums=0)
        # Brax's trainers pass integers on as they are. Older checkpoints hold statistics of them.
        self._has_integer_obs: bool | None = False
        if self.config.algorithm != "rsl":
            self._note_dtype(header.has_integer_obs)

    def __call__(self, obs: Observations) -> jax.Array:
        return self.with_flag(obs)[0]

    def with_flag(self, obs: Observations) -> tuple[jax.Array, jax.Array]:
        """Returns the action, and for each observation whether it was replaced by the safe one.

        A dict observation needs only the policy's own entry, which may also be passed bare.
        """
        return self._act(self._skips_normalizer(obs), self._own_entry(obs))

    def sample(self, obs: Observations, key: jax.Array) -> jax.Array:
        """Returns an action with training's exploration noise, and the same guard."""
        return self._act(self._skips_normalizer(obs), self._own_entry(obs), key)[0]

    def as_evaluated(self, obs: Observations, key: jax.Array) -> jax.Array:
        return self(obs) if self.config.deterministic_eval else self.sample(obs, key)

    def _note_dtype(self, has_integer_obs: bool | None) -> None:
        self._has_integer_obs = has_integer_obs
        if has_integer_obs:
            self.params = self._unnormalized()

    def _unnormalized(self) -> networks.Params:
        normalizer = self.params["normalizer"]

        def filled(statistic: PyTree, value: float) -> PyTree:
            if not isinstance(statistic, Mapping):
                return np.full_like(statistic, value)
            return {k: filled(x, value) if k == self.obs_key else x for k, x in statistic.items()}

        plain = normalizer.replace(mean=filled(normalizer.mean, 0), std=filled(normalizer.std, 1))
        return self.params | {"normalizer": plain}

    def _skips_normalizer(self, obs: Observations) -> bool:
        """Where the checkpoint does not say, an array's own dtype does, as it does in Brax."""
        own = obs.get(self.obs_key or "") if isinstance(obs, Mapping) else obs
        is_integer = isinstance(own, np.ndarray | jax.Array) and not is_float(own)
        return is_integer if self._has_integer_obs is None else self._has_integer_obs

    def _own_entry(self, obs: Observations) -> Observation:
        if isinstance(self.obs_shapes, Mapping):
            return _entries(obs, self.obs_shapes)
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
        config = nested.as_config(self.config.to_dict())  # A copy, with its globs in their order.
        self.require_known_code({} if env is None else {"env": None})
        spec = environments.spec(config, 1) | {"inject": {}}
        if env is None:
            require_env(self.checkpoint)
        else:
            env, spec["wrappers"] = building.without_repeats(env, spec)
            spec["env"] = objects.env_label(env)
        is_handed_over = env is not None
        config.eval_env = None  # This is the training env, and is compared with that.
        env = environments.single(spec, env, environments.recorded_in(self.checkpoint))
        if config.episode_length is None:  # Brax does not save it.
            settle_from_env(config, env)
        self.require_fit(env, config, is_handed_over)
        options = environments.guard_options(config)
        env = ReportOverflow(Precision(env, config.precision))
        env = Sanitize(TerminateOnFault(env, **options), options["bounds"])
        return Episode(env, config.episode_length, config.action_repeat)

    def require_known_code(self, given: Settings) -> None:
        """Before its training env is built. `given` replaces the run's own names."""
        names = {"env": self.config.env, "wrappers.own": self.config.wrappers.own}
        stored_code.require_known(names | given, given, self.checkpoint.move)

    def require_fit(self, env: Env, config: ConfigDict, is_handed_over: bool) -> None:
        """Refuses a single env, built from this config, on which it would not act as it did."""
        obs = environments.observation_types(env, config.precision)
        whole = environments.shapes_of(obs)
        layout = transfer.Layout(whole, deployment.terms_of(env, whole))
        describe = functools.partial(deployment.describe, env, config, self.obs_key, whole)
        Interface(env, config, layout, describe, is_handed_over).require_fit(self.checkpoint, "act")
        shapes = networks.policy_shapes(config, whole)
        if self._has_integer_obs is None:
            self._note_dtype(environments.is_integer(obs, config))
        for verb, what, ours, theirs in (
            ("gives", "actions", self.action_size, env.action_size),
            ("reads", "observations", self.obs_size, networks.size_of(shapes)),
        ):
            if ours != theirs:
                raise SurefootError(
                    f"The policy {verb} {ours} {what}, and {config.eval_env or config.env} has "
                    f"{theirs}. Use the env that it was trained for."
                )

    @property
    def obs_bound(self) -> float:
        return representable(self.config.faults.bounds.obs, np.float32(0))

    def _guarded(
        self, skips_normalizer: bool, obs: Observation, key: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        def is_bad(x: jax.Array, shape: Sequence[int]) -> jax.Array:
            return ~(jnp.abs(x) <= self.obs_bound).all(axis=range(-len(shape), 0))

        def zeroed(x: jax.Array) -> jax.Array:
            return jnp.where(jnp.expand_dims(bad, range(bad.ndim, x.ndim)), 0, x)

        bad = jax.tree.reduce(jnp.logical_or, jax.tree.map(is_bad, obs, self.obs_shapes))
        with jax.default_matmul_precision(self._precision):
            params = self._unnormalized() if skips_normalizer else self.params
            action = networks.act(self.networks, params, jax.tree.map(zeroed, obs), key)
        bad |= ~jnp.isfinite(action).all(axis=-1)
        return zeroed(action), bad


def require_env(checkpoint: checkpoints.Checkpoint) -> None:
    if not checkpoint.header.config["env"]:
        raise SurefootError(
            f"Brax does not save which env {checkpoint.path} is for. Name it, as in "
            "--config.env=Go1JoystickFlatTerrain, or from Python pass it as `env`."
        )


def _entries(obs: Observations, shapes: Mapping[str, Sequence[int]]) -> dict[str, jax.Array]:
    entries = {}
    for name, shape in shapes.items():
        if not isinstance(obs, Mapping) or name not in obs:
            raise SurefootError(f"This policy reads a dict with the keys {list(shapes)}.")
        entries[name] = jnp.asarray(obs[name], jnp.float32)
        if entries[name].shape[-len(shape) :] != shape:
            raise SurefootError(
                f"This policy reads {name!r} with the shape {shape}; got {entries[name].shape}."
            )
    return entries


def load_policy(run: str | os.PathLike[str], checkpoint: checkpoints.Which = "latest") -> Policy:
    """Opens a run's "latest" or "best" policy.

    `run` may also be one checkpoint's folder, or where Brax's own PPO or SAC saved theirs.
    """
    return Policy(checkpoints.loaded(run, checkpoint))
