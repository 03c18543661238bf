"""`RslRlEnv`, alone and under RSL-RL's own runners."""

import functools

import jax
import numpy as np
import pytest
from toys import RichCounter, Slider

import surefoot
from surefoot.wrappers import InjectFaults

pytestmark = pytest.mark.torch
runners = pytest.importorskip("rsl_rl.runners")
torch = pytest.importorskip("torch")

LIMIT = 4
CALM = torch.zeros(3, 1)


@functools.cache
def counting():
    return surefoot.adapters.RslRlEnv(RichCounter(), 3, episode_length=LIMIT)


@pytest.fixture
def env():
    counting().reset(0)
    return counting()


def model(name="MLPModel", **others):
    return {"class_name": name, "hidden_dims": [16], "obs_normalization": True, **others}


def train_cfg(algorithm, actor, critic):
    groups = {"actor": ["state"], "critic": ["critic"]}
    shared = {"num_steps_per_env": 10, "save_interval": 100, "obs_groups": groups}
    return shared | {"algorithm": algorithm, "actor": actor, "critic": critic}


def faulty_slider():
    env = InjectFaults(Slider(dict_obs=True), 0.2, "obs", within=10)
    return surefoot.adapters.RslRlEnv(env, 32, episode_length=10, clip_actions=1)


def test_groups_are_the_entries_and_reading_them_resets_nothing(env):
    obs, reward, done, _ = env.step(CALM)
    assert obs.batch_size == (3,) and obs["pixels/view"].dtype == torch.uint8
    assert (env.get_observations() == obs).all() and obs["state"][:, 0].tolist() == [1, 1, 1]
    assert (reward.shape, done.shape, env.num_actions) == ((3,), (3,), 1)


def test_only_a_time_limit_is_a_time_out_and_only_finished_episodes_are_logged(env):
    assert not any([env.step(CALM)[3]["log"] for _ in range(LIMIT - 1)])
    obs, reward, done, extras = env.step(torch.tensor([[0.0], [1.0], [np.nan]]))
    for _ in range(2 * LIMIT):  # What was handed out must outlast the buffers' reuse.
        env.step(CALM)
    assert done.all() and extras["time_outs"].tolist() == [True, False, False]
    assert (obs["state"][:, 0].tolist(), reward.tolist()) == ([0, 0, 0], [1, 1, 0])
    assert extras["final_obs"]["state"][:, 0].tolist() == [4, 4, 3]
    log = {key: value.tolist() for key, value in (extras["log"] | {"own": CALM}).items()}
    assert log["episode/sum_reward"] == [4, 4, 3] and log["episode/fault"] == [0, 0, 1]
    assert env.step(torch.tensor([[0.0], [1.0], [0.0]]))[3]["log"]["episode/length"].tolist() == [1]


def test_episode_lengths_can_be_assigned_or_changed_in_place(env):
    env.episode_length_buf = torch.tensor([3, 0, 0])
    env.episode_length_buf[1] = 2
    first, second = env.step(CALM)[3], env.step(CALM)[3]
    assert [x["time_outs"].tolist() for x in (first, second)] == [[1, 0, 0], [0, 1, 0]]
    assert env.episode_length_buf.tolist() == [1, 0, 2]
    assert not first["log"]  # An episode that was cut short would lower the mean return.


def test_reading_the_episode_lengths_changes_nothing(env):
    saved = env.core.state
    env.step(CALM)
    with torch.inference_mode():
        assert env.episode_length_buf.tolist() == [1, 1, 1]
        env.core.state = saved
        env.step(CALM)
    assert env.episode_length_buf.tolist() == [1, 1, 1]


def test_whole_numbers_reach_the_networks_as_floats():
    class Whole(RichCounter):
        def observe(self, count, info):
            return count[None].astype(int)

    assert surefoot.adapters.RslRlEnv(Whole(), 2).get_observations()["state"].dtype == torch.float32


def test_tensors_share_jaxs_buffers_and_a_step_reads_nothing_back(env, monkeypatch):
    env.step(CALM)
    with monkeypatch.context() as patch:
        for owner in (type(jax.numpy.zeros(1)), torch.Tensor):
            for name in ("__array__", "__bool__", "item", "tolist"):
                patch.setattr(owner, name, lambda *_, **__: pytest.fail("It waited."))
        obs = env.step(CALM)[0]
    lent = {x.unsafe_buffer_pointer() for x in jax.tree.leaves(env._bridge._lent[-1])}
    assert obs["state"].data_ptr() in lent


