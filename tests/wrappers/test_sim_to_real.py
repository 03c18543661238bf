"""Delays, noise, history and pushes, with answers worked by hand."""

import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import Counter, RichCounter, Slider, assert_same, keys, physics_skipped, rollout

import surefoot
from surefoot import (
    ActionDelay,
    ObservationDelay,
    ObservationHistory,
    ObservationNoise,
    Pushes,
    SurefootError,
)
from surefoot.core.env import physics_of


class Echo:
    """Shows the action that reached it, and its own last observation plus one."""

    action_size = 1

    def __init__(self):
        self.observation_size = {"state": (2,), "critic": (2,)}

    def reset(self, rng):
        obs = {"state": jnp.zeros(2), "critic": jnp.zeros(2)}
        return playground.State(jnp.zeros(()), obs, 0.0, 0.0, {}, {})

    def step(self, state, action):
        obs = jnp.stack([action[0], state.obs["state"][1] + 1])
        return state.replace(obs={"state": obs, "critic": obs})


def final_obs(env, length, steps, count=1):
    """By step and env, under the actions 1, 2, 3 and so on."""
    actions = jnp.broadcast_to(jnp.arange(1.0, steps + 1)[:, None, None], (steps, count, 1))
    return rollout(surefoot.wrap(env, length), actions, view=lambda x: x.info["final_obs"])[1]


@settings(max_examples=6)
@given(st.integers(0, 4), st.integers(0, 4), st.integers(1, 3))
def test_together_they_restart_with_the_episode_and_spare_the_critic(action, seen, length):
    env = ObservationHistory(ObservationDelay(ActionDelay(Echo(), action), seen), length)
    obs = final_obs(env, length=5, steps=10)

    def clean(episode, age):
        return [5 * episode + age - action if age > action else 0, age]

    for step in range(10):
        episode, age = step // 5, step % 5 + 1
        past = [clean(episode, max(age - seen - back, 0)) for back in reversed(range(length))]
        assert obs["state"][step, 0].tolist() == np.ravel(past).tolist()
        assert obs["critic"][step, 0].tolist() == clean(episode, age)
    assert env.observation_size == {"state": (2 * length,), "critic": (2,)}


@pytest.mark.parametrize("wrapper", [ActionDelay, ObservationDelay])
def test_a_delay_is_drawn_for_each_episode_with_both_ends(wrapper):
    shown = final_obs(wrapper(Echo(), (0, 2)), length=4, steps=8, count=300)["state"][..., 0]
    delays = np.arange(1, 9)[:, None] - np.asarray(shown)
    assert (delays[2] == delays[3]).all() and (delays[6] == delays[7]).all()
    for episode in (delays[3], delays[7]):
        assert np.bincount(episode.astype(int)) == pytest.approx([100] * 3, abs=30)
    assert np.mean(delays[3] == delays[7]) == pytest.approx(1 / 3, abs=0.1)


def test_the_critics_key_is_changed_if_asked():
    obs = final_obs(ObservationDelay(Echo(), 1, keys="critic"), length=5, steps=3)
    assert (obs["state"][:, 0, 0].tolist(), obs["critic"][:, 0, 0].tolist()) == (
        [1, 2, 3],
        [0, 1, 2],
    )


def test_noise_is_new_at_every_step_and_a_bias_at_every_episode():
    env = ObservationNoise(Echo(), noise={"state[0]": 0.5}, bias={"[1:]": 0.1})
    obs = final_obs(env, length=2, steps=4, count=2000)
    assert_same(obs["critic"][:, 0], np.array([[1, 1], [2, 2], [3, 1], [4, 2]]))
    noise, bias = np.moveaxis(obs["state"] - obs["critic"], -1, 0)
    assert noise.std(axis=1) == pytest.approx([0.5] * 4, rel=0.06)
    assert abs(np.corrcoef(noise)[np.triu_indices(4, 1)]).max() < 0.08
    np.testing.assert_allclose(bias[0], bias[1], atol=1e-6)
    assert abs(np.corrcoef(bias[1], bias[2])[0, 1]) < 0.08
    assert (bias.min(), bias.max()) == pytest.approx((-0.1, 0.1), abs=1e-3)


