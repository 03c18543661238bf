"""Randomized models and curricula, on every backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Counter, assert_same, keys, rollout, without_contacts

import surefoot

ENVS = 8


def random_mass(model, rng):
    scale = jax.vmap(lambda key: jax.random.uniform(key, minval=1, maxval=2))(rng)
    in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": scale[:, None] * model.body_mass}), in_axes


class Weighing(surefoot.Wrapper):
    """A user's wrapper. It notes the mass that reset and step saw, and its action ends episodes."""

    def reset(self, rng):
        mass = self.mjx_model.body_mass[1]
        state = self.env.reset(rng)
        return state.replace(info={"start_mass": mass}, metrics={"mass": mass, "steps_seen": 0.0})

    def step(self, state, action):
        metrics = {"mass": self.mjx_model.body_mass[1], "steps_seen": 1.0}
        return self.env.step(state, 0 * action).replace(metrics=metrics, done=action[0])


@pytest.mark.parametrize("randomize", ["once", "episode"])
@pytest.mark.slow
def test_each_start_belongs_to_its_model(any_impl, randomize):
    box = without_contacts(surefoot.envs.load("BoxDrop", any_impl, num_envs=ENVS))
    model = box.mjx_model
    bound = functools.partial(random_mass, rng=keys(ENVS, 1))
    env = surefoot.wrap(Weighing(box), 100, randomization_fn=bound, randomize=randomize)
    ends = np.random.default_rng(0).random((12, ENVS)) < 0.4
    first, states = rollout(env, jnp.asarray(ends[..., None], float))

    mass = np.asarray(states.metrics["mass"])
    assert box.mjx_model is model
    assert (states.metrics["steps_seen"] == 1).all()
    assert len(set(mass[0])) == ENVS
    assert_same(mass[0], first.info["start_mass"])
    assert_same(mass[1:], states.info["start_mass"][:-1])
    assert_same(mass[1:], states.info["randomized"]["body_mass"][:-1, :, 1])
    assert_same(mass[1:] != mass[:-1], ends[:-1] & (randomize == "episode"))
    # The physics saw that mass too, in reset as in step.
    np.testing.assert_allclose(
        states.data.qfrc_bias[..., 2], 9.81 * states.info["start_mass"], 1e-5
    )
    heights = np.asarray(states.data.qpos[..., 2])[ends]
    assert len(set(heights)) == len(heights)


def test_per_episode_randomization_compiles_once():
    traces = []

    class Tracing(Counter):
        mjx_model = None

    env = Tracing()
    env.mjx_model = surefoot.envs.load("BoxDrop", "jax").mjx_model
    env = surefoot.wrap(env, 1, randomization_fn=random_mass, randomize="episode")
    step = jax.jit(lambda state: traces.append(1) or env.step(state, jnp.zeros((4, 1))))
    states = [jax.jit(env.reset)(keys(4))]
    for _ in range(3):
        states.append(step(states[-1]))
    assert len(np.unique([s.info["randomized"]["body_mass"][:, 1] for s in states])) == 16
    assert len(traces) == 1


def test_randomizers_that_cannot_work_are_refused():
    box = surefoot.envs.load("BoxDrop", "jax")
    with pytest.raises(surefoot.SurefootError, match="takes no `rng`"):
        surefoot.wrap(box, 9, 1, lambda model: random_mass(model, keys(2)), randomize="episode")
    env = surefoot.wrap(box, 9, 1, functools.partial(random_mass, rng=keys(2)))
    with pytest.raises(surefoot.SurefootError, match="2 values of body_mass for 3 envs"):
        env.reset(keys(3))


@pytest.mark.slow
def test_a_curriculum_shapes_the_next_start(any_impl):
    box = surefoot.envs.load("BoxLevels", any_impl, num_envs=ENVS, promote_after=0.05, max_level=2)
    _, states = rollout(
        surefoot.wrap(surefoot.Wrapper(without_contacts(box)), 3), jnp.ones((9, ENVS, 1))
    )
    assert (np.array([0, 0, 1, 1, 1, 2, 2, 2, 2]) == states.info["level"].T).all()
    assert (np.array([-0.25, -0.5, -0.5]) == states.data.qvel[2::3, :, 2].T).all()
    assert len(np.unique(states.data.qpos[2::3, :, 2])) == 3 * ENVS


class Ladder(Counter):
    def reset_from(self, rng, kept):
        state = self.reset(rng)
        return state.replace(obs=kept["level"][None], info=state.info | kept)


def test_the_hook_sees_how_each_episode_ended_and_runs_beneath_wrappers():
    class Doubling(surefoot.Wrapper):
        def reset(self, rng):
            state = self.env.reset(rng)
            return state.replace(obs=2 * state.obs)

    ends = np.random.default_rng(0).random((10, 20)) < 0.5
    env = surefoot.wrap(Doubling(Ladder()), 99, keep=("level",))
    _, states = rollout(env, jnp.asarray(ends[..., None], float))
    assert_same(states.obs[..., 0][ends], 2 * (1 + np.nonzero(ends)[0]))
    with pytest.raises(surefoot.SurefootError, match="keep="):
        surefoot.wrap(Ladder())
