"""One update of FastSAC on one device: an unroll into the buffer, then gradient steps from it.

The critics give a categorical distribution of the return, as a fraction of the largest return
that was lately seen. So no setting depends on the size of the rewards.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from brax.training.types import Transition
from ml_collections import ConfigDict

from surefoot.algorithms.base import Metrics, TrainState
from surefoot.algorithms.networks import Params
from surefoot.algorithms.own_trainers import AXIS, ActorCritic, updated_normalizer
from surefoot.algorithms.replay import Replay, Steps
from surefoot.core.env import Observation, State
from surefoot.core.mirror import Mirror
from surefoot.core.nested import Settings
from surefoot.core.terms import POLICY_KEY
from surefoot.core.trees import PyTree, cast_floats
from surefoot.faults import runaways
from surefoot.wrappers import AutoReset

SUPPORT = 5.0  # The critics' values lie within plus or minus this, which is `return_bound`.
_FORGETTING = 0.9997  # Of that bound, for each step.
_SPIKE = 30  # Times the usual return. With more room, one spike would flatten all the rest.
_HOLDS = np.arange(1, 17)  # The steps for which noise may be held. Each has a weight of 1 / n².
_ADAM = optax.scale_by_adam()


class Learner(NamedTuple):
    params: Params  # With "log_alpha" and "return_bound".
    target_value: PyTree
    optimizers: dict[str, optax.OptState]  # By the entry of `params`.

    @classmethod
    def new(cls, params: Params) -> "Learner":
        optimizers = {name: _ADAM.init(params[name]) for name in ("policy", "value", "log_alpha")}
        return cls(params, params["value"], optimizers)

    def descended(self, name: str, gradient: PyTree, rate: jax.Array) -> "Learner":
        direction, optimizer = _ADAM.update(jax.lax.pmean(gradient, AXIS), self.optimizers[name])
        moved = optax.apply_updates(self.params[name], optax.tree.scale(-rate, direction))
        return self._replace(
            params=self.params | {name: moved}, optimizers=self.optimizers | {name: optimizer}
        )


class Experience(NamedTuple):
    buffer: Replay
    returns: jax.Array  # Each env's discounted sum of its rewards so far.


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    env: AutoReset
    config: ConfigDict
    nets: ActorCritic
    mirror: Mirror | None
    terms: Mapping[str, list[Settings]]  # Of each observation.

    def __call__(self, state: TrainState, rate_fraction: jax.Array) -> tuple[TrainState, Metrics]:
        config, params = self.config, state.learner.params
        key, acting_key, learning_key = jax.random.split(state.keys, 3)
        envs, steps, is_penalized = self._collected(params, state.envs, acting_key)
        buffer = state.replay.buffer.with_unroll(steps)

        returns, largest = largest_return(
            state.replay.returns, steps, is_penalized, config.discounting
        )
        earlier = params["return_bound"] * _FORGETTING**config.unroll_length
        params = params | {"return_bound": jnp.maximum(earlier, jax.lax.pmax(largest, AXIS))}
        params["normalizer"] = updated_normalizer(config, params["normalizer"], steps.obs)

        def critic_step(learner: Learner, key: jax.Array) -> tuple[Learner, PyTree]:
            batch_key, key = jax.random.split(key)
            batch = buffer.sample(batch_key, batch_size, config.n_steps, config.discounting)
            batch = half_mirrored(batch, self.mirror, self.terms) if self.mirror else batch
            learner, error = self._critic_step(learner, batch, rate_fraction, key)
            return learner, (batch, error)

        def learn(learner: Learner, key: jax.Array) -> tuple[Learner, Metrics]:
            keys = jax.random.split(key, 1 + config.policy_delay)
            learner, (batches, errors) = jax.lax.scan(critic_step, learner, keys[1:])
            latest = jax.tree.map(lambda x: x[-1], batches)
            learner, metrics = self._policy_step(learner, latest, rate_fraction, keys[0])
            return learner, metrics | {"critic_loss": errors}

        batch_size = config.batch_size // jax.lax.axis_size(AXIS)
        count = config.unroll_length * config.grad_updates_per_step // config.policy_delay
        learner = state.learner._replace(params=params)
        learner, metrics = jax.lax.scan(learn, learner, jax.random.split(learning_key, count))
        metrics = jax.tree.map(jnp.mean, metrics)
        metrics |= {
            "learning_rate": rate_fraction * config.learning_rate,
            "return_bound": params["return_bound"],
        }
        return TrainState(learner, envs, key, Experience(buffer, returns)), metrics

    def _collected(
        self, params: Params, envs: State, key: jax.Array
    ) -> tuple[State, Steps, jax.Array]:
        """Also marks the faults and the masked steps. The reward of each is a penalty, or 0."""
        config, distribution = self.config, self.nets.parametric_action_distribution

        def step(envs: State, noise: jax.Array) -> tuple[State, Transition]:
            normal = distribution.create_dist(self._policy(params, envs.obs))
            action = distribution.postprocess(normal.loc + normal.scale * noise)
            new = self.env.step(envs, action)
            extras = {"state_extras": {name: new.info[name] for name in runaways.FIELDS}}
            return new, Transition(envs.obs, action, new.reward, 1 - new.done, new.obs, extras)

        noise = held_noise(key, config.unroll_length, len(envs.done), self.env.action_size)
        envs, raw = jax.lax.scan(step, self.env.begin_unroll(envs, config.unroll_length), noise)
        envs, transitions, masked = runaways.for_learning(envs, raw, config.discounting)

        reported = transitions.extras["state_extras"]
        is_truncated, is_bad = reported["truncation"] != 0, masked | (reported["fault"] != 0)
        is_terminal = (transitions.discount == 0) & ~is_truncated
        obs = self.nets.entries(transitions.observation)
        final_obs = self.nets.entries(reported["final_obs"])
        steps = Steps(
            obs=obs,
            action=transitions.action,
            reward=transitions.reward,
            discount=jnp.where(is_terminal, 0.0, 1.0),
            # The step into a blow-up stays, as a termination. Where it led to does not.
            next_obs=jax.tree.map(lambda x, y: jnp.where(is_bad[..., None], x, y), obs, final_obs),
            is_valid=~is_bad | is_terminal,
        )
        return self.env.end_unroll(envs), cast_floats(steps, jnp.float32), is_bad

    def _critic_step(
        self, learner: Learner, batch: Steps, rate_fraction: jax.Array, key: jax.Array
    ) -> tuple[Learner, jax.Array]:
        config, params = self.config, learner.params
        alpha = jnp.exp(params["log_alpha"])
        action, surplus = self._sampled(params, batch.next_obs, key)
        of_targets = params | {"value": learner.target_value}
        chances, _ = least(self._critics(of_targets, batch.next_obs, action))
        scale = jnp.maximum(params["return_bound"] / SUPPORT, jnp.finfo(jnp.float32).tiny)
        target = projected(batch.reward / scale, batch.discount, alpha * surplus, chances)

        def loss(value: PyTree) -> jax.Array:
            logits = self._critics(params | {"value": value}, batch.obs, batch.action)
            return _mean(batch, optax.softmax_cross_entropy(logits, target))

        error, gradient = jax.value_and_grad(loss)(params["value"])
        learner = learner.descended("value", gradient, rate_fraction * config.critic_learning_rate)
        moved = optax.incremental_update(learner.params["value"], learner.target_value, config.tau)
        return learner._replace(target_value=moved), error

    def _policy_step(
        self, learner: Learner, batch: Steps, rate_fraction: jax.Array, key: jax.Array
    ) -> tuple[Learner, Metrics]:
        config, params = self.config, learner.params
        alpha = jnp.exp(params["log_alpha"])

        def loss(policy: PyTree) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            action, surplus = self._sampled(params | {"policy": policy}, batch.obs, key)
            _, value = least(self._critics(params, batch.obs, action))
            cost = config.action_cost * jnp.square(action).sum(axis=-1)
            value, surplus, cost = (_mean(batch, x) for x in (value, surplus, cost))
            return cost - value - alpha * surplus, (value, surplus)

        gradient, (value, surplus) = jax.grad(loss, has_aux=True)(params["policy"])
        learner = learner.descended("policy", gradient, rate_fraction * config.learning_rate)
        learner = learner.descended(
            "log_alpha", alpha * surplus, rate_fraction * config.critic_learning_rate
        )
        value *= params["return_bound"] / SUPPORT
        return learner, {"value": value, "alpha": alpha, "entropy": surplus + self._target_entropy}

    def _critics(self, params: Params, obs: Observation, action: jax.Array) -> jax.Array:
        return self.nets.value_network.apply(params["normalizer"], params["value"], obs, action)

    def _policy(self, params: Params, obs: Observation) -> jax.Array:
        return self.nets.policy_network.apply(params["normalizer"], params["policy"], obs)

    def _sampled(
        self, params: Params, obs: Observation, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """An action, and its entropy less the target.

        The entropy itself would be a cost at every step, which a robot could end by falling.
        """
        distribution, outputs = self.nets.parametric_action_distribution, self._policy(params, obs)
        normal = distribution.create_dist(outputs)
        raw = normal.loc + normal.scale * jax.random.normal(key, normal.loc.shape, jnp.float32)
        entropy = -distribution.log_prob(outputs, raw).astype(jnp.float32)
        return distribution.postprocess(raw), entropy - self._target_entropy

    @property
    def _target_entropy(self) -> float:
        return self.env.action_size * math.log(self.config.noise * math.sqrt(2 * math.pi * math.e))


def _mean(batch: Steps, values: jax.Array) -> jax.Array:
    return (batch.is_valid * values).sum() / jnp.maximum(batch.is_valid.sum(), 1)


def atoms(count: int) -> np.ndarray:
    return np.linspace(-SUPPORT, SUPPORT, count, dtype=np.float32)


def least(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The distribution of the critic that expects the least, and its mean. The critics lead."""
    chances = jax.nn.softmax(logits)
    values = (chances * atoms(logits.shape[-1])).sum(axis=-1)
    return chances[values.argmin(axis=0), jnp.arange(logits.shape[1])], values.min(axis=0)


