"""SHAC's returns and its mean of the envs' gradients, against plain loops."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from surefoot.algorithms import shac_update

STEPS, ENVS, DISCOUNT = 6, 5, 0.9
objective, lambda_returns = jax.jit(shac_update.objective), jax.jit(shac_update.lambda_returns)


def random_window(seed):
    random = np.random.default_rng(seed)
    kind = random.choice(4, (STEPS, ENVS), p=[0.64, 0.12, 0.12, 0.12])
    rewards, values = random.normal(size=(2, STEPS, ENVS)).astype(np.float32)
    return shac_update.Window(rewards, values, kind == 1, kind >= 2, kind == 3)


def n_step_returns(window, env, first):
    """From `first`, for each number of steps until its episode or the window ends."""
    total = 0
    for n, t in enumerate(range(first, STEPS)):
        total += DISCOUNT**n * window.rewards[t, env]
        value = 0 if window.terminated[t, env] else window.next_values[t, env]
        yield total + DISCOUNT ** (n + 1) * value
        if (
            window.terminated[t, env]
            or window.truncated[t, env]
            or window.skipped[t + 1 :, env][:1].any()
        ):
            return


@given(st.integers(0, 10**6))
def test_the_discount_restarts_and_only_a_time_limit_takes_a_value(seed):
    window, expected = random_window(seed), np.zeros(ENVS)
    for env in range(ENVS):
        t = 0
        while t < STEPS:
            returns = [0] if window.skipped[t, env] else list(n_step_returns(window, env, t))
            expected[env], t = expected[env] + returns[-1], t + len(returns)
    np.testing.assert_allclose(objective(window, DISCOUNT), expected, atol=1e-5)


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.6, 1.0]))
def test_the_critics_targets_are_the_weighted_n_step_returns(seed, lambda_):
    window = random_window(seed)
    targets = np.asarray(lambda_returns(window, DISCOUNT, lambda_))
    for t, env in np.argwhere(~window.skipped):
        *shorter, longest = n_step_returns(window, env, t)
        mixed = sum((1 - lambda_) * lambda_**n * x for n, x in enumerate(shorter))
        assert abs(targets[t, env] - mixed - lambda_ ** len(shorter) * longest) < 1e-5


@jax.jit
def on_two_devices(gradients, quantile):
    halves = gradients.reshape(2, -1, gradients.shape[-1])
    clip = jax.vmap(lambda x: shac_update.clipped_mean(x, quantile, "i"), axis_name="i")
    return jax.tree.map(lambda x: x[1], clip(halves))


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.5, 0.9]))
def test_each_env_is_clipped_alone_among_all_devices(seed, quantile):
    random = np.random.default_rng(seed)
    gradients = random.normal(size=(32, 3)) * 10.0 ** random.integers(-2, 3, (32, 1))
    gradients[:18], gradients[18], gradients[19, 0], gradients[20, 1] = 0, 1e30, np.nan, np.inf
    usable = np.delete(gradients, [*range(18), 19, 20], axis=0)
    norms = np.linalg.norm(usable, axis=1, keepdims=True)
    limit = np.quantile(norms, quantile)
    mean, metrics = on_two_devices(random.permutation(gradients).astype(np.float32), quantile)
    expected = (usable * np.minimum(1, limit / norms)).sum(axis=0) / 32
    np.testing.assert_allclose(mean, expected, atol=1e-4 * limit)
    assert metrics["dropped_env_share"] == 2 / 32 and metrics["env_grad_norm_max"] > 1e30


def test_no_usable_gradient_is_a_zero_one():
    gradients = np.zeros((32, 3), np.float32)
    gradients[0] = np.nan
    mean, metrics = on_two_devices(gradients, 0.5)
    assert not mean.any() and np.isfinite(list(metrics.values())).all()