def test_the_narrower_level_holds_and_the_envs_starts_stay_its_own():
    env = ObservationNoise(Slider(dict_obs=True), {"critic[1]": 0, "critic": 1.0})
    noisy, plain = (jax.vmap(x.reset)(keys(8)).obs for x in (env, Slider(dict_obs=True)))
    assert (noisy["critic"] != plain["critic"]).all(axis=0).tolist() == [True, False]
    assert_same(noisy["state"], plain["state"])


def test_images_are_stacked_by_channel():
    obs = rollout(surefoot.wrap(ObservationHistory(RichCounter(), 2)), jnp.zeros((2, 1, 1)))[1].obs
    assert obs["pixels/view"].dtype == jnp.uint8
    assert obs["pixels/view"][1, 0, 0, 0].tolist() == [1, 1, 1, 2, 2, 2]


def test_a_fault_leaves_nothing_in_the_queues():
    env = surefoot.wrap(ObservationHistory(ActionDelay(Echo(), 1), 2), 10)
    _, states = rollout(env, jnp.array([1, jnp.nan, 3, 4]).reshape(4, 1, 1))
    assert states.done.ravel().tolist() == [0, 1, 0, 0]
    assert states.obs["state"][-1, 0].tolist() == [0, 1, 3, 2]


def test_a_gradient_passes_through_them():
    env = ObservationNoise(ObservationDelay(ActionDelay(Slider(), 1), 1), 0.1, 0.1)
    env = surefoot.wrap(ObservationHistory(env, 2), differentiable=True)
    slope = jax.grad(lambda actions: rollout(env, actions)[1].obs[-1, 0, -1])(jnp.zeros((4, 1, 1)))
    assert slope.ravel().tolist() == pytest.approx([0.2, 0.2, 0, 0])


@pytest.mark.filterwarnings("ignore:.*placeholder meshes")
def test_pushes_come_at_their_interval_and_are_horizontal():
    env = surefoot.envs.load("Go1JoystickFlatTerrain", "jax", placeholder_meshes=True)
    with physics_skipped():
        first, qvel = rollout(
            surefoot.wrap(Pushes(env, (0.5, 1.0), interval=3), runaways=False),
            jnp.zeros((9, 16, 12)),
            view=lambda state: state.data.qvel,
        )
    jumps = np.diff(np.concatenate([first.data.qvel[None], qvel]), axis=0)
    sizes = np.linalg.norm(jumps, axis=-1)
    assert not jumps[..., 2:].any() and ((sizes > 0).sum(axis=0) == 3).all()
    assert_same(sizes[:3] > 0, sizes[6:] > 0)
    assert (sizes[:3] > 0).any(axis=1).all()  # The envs are not pushed in step.
    assert 0.5 <= sizes[sizes > 0].min() < 0.6 and 0.9 < sizes.max() <= 1


@pytest.mark.slow
def test_all_of_them_run_on_real_physics(any_impl):
    env = surefoot.envs.load("CartpoleBalance", any_impl, num_envs=4)
    env = ActionDelay(Pushes(env, 2.0, interval=1), (0, 1))
    env = ObservationHistory(ObservationNoise(ObservationDelay(env, (0, 1)), 0.01, 0.01), 3)
    _, states = rollout(surefoot.wrap(env, 2), jnp.zeros((3, 4, 1)))
    assert states.obs.shape == (3, 4, 15) and not states.info["fault"].any()
    assert states.done[:, 0].tolist() == [0, 1, 0]
    np.testing.assert_allclose(np.abs(physics_of(states).qvel[(0, 2), :, 0]), 2, atol=0.1)
    assert_same(states.obs[1, :, :5], states.obs[1, :, 10:])


