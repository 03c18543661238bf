"""What `wrap` gets right with no option, in its own steps and under Brax's trainers."""

import functools
import types

import jax
import jax.numpy as jnp
import mujoco_playground as playground
import numpy as np
import pytest
from brax.training import acting
from brax.training.acting import generate_unroll
from brax.training.agents.apg import train as apg
from brax.training.agents.ppo import losses, networks
from brax.training.agents.ppo import train as ppo
from brax.training.agents.sac import train as sac
from ml_collections import ConfigDict
from mujoco import mjx
from mujoco_playground import wrapper
from planted import Rig
from toys import Counter, Drifter, Slider, assert_same, keys, rollout, unrolls

import surefoot
from surefoot import Fault, SurefootError
from surefoot.adapters import StatefulEnv
from surefoot.upstream.patching import hook_in_place

ENVS, STEPS = 16, 20
SMALL = functools.partial(
    networks.make_ppo_networks, policy_hidden_layer_sizes=(), value_hidden_layer_sizes=()
)


class Glitchy(Slider):
    """Observes noise. An action above 5 is put into the observation or the reward."""

    def __init__(self, where):
        super().__init__()
        self.where = where

    def reset(self, rng):
        state = super().reset(rng)
        return state.replace(obs=state.obs - 100, info={"rng": rng, "stuck": 0.0})

    def step(self, state, action):
        rng, key = jax.random.split(state.info["rng"])
        spike = jnp.where(action[0] > 5, action[0], 0)
        stuck = state.info["stuck"] + spike * (self.where == "stays")
        obs = jax.random.normal(key, (1,)) + spike * (self.where == "obs") + stuck
        reward = 0.5 + spike * (self.where == "reward")
        return state.replace(obs=obs, reward=reward, info={"rng": rng, "stuck": stuck})


@functools.cache
def learned_from(where):
    env = surefoot.wrap(Glitchy(where), 30)
    return jax.jit(lambda actions: unrolls(env, actions, fields=("truncation",))[2])


def spiking(size, step=7, envs=slice(3, 4)):
    actions = np.zeros((2, STEPS, ENVS, 1), np.float32)
    actions[0, step, envs] = size
    return actions


@pytest.mark.parametrize("where", ["obs", "stays", "reward"])
def test_a_glitch_is_left_out_and_a_rare_force_or_a_common_large_value_is_not(where):
    def largest(actions):
        rows = learned_from(where)(actions)
        return max(np.abs(rows.observation).max(), rows.reward.max())

    for step in (0, 7, STEPS - 1):
        assert largest(spiking(9e5, step)) < 6
    assert largest(spiking(2500)) > 2490
    assert largest(spiking(9e4, envs=slice(None))) > 8e4


@pytest.mark.parametrize("where", ["obs", "stays", "reward"])
def test_an_adapter_shows_the_last_healthy_value_in_place_of_a_glitch(where):
    env = StatefulEnv(Glitchy(where), ENVS, episode_length=10)
    steps = [env.step(action) for action in spiking(9e5)[0]]
    assert max(np.abs([x.obs, x.final_obs]).max() + x.reward.max() for x in steps) < 6
    force = env.step(spiking(2500)[0, 7])
    assert (force.reward if where == "reward" else force.obs).max() > 2490


def test_the_order_of_imports_does_not_matter():
    env = surefoot.wrap(Drifter(growth=3.0, share=0.2), 8)
    own = jax.make_jaxpr(
        lambda k, unroll: unroll(env, env.reset(k), lambda x, _: (x, {}), k[0], 5, ("truncation",)),
        static_argnums=1,
    )
    assert generate_unroll is acting.generate_unroll
    assert "cummax" in str(own(keys(4), generate_unroll))


def test_a_function_that_the_program_has_replaced_is_hooked_once():
    module = types.SimpleNamespace(double=(lambda factor: lambda x: factor * x)(2))
    for _ in range(2):
        hook_in_place(module, "double", lambda original, x: original(x) + 1)
    assert module.double(3) == 7


