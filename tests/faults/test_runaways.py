"""Blow-ups that take several steps, and the healthy motion that looks like them."""

import functools

import jax
import jax.numpy as jnp
import mujoco_playground as playground
import numpy as np
import pytest
from brax.training import acting
from hypothesis import given
from hypothesis import strategies as st
from toys import Counter, Drifter, assert_same, keys, rollout

import surefoot
from surefoot import Fault
from surefoot.faults import runaways

ENVS, STEPS, UNROLL, VICTIM = 32, 40, 10, 5
FIELDS = ("truncation", "episode_metrics")


class Scripted(Counter):
    """Plays back `script[step, env]`: an observation, a reward and whether to terminate."""

    def __init__(self, script):
        self.script = script

    def reset(self, rng):
        # Shaped like a random key, the row is not taken back by a fault.
        info = {"row": jnp.uint32([0, 0]), "env": jnp.int32(0)}
        return playground.State(jnp.zeros(()), jnp.zeros(1), 0.0, 0.0, {}, info)

    def step(self, state, action):
        obs, reward, done = self.script[state.info["row"][0], state.info["env"]]
        info = state.info | {"row": state.info["row"] + 1}
        return state.replace(obs=obs[None], reward=reward, done=done, info=info)


def policy(obs, key):
    action = jax.random.uniform(key, obs.shape, minval=-1, maxval=1)
    return action, {"seen": obs, "chosen": action}


def started(script, on=True, length=25):
    options = {"keep": ("row", "env"), "runaways": on, "on_fault": "terminate"}
    env = surefoot.wrap(Scripted(script), length, **options)
    state = env.reset(keys(ENVS))
    return env, state.replace(info=state.info | {"env": jnp.arange(ENVS, dtype=jnp.int32)})