def test_the_ppo_runner_learns_through_nans_and_logs_the_episodes(tmp_path, capsys):
    torch.manual_seed(0)
    actor = model(distribution_cfg={"class_name": "GaussianDistribution"})
    cfg = train_cfg({"class_name": "PPO", "gamma": 0.8, "learning_rate": 0.01}, actor, model())
    runner = runners.OnPolicyRunner(env := faulty_slider(), cfg, str(tmp_path))
    runner.learn(15, init_at_random_ep_len=True)
    assert len(env.episode_length_buf.unique()) > 5 and "episode/fault" in capsys.readouterr().out
    obs = env.reset(1)
    towards = runner.get_inference_policy()(obs) * (100 - obs["state"])
    assert towards.mean() > 0.2


@pytest.mark.skipif(not hasattr(runners, "OffPolicyRunner"), reason="SAC came in version 6")
def test_the_sac_runner_takes_the_final_observations():
    torch.manual_seed(0)
    actor = model(distribution_cfg={"class_name": "SquashedGaussianDistribution"})
    sizes = {"num_warmup_transitions": 320, "replay_buffer_capacity": 3200, "batch_size": 32}
    cfg = train_cfg({"class_name": "SAC", **sizes}, actor, model("QMLPModel"))
    runner = runners.OffPolicyRunner(faulty_slider(), cfg)
    before = torch.nn.utils.parameters_to_vector(runner.alg.actor.parameters())
    runner.learn(3)
    after = torch.nn.utils.parameters_to_vector(runner.alg.actor.parameters())
    assert after.isfinite().all() and not torch.equal(before, after)


class Hidden(Slider):
    """Only the first step shows where it is, so a policy must remember. The critic always sees."""

    def __init__(self):
        super().__init__(dict_obs=True)

    def step(self, state, action):
        state = super().step(state, action)
        return state.replace(obs=state.obs | {"state": 0 * state.obs["state"] + 100})


GAUSSIAN = {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 0.5}}
GRU = {"rnn_type": "gru", "rnn_hidden_dim": 16}
PPO = {"class_name": "PPO", "gamma": 0.8, "learning_rate": 0.01, "num_mini_batches": 2}


@functools.cache
def hidden():
    return surefoot.adapters.RslRlEnv(Hidden(), 64, episode_length=8, clip_actions=1)


def distance_left(runner):
    """From 0.5 at the start. Without memory, the least is 0.32."""
    env, policy = hidden(), runner.get_inference_policy()
    obs = env.reset(1)
    with torch.inference_mode():
        policy.reset()
        for _ in range(7):
            obs = env.step(policy(obs))[0]
    return float((obs["critic"][:, 0] - 100).abs().mean())


@pytest.mark.parametrize("seed", [0, 1])
def test_a_recurrent_policy_learns_what_needs_memory(seed):
    torch.manual_seed(seed)
    hidden().reset(seed)
    cfg = train_cfg(dict(PPO), model("RNNModel", **GRU, **GAUSSIAN), model("RNNModel", **GRU))
    runner = runners.OnPolicyRunner(hidden(), cfg)
    runner.learn(30)
    assert distance_left(runner) < 0.22


@pytest.mark.parametrize("seed", [0, 1])
def test_a_student_learns_from_a_teacher_that_sees_more(seed, tmp_path):
    torch.manual_seed(seed)
    hidden().reset(seed)
    cfg = train_cfg(dict(PPO), model(**GAUSSIAN), model())
    cfg["obs_groups"]["actor"] = ["critic"]
    teacher = runners.OnPolicyRunner(hidden(), cfg, str(tmp_path))
    teacher.learn(15)
    teacher.save(path := str(tmp_path / "teacher.pt"))

    cfg = {
        "num_steps_per_env": 8,
        "save_interval": 100,
        "obs_groups": {"student": ["state"], "teacher": ["critic"]},
        "student": model("RNNModel", **GRU, **GAUSSIAN),
        "teacher": model(**GAUSSIAN),
        "algorithm": {"class_name": "Distillation", "gradient_length": 8, "learning_rate": 0.02},
    }
    student = runners.DistillationRunner(hidden(), cfg)
    student.load(path)
    assert distance_left(student) > 0.4
    hidden().reset(seed)
    with torch.inference_mode():
        student.get_inference_policy().reset()
    student.learn(80)
    assert distance_left(student) < 0.22