def test_a_row_that_is_left_out_gives_the_policy_no_gradient():
    nets, env = SMALL(1, 1), surefoot.wrap(Drifter(growth=30.0, share=0.3), 8)
    params = losses.PPONetworkParams(
        nets.policy_network.init(keys(1)[0]), nets.value_network.init(keys(1)[0])
    )
    policy = networks.make_inference_fn(nets)((None, params.policy))

    @jax.jit
    def slopes(key):
        _, rows = generate_unroll(env, env.reset(keys(ENVS)), policy, key, 7, ("truncation",))
        rows = jax.tree.map(lambda x: x.swapaxes(0, 1), rows)

        def loss(raw_action):
            extras = rows.extras["policy_extras"] | {"raw_action": raw_action}
            data = rows._replace(extras=rows.extras | {"policy_extras": extras})
            return losses.compute_ppo_loss(params, None, data, key, nets)[1]["policy_loss"]

        by_row = jax.grad(loss)(rows.extras["policy_extras"]["raw_action"])[..., 0]
        return by_row, rows.extras["state_extras"]["truncation"] != 0

    by_row, is_left_out = slopes(keys(1)[0])
    assert is_left_out.any() and not by_row[is_left_out].any() and by_row[~is_left_out].all()


class Paying(Counter):
    def step(self, state, action):
        return super().step(state, 0 * action).replace(reward=action[0])


def test_a_fault_ends_an_episode_only_where_that_is_no_gain():
    actions = jnp.array([[1, -1], [1, 1], [np.nan, np.nan]])[..., None]
    _, states = rollout(surefoot.wrap(Paying()), actions)
    assert states.done[-1].all() and states.info["truncation"][-1].tolist() == [0, 1]
    env = StatefulEnv(Paying(), 2)
    last = [env.step(action) for action in actions[::2]][-1]
    assert last.truncated.tolist() == [False, True]
    assert last.reward[1] == pytest.approx(2 * -1 / (1 - 0.9), rel=0.02)
    assert last.episode_metrics["sum_reward"].tolist() == [1, -1]


def test_an_envs_own_time_out_is_a_termination_behind_an_adapter():
    class Timed(Counter):
        def reset(self, rng):
            return (state := super().reset(rng)).replace(info=state.info | {"time_out": 0.0})

        def step(self, state, action):
            return (state := super().step(state, action)).replace(info=state.info | {"time_out": 1})

    assert StatefulEnv(Timed(), 1).step(np.ones((1, 1))).terminated.all()


@pytest.mark.parametrize("options", [{}, {"starts": "cached"}, {"refill": "unroll"}])
def test_an_env_that_always_faults_is_reported_at_once(options):
    env = surefoot.wrap(Slider("nan_reward"), **options)
    with pytest.warns(surefoot.SurefootWarning, match=r"Every one of 8 envs .* \(reward\)"):
        unrolls(env, jnp.zeros((1, 1, 8, 1)))


def test_the_time_limit_and_the_repeat_are_the_envs_own():
    env = Counter()
    env._config = ConfigDict({"episode_length": 300, "action_repeat": 2})
    limits = [
        (x.episode_length, x.action_repeat)
        for x in (surefoot.wrap(env), surefoot.wrap(env, 7, 1), surefoot.wrap(Counter()))
    ]
    assert limits == [(300, 2), (7, 1), (1000, 1)]
    assert surefoot.staggered(env)["episode_length"] == 300


def test_braxs_evaluator_sees_the_whole_of_a_limit_that_the_repeat_does_not_divide():
    env = surefoot.wrap(Counter(), 10, 4)
    evaluator = acting.Evaluator(env, lambda _: lambda x, _: (0 * x, {}), 2, 10, 4, keys(1)[0])
    assert evaluator.run_evaluation(None, {})["eval/episode_reward"] == 10


