"""Envs without physics, whose right answers can be worked out by hand."""

import brax.envs
import jax
import jax.numpy as jnp
import mujoco_playground as playground
import numpy as np


class Counter:
    """Counts its steps for a reward of 1 each. An action above 0.5 ends the episode."""

    action_size = 1
    observation_size = 1
    state_type = playground.State

    def reset(self, rng):
        info = {"goal": jax.random.uniform(rng), "phase": 0, "last_action": jnp.zeros(1)}
        info |= {"level": jnp.zeros(()), "far": -jnp.inf}
        count = jnp.zeros(())
        return self.state_type(count, self.observe(count, info), 0.0, False, {"hits": 0}, info)

    def step(self, state, action):
        field = "data" if hasattr(state, "data") else "pipeline_state"
        count = getattr(state, field) + 1
        state.info["phase"] += 1  # In place, as Playground's envs do.
        state.info["level"] += 1
        state.info["last_action"] = action
        state.metrics["hits"] = (count == 2).astype(float)
        obs = self.observe(count, state.info)
        return state.replace(**{field: count}, obs=obs, reward=1.0, done=action[0] > 0.5)

    def observe(self, count, info):
        return count[None]


class BraxCounter(Counter):
    state_type = brax.envs.State


class RichCounter(Counter):
    def observe(self, count, info):
        return {
            "state": jnp.stack([count, info["goal"], info["phase"], info["last_action"][0]]),
            "pixels/view": jnp.full((2, 2, 3), count, jnp.uint8),
        }


class Slider:
    """Learn to move to x = 100. Observations are far from zero, so the normalizer matters."""

    action_size = 1

    def __init__(self, defect=None, dict_obs=False):
        self.defect, self.dict_obs = defect, dict_obs

    @property
    def observation_size(self):
        return {"state": (1,), "critic": (2,)} if self.dict_obs else 1

    def reset(self, rng):
        x = 100 + jax.random.uniform(rng, (1,), minval=-1, maxval=1)
        return playground.State(x, self._observe(x), jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state, action):
        x = state.data + 0.2 * action
        reward = 1 - jnp.sum((x - 100) ** 2)
        if self.defect == "nan_reward":
            reward = jnp.sqrt(-1 - reward**2)  # The square root of a negative number.
        elif self.defect == "nan_gradient":
            reward += jnp.where(x > 100, jnp.sqrt(x - 100), 0)[0]
        elif self.defect == "constant":
            reward = jnp.ones(())
        return state.replace(data=x, obs=self._observe(x), reward=reward)

    def _observe(self, x):
        return {"state": x, "critic": jnp.concatenate([x, -x])} if self.dict_obs else x


def keys(count, seed=0):
    return jax.random.split(jax.random.PRNGKey(seed), count)


def rollout(env, actions, seed=0, view=lambda state: state):
    """Returns the first state, and `view` of every later one, stacked over time."""

    def step(state, action):
        state = env.step(state, action)
        return state, view(state)

    @jax.jit
    def run(rng, actions):
        first = env.reset(rng)
        return first, jax.lax.scan(step, first, actions)[1]

    return run(keys(actions.shape[1], seed), actions)


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_finite(tree):
    for path, leaf in jax.tree.leaves_with_path(tree):
        assert np.isfinite(leaf).all(), jax.tree_util.keystr(path)


def types_of(tree):
    leaves, structure = jax.tree.flatten_with_path(tree)
    return structure, [(path, x.shape, x.dtype, x.weak_type) for path, x in leaves]
