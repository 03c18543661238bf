"""One update of SHAC on one device: a window of steps, the policy's step and the critic's."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from brax.training.distribution import TanhBijector
from brax.training.types import Transition
from jax.flatten_util import ravel_pytree
from ml_collections import ConfigDict

from surefoot.algorithms.base import Metrics, TrainState
from surefoot.algorithms.networks import Params
from surefoot.algorithms.own_trainers import AXIS, ActorCritic, updated_normalizer
from surefoot.core.env import Env, Observation, State
from surefoot.core.trees import PyTree, cast_floats
from surefoot.faults import runaways


class Learner(NamedTuple):
    params: Params
    target_value: PyTree
    policy_optimizer: optax.OptState
    value_optimizer: optax.OptState


class Scheduled(NamedTuple):
    """What changes with the steps taken."""

    rate_fraction: jax.Array | np.ndarray  # Of both learning rates.
    noise: jax.Array | np.ndarray


class Window(NamedTuple):
    """Arrays have time first, and then the envs."""

    rewards: jax.Array
    next_values: jax.Array  # Of the observation that each step led to, before any reset.
    terminated: jax.Array
    truncated: jax.Array
    skipped: jax.Array  # Steps of a blow-up. The step before one counts as truncated.


class _Rollout(NamedTuple):
    envs: State
    obs: Observation  # With placeholders for the skipped steps.
    window: Window


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    env: Env
    config: ConfigDict
    nets: ActorCritic

    def new_learner(self, params: Params) -> Learner:
        optimizers = map(self._adam.init, (params["policy"]["params"], params["value"]))
        return Learner(params, params["value"], *optimizers)

    def __call__(self, state: TrainState, now: Scheduled) -> tuple[TrainState, Metrics]:
        config, learner = self.config, state.learner
        params = learner.params | {"policy": learner.params["policy"] | {"noise": now.noise}}
        key, noise_key = jax.random.split(state.keys)

        gradient, rollout, metrics = self._policy_gradient(
            params, learner.target_value, state.envs, noise_key
        )
        rate = now.rate_fraction * config.learning_rate
        weights, policy_optimizer = self._descended(
            params["policy"]["params"], gradient, learner.policy_optimizer, rate
        )
        normalizer = updated_normalizer(config, params["normalizer"], rollout.obs)
        value, value_optimizer, value_metrics = self._fitted_critic(
            learner, normalizer, rollout, now.rate_fraction * config.critic_learning_rate
        )

        learner = Learner(
            {
                "normalizer": normalizer,
                "policy": params["policy"] | {"params": weights},
                "value": value,
            },
            optax.incremental_update(value, learner.target_value, config.tau),
            policy_optimizer,
            value_optimizer,
        )
        metrics |= value_metrics | {"learning_rate": rate, "noise": now.noise}
        return TrainState(learner, rollout.envs, key), metrics

    def _policy_gradient(
        self, params: Params, critic: PyTree, envs: State, key: jax.Array
    ) -> tuple[PyTree, _Rollout, Metrics]:
        """The envs share the weights, so a gradient by those would sum over them.

        It is taken by a nudge to each output of the policy, and carried to the weights env by env.
        """
        config, distribution = self.config, self.nets.parametric_action_distribution
        steps = config.horizon_length // config.action_repeat

        def outputs(weights: PyTree, obs: Observation) -> jax.Array:
            policy = params["policy"] | {"params": weights}
            return self.nets.policy_network.apply(params["normalizer"], policy, obs)

        def step(envs: State, inputs: tuple[jax.Array, jax.Array]) -> tuple[State, Transition]:
            nudge, key = inputs
            raw = distribution.sample_no_postprocessing(outputs(weights, envs.obs) + nudge, key)
            action = distribution.postprocess(raw)
            new = self.env.step(envs, action)
            reported = {name: new.info[name] for name in runaways.FIELDS}
            extras = {"state_extras": reported, "policy_extras": raw}
            return new, Transition(envs.obs, action, new.reward, 1 - new.done, new.obs, extras)

        def loss(nudges: jax.Array) -> tuple[jax.Array, _Rollout]:
            last, transitions = jax.lax.scan(step, envs, (nudges, jax.random.split(key, steps)))
            rollout = self._rollout(last, transitions, params["normalizer"], critic)
            returns = objective(rollout.window, config.discounting)
            # The noise is given, so only the tanh's gradient can change the actions' entropy.
            entropy = (
                TanhBijector().forward_log_det_jacobian(transitions.extras["policy_extras"]).sum(-1)
            )
            bonus = config.entropy_cost * jnp.where(rollout.window.skipped, 0, entropy)
            return -(returns.sum() + bonus.sum()) / steps, rollout

        def of_one_env(obs: Observation, cotangents: jax.Array) -> jax.Array:
            return ravel_pytree(jax.vjp(lambda x: outputs(x, obs), weights)[1](cotangents))[0]

        weights, count = params["policy"]["params"], len(envs.done)
        nudges = jnp.zeros((steps, count, distribution.param_size), jnp.float32)
        (total, rollout), cotangents = jax.value_and_grad(loss, has_aux=True)(nudges)
        per_env = jax.vmap(of_one_env, in_axes=1)(rollout.obs, cotangents)
        mean, metrics = clipped_mean(per_env, config.clip_quantile, AXIS)
        gradient = ravel_pytree(weights)[1](mean)
        metrics |= {"grad_norm": jnp.linalg.norm(mean), "policy_loss": total / count}
        return gradient, rollout, metrics

    def _rollout(
        self, last: State, transitions: Transition, normalizer: PyTree, critic: PyTree
    ) -> _Rollout:
        last, transitions, masked = runaways.for_learning(
            last, transitions, self.config.discounting
        )
        reported = transitions.extras["state_extras"]
        done, truncated = transitions.discount == 0, reported["truncation"] != 0
        window = Window(
            rewards=(self.config.reward_scaling * transitions.reward).astype(jnp.float32),
            next_values=self.nets.value_network.apply(normalizer, critic, reported["final_obs"]),
            terminated=done & ~truncated,
            truncated=done & truncated,
            skipped=masked & truncated,
        )
        return _Rollout(
            last,
            cast_floats(self.nets.entries(transitions.observation), jnp.float32),
            window,
        )

    def _fitted_critic(
        self, learner: Learner, normalizer: PyTree, rollout: _Rollout, rate: jax.Array
    ) -> tuple[PyTree, optax.OptState, Metrics]:
        config, window = self.config, rollout.window
        targets = lambda_returns(window, config.discounting, config.td_lambda)

        def loss(value: PyTree) -> jax.Array:
            errors = self.nets.value_network.apply(normalizer, value, rollout.obs) - targets
            return jnp.square(jnp.where(window.skipped, 0, errors)).mean()

        def step(carry: PyTree, _: None) -> tuple[PyTree, Metrics]:
            value, optimizer = carry
            error, gradient = jax.lax.pmean(jax.value_and_grad(loss)(value), AXIS)
            metrics = {"critic_loss": error, "critic_grad_norm": optax.tree.norm(gradient)}
            return self._descended(value, gradient, optimizer, rate), metrics

        start = (learner.params["value"], learner.value_optimizer)
        (value, optimizer), metrics = jax.lax.scan(step, start, length=config.critic_steps)
        return value, optimizer, jax.tree.map(jnp.mean, metrics)

    def _descended(
        self, params: PyTree, gradient: PyTree, optimizer: optax.OptState, rate: jax.Array
    ) -> tuple[PyTree, optax.OptState]:
        direction, optimizer = self._adam.update(gradient, optimizer)
        return optax.apply_updates(params, optax.tree.scale(-rate, direction)), optimizer

    @property
    def _adam(self) -> optax.GradientTransformation:
        clipping = optax.clip_by_global_norm(self.config.max_gradient_norm)
        return optax.chain(clipping, optax.scale_by_adam(*self.config.adam_b))


def objective(window: Window, discount: float) -> jax.Array:
    """Each env's discounted return: of the episode that it is in, plus of each that it begins."""
    returns = lambda_returns(window, discount, 1.0)
    begins = jnp.roll(_ends(window), 1, axis=0) & ~window.skipped
    return jnp.where(begins, returns, 0).sum(axis=0)