def projected(
    reward: jax.Array, discount: jax.Array, bonus: jax.Array, chances: jax.Array
) -> jax.Array:
    """The distribution of `reward + discount * (bonus + atom)`, on the atoms again.

    Each value's chance is shared between the two atoms around it (Bellemare et al., 2017).
    """
    count, rows = chances.shape[1], jnp.arange(len(chances))[:, None]
    values = reward[:, None] + discount[:, None] * (bonus[:, None] + atoms(count))
    places = (values.clip(-SUPPORT, SUPPORT) + SUPPORT) * ((count - 1) / (2 * SUPPORT))
    below = places.astype(int).clip(max=count - 2)
    upper = chances * (places - below)
    lower = jnp.zeros_like(chances).at[rows, below].add(chances - upper)
    return lower.at[rows, below + 1].add(upper)


def half_mirrored(batch: Steps, mirror: Mirror, terms: Mapping[str, list[Settings]]) -> Steps:
    is_image = np.arange(len(batch.action))[:, None] % 2 == 1

    def of_entry(key: str, x: jax.Array) -> jax.Array:
        return jnp.where(is_image, mirror.of_observation(terms[key], x.shape[-1]).of(x), x)

    def of_obs(obs: Observation) -> Observation:
        if isinstance(obs, Mapping):
            return {key: of_entry(key, x) for key, x in obs.items()}
        return of_entry(POLICY_KEY, obs)

    action = jnp.where(is_image, mirror.action.of(batch.action), batch.action)
    return batch._replace(obs=of_obs(batch.obs), action=action, next_obs=of_obs(batch.next_obs))


