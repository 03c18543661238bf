"""The parts of FastSAC's update, against answers worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot.algorithms.fastsac_update import (
    atoms,
    half_mirrored,
    held_noise,
    largest_return,
    least,
    projected,
)
from surefoot.algorithms.replay import Steps
from surefoot.core.mirror import Mirror, Reflection

project = jax.jit(projected)


@pytest.mark.parametrize(
    ("reward", "discount", "bonus", "expected"),
    [
        (0, 1, 0, [0.2, 0.3, 0.5]),
        (1, 0, 9, [0, 0.8, 0.2]),  # A termination: all of it at 1, a fifth of the way to 5.
        (1, 0.5, 1, [0.04, 0.16 + 0.21 + 0.1, 0.09 + 0.4]),  # At -1, 1.5 and 4.
        (-np.inf, 0.5, 0, [1, 0, 0]),
        (7, 0.5, 0, [0, 0.02, 0.98]),  # At 4.5, and twice beyond the end.
    ],
)
def test_a_target_is_shared_between_the_atoms_at_minus_5_0_and_5(reward, discount, bonus, expected):
    found = project(*np.float32([[reward], [discount], [bonus]]), np.float32([[0.2, 0.3, 0.5]]))
    np.testing.assert_allclose(found[0], expected, atol=1e-6)


@given(st.floats(-2, 2), st.floats(0, 0.5), st.integers(0, 100))
def test_a_target_within_the_support_keeps_its_mean(reward, discount, seed):
    chances = np.random.default_rng(seed).dirichlet(np.full(101, 0.1), 1).astype(np.float32)
    found = np.array(project(*np.float32([[reward], [discount], [0.5]]), chances))
    assert found.min() > -1e-5 and found.sum() == pytest.approx(1, abs=1e-5)
    expected = reward + discount * (0.5 + chances @ atoms(101))
    np.testing.assert_allclose(found @ atoms(101), expected, atol=1e-4)


@pytest.mark.parametrize(("penalty", "expected"), [(0, 4), (-5, 5), (-1000, 8)])
def test_a_return_goes_on_until_a_termination_and_a_penalty_at_most_doubles_it(penalty, expected):
    rewards, discounts = np.float32([[-2, -2, penalty, -1], [1, 1, 0, 1]])[..., None]
    unroll, is_penalized = Steps(None, None, rewards, discounts, None, None), discounts == 0
    returns, largest = largest_return(jnp.float32([-2]), unroll, is_penalized, 0.5)
    assert (returns[0], largest) == (-0.5, expected)  # The sums are -4, -4, -2 and -1.


@pytest.mark.parametrize(
    ("usual", "discount", "expected"), [(100, 1, 1000), (1, 1, 30), (0, 1, 1000), (1, 0, 1000)]
)
def test_a_spike_is_bounded_unless_rewards_are_sparse_or_it_terminates(usual, discount, expected):
    rewards, discounts = np.float32([[[usual] * 19 + [-1000]], [[1] * 19 + [discount]]])
    unroll = Steps(None, None, rewards, discounts, None, None)
    assert largest_return(jnp.zeros(20), unroll, False, 0.5)[1] == expected


def test_the_critic_that_expects_the_least_is_believed():
    chances = np.float32(
        [[[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]], [[0.25, 0.25, 0.5], [0.2, 0.6, 0.2]]]
    )
    believed, values = least(np.log(chances))
    np.testing.assert_allclose(believed, [chances[0, 0], chances[1, 1]], atol=1e-6)
    np.testing.assert_allclose(values, [-1.25, 0], atol=1e-6)


def test_held_noise_is_standard_normal_and_lasts_one_step_in_most_draws():
    noise = np.array(
        jax.jit(held_noise, static_argnums=(1, 2, 3))(jax.random.PRNGKey(0), 17, 4000, 2)
    )
    assert abs(noise.mean()) < 0.02 and noise.std() == pytest.approx(1, abs=0.02)
    holds = (noise == noise[0]).all(axis=-1).sum(axis=0)
    shares = [np.mean(holds == n) for n in (1, 2, 17)]
    assert shares == pytest.approx([1 / 1.584, 1 / 4 / 1.584, 0], abs=0.02)


@pytest.mark.parametrize("as_obs", [lambda x: x, lambda x: {"state": x, "critic": x[:, :1]}])
def test_every_other_transition_is_mirrored_whole(as_obs):
    swap = Reflection([1, 0], [1, 1])
    mirror = Mirror(Reflection([1, 0], [-1, -1]), {"roll": Reflection([0], [-1]), "feet": swap})
    roll, feet = {"name": "roll", "size": 1}, {"name": "feet", "size": 2}
    obs, action = np.float32([[1, 2, 3]] * 2), np.float32([[4, 5]] * 2)
    batch = Steps(as_obs(obs), action, np.ones(2), np.ones(2), as_obs(10 * obs), np.ones(2))

    found = half_mirrored(batch, mirror, {"state": [roll, feet], "critic": [roll]})
    images = np.float32([[1, 2, 3], [-1, 3, 2]])
    expected = batch._replace(
        obs=as_obs(images), action=np.float32([[4, 5], [-5, -4]]), next_obs=as_obs(10 * images)
    )
    jax.tree.map(np.testing.assert_array_equal, found, expected)
