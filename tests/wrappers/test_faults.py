"""Faults and resets in real physics, on both backends, from one compiled rollout each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import Counter, assert_finite, assert_same, keys, rollout

import surefoot
from surefoot import Fault

ENVS, STEPS, VICTIM, WHEN = 8, 24, 3, 2
NAN = jnp.nan
CASES = {
    "qpos": Fault.QPOS,
    "warmstart": Fault.QACC_WARMSTART,
    "sensor": Fault.SENSORDATA,
    "huge qvel": Fault.QVEL,
    "action": Fault.ACTION,
    "ctrl": Fault.CTRL,
    "nan reward": Fault.REWARD,
    "infinite reward": Fault.REWARD,
    "critic": Fault.OBS,
    "metric": Fault.METRICS,
    "info": Fault.INFO,
}
SPREADING = ("qpos", "huge qvel", "ctrl")


class Saboteur(surefoot.Wrapper):
    """The action's second entry picks the fault to plant."""

    action_size = 2

    def reset(self, rng):
        state = self.env.reset(rng)
        obs = {"state": state.obs, "critic": state.obs}
        return state.replace(obs=obs, metrics={"extra": 0.0}, info={"bias": 0.0})

    def step(self, state, action):
        def plant(case, value, x):
            return jnp.where(action[1] == 1 + list(CASES).index(case), value, x)

        data, bias = state.data, state.info["bias"]
        data = data.replace(
            qpos=plant("qpos", NAN, data.qpos), qvel=plant("huge qvel", 1e12, data.qvel)
        )
        new = self.env.step(state.replace(data=data), plant("ctrl", NAN, action[:1]))
        return new.replace(
            data=new.data.replace(
                qacc_warmstart=plant("warmstart", NAN, new.data.qacc_warmstart),
                sensordata=plant("sensor", NAN, new.data.sensordata),
            ),
            obs={"state": new.obs + bias, "critic": plant("critic", NAN, new.obs)},
            reward=plant("nan reward", NAN, plant("infinite reward", jnp.inf, new.reward)),
            metrics={"extra": plant("metric", NAN, 1.0)},
            info={"bias": plant("info", NAN, bias)},
        )


@pytest.fixture(scope="module")
def box(any_impl):
    # Low enough for the box to hit the floor before its episode ends.
    return surefoot.envs.load("BoxDrop", any_impl, min_height=0.105, num_envs=ENVS)


@pytest.fixture(scope="module")
def run(box):
    env = surefoot.wrap(Saboteur(box), 100, keep=("bias",))
    compiled = jax.jit(lambda actions: rollout(env, actions))
    with jax.checking_leaks():
        compiled(jnp.zeros((STEPS, ENVS, 2)))
    return lambda actions: compiled(actions)[1]


@pytest.fixture(scope="module")
def clean(run):
    return run(jnp.zeros((STEPS, ENVS, 2)))


def running(state):
    # Warp's private fields hold positions in the contact buffer, which any other env can shift.
    public = state.data.replace(_impl=None).__dict__
    return jax.tree.leaves((public, state.obs, state.reward, state.done, state.metrics))


@pytest.mark.parametrize("case", CASES)
def test_a_fault_ends_one_episode_and_nothing_else(run, clean, case):
    actions = jnp.zeros((STEPS, ENVS, 2)).at[WHEN, VICTIM, 1].set(1 + list(CASES).index(case))
    if case == "action":
        actions = actions.at[WHEN, VICTIM, 0].set(NAN)
    states = run(actions)

    fault = Fault(int(states.info["fault"][WHEN, VICTIM]))
    assert CASES[case] in fault if case in SPREADING else fault == CASES[case]
    assert np.count_nonzero(states.info["fault"]) == states.metrics["fault"].sum() == 1
    assert states.done[WHEN, VICTIM] == 1
    assert states.reward[WHEN, VICTIM] == states.info["truncation"][WHEN, VICTIM] == 0
    assert states.info["episode_metrics"]["fault"][WHEN, VICTIM] == 1
    assert states.done[WHEN + 1, VICTIM] == 0
    assert_same(
        states.info["final_obs"]["state"][WHEN, VICTIM], clean.obs["state"][WHEN - 1, VICTIM]
    )
    assert_finite(states)
    for env in set(range(ENVS)) - {VICTIM}:
        end = int(np.argmax(np.append(clean.done[:, env], 1)))
        assert end > WHEN
        pair = (running(states), running(clean))
        assert_same(*jax.tree.map(lambda x, env=env, end=end: np.asarray(x)[:end, env], pair))


def test_the_step_after_a_reset_is_a_fresh_envs(box, clean):
    assert not clean.info["fault"].any()
    assert not clean.info["overflow"].any()
    when = np.argmax(clean.done[:-1], axis=0)
    restarted = np.flatnonzero(clean.done[:-1].any(axis=0))
    assert len(restarted) >= ENVS // 2

    @jax.jit
    @jax.vmap
    def fresh_step(rng, qpos):
        state = box.reset(rng)
        return box.step(state.replace(data=state.data.replace(qpos=qpos)), jnp.zeros(1)).obs

    expected = fresh_step(keys(ENVS), clean.data.qpos[when, np.arange(ENVS)])
    actual = clean.obs["state"][when + 1, np.arange(ENVS)]
    np.testing.assert_allclose(actual[restarted], expected[restarted], atol=1e-6)
    assert (clean.data.time[when, np.arange(ENVS)][restarted] == 0).all()