@pytest.mark.parametrize("name", ["length", "sum_reward"])
def test_a_metric_named_like_a_total_is_refused(name):
    class Measuring(Counter):
        def reset(self, rng):
            return super().reset(rng).replace(metrics={name: 0.0})

    with pytest.raises(SurefootError, match=name):
        jax.eval_shape(surefoot.wrap(Measuring()).reset, keys(2))


class Smoothing:
    """Its motor follows a filter of the actions. It observes both, and the action before."""

    action_size = 1

    def reset(self, rng):
        info = {"last": jnp.zeros(1), "target": jnp.zeros(1)}
        return playground.State(jnp.zeros(1), jnp.zeros(4), 0.0, 0.0, {}, info)

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, state, action):
        target = state.info["target"] / 2 + action
        x = state.data + target
        obs = jnp.concatenate([x, target, action, state.info["last"]])
        return state.replace(data=x, obs=obs, info={"last": action, "target": target})


class Tallying(Smoothing):
    """It has no physics, and keeps its world in `info`."""

    def reset(self, rng):
        info = {"last": jnp.zeros(1), "x": jnp.zeros(1)}
        return playground.State(None, jnp.zeros(3), 0.0, 0.0, {}, info)

    def step(self, state, action):
        x = state.info["x"] + action
        obs = jnp.concatenate([x, action, state.info["last"]])
        return state.replace(obs=obs, info={"last": action, "x": x})


@pytest.mark.parametrize("toy", [Smoothing, Tallying])
def test_under_a_delay_the_motors_get_the_late_action_and_the_policy_sees_its_own(toy):
    actions = jnp.arange(1.0, 7)[:, None, None]

    def observed(env, actions):
        return rollout(surefoot.wrap(env), actions, view=lambda x: x.obs[0])[1]

    seen = observed(surefoot.ActionDelay(toy(), 2), actions)
    assert_same(seen[:, 1:], observed(toy(), actions)[:, 1:])
    assert_same(seen[:, 0], observed(toy(), jnp.maximum(actions - 2, 0))[:, 0])


@pytest.mark.parametrize("substeps", [0, 2])
def test_under_a_delay_the_observed_control_is_the_chosen_one_and_its_force_is_late(substeps):
    class Driven(Rig):
        def reset(self, rng):
            return super().reset(rng).replace(obs=jnp.zeros(2))

        def step(self, state, action):
            ctrl = state.data.ctrl + action
            if substeps:
                data = playground.step(self.mjx_model, state.data, ctrl, substeps)
            else:
                data = mjx.step(self.mjx_model, state.data.replace(ctrl=ctrl))
            return state.replace(data=data, obs=jnp.concatenate([data.ctrl, data.actuator_force]))

    rig = Driven("""<worldbody><body><joint name="j" type="slide"/><geom size=".1"/></body>
      </worldbody><actuator><motor joint="j"/></actuator>""")
    for backend in ("jax", "c"):
        env = surefoot.wrap(surefoot.ActionDelay(rig, 1), starts="cached", impl=backend)
        _, seen = rollout(env, jnp.ones((3, 1, 1)), view=lambda x: x.obs[0])
        assert seen.tolist() == [[1, 0], [2, 1], [3, 2]]


def test_a_history_has_one_observation_for_each_action():
    env = surefoot.wrap(surefoot.ObservationHistory(Counter(), 3), 99, 4)
    _, seen = rollout(env, jnp.zeros((3, 1, 1)), view=lambda x: x.obs[0])
    assert seen.tolist() == [[0, 0, 4], [0, 4, 8], [4, 8, 12]]


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_bad_observation_is_a_fault_before_its_delay_is_over(bad):
    class Spoiled(Counter):
        def observe(self, count, info):
            return jnp.where(count == 3, bad, count)[None]

    env = surefoot.wrap(surefoot.ObservationDelay(Spoiled(), 3))
    _, faults = rollout(env, jnp.zeros((4, 1, 1)), view=lambda x: x.info["fault"][0])
    assert faults.tolist() == [0, 0, Fault.OBS, 0]


