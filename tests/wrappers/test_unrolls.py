"""Starts that are made between Brax's unrolls, so that its steps need no branch."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax.envs.wrappers.training import EvalWrapper
from brax.training import acting
from brax.training.agents.ars import train as ars
from brax.training.agents.ppo import train as ppo
from brax.training.agents.sac import train as sac
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from toys import Counter, Slider, SliderLevels, assert_same, equations, keys, rollout, unrolls

import surefoot
from surefoot import SurefootError, SurefootWarning

STEPS = 7
BOOKS = ("truncation", "steps", "episode_metrics", "final_obs")


def branches(program):
    names = (eqn.primitive.name for eqn in equations(program))
    return collections.Counter(x for x in names if x in ("while", "cond") or "callback" in x)


def branches_in_unroll(env, steps=STEPS, fields=("truncation",)):
    def collect(state):
        action = jnp.zeros((4, env.action_size))
        return acting.generate_unroll(
            env, state, lambda *_: (action, {}), keys(1)[0], steps, fields
        )

    program = jax.make_jaxpr(collect)(jax.eval_shape(env.reset, keys(4)))
    scans = [x for x in program.eqns if x.primitive.name == "scan" and x.params["length"] == steps]
    return branches(scans[0].params["jaxpr"])


def random_mass(model, rng):
    scale = jax.vmap(lambda key: jax.random.uniform(key, minval=1, maxval=2))(rng)
    in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": scale[:, None] * model.body_mass}), in_axes


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"randomization_fn": random_mass, "randomize": "episode", "on_incident": print},
        {"randomization_fn": random_mass, "randomize": "once", "stagger": True, "action_repeat": 2},
        {"starts": "cached", "end_on_overflow": True},
    ],
    ids=["plain", "episode", "once", "cached"],
)
def test_on_warp_with_records_the_step_has_no_branch_that_the_bare_env_lacks(options, tmp_path):
    env = surefoot.envs.load("BoxDrop", "warp", num_envs=4)
    first = jax.eval_shape(jax.vmap(env.reset), keys(4))
    bare = branches(jax.make_jaxpr(jax.vmap(env.step))(first, jnp.zeros((4, 1))))
    options = options | {"record_faults": surefoot.FaultRecorder(tmp_path, history=2)}
    assert branches_in_unroll(surefoot.wrap(env, refill="unroll", **options)) == bare
    assert branches_in_unroll(surefoot.wrap(env, refill="step", **options)) - bare


def test_by_default_an_unroll_has_no_branch_unless_time_limits_would_empty_the_pool():
    assert not branches_in_unroll(surefoot.wrap(Counter(), STEPS))
    assert not branches_in_unroll(EvalWrapper(surefoot.wrap(Counter(), STEPS)), fields=())
    assert branches_in_unroll(surefoot.wrap(Counter(), STEPS - 1))
    assert branches_in_unroll(surefoot.wrap(Counter(), 2 * STEPS - 2, action_repeat=2))
    assert branches_in_unroll(surefoot.wrap(Counter(), STEPS, refill="step"))


class Marked(Counter):
    """Shows which start an episode had, which model made it, and what its step then found."""

    def __init__(self):
        self.mjx_model = {"mass": jnp.ones(())}

    def reset(self, rng):
        state = super().reset(rng)
        goal = state.info["goal"]
        obs = jnp.stack([goal, self.mjx_model["mass"]])
        return state.replace(obs=obs, metrics=state.metrics | {"goal": goal})

    def step(self, state, action):
        reward = state.metrics["goal"] + 1000 * (self.mjx_model["mass"] != state.obs[1])
        return super().step(state, action).replace(obs=state.obs, reward=reward)


def masses(model, rng):
    return {"mass": jax.vmap(jax.random.uniform)(rng) + 2}, {"mass": 0}


@functools.cache
def collector(refill, randomize, length=6):
    options = {"randomization_fn": masses, "randomize": randomize} if randomize else {}
    env = surefoot.wrap(Marked(), length, refill=refill, **options)
    return jax.jit(lambda ends: unrolls(env, ends[..., None].astype(float), fields=BOOKS))


def goals_of(first, data):
    return [*first.obs[:, 0].tolist(), *data.next_observation[data.discount == 0][:, 0].tolist()]


@pytest.mark.parametrize("randomize", [None, "once", "episode"])
@given(ends=hnp.arrays(bool, (4, 3, 16), fill=st.booleans()))
def test_any_ends_keep_the_books_and_every_reuse_is_counted(randomize, ends):
    first, states, data = collector("unroll", randomize)(ends)
    _, in_step, expected = collector("step", randomize)(ends)
    goals = goals_of(first, data)
    reused = states.info["reused_starts"][-1].sum()
    assert len(goals) - len(set(goals)) == reused
    assert data.extras["state_extras"]["episode_metrics"]["reused_starts"].sum() == reused
    assert not in_step.info["reused_starts"].any()

    assert_same(data.discount, expected.discount)
    for key in ("truncation", "steps"):
        assert_same(data.extras["state_extras"][key], expected.extras["state_extras"][key])
    # The step found its own start's metrics and model, also just after a refill.
    assert_same(data.reward, data.observation[..., 0])
    if randomize == "once":
        assert (data.next_observation[..., 1] == first.obs[:, 1]).all()


@pytest.mark.parametrize("randomize", [None, "once"])
@given(st.integers(0, 10**6))
def test_time_limits_and_a_few_falls_never_reuse_a_start(randomize, seed):
    # Early falls spread the clocks.
    ends = np.zeros((8, 3, 16), bool)
    random = np.random.default_rng(seed)
    for unroll in range(8):
        # Not at once after a time limit, which would be two ends of one env in an unroll.
        ends[unroll, 2, random.choice(16, 3, replace=False)] = True
    first, states, data = collector("unroll", randomize)(ends)
    goals = goals_of(first, data)
    assert len(set(goals)) == len(goals) > 64
    assert not states.info["reused_starts"].any()


def test_when_every_step_ends_every_episode_the_used_starts_go_round():
    first, states, data = collector("unroll", None, length=1)(np.zeros((2, 3, 16), bool))
    assert states.info["reused_starts"].sum(axis=1).tolist() == [32, 64]
    assert sorted(collections.Counter(goals_of(first, data)).values()) == [1] * 16 + [3] * 32


def test_no_start_is_thrown_away():
    def note(goals):
        sizes.append(len(goals))
        return goals

    class Noting(Marked):
        def reset(self, rng):
            state = super().reset(rng)
            obs = jax.pure_callback(note, state.obs, state.obs, vmap_method="expand_dims")
            return state.replace(obs=obs)

    sizes = []
    unrolls(surefoot.wrap(Noting(), 12), jnp.zeros((8, 3, 32, 1)))
    assert sizes == [32, *[8] * 8]  # Two episodes for each env.


def test_outside_an_unroll_the_step_is_right_by_itself():
    heard = []
    env = surefoot.wrap(Counter(), 1, refill="unroll", on_incident=heard.append)
    first, states = rollout(env, jnp.zeros((9, 4, 1)).at[2:4, 1].set(jnp.nan))
    jax.effects_barrier()
    assert len(np.unique([first.info["goal"], *states.info["goal"]])) == 40
    assert [np.flatnonzero(x.fault).tolist() for x in heard] == [[1], [1]]


def test_a_curriculum_keeps_its_branch_and_its_levels():
    actions = jnp.zeros((3, 4, 8, 1))
    _, states, data = unrolls(surefoot.wrap(SliderLevels(), 2, refill="unroll"), actions)
    _, expected, in_step = unrolls(surefoot.wrap(SliderLevels(), 2, refill="step"), actions)
    assert_same(data, in_step)
    assert_same(states.info["level"], expected.info["level"])
    assert states.info["level"].max() > 3


def test_a_bad_start_from_the_stock_is_a_fault_and_reaches_nobody():
    class Unlucky(Marked):
        def reset(self, rng):
            state = super().reset(rng)
            return state.replace(obs=jnp.where(state.obs[0] < 0.2, jnp.nan, state.obs))

    env = surefoot.wrap(Unlucky(), 3, refill="unroll")
    _, _, data = unrolls(env, jnp.zeros((8, 2, 16, 1)), fields=("fault",))
    faults = data.extras["state_extras"]["fault"][2:]
    assert faults.any() and (faults[faults != 0] & int(surefoot.Fault.RESET)).all()
    assert data.next_observation[..., 0].min() >= 0.2


def test_an_envs_own_bad_start_is_one_fault_and_is_soon_replaced():
    class Unlucky(Marked):
        def reset(self, rng):
            state = super().reset(rng)
            return state.replace(obs=jnp.where(state.obs[0] == unlucky, jnp.nan, state.obs))

    def collect():
        env = surefoot.wrap(Unlucky(), randomization_fn=masses, refill="unroll")
        actions = jnp.zeros((3, 5, 16, 1)).at[0, 0, 3].set(1).at[2, 0, 3].set(1)
        return unrolls(env, actions, fields=("fault",))

    unlucky = -1
    unlucky = collect()[2].next_observation[0, 3, 0]
    _, states, data = collect()
    assert np.argwhere(data.extras["state_extras"]["fault"]).tolist() == [[1, 3]]
    assert states.info["reused_starts"][:, 3].tolist() == [1, 1, 1]


@pytest.mark.parametrize("randomization_fn", [None, masses])
def test_in_x64_mode_the_state_keeps_its_types(randomization_fn, x64, tmp_path):
    options = {"refill": "unroll", "record_faults": tmp_path, "randomization_fn": randomization_fn}
    actions = jnp.zeros((2, 3, 4, 1)).at[1, 1, 2].set(jnp.nan)
    _, _, data = unrolls(surefoot.wrap(Marked(), 3, **options), actions, fields=BOOKS)
    assert data.discount[:, 2].tolist() == [1, 1, 0, 1, 0, 1]
    assert len(list(tmp_path.glob("*.npz"))) == 1


def test_it_works_under_shard_map_with_typed_keys_and_passes_gradients(tmp_path):
    def total(refill, scale, rng):
        options = {"refill": refill, "record_faults": tmp_path, "differentiable": True}
        env = surefoot.wrap(Slider(), 5, **options)
        state = env.begin_unroll(env.reset(rng), 5)
        step = lambda state, _: (new := env.step(state, scale * state.obs), new.reward)  # noqa: E731
        state, rewards = jax.lax.scan(step, state, length=5)
        return rewards.sum(axis=0) + 0 * env.end_unroll(state).reward

    def gradient(refill):
        mesh = jax.sharding.Mesh(jax.devices()[:1], ("i",))
        specs = {"mesh": mesh, "in_specs": (jax.P(), jax.P("i")), "out_specs": jax.P("i")}
        sharded = jax.shard_map(functools.partial(total, refill), **specs)
        rng = jax.random.split(jax.random.key(0), 4)
        return float(jax.jit(jax.grad(lambda scale: sharded(scale, rng).sum()))(0.001))

    assert gradient("unroll") == pytest.approx(gradient("step"), rel=1e-5) != 0


class Custom(surefoot.AutoReset):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: surefoot.Wrapper(surefoot.wrap(Counter(), refill="unroll")), "Wrapper is outside"),
        (lambda: Custom(Counter(), refill="unroll"), "Custom is outside"),
        (
            lambda: surefoot.AutoReset(
                surefoot.Wrapper(surefoot.Monitor(Counter(), print)), refill="unroll"
            ),
            "Monitor directly inside",
        ),
    ],
)
def test_a_stack_that_must_keep_a_branch_says_so(make, message):
    with pytest.warns(SurefootWarning, match=message):
        assert branches_in_unroll(make(), fields=())


def test_a_trainer_without_unrolls_says_so():
    class Reached(Exception):
        pass

    class Stopping(surefoot.Wrapper):
        def step(self, state, action):
            raise Reached

    wrap = functools.partial(surefoot.wrap, refill="unroll")
    with pytest.warns(SurefootWarning, match="does not collect in unrolls"), pytest.raises(Reached):
        sac.train(Stopping(Slider()), 8, 4, wrap_env_fn=wrap, min_replay_size=1)


def test_misuse_is_named():
    with pytest.raises(SurefootError, match="Did you mean 'unroll'"):
        surefoot.wrap(Counter(), refill="unrol")
    env = surefoot.wrap(Counter(), refill="unroll")
    state = env.reset(keys(2))
    with pytest.raises(SurefootError, match="went through begin_unroll"):
        env.end_unroll(state)
    with pytest.raises(SurefootError, match="already in an unroll"):
        env.begin_unroll(env.begin_unroll(state, 2), 2)


class Counted(Slider):
    resets = 0

    def reset(self, rng):
        self.resets += 1
        return super().reset(rng)


@pytest.mark.parametrize("refill", ["step", "unroll"])
def test_under_a_trainer_later_starts_reuse_the_first_trace_of_reset(refill):
    env, eval_env = Counted(), Counted()
    sizes = {"num_envs": 16, "batch_size": 8, "num_minibatches": 2, "unroll_length": 2}
    wrap = functools.partial(surefoot.wrap, refill=refill)
    ppo.train(env, 1, episode_length=4, eval_env=eval_env, wrap_env_fn=wrap, **sizes)
    # Brax's evaluator itself resets in two programs.
    assert (env.resets, eval_env.resets) == (1, 2)


def test_outside_a_trainer_a_change_to_the_env_reaches_later_starts():
    bare = Marked()
    env = surefoot.wrap(bare, 1)
    state = jax.jit(env.reset)(keys(2))
    bare.mjx_model = {"mass": jnp.float32(5)}
    assert jax.jit(env.step)(state, jnp.zeros((2, 1))).obs[:, 1].tolist() == [5, 5]


def test_braxs_evaluator_makes_no_starts_and_scores_the_same():
    def evaluation(env):
        policy = lambda _: lambda obs, _key: (obs[:, :1], {})  # noqa: E731
        evaluator = acting.Evaluator(env, policy, 8, 6, 1, keys(1)[0])
        state = evaluator._eval_state_to_donate
        program = jax.make_jaxpr(evaluator._generate_eval_unroll)(state, (), keys(1)[0])
        scores = evaluator.run_evaluation((), {}, aggregate_episodes=False)
        return branches(program)["while"], scores["eval/episode_reward"]

    loops, scores = evaluation(surefoot.wrap(Marked(), 6))
    more_loops, expected = evaluation(surefoot.Wrapper(surefoot.wrap(Marked(), 6)))
    assert loops == 0 < more_loops
    assert_same(scores, expected)


def test_an_eval_wrapper_in_a_loop_of_your_own_gets_fresh_starts():
    first, _, data = unrolls(EvalWrapper(surefoot.wrap(Marked(), 2)), jnp.zeros((3, 2, 4, 1)))
    assert len(set(goals_of(first, data))) == 16


def test_ars_gets_the_normalizers_repairs_and_the_refusal_of_an_ignored_randomizer():
    sizes = {"number_of_directions": 2, "top_directions": 1, "num_eval_envs": 2}
    options = sizes | {"num_timesteps": 1, "episode_length": 2, "normalize_observations": True}
    env = Marked()
    env.observation_size = 2
    normalizer = ars.train(env, wrap_env_fn=surefoot.wrap, **options)[1][0]
    assert normalizer.std[1] == 1 != normalizer.std[0]  # The mass is a constant.
    with pytest.raises(SurefootError, match="Brax ignores randomization_fn"):
        ars.train(surefoot.wrap(env), wrap_env=False, randomization_fn=masses, **options)
