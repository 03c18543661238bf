"""Each of `Joystick`'s reward terms, and that together they never make a fall pay."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from legged import joystick, walker

from surefoot.envs import Joystick

AHEAD = np.array([0.5, 0, 0])
SWING = np.array([0, 1, 1, 0])  # Of the feet, a quarter of the way through the cycle.


@pytest.fixture(scope="module")
def env():
    return joystick(impl="c")


@pytest.fixture(scope="module")
def first(env):
    return jax.jit(env.reset)(jax.random.PRNGKey(0))


def ideal(env):
    """The readings of a robot that follows `AHEAD` perfectly, with two feet at their highest."""
    clearance = SWING * env._config.gait.step_height
    zeros = dict.fromkeys(("joint_torque", "last_action"), np.zeros(12))
    return zeros | {
        "command": AHEAD,
        "velocity": AHEAD,
        "gyro": np.zeros(3),
        "gravity": np.array([0, 0, -1.0]),
        "height": 0.0,
        "joint_position": env.default_pose,
        "clearance": clearance,
        "feet": env.robot.footprint + clearance[:, None] * [0, 0, 1],
        "load": 2.0 * (1 - SWING),
    }


def terms_of(env, first, readings):
    data = first.data.replace(time=0.25 / env._config.gait.frequency)
    terms = env.reward_terms(data, jax.tree.map(jnp.asarray, readings), jnp.zeros(12))
    return {name: float(x) for name, x in terms.items()}


BEST = dict.fromkeys(Joystick.reward_weights, 0) | {"alive": 1, "speed": 1, "turn": 1}
BEST |= {"speed_error": 0.02, "turn_error": 0.05}  # Their rounding.
# A reading, what is added to it, and the value that a term then has.
FLAWS = {
    "speed": ("velocity", lambda r: [0, 0.13 * r.speed, 0], np.exp(-1)),
    "speed_error": ("velocity", lambda r: [-0.3 * r.speed, 0.4 * r.speed, 0], 0.5),
    "turn": ("gyro", lambda r: [0, 0, -0.07 / r.time], np.exp(-1)),
    "turn_error": ("gyro", lambda r: [0, 0, 0.4 / r.time], 2),
    "lift": ("clearance", lambda r: [1, 0, 0, 0], 1 / 4),
    "tuck": ("feet", lambda r: [[0, 0, 0], [0, 0, 1], [0, 0, 1], [0, 0, 0]], 2 / 4),
    "unload": ("load", lambda r: [5, 1, 9, 0], 3 / 4),
    "stride": ("feet", lambda r: [0.3 * r.length, 0.4 * r.length, 0], 0.25),
    "tilt": ("gravity", lambda r: [0.6, 0, 0.2], 0.36),
    "height": ("height", lambda r: -0.2 * r.length, 0.04),
    "bounce": ("velocity", lambda r: [0, 0, 0.5 * r.speed], 0.25),
    "wobble": ("gyro", lambda r: [1 / r.time, -2 / r.time, 0], 5),
    "pose": ("joint_position", lambda r: [1] * 3 + [0] * 9, 1 / 4),
    "action_rate": ("last_action", lambda r: [2] * 6 + [0] * 6, 2),
    "torque": ("joint_torque", lambda r: [-r.torque] * 6 + [0] * 6, 1 / 2),
}


def test_a_perfect_trot_has_every_term_at_its_best(env, first):
    assert terms_of(env, first, ideal(env)) == pytest.approx(BEST, abs=1e-3)
    assert FLAWS.keys() | {"alive"} == BEST.keys()


@pytest.mark.parametrize("term", FLAWS)
def test_each_flaw_costs_what_its_term_says(env, first, term):
    (name, change, expected), readings = FLAWS[term], ideal(env)
    readings[name] = readings[name] + np.array(change(env.robot))
    value = terms_of(env, first, readings)[term]
    assert value == pytest.approx(expected, rel=2e-3)
    assert Joystick.reward_weights[term] * (value - BEST[term]) < 0


def test_a_step_costs_a_standing_robot_a_fifth_as_much(env, first):
    stepping = ideal(env) | dict.fromkeys(("command", "velocity"), np.zeros(3))
    assert terms_of(env, first, stepping)["lift"] == pytest.approx(2 / 4 / 5)


def test_a_walking_bipeds_feet_belong_closer_together_and_a_standing_ones_do_not(tmp_path):
    env = joystick(walker(tmp_path, [(0, 0.1), (0, -0.1)]), "c")
    state = jax.jit(env.reset)(jax.random.PRNGKey(0))
    assert env._config.gait.inward == pytest.approx(0.035)

    def stride(command):
        readings = env.readings(state.data, state.info)
        readings |= {"command": command, "velocity": command, "feet": env.robot.footprint}
        data = state.data.replace(time=0.25 / env._config.gait.frequency)
        return env.reward_terms(data, readings, jnp.zeros(4))["stride"]

    assert stride(AHEAD) == pytest.approx((0.035 / env.robot.length) ** 2, rel=1e-3)
    assert stride(0 * AHEAD) == pytest.approx(0, abs=1e-6)
    assert joystick(walker(tmp_path, [(0, 0.03), (0, -0.03)]))._config.gait.inward == 0  # No room.


@pytest.fixture(scope="module")
def steps(env):
    plain = joystick(impl="c", positive_reward=False)
    return jax.jit(env.step), jax.jit(plain.step)


@hypothesis.given(seed=st.integers(0, 999), size=st.sampled_from([0, 0.3, 1, 5, 100]))
def test_every_step_is_worth_more_than_none_and_a_good_one_is_the_plain_sum(
    first, steps, seed, size
):
    random = np.random.default_rng(seed)
    qvel = min(size, 5) * random.normal(size=18).astype(np.float32)
    state = first.replace(data=first.data.replace(qvel=qvel))
    action = size * random.normal(size=12).astype(np.float32)
    ours, plain = (step(state, action) for step in steps)
    assert ours.reward > 0 and ours.reward >= plain.reward
    assert 0.02 * sum(ours.metrics.values()) == pytest.approx(float(ours.reward), abs=1e-4)
    if plain.reward > 0.02 * Joystick.reward_weights["alive"] / 5:
        assert ours.reward == pytest.approx(float(plain.reward))
    assert size < 100 or plain.reward < 0


def test_of_two_bad_steps_the_worse_still_earns_less(first, steps):
    bad, worse = (steps[0](first, jnp.full(12, x)).reward for x in (20.0, 40.0))
    assert 0 < worse < bad < 0.02