def test_select_takes_a_scalar_or_a_batch_and_skips_shared_leaves(box, clean):
    early, late = (jax.tree.map(lambda x, t=t: x[t], clean.data) for t in (0, 15))
    done = jnp.arange(ENVS) % 2
    batched = jax.jit(surefoot.select)(done, early, late)
    assert_same(batched.qpos[1::2], early.qpos[1::2])
    assert_same(batched.qpos[::2], late.qpos[::2])
    assert_same(batched, jax.jit(jax.vmap(surefoot.select))(done, early, late))
    if box.mjx_model.impl.value == "warp":
        assert_same(batched._impl.contact__pos, late._impl.contact__pos)
    with pytest.raises(surefoot.SurefootError, match="one flag for each world"):
        surefoot.select(done[:3], early, late)


class Echo(Counter):
    def step(self, state, action):
        return super().step(state, 0 * action).replace(obs=action, reward=action[0])


def test_truncation_and_custom_bounds():
    env = surefoot.wrap(Echo(), 9, on_fault="truncate", bounds=surefoot.Bounds(reward=10))
    _, states = rollout(env, jnp.array([10.0, -11.0, 1.0]).reshape(3, 1, 1))
    assert states.info["fault"][:, 0].tolist() == [0, Fault.REWARD, 0]
    assert states.info["truncation"][:, 0].tolist() == [0, 1, 0]
    assert states.info["episode_metrics"]["sum_reward"][:, 0].tolist() == [10, 10, 1]


SANITIZED = surefoot.Sanitize(Echo(), surefoot.Bounds(obs=100.0, reward=jnp.inf))
SANITIZE = jax.jit(lambda action: SANITIZED.step(SANITIZED.reset(keys(1)[0]), action))


@given(st.floats(width=32, allow_subnormal=False) | st.sampled_from([np.nan, np.inf, -np.inf]))
def test_sanitize_bounds_anything_and_changes_nothing_healthy(value):
    state = SANITIZE(jnp.array([value]))
    assert state.obs[0] == (0 if np.isnan(value) else np.clip(value, -100, 100))
    assert state.reward == np.nan_to_num(np.float32(value))


class BadStarts(Counter):
    def reset(self, rng):
        state = super().reset(rng)
        count = jnp.where(state.info["goal"] < 0.3, NAN, 0.0)
        return state.replace(data=count, obs=count[None])


def test_a_bad_start_is_counted_and_never_seen():
    first, states = rollout(surefoot.wrap(BadStarts(), 2), jnp.zeros((20, 16, 1)))
    assert_finite((first.data, first.obs, states.data, states.obs))
    faults = np.asarray(states.info["fault"])
    assert set(faults.flat) == {0, Fault.RESET | Fault.STATE | Fault.OBS}
    assert 0.2 < np.count_nonzero(faults) / states.done.sum() < 0.4


def test_injected_faults_come_at_the_given_rate():
    env = surefoot.InjectFaults(Counter(), 0.1, "reward", within=4)
    _, states = rollout(surefoot.wrap(env, 4, metrics_by_source=True), jnp.zeros((40, 256, 1)))
    assert states.metrics["fault/reward"].sum() / states.done.sum() == pytest.approx(0.1, abs=0.02)
    assert not states.metrics["fault/obs"].any()
    with pytest.raises(surefoot.SurefootError, match="no qvel to spoil"):
        rollout(surefoot.wrap(surefoot.InjectFaults(Counter(), 0.1)), jnp.zeros((1, 1, 1)))


def test_the_host_hears_only_of_faults_even_under_an_outer_vmap():
    incidents = []
    env = surefoot.wrap(Counter(), 2, on_incident=incidents.append)
    state = jax.jit(jax.vmap(env.reset))(keys(6).reshape(2, 3, 2))
    step, actions = jax.jit(jax.vmap(env.step)), jnp.zeros((2, 3, 1))
    state = step(step(state, actions), actions)
    jax.block_until_ready(step(state, actions.at[1, 2].set(NAN)))
    jax.effects_barrier()
    assert [(x.fault.tolist(), x.episodes) for x in incidents] == [([0, 0, Fault.ACTION], 4)]


def test_a_cache_reports_a_bad_start_once():
    _, states = rollout(surefoot.wrap(BadStarts(), 2, starts="cached"), jnp.zeros((6, 16, 1)))
    assert states.info["fault"][0].any() and not states.info["fault"][1:].any()


def test_a_wild_value_does_not_live_on_in_a_kept_entry():
    class Remembering(Counter):
        def step(self, state, action):
            level = jnp.maximum(state.info["level"], 1e7 * action[0])
            return state.replace(obs=level[None], info=state.info | {"level": level})

    actions = jnp.zeros((3, 1, 1)).at[1].set(1)
    _, states = rollout(surefoot.wrap(Remembering(), 9, keep="level"), actions)
    assert states.info["fault"][:, 0].tolist() == [0, Fault.OBS, 0]