@functools.partial(jax.jit, static_argnames=("how", "on"))
def collect(script, how="unroll", on=True):
    """Episodes last 25 steps. Returns the counts, and all transitions with time first."""
    env, state = started(script, on)

    def unroll(state, key):
        return acting.generate_unroll(env, state, policy, key, UNROLL, extra_fields=FIELDS)

    def one_step(state, key):
        return acting.actor_step(env, state, lambda *x: (policy(*x)[0], {}), key, FIELDS)

    if how == "step":
        return jax.lax.scan(one_step, state, keys(STEPS))
    state, rows = jax.lax.scan(unroll, state, keys(STEPS // UNROLL))
    return state, jax.tree.map(lambda x: x.reshape(STEPS, *x.shape[2:]), rows)


def script_with(values, start, column=0, ends=False):
    """Noise of at most 1 everywhere, but for these values in one env from the step `start` on."""
    script = np.random.default_rng(0).uniform(-1, 1, (STEPS, ENVS, 3)).astype(np.float32)
    script[..., 2] = 0
    script[start : start + len(values), VICTIM, column] = values
    script[start + len(values) - 1, VICTIM, 2] = ends
    return script


def blow_up(factor, start, sign=1):
    """Goes on until the episode ends, whether by a fault or by the time limit."""
    values = np.minimum(float(factor) ** np.arange(1, 26 - start), 1e30)
    values *= sign ** np.arange(len(values))
    faults = np.asarray(faults_in(script_with(values, start)))[start:25, VICTIM]
    return script_with(values[: np.argmax(np.append(faults, 1) != 0) + 1], start)


@jax.jit
def faults_in(script):
    env, state = started(script)

    def step(state, _):
        state = env.step(state, jnp.zeros((ENVS, 1)))
        return state, state.info["fault"]

    return jax.lax.scan(step, state, length=STEPS)[1]


def counts_of(state):
    return runaways.pop_counts(state)[1]


@given(st.floats(1.5, 100), st.integers(0, 22), st.sampled_from([1, -1]))
def test_the_learner_never_sees_the_lead_up(factor, start, sign):
    script = blow_up(factor, start, sign)
    (state, rows), (_, plain) = collect(script), collect(script, on=False)
    # The others change by up to 2 in a step, and a change is far from four times that.
    assert np.abs(rows.observation).max() < 25
    assert np.abs(rows.next_observation[UNROLL - 1 :: UNROLL]).max() < 40
    assert_same(rows.extras["policy_extras"], {"seen": rows.observation, "chosen": rows.action})
    others = np.arange(ENVS) != VICTIM
    assert_same(*(jax.tree.map(lambda x: np.asarray(x)[:, others], x[:5]) for x in (rows, plain)))
    if np.abs(plain.observation).max() > 25:
        assert counts_of(state)["runaways"] == 1


@pytest.mark.parametrize("how", ["unroll", "step"])
def test_the_step_into_a_blow_up_pays_for_it(how):
    script = script_with([30, 80, np.nan], start=12)
    script[..., 1] = -0.5  # Ending the episode would spare the policy such rewards.
    (state, rows), (_, plain) = collect(script, how), collect(script, how, on=False)
    is_terminal = (rows.discount == 0) & (rows.extras["state_extras"]["truncation"] == 0)
    ((row, env),) = np.argwhere(is_terminal)
    assert env == VICTIM and rows.reward[row, env] == pytest.approx(2 * -0.5 / (1 - 0.99))
    assert rows.observation[row, env] == plain.observation[12, env]
    assert rows.action[row, env] == plain.action[12, env]
    assert np.abs(rows.observation).max() <= 1
    assert counts_of(state)["runaways"] == 1


def test_a_runaway_that_reaches_the_time_limit_is_counted_and_left_out():
    script = script_with([12, 20, 35, 60, 99], start=20)
    state, rows = collect(script)
    assert not faults_in(script).any()
    assert counts_of(state) == {"left_out": 5, "runaways": 1}
    reported = jax.tree.map(lambda x: x[:, VICTIM], rows.extras["state_extras"])
    assert set(reported) == set(FIELDS)
    assert np.flatnonzero(reported["truncation"]).tolist() == [20, 21, 22, 23, 24]
    assert not rows.reward[20:25, VICTIM].any()
    assert reported["episode_metrics"]["left_out"][24:26].tolist() == [5, 0]
    assert counts_of(runaways.pop_counts(state)[0]) == {"left_out": 0, "runaways": 0}


@pytest.mark.parametrize("how", ["unroll", "step"])
def test_a_reward_can_run_away_alone(how):
    state, rows = collect(script_with(-(3.0 ** np.arange(1, 11)), start=15, column=1), how)
    assert np.abs(rows.reward).max() <= 9
    assert counts_of(state)["runaways"] == 1


def test_a_blow_up_that_the_env_ends_itself_is_left_out():
    state, rows = collect(script_with([60, 4000], start=12, ends=True))
    assert np.abs(rows.observation).max() <= 1
    assert counts_of(state) == {"left_out": 2, "runaways": 1}


def test_an_explosion_that_coasts_on_is_left_out_until_its_episode_ends():
    state, rows = collect(script_with([1e4, *np.linspace(3e5, 2e5, 12)], start=12))
    assert np.abs(rows.observation).max() <= 1
    assert counts_of(state) == {"left_out": 13, "runaways": 1}


@jax.jit
def filtered_drifts(drift):
    """The observations that a learner sees over a long episode, when one env adds this to noise."""
    noise = jax.random.uniform(keys(1)[0], (len(drift), ENVS), minval=-0.2, maxval=0.2)
    script = jnp.zeros((*noise.shape, 3)).at[..., 0].set(noise.at[:, VICTIM].add(drift))
    env, state = started(script, length=len(drift))

    def unroll(state, key):
        return acting.generate_unroll(env, state, policy, key, 20, extra_fields=FIELDS)

    state, rows = jax.lax.scan(unroll, state, keys(len(drift) // 20))
    return state, rows.observation


@given(st.floats(1.05, 1.5), st.floats(2, 40), st.integers(0, 40))
def test_an_oscillation_that_grows_is_left_out_at_every_phase(factor, period, start):
    time = np.maximum(np.arange(300) - start, 0)
    drift = factor**time * np.cos(2 * np.pi * time / period) * (time > 0)
    drift[np.maximum.accumulate(np.abs(drift)) > 1e5] = 0
    assert np.abs(drift).max() > 1e4
    assert np.abs(filtered_drifts(drift)[1]).max() < 100


def test_growth_of_two_percent_is_left_out_and_a_constant_acceleration_is_not():
    time = np.arange(300.0)
    state, seen = filtered_drifts(50 * (1.02**time - 1))
    assert np.abs(seen).max() < 200 and counts_of(state)["runaways"] == 1
    state, seen = filtered_drifts(0.03 * time**2)
    assert np.abs(seen).max() > 2500 and counts_of(state)["runaways"] == 0
    assert counts_of(state)["left_out"] <= 20  # It takes an unroll to tell it from the other.


def test_a_crash_after_a_rare_force_keeps_its_penalty():
    script = script_with([90, 500], start=12, ends=True)
    script[13, VICTIM, 1] = -100
    assert_same(collect(script)[1][:5], collect(script, on=False)[1][:5])


@pytest.mark.parametrize("power", [2, 3, 4, 5])
def test_a_speed_that_grows_as_a_power_of_time_is_no_fault(power):
    """A rotor does so when its throttle is ramped, or its motor has a lag."""
    time = np.maximum(np.arange(100.0) - 60, 0)
    script = np.zeros((100, ENVS, 3), np.float32)
    script[..., 0] = np.minimum(3000 * (time[:, None] / np.linspace(5, 40, ENVS)) ** power, 3000)
    env, state = started(jnp.asarray(script), length=100)

    def step(state, _):
        return (state := env.step(state, jnp.zeros((ENVS, 1)))), state.info["fault"]

    assert not jax.lax.scan(step, state, length=100)[1].any()


HEALTHY = {
    "a rotor spins up": (np.linspace(120, 3000, 25), 0),
    "a rare force": ([500], 13),
    "a rare force that lasts into the next unroll": ([500, 480, 510, 490], 17),
    "a force that builds up and lets go": ([90, 500, 40], 12),
    "a large steady value": ([700] * 20, 3),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_motion_is_learned_from_unaltered(case):
    script = script_with(*HEALTHY[case])
    (state, rows), (_, plain) = collect(script), collect(script, on=False)
    assert_same(rows[:5], plain[:5])
    assert counts_of(state) == {"left_out": 0, "runaways": 0}


@pytest.mark.parametrize("how", ["unroll", "step"])
def test_a_rare_success_keeps_its_bonus_and_a_late_feature_is_learned(how):
    script = np.zeros((STEPS, ENVS, 3), np.float32)
    script[31:35, VICTIM] = [[0.01, 0, 0], [0.04, 0.1, 0], [0.09, 0.5, 0], [0.16, 1000, 1]]
    script[33:, VICTIM + 1, 0] = 7
    rows = collect(script, how)[1]
    assert rows.observation[-1, VICTIM + 1] == 7
    assert (rows.reward[34, VICTIM], rows.discount[34, VICTIM]) == (1000, 0)


def test_steady_growth_is_a_fault_long_before_any_bound():
    script = script_with([3, 9, 27, 81, 243, 729], start=28)
    assert np.argwhere(faults_in(script)).tolist() == [[32, VICTIM]]
    assert faults_in(script)[32, VICTIM] == Fault.RUNAWAY
    assert collect(script, on=False)[1].observation.max() == 729


def test_an_action_need_not_be_a_vector():
    env = Counter()
    env.action_size = {"arm": 2, "grip": 1}
    assert jax.eval_shape(surefoot.wrap(env).reset, keys(2)).done.shape == (2,)


def test_a_light_rotor_under_random_torque_is_never_flagged():
    class Rotor(Drifter):
        def step(self, state, action):
            speed = state.data + 150 * action
            return state.replace(data=speed, obs=speed)

    actions = jax.random.uniform(keys(1)[0], (400, 256, 1), minval=-1, maxval=1)
    _, faults = rollout(surefoot.wrap(Rotor(), 20), actions, view=lambda x: x.info["fault"])
    assert not faults.any()


def test_a_loop_of_ones_own_gets_what_braxs_does():
    env = surefoot.wrap(Drifter(growth=3.0, share=0.2), 8)
    first = jax.jit(env.reset)(keys(ENVS))

    def unroll(*fields):
        return acting.generate_unroll(env, first, policy, keys(1)[0], UNROLL, fields)

    @jax.jit
    def both():
        state, rows = unroll("fault", "final_obs", "steps")  # No learner, so left alone.
        reported = rows.extras["state_extras"]
        reported["truncation"] = (reported.pop("steps") == 8) & (reported["fault"] == 0)
        return rows, surefoot.leave_out_runaways(state, rows)[1], unroll("truncation")[1]

    raw, own, braxs = both()
    assert_same(own[:5], braxs[:5])
    assert np.abs(own.observation).max() < 3 < 100 < np.abs(raw.observation).max()
    with pytest.raises(surefoot.SurefootError, match="truncation, fault, final_obs"):
        surefoot.leave_out_runaways(first, braxs)


def test_an_outer_wrapper_that_hides_the_observation_gets_a_warning():
    class Doubled(surefoot.Wrapper):
        def reset(self, rng):
            return (state := self.env.reset(rng)).replace(obs=jnp.tile(state.obs, 2))

        def step(self, state, action):
            state = self.env.step(state.replace(obs=state.obs[:, :1]), action[:, :1])
            return state.replace(obs=jnp.tile(state.obs, 2))

    env = Doubled(surefoot.wrap(Drifter()))
    with pytest.warns(surefoot.SurefootWarning, match="Put that wrapper inside"):
        jax.eval_shape(
            lambda k: acting.actor_step(env, env.reset(k), policy, k[0], FIELDS), keys(2)
        )


@pytest.mark.parametrize(("source", "expected"), [("reward", [3, 9, 27]), ("obs", [3, 18, 81])])
def test_injected_growth_multiplies_at_every_step(source, expected):
    env = surefoot.InjectFaults(Counter(), 1.0, source, within=1, growth=3)
    _, states = rollout(surefoot.wrap(env, 3), jnp.zeros((6, 1, 1)))
    seen = states.reward if source == "reward" else states.info["final_obs"]
    assert seen.ravel().tolist() == 2 * expected


def test_growth_that_cannot_be_planted_is_refused():
    with pytest.raises(surefoot.SurefootError, match="above 1"):
        surefoot.InjectFaults(Counter(), 0.1, growth=0.5)
    with pytest.raises(surefoot.SurefootError, match="plants no value"):
        surefoot.InjectFaults(Counter(), 0.1, value=1e9, growth=2)


def test_an_unstable_gain_in_real_physics_never_reaches_the_learner(any_impl):
    gantry = surefoot.envs.load("Gantry", any_impl)

    def gains(model, rng):
        drawn, in_axes = gantry.domain_randomize(model, rng)
        factors = jnp.ones(len(rng)).at[0].set(440 / 150)[:, None, None]  # The limit is 400.
        fields = ("actuator_gainprm", "actuator_biasprm")
        return drawn.tree_replace({x: factors * getattr(model, x) for x in fields}), in_axes

    env = surefoot.wrap(gantry, 50, 1, gains, starts="cached")
    fields = ("truncation", "fault")
    state, rows = jax.jit(
        lambda key: acting.generate_unroll(
            env, env.reset(keys(8)), lambda obs, k: policy(obs[:, :2], k), key, 16, fields
        )
    )(keys(1)[0])
    faults = np.asarray(rows.extras["state_extras"]["fault"])
    assert set(faults[:, 0]) == {0, Fault.RUNAWAY} and not faults[:, 1:].any()
    assert np.abs(rows.observation).max() < 10
    assert counts_of(state)["runaways"] == np.count_nonzero(faults)