def test_a_cached_start_comes_with_new_noise():
    def episodes(env):
        env = surefoot.wrap(env, 2, starts="cached")
        first, states = rollout(env, jnp.zeros((6, 4, 1)))
        assert (states.data[1::2] == first.data).all()
        return states.obs

    assert len(np.unique(episodes(surefoot.ObservationNoise(Slider(), bias=1.0))[1::2])) == 12
    assert len(np.unique(episodes(Glitchy("obs"))[::2])) == 12


class Wide(Slider):
    """Beside x, it observes a constant, and a value that stays near 5,000."""

    observation_size = 3

    def _observe(self, x):
        return jnp.concatenate([x - 100, jnp.array([0.3]), 5000 + (x - 100) / 10])


TINY = {"num_envs": 8, "num_eval_envs": 2, "episode_length": 5, "normalize_observations": True}
PPO = TINY | {"batch_size": 8, "num_minibatches": 1, "unroll_length": 5, "network_factory": SMALL}


@pytest.mark.slow
def test_braxs_normalizer_is_right_for_constants_and_offsets_and_only_under_wrap():
    def spreads(wrap_env_fn):
        return ppo.train(Wide(), 40, wrap_env_fn=wrap_env_fn, run_evals=False, **PPO)[1][0].std

    x, constant, offset = spreads(surefoot.wrap).tolist()
    assert constant == 1 and offset == pytest.approx(x / 10, rel=0.01)
    assert spreads(wrapper.wrap_for_brax_training)[1] < 1e-3


@pytest.mark.slow
def test_apgs_normalizer_skips_a_glitch():
    class Spiking(Glitchy):
        def step(self, state, action):
            is_due = jax.random.uniform(state.info["rng"]) < 0.02
            state = super().step(state, jnp.where(is_due, 9e5, 0)[None])
            return state.replace(reward=action[0])

    options = TINY | {"num_envs": 32, "horizon_length": 5, "wrap_env_fn": surefoot.wrap}
    assert apg.train(Spiking("obs"), policy_updates=4, **options)[1][0].std < 2


class Climbing(Counter):
    keep = ("level",)

    def reset(self, rng):
        return self.reset_from(rng, {"level": 0.0})

    def reset_from(self, rng, kept):
        state = super().reset(rng)
        return state.replace(obs=jnp.full(1, kept["level"]), info=state.info | kept)

    def step(self, state, action):
        return (state := super().step(state, 0 * action)).replace(obs=state.info["level"][None])


@pytest.mark.slow
def test_a_curriculum_lasts_through_braxs_resets():
    settings = PPO | {"num_resets_per_eval": 4, "run_evals": False}
    _, (normalizer, *_), _ = ppo.train(
        **surefoot.staggered(Climbing(), **settings), num_timesteps=160
    )
    assert normalizer.mean.item() == pytest.approx(np.arange(20).mean())


@pytest.mark.slow
def test_staggered_envs_run_under_sac_and_take_braxs_randomizer():
    class Weighing(Slider):
        mjx_model = None

        def step(self, state, action):
            return super().step(state, action).replace(reward=self.mjx_model["mass"])

    def randomize(_model, rng):
        return {"mass": jnp.full(len(rng), 3.0)}, {"mass": 0}

    env = Weighing()
    env.mjx_model = {"mass": jnp.ones(())}
    sizes = {"num_timesteps": 16, "batch_size": 8, "min_replay_size": 8, "max_replay_size": 16}
    *_, metrics = sac.train(**surefoot.staggered(env, **TINY), randomization_fn=randomize, **sizes)
    assert metrics["eval/episode_reward"] == 15
    with pytest.raises(SurefootError, match="nothing would be randomized"):
        ppo.train(surefoot.wrap(env), 40, wrap_env=False, randomization_fn=randomize, **PPO)
