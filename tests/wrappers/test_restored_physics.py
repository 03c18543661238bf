"""A new episode's physics is whole before anything reads it, though a reset copies it lazily."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import WARP_IN_CI
from planted import Planted
from rigs import Tethered
from toys import assert_finite, assert_same, keys, rollout, unrolls

import surefoot
from surefoot.adapters import StatefulEnv
from surefoot.core.trees import named_leaves
from surefoot.physics.worlds import per_world


class Peeking(Planted):
    """Each field holds its start's number until the step overwrites it. The reward reads one."""

    def __init__(self, impl, field):
        super().__init__(impl=impl)
        self.field = field

    def marked(self, state, value):
        marks = jnp.full_like(named_leaves(state.data, ".")[self.field], value)
        return state.replace(data=state.data.tree_replace({self.field: marks}))

    def reset(self, rng):
        state, number = super().reset(rng), jax.random.uniform(rng, minval=1, maxval=2)
        return self.marked(state, number).replace(obs=jnp.full_like(state.obs, number))

    def step(self, state, action):
        found = named_leaves(state.data, ".")[self.field].max()
        return self.marked(state, 0).replace(reward=found)


@pytest.mark.parametrize("field", ["geom_xmat", "_impl.cinert"])
def test_the_first_step_of_an_episode_finds_every_field_of_its_start(impl, field):
    env = surefoot.wrap(Peeking(impl, field), 2, refill="unroll")
    _, after, data = unrolls(env, jnp.zeros((3, 2, 4, 1)))
    assert_same(data.reward[::2], data.observation[::2, :, 0])
    assert not data.reward[1::2].any()
    found = named_leaves(after.data, ".")[field].reshape(3, 4, -1).max(axis=-1)
    assert_same(found, after.obs[..., 0])

    _, states = rollout(env, jnp.zeros((4, 4, 1)))
    assert_same(states.reward[2], states.obs[1, :, 0])


def test_outside_an_unroll_a_reset_is_whole_and_leaves_later_changes_alone():
    bare = Peeking("jax", "_impl.cinert")
    env = surefoot.wrap(bare, 1)
    step, action = jax.jit(env.step), jnp.zeros((4, 1))
    state = step(jax.jit(env.reset)(keys(4)), action)
    assert_same(state.data._impl.cinert.max(axis=(1, 2)), state.obs[:, 0])
    assert step(bare.marked(state, 7), action).reward.tolist() == [7] * 4


def test_an_adapters_view_sees_the_new_episodes_poses():
    def view(state):
        return state.data.geom_xmat.max(axis=(1, 2, 3)), state.obs[:, 0]

    env = StatefulEnv(Peeking("jax", "geom_xmat"), 4, episode_length=1, view=view)
    assert_same(*env.step(np.zeros((4, 1))))


def public(data):
    leaves = named_leaves(data).items()
    return {k: x for k, x in leaves if not k.startswith("_impl/") or "/contact/" in k}


@pytest.mark.slow
@pytest.mark.parametrize("impl", WARP_IN_CI)
def test_trajectories_and_public_fields_equal_those_of_a_whole_select(impl):
    env = Tethered(impl, peek=lambda data: data._impl.cfrc_ext.sum() + data.site_xmat.sum())
    actions = np.random.default_rng(0).uniform(-1, 1, (4, 3, 4, 1)).astype(np.float32)
    actions[0, 1, 0] = actions[1, 2, 1] = actions[2, 0, 2] = 2  # These fill the physics with NaN.
    wrapped = surefoot.wrap(env, 4, starts="cached")
    first, states, data = unrolls(wrapped, actions, fields=("fault",))
    _, by_step = rollout(wrapped, actions.reshape(12, 4, 1))
    assert np.count_nonzero(data.extras["state_extras"]["fault"]) == 3
    assert states.done.any() and not states.done.all()

    def by_hand(state, given):
        action, done = given
        new = jax.vmap(env.step)(state, action)
        state = surefoot.select(done, start, new)
        return state, (state.obs, new.reward, public(state.data))

    start = first.replace(info={}, metrics={})
    obs, reward, fields = jax.lax.scan(by_hand, start, (actions.reshape(12, 4, 1), by_step.done))[1]
    reward = jnp.where(by_step.info["fault"] != 0, 0, reward)
    # Warp's kernels are the same in every program. XLA rounds its own code differently in each.
    tolerance = 1e-6 if impl == "warp" else 1e-4
    for actual, wanted in [
        ((data.next_observation, data.reward), (obs, reward)),
        ((by_step.obs, by_step.reward, public(by_step.data)), (obs, reward, fields)),
        (public(states.data), {name: x[2::3] for name, x in fields.items()}),
    ]:
        jax.tree.map(
            lambda x, y: np.testing.assert_allclose(x, y, tolerance, tolerance), actual, wanted
        )
    assert_finite(per_world((states.data, by_step.data)))


def test_a_gradient_passes_through_private_fields_and_a_bad_start_leaves_no_nan_there():
    class Scribbling(Planted):
        def reset(self, rng):
            state = super().reset(rng)
            return self.scribbled(state, state.data.qpos[0])

        def step(self, state, action):
            return self.scribbled(state, action[0])

        def scribbled(self, state, value):
            crb = jnp.full_like(state.data._impl.crb, value)
            return state.replace(data=state.data.tree_replace({"_impl.crb": crb}))

    env = surefoot.wrap(Scribbling("reset"))
    state = jax.jit(env.reset)(keys(8))
    assert state.info["fault"].any()
    assert_finite(state.data)
    gradient = jax.grad(lambda action: env.step(state, action).data._impl.crb[:, 0, 0].sum())
    assert_same(jax.jit(gradient)(jnp.zeros((8, 1)))[:, 0], 1.0 * (state.info["fault"] == 0))