def held_noise(key: jax.Array, steps: int, envs: int, size: int) -> jax.Array:
    """Standard normal. A draw that lasts moves a joint further than noise that cancels out."""

    def step(held: PyTree, key: jax.Array) -> tuple[PyTree, jax.Array]:
        (noise, left), (noise_key, hold_key) = held, jax.random.split(key)
        hold = 1 + jax.random.categorical(hold_key, -2 * np.log(_HOLDS), shape=(envs,))
        new = jax.random.normal(noise_key, noise.shape, noise.dtype)
        noise = jnp.where(left[:, None] == 0, new, noise)
        return (noise, jnp.where(left == 0, hold, left) - 1), noise

    none = (jnp.zeros((envs, size), jnp.float32), jnp.zeros(envs, int))
    return jax.lax.scan(step, none, jax.random.split(key, steps))[1]


def largest_return(
    returns: jax.Array, unroll: Steps, is_penalized: jax.Array, discounting: float
) -> tuple[jax.Array, jax.Array]:
    """Each env's discounted sum after the unroll, and the largest size of any on the way.

    Like a value, a sum goes on through a truncation. A fault's penalty may be far beyond them all,
    and only gets the room to be twice as bad.
    """

    def step(before: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        reward, discount = now
        return discount * (before + reward), before + reward

    earned = jnp.where(is_penalized, 0, unroll.reward)
    returns, sums = jax.lax.scan(step, returns, (earned, discounting * unroll.discount))
    sizes = jnp.abs(sums)
    usual = jnp.quantile(sizes.max(axis=0), 0.9, method="lower")  # Zero for a sparse reward.
    may_be_any = (usual == 0) | (unroll.discount == 0)  # As may the reward that ends an episode.
    largest = jnp.where(may_be_any, sizes, jnp.minimum(sizes, _SPIKE * usual)).max()
    penalty = jnp.abs(unroll.reward - earned).max()
    return returns, penalty.clip(largest, 2 * largest)