def test_a_push_needs_a_body_and_its_physics():
    class Modelled(Counter):
        mj_model = mujoco.MjModel.from_xml_string(
            '<mujoco><worldbody><body name="arm"><joint/><geom size="1"/></body>'
            "</worldbody></mujoco>"
        )

    with pytest.raises(SurefootError, match=r"no body 'arn'.*arm"):
        Pushes(Modelled(), 1, body="arn")
    with pytest.raises(SurefootError, match="whose state holds"):
        Pushes(Modelled(), 1, body="arm").reset(keys(1)[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda env: ActionDelay(env, -1), "action delay"),
        (lambda env: ActionDelay(env, 0.02), "action delay"),
        (lambda env: ActionDelay(env, (3, 1)), "least and then the most"),
        (lambda env: ActionDelay(env, 10**9), "the limit"),
        (lambda env: ActionDelay(surefoot.wrap(env), 1), "already batched"),
        (lambda env: ObservationHistory(env, 0), "history"),
        (lambda env: ObservationDelay(env, 1, "stat"), "Did you mean.*state"),
        (lambda env: ObservationNoise(env, -0.1), "0 or more"),
        (lambda env: ObservationNoise(env, float("nan")), "finite"),
        (lambda env: ObservationNoise(env, {"state[1:3]": 1}), "not within"),
        (lambda env: ObservationNoise(env, {"state[a]": 1}), "chooses no part"),
        (lambda env: ObservationNoise(env, [1, 2, 3]), "2 values, and 3 levels"),
        (lambda env: ObservationNoise(env, [1, [2, 3]]), "finite"),
        (lambda env: ObservationDelay(env, np.array(1), keys=3), "keys must name"),
        (lambda env: Pushes(env, 1), "mj_model"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(SurefootError, match=message):
        jax.eval_shape(make(Echo()).reset, keys(1)[0])


class Sensing:
    """Every value is the count of its steps."""

    action_size = 1
    observation_terms = (
        surefoot.ObservationTerm("gyro", 2),
        surefoot.ObservationTerm("last_action", 1),
        surefoot.ObservationTerm("angle", 1),
        surefoot.ObservationTerm("goal", 1, is_sensor=False),
    )

    def reset(self, rng):
        return playground.State(jnp.zeros(()), jnp.zeros(5), 0.0, 0.0, {}, {})

    def step(self, state, action):
        return state.replace(obs=state.obs + 1)


@pytest.mark.parametrize(
    ("wrapped", "changed"),
    [
        (lambda x: ObservationDelay(x, 2), [0, 1, 3]),
        (lambda x: ObservationDelay(x, 2, keys=["angle", "goal"]), [3, 4]),
        (lambda x: ObservationDelay(ObservationHistory(x, 2), 2), [0, 1, 3, 5, 6, 8]),
        (lambda x: ObservationNoise(x, 0.1), [0, 1, 3]),
        (lambda x: ObservationNoise(x, bias={"state": 0.1, "gyro": 0}), [3]),
        (lambda x: ObservationNoise(x, {"gyro[1]": 0.1, "[2]": 0.1}), [1, 2]),
    ],
)
def test_delay_and_noise_are_for_the_sensors_or_the_terms_that_are_named(wrapped, changed):
    env = wrapped(Sensing())
    state = env.reset(jax.random.PRNGKey(0))
    for _ in range(4):
        state = env.step(state, jnp.zeros(1))
    fresh = np.repeat([3, 4], 5)[-state.obs.size :]
    assert np.flatnonzero(state.obs != fresh).tolist() == changed


def test_a_misspelled_term_is_refused():
    with pytest.raises(SurefootError, match="Did you mean 'gyro'"):
        ObservationNoise(Sensing(), {"giro": 0.1}).reset(jax.random.PRNGKey(0))
