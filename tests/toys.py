"""Envs without physics, whose right answers can be worked out by hand."""

import contextlib

import brax.envs
import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
import numpy as np
from brax.training import acting
from jax.extend.core import jaxprs_in_params
from mujoco import mjx

import surefoot
from surefoot.upstream import stepping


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


class LateSlider(Slider):
    """It pays for where a step began, so only a critic can tell what that step's action earns."""

    def __init__(self):
        super().__init__(dict_obs=True)

    def step(self, state, action):
        return super().step(state, action).replace(reward=1 - jnp.sum((state.data - 100) ** 2))


class SliderLevels(Slider):
    """A curriculum: each episode that ends near the goal makes the next one start further off."""

    keep = ("level", "distance")

    def reset(self, rng):
        return self.reset_from(rng, {"level": jnp.int32(-1), "distance": 0.0})

    def reset_from(self, rng, kept):
        level = kept["level"] + (kept["distance"] < 0.5)
        state = super().reset(rng)
        x = 100 + (state.data - 100) * jnp.minimum(0.5 + 0.02 * level, 2)
        info = {"level": level, "distance": jnp.zeros(()), "key": jax.random.key(0)}
        metrics = {"level_per_step": jnp.zeros(()), "reward/effort": jnp.zeros(())}
        return state.replace(data=x, obs=self._observe(x), info=info, metrics=metrics)

    def step(self, state, action):
        state = super().step(state, action)
        info = state.info | {"distance": jnp.abs(state.data[0] - 100)}
        metrics = {"level_per_step": 1.0 * info["level"], "reward/effort": -(action[0] ** 2)}
        return state.replace(info=info, metrics=metrics)


class Changing(Counter):
    def __init__(self, **entries):
        self.entries = entries

    def step(self, state, action):
        return state.replace(info=state.info | self.entries)


@contextlib.contextmanager
def physics_skipped():
    """For tests of the code around MJX's, which takes far longer to trace and compile."""

    def skipped(_physics, _model, data):
        return data

    with stepping.around("step", skipped), stepping.around("forward", skipped):
        yield


def without_contacts(env):
    """On the JAX backend, a model with no constraint has no solver to compile."""
    if env.mjx_model.impl == mjx.Impl.JAX:
        env.mj_model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
        env._mjx_model = mjx.put_model(env.mj_model, impl="jax")
    return env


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


def faults_of(env, folder=None, action=0.0, history=0, **options):
    """Rolls out with a recorder, and returns how many env steps had a fault or an overflow."""
    recorder = folder and surefoot.FaultRecorder(folder, limit=3, history=history)
    env = surefoot.wrap(env, 100, record_faults=recorder, starts="cached", **options)
    actions = jnp.full((30, 4, env.action_size), action)
    _, bad = rollout(env, actions, view=lambda x: x.info["fault"] | x.info["overflow"])
    count = np.count_nonzero(bad)
    jax.effects_barrier()
    return count


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_finite(tree):
    for path, leaf in jax.tree.leaves_with_path(tree):
        assert np.isfinite(leaf).all(), jax.tree_util.keystr(path)


def types_of(tree):
    leaves, structure = jax.tree.flatten_with_path(tree)
    return structure, [(path, x.shape, x.dtype, x.weak_type) for path, x in leaves]


class Drifter:
    """Learn to hold x at 0. In a share of the episodes, x or the reward grows by a factor."""

    action_size = observation_size = 1

    def __init__(self, growth=1.0, share=0.01, of="x", scale=1.0):
        self.growth, self.share, self.of, self.scale = growth, share, of, scale

    def reset(self, rng):
        start, fate = jax.random.split(rng)
        x = jax.random.uniform(start, (1,), minval=-1, maxval=1)
        info = {"factor": jnp.where(jax.random.bernoulli(fate, self.share), self.growth, 1.0)}
        info["gain"] = jnp.ones(())
        return playground.State(x, self.scale * x, jnp.zeros(()), jnp.zeros(()), {}, info)

    def step(self, state, action):
        factor, gain = state.info["factor"], state.info["gain"]
        x = state.data * (factor if self.of == "x" else 1) + 0.2 * action
        gain *= factor if self.of == "reward" else 1
        reward = gain * (1 - jnp.abs(x[0]))
        return state.replace(
            data=x, obs=self.scale * x, reward=reward, info=state.info | {"gain": gain}
        )


def unrolls(env, actions, seed=0, fields=()):
    """Collects through Brax, from actions shaped (unrolls, steps, envs, size).

    Returns the first state, the state after each unroll, and the transitions in one time axis.
    """

    def collect(state, actions):
        # Brax's policy is told no time, but each step's key is the one after the last.
        def next_key(key, _):
            own, following = jax.random.split(key)
            return following, own

        key = jax.random.PRNGKey(0)
        by_step = jax.lax.scan(next_key, key, length=len(actions))[1]

        def policy(_obs, key):
            return actions[jnp.argmax((by_step == key).all(axis=1))], {}

        state, data = acting.generate_unroll(env, state, policy, key, len(actions), fields)
        return state, (state, data)

    @jax.jit
    def run(rng, actions):
        first = env.reset(rng)
        states, data = jax.lax.scan(collect, first, actions)[1]
        return first, states, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), data)

    result = jax.block_until_ready(run(keys(actions.shape[2], seed), actions))
    jax.effects_barrier()
    return result


def equations(program):
    """Every equation of a jaxpr, and of those within it."""
    for eqn in getattr(program, "jaxpr", program).eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


class Termed(Slider):
    """Observes the terms that it is given by name, of which "position" is the one to learn from."""

    def __init__(self, terms=("position", "wave"), scale=1.0):
        sizes = {"position": 1, "wave": 2, "extra": 3}
        own = [surefoot.ObservationTerm(name, sizes[name], scale=scale) for name in terms]
        self.observation_terms = {"state": own, "critic": own[::-1]}
        super().__init__(dict_obs=True)

    @property
    def observation_size(self):
        return jax.tree.map(jnp.shape, self._observe(jnp.zeros(1)))

    def _observe(self, x):
        wave, extra = jnp.append(jnp.sin(x), jnp.cos(3 * x)), (x - 100) * jnp.arange(1, 4)
        readings = {"position": x, "wave": wave, "extra": extra}
        return {k: surefoot.observe(terms, readings) for k, terms in self.observation_terms.items()}
