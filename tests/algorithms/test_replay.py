"""The replay buffer, against answers worked by hand and against a list in plain Python."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surefoot.algorithms.replay import Replay, Steps

ON, END = 1, 0  # A step goes on or is truncated, or else it terminates. The discounting is a half.
add = jax.jit(Replay.with_unroll)
steps_from = jax.jit(Replay.steps_from, static_argnums=3)


def filled(rows, *unrolls):
    """Of one env. A step is its observation, reward, discount, next observation and validity."""
    buffer = Replay.empty({"state": jnp.zeros((1, 1))}, 1, rows)
    for unroll in unrolls:
        obs, reward, discount, after, is_valid = np.float32(unroll).T[..., None]
        obs, after = ({"state": x[..., None]} for x in (obs, after))
        buffer = add(buffer, Steps(obs, -obs["state"], reward, discount, after, is_valid != 0))
    return buffer


def targets(buffer, n_steps):
    """By each transition's observation: its reward, discount and the observation to bootstrap."""
    rows = np.arange(buffer.reward.shape[1])
    found = jax.device_get(steps_from(buffer, 0 * rows, rows, n_steps, 0.5))
    obs, after = found.obs["state"][:, 0], found.next_obs["state"][:, 0]
    valid = np.flatnonzero(found.is_valid)
    np.testing.assert_array_equal(found.action[valid, 0], -obs[valid])
    return {obs[i]: (found.reward[i], found.discount[i], after[i]) for i in valid}


TERMINATED = [(10, 1, ON, 11, 1), (11, 2, ON, 12, 1), (12, 4, END, 13, 1)]
TRUNCATED = [(20, 8, ON, 21, 1), (21, 16, ON, 22, 1)]  # Its final observation is 22.
RUNNING = [(30, 32, ON, 31, 1), (31, 64, ON, 32, 1), (32, 128, ON, 33, 1), (33, 256, ON, 34, 1)]
BY_HAND = {
    10: (1 + 2 / 2 + 4 / 4, 0, 13),
    11: (2 + 4 / 2, 0, 13),
    12: (4, 0, 13),
    20: (8 + 16 / 2, 1 / 4, 22),
    21: (16, 1 / 2, 22),
    30: (32 + 64 / 2 + 128 / 4, 1 / 8, 33),
    31: (64 + 128 / 2 + 256 / 4, 1 / 8, 34),
    32: (128 + 256 / 2, 1 / 4, 34),
    33: (256, 1 / 2, 34),
}


def test_three_steps_stop_at_a_termination_a_truncation_and_the_newest_row():
    steps = TERMINATED + TRUNCATED + RUNNING
    buffer = filled(16, steps[:2], steps[2:7], steps[7:])
    assert targets(buffer, 3) == BY_HAND
    stored = buffer.obs["state"][0, 1:13, 0]
    assert stored.tolist() == [10, 11, 12, 13, 20, 21, 22, 30, 31, 32, 33, 34]  # Each once.
    assert targets(buffer, 1)[21] == (16, 1 / 2, 22) and targets(buffer, 1)[10] == (1, 1 / 2, 11)


@pytest.mark.parametrize(
    ("rows", "ring", "left"),
    [
        (10, [32, 33, 34, 12, 13, 20, 21, 22, 30, 31], [12, 20, 21, 30, 31, 32, 33]),
        (7, [22, 30, 31, 32, 33, 34, 21], [21, 30, 31, 32, 33]),
    ],
    ids=["an episode", "a final observation"],
)
def test_a_target_crosses_the_rings_end_and_never_from_the_newest_row_to_the_oldest(
    rows, ring, left
):
    buffer = filled(rows, TERMINATED + TRUNCATED + RUNNING)
    assert buffer.obs["state"][0, :, 0].tolist() == ring
    assert targets(buffer, 3) == {obs: BY_HAND[obs] for obs in left}


def test_an_invalid_step_is_not_stored_and_cuts_the_target():
    wild = (32, np.nan, ON, np.inf, 0)
    buffer = filled(16, [*RUNNING[:2], wild, RUNNING[3]])
    assert targets(buffer, 3) == {30: (64, 1 / 4, 32), 31: (64, 1 / 2, 32), 33: (256, 1 / 2, 34)}
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(buffer))


@pytest.mark.parametrize(("rows", "left"), [(16, list(BY_HAND)), (7, [21, 30, 31, 32, 33])])
def test_every_transition_is_drawn_equally_often(rows, left):
    buffer = filled(rows, TERMINATED + TRUNCATED + RUNNING)
    batch = jax.jit(Replay.sample, static_argnums=(2, 3))(
        buffer, jax.random.PRNGKey(0), 20_000, 3, 1.0
    )
    drawn, counts = np.unique(np.array(batch.obs["state"])[batch.is_valid], return_counts=True)
    assert drawn.tolist() == left and counts.max() < 1.15 * counts.min()


def test_envs_whose_episodes_end_at_different_times_keep_their_own_rows():
    own = [TERMINATED + RUNNING[:1], RUNNING]
    obs, reward, discount, after, is_valid = np.float32(own).T
    obs, after = ({"state": x[..., None]} for x in (obs, after))
    empty = Replay.empty({"state": jnp.zeros((2, 1))}, 1, 16)
    both = add(empty, Steps(obs, -obs["state"], reward, discount, after, is_valid != 0))
    alone = jax.tree.map(lambda *x: jnp.concatenate(x), *(filled(16, steps) for steps in own))
    jax.tree.map(np.testing.assert_array_equal, both, alone)
    assert steps_from(both, np.array([1, 0]), np.array([1, 1]), 3, 0.5).reward.tolist() == [96, 3]


@settings(max_examples=50)
@given(st.lists(st.sampled_from("ooooTXi"), min_size=14, max_size=14))
def test_any_run_of_steps_gives_the_targets_of_a_plain_list(kinds):
    """A step goes on (o), terminates (T), is truncated (X) or is invalid (i)."""
    steps = [
        (t, t % 5, END if kind == "T" else ON, t + (0.5 if kind in "TX" else 1), kind != "i")
        for t, kind in enumerate(kinds, 1)
    ]
    expected = {}
    for first, (obs, *_, is_valid) in enumerate(steps):
        total, weight, at = 0, 1, obs
        for own, reward, discount, after, is_own_valid in steps[first : first + 3]:
            if own != at or not is_own_valid:
                break
            total, weight, at = total + weight * reward, weight * discount / 2, after
        if is_valid:
            expected[obs] = (total, weight, at)
    assert targets(filled(32, steps[:7], steps[7:]), 3) == expected
    newest = targets(filled(9, steps[:7], steps[7:]), 3)
    assert len(newest) >= min(4, len(expected))
    assert newest == dict(list(expected.items())[len(expected) - len(newest) :])