def lambda_returns(window: Window, discount: float, lambda_: float) -> jax.Array:
    """TD(lambda). A time limit or the window's end takes the critic's value, a termination none."""

    def back(later: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        reward, value, ends = step
        ahead = jnp.where(ends, value, (1 - lambda_) * value + lambda_ * later)
        return (reward + discount * ahead,) * 2

    values = jnp.where(window.terminated, 0, window.next_values)
    steps = (window.rewards, values, _ends(window))
    return jax.lax.scan(back, jnp.zeros_like(values[0]), steps, reverse=True)[1]


def _ends(window: Window) -> jax.Array:
    before_skipped = jnp.roll(window.skipped, -1, axis=0)
    return (window.terminated | window.truncated | window.skipped | before_skipped).at[-1].set(True)


def clipped_mean(
    gradients: jax.Array, quantile: float, axis_name: str
) -> tuple[jax.Array, Metrics]:
    """The mean of the envs' gradients on all devices, such that no few decide its direction.

    One that is not finite is dropped. The rest are scaled down to a quantile of their norms,
    among those that are not zero: most are where the reward is sparse.
    """
    peaks = jnp.maximum(jnp.abs(gradients).max(axis=1), jnp.finfo(gradients.dtype).tiny)
    own = peaks * jnp.linalg.norm(gradients / peaks[:, None], axis=1)  # Squares could overflow.
    norms = jax.lax.all_gather(own, axis_name, tiled=True)
    counted = jnp.where(jnp.isfinite(norms) & (norms > 0), norms, jnp.nan)
    limit, median, largest = jnp.nan_to_num(
        jnp.nanquantile(counted, jnp.array([quantile, 0.5, 1], norms.dtype))
    )
    scales = jnp.where(own > limit, limit / own, 1)
    clipped = jnp.where(jnp.isfinite(own)[:, None], gradients * scales[:, None], 0)
    metrics = {
        "env_grad_norm_median": median,
        "env_grad_norm_max": largest,
        "clipped_env_share": (counted > limit).mean(),
        "dropped_env_share": (~jnp.isfinite(norms)).mean(),
    }
    return jax.lax.pmean(clipped.mean(axis=0), axis_name), metrics
