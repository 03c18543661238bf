"""What `check` says of gradients over a horizon."""

import jax.numpy as jnp
import mujoco_playground as playground
import numpy as np
from toys import Slider

import surefoot


class Linear:
    """The state is multiplied by `gain` at each step. It ends after `length`."""

    action_size = 2

    def __init__(self, gain, length=1000):
        self.gain, self.length = gain, length

    def reset(self, rng):
        zero = jnp.zeros(())
        names = ("reward/now", "reward/late", "reward/sign", "reward/alive", "clock")
        return playground.State(
            zero, zero[None], zero, zero, dict.fromkeys(names, zero), {"last": zero}
        )

    def step(self, state, action):
        x, clock = self.gain * state.data + action[0], state.metrics["clock"] + 1
        metrics = {
            "reward/now": x,
            "reward/late": state.info["last"],  # Its gradient is in an earlier step's action.
            "reward/sign": jnp.sign(action[1]),
            "reward/alive": jnp.ones(()),
            "clock": clock,
        }
        done = (clock >= self.length).astype(float)
        return playground.State(x, x[None], x, done, metrics, {"last": action[1]})


def findings(env):
    return surefoot.check(env, num_envs=2, steps=2)


def test_the_norms_are_the_gradients_and_a_stable_env_gets_the_longest_window():
    report = findings(Linear(1.0))
    exact = [np.linalg.norm(np.arange(1, horizon + 1)) for horizon in (1, 2, 4, 8, 16, 32, 64)]
    np.testing.assert_allclose(
        [x["typical"] for x in report.data["gradient_norms"]], exact, rtol=0.4
    )
    assert report.data["suggested_horizon"] == 64


def test_the_window_ends_where_the_norm_explodes_or_can_no_longer_be_measured():
    assert "explodes after 8 steps, so try --config.horizon_length=8" in str(findings(Linear(1.8)))
    assert "end or get a NaN gradient within 32" in str(findings(Linear(1.0, length=20)))


def test_a_nan_gradient_is_neither_healthy_nor_zero():
    class Rooted(Linear):
        def step(self, state, action):
            state = super().step(state, action)
            root = jnp.sqrt(jnp.square(0 * action[0]))
            return state.replace(reward=root, metrics=state.metrics | {"reward/now": root})

    details = {x.name: x.detail for x in findings(Rooted(1.0)).findings}
    assert "NaN from the first step" in details["gradient norm"]
    assert "reward/now" not in details["reward terms"]


def test_check_names_the_terms_without_a_gradient():
    report = findings(Linear(0.5))
    (terms,) = [x for x in report.findings if x.name == "reward terms"]
    assert report.ok and terms.status == "warning" and "always zero: reward/sign;" in terms.detail
    assert report.data["zero_gradient_terms"] == ["reward/sign", "reward/alive"]


def test_no_window_is_suggested_where_there_is_no_gradient():
    report = findings(Slider("constant"))
    assert "exactly zero" in str(report) and "horizon" not in str(report)
