import jax
import jax.numpy as jnp
import mujoco_playground as playground
import numpy as np
import pytest
from planted import Planted
from toys import assert_same, keys

import surefoot


class Linear:
    """x <- gain * x + action, from x = 0."""

    action_size = 2

    def __init__(self, reward, gain=1.0):
        self.reward, self.gain = reward, gain

    def reset(self, rng):
        x = jnp.zeros(2)
        return playground.State(x, x, 0.0, 0.0, {"distance": 0.0}, {"total": x})

    def step(self, state, action):
        x = self.gain * state.data + action
        metrics = {"distance": jnp.linalg.norm(0 * x)}  # Its gradient is NaN, but nobody asks.
        info = {"total": state.info["total"] + x}
        return state.replace(data=x, obs=x, reward=self.reward(x), metrics=metrics, info=info)


def total_reward(env):
    def total(actions):
        def step(state, action):
            state = env.step(state, action)
            return state, state.reward

        return jax.lax.scan(step, env.reset(keys(actions.shape[1])), actions)[1].sum()

    return total


def gradient(env, actions):
    result = jax.block_until_ready(jax.jit(jax.grad(total_reward(env)))(actions))
    jax.effects_barrier()
    return np.asarray(result)


@pytest.mark.parametrize("remat", [False, True])
def test_one_bad_step_is_dropped_and_reported_and_the_rest_is_exact(remat):
    actions = jnp.ones((3, 64, 2)).at[1, 5].set(-1)  # Env 5 is at zero after its second step.
    plain = gradient(surefoot.wrap(Linear(jnp.linalg.norm)), actions)
    assert np.isnan(plain[:2, 5]).all()

    env = surefoot.wrap(Linear(jnp.linalg.norm), differentiable=True, remat=remat)
    with pytest.warns(surefoot.SurefootWarning, match="gradient of 1 env"):
        guarded = gradient(env, actions)
    assert env.dropped_gradients == 1
    np.testing.assert_allclose(np.delete(guarded, 5, 1), np.delete(plain, 5, 1), rtol=3e-7)
    np.testing.assert_allclose(guarded[:, 5, 0], [0.5**0.5, 0, 0.5**0.5], rtol=1e-6)


def test_a_forward_fault_leaves_the_gradient_finite():
    dropped = []
    env = Linear(lambda x: jnp.sqrt(x[0]))
    env = surefoot.wrap(env, differentiable=True, on_dropped=dropped.append)
    assert gradient(env, jnp.ones((1, 2, 2)).at[0, 1].set(-1))[0, :, 0].tolist() == [0.5, 0]
    assert dropped == [1]


def test_a_cotangent_bound_tames_a_gain_of_three():
    actions = jnp.zeros((100, 4, 2))
    assert not np.isfinite(gradient(surefoot.wrap(Linear(jnp.sum, 3.0)), actions)).all()
    env = surefoot.wrap(Linear(jnp.sum, 3.0), differentiable=True, max_cotangent_norm=10.0)
    bounded = gradient(env, actions)
    assert bounded.min() > 0 and np.linalg.norm(bounded, axis=-1).max() <= 10
    assert_same(bounded[-1], np.ones((4, 2)))
    assert env.dropped_gradients == 0


def test_a_chaotic_gradient_stays_small_enough_to_square_and_is_reported():
    class Chaos(Linear):
        def step(self, state, action):
            x = jnp.sin(6 * state.data + action)
            return state.replace(data=x, obs=x, reward=x[0])

    actions, dropped = jax.random.uniform(keys(1)[0], (128, 256, 2), minval=-1), []
    assert not np.isfinite(gradient(surefoot.wrap(Chaos(None)), actions)).all()
    env = surefoot.wrap(Chaos(None), differentiable=True, on_dropped=dropped.append)
    guarded = gradient(env, actions)
    assert np.isfinite(np.abs(guarded).sum() ** 2) and sum(dropped) > 256
    np.testing.assert_allclose(
        guarded[-4:], gradient(surefoot.wrap(Chaos(None)), actions)[-4:], 1e-3, 1e-3
    )


def test_no_gradient_crosses_a_reset():
    env = surefoot.wrap(Linear(jnp.sum), 2, differentiable=True, keep=("total",))
    assert gradient(env, jnp.ones((4, 1, 2)))[:, 0, 0].tolist() == [2, 1, 2, 1]

    def kept(action):
        return env.step(env.step(env.reset(keys(1)), action), action).info["total"].sum()

    assert not jax.jit(jax.grad(kept))(jnp.ones((1, 2))).any()


def test_a_curriculum_has_a_gradient_within_each_episode():
    class Continuing(Linear):
        keep = ("total",)

        def reset_from(self, rng, kept):
            return self.reset(rng).replace(data=kept["total"])

    env = surefoot.wrap(Continuing(jnp.sum), 2, differentiable=True)
    assert gradient(env, jnp.ones((4, 1, 2)))[:, 0, 0].tolist() == [2, 1, 2, 1]


def test_alone_per_env_and_in_forward_mode():
    env = surefoot.Differentiable(Linear(jnp.linalg.norm), on_dropped=lambda _: None)

    def reward(action):
        return env.step(env.reset(keys(1)[0]), action).reward

    actions = jnp.array([[3.0, 4.0], [0.0, 0.0]])
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(reward)))(actions), [[0.6, 0.8], [0, 0]])
    np.testing.assert_allclose(jax.jacfwd(reward)(actions[0]), [0.6, 0.8])


@pytest.mark.slow
def test_remat_stores_only_the_carried_state():
    def stored_floats(remat, steps):
        env = surefoot.wrap(Planted(), differentiable=True, remat=remat)
        backward = jax.eval_shape(
            lambda a: jax.vjp(total_reward(env), a)[1], jnp.ones((steps, 1, 1))
        )
        arrays = [x for x in jax.tree.leaves(backward) if x.shape[:1] == (steps,)]
        return sum(x.size * x.dtype.itemsize for x in arrays) / 4 / steps

    state = jax.eval_shape(Planted().reset, keys(1)[0])
    carried = sum(leaf.size for leaf in jax.tree.leaves(state))
    assert 4 <= stored_floats(True, 77) < carried < stored_floats(False, 77)
