"""Whole runs of FastSAC."""

import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import mujoco_playground as playground
import numpy as np
import pytest
from commands import (
    RETURN,
    ROOT,
    SLIDER,
    arguments,
    error_of,
    first_lines,
    log_of,
    resume,
    settings,
    stop_after,
    train,
    whole_state,
    without_times,
)
from legged import QUADRUPED
from toys import LateSlider, assert_finite, assert_same

import surefoot
from surefoot import algorithms
from surefoot.algorithms import fastsac_update
from surefoot.cli import main
from surefoot.runs import checkpoints
from surefoot.train import resuming

STORED = ROOT / "tests/fixtures/run_v2_fastsac"
LATE = {"env": f"{ROOT}/tests/toys.py:LateSlider", "network_factory__value_obs_key": "critic"}


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fastsac")
    assert main(arguments(folder, "fastsac", seed="0,1,2", **LATE)) == 0
    return folder


def buffer_of(run):
    arrays = checkpoints.find(run).rollout_state().arrays_of(0)
    prefix = "replay/buffer/"
    return {k.removeprefix(prefix): x[0] for k, x in arrays.items() if k.startswith(prefix)}


def fitted(env, folder, **overrides):
    return surefoot.fit(env, "fastsac", out=folder, **settings("fastsac", **overrides))


class Scaled(LateSlider):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def step(self, state, action):
        state = super().step(state, action)
        return state.replace(reward=self.scale * state.reward)


class Clock:
    """Observes its steps so far, and costs 1 for each. Past the `cliff`, an action gives a NaN."""

    action_size = observation_size = 1

    def __init__(self, cliff=2.0, glitches=0.0):
        self.cliff, self.glitches = cliff, glitches

    def reset(self, rng):
        return playground.State(jnp.zeros(1), jnp.zeros(1), 0.0, 0.0, {}, {"rng": rng})

    def step(self, state, action):
        rng, key = jax.random.split(state.info["rng"])
        glitches = 5e4 * jax.random.bernoulli(key, self.glitches, (2,))
        obs = jnp.where(action > self.cliff, jnp.nan, state.data + 1 + glitches[0])
        info = state.info | {"rng": rng}
        return state.replace(data=state.data + 1, obs=obs, reward=glitches[1] - 1, info=info)


@pytest.mark.slow
class TestRuns:
    def test_it_learns_through_a_privileged_critic(self, seeds):
        for seed in range(3):
            first, *_, last = log_of(seeds / f"seed{seed}")
            assert last[RETURN] > max(8.3, first[RETURN] + 0.8)
        arrays = checkpoints.find(seeds / "seed0").arrays()
        inputs = [arrays[f"{x}/params/hidden_0/kernel"].shape[-2] for x in ("policy", "value")]
        assert inputs == [1, 2 + 1]

    def test_a_rewards_scale_changes_nothing(self, seeds, tmp_path):
        scale, obs = 1e-4, np.linspace(99, 101, 9)[:, None]
        run = fitted(Scaled(scale), tmp_path, network_factory__value_obs_key="critic")
        actions = (surefoot.load_policy(x)(obs) for x in (run, seeds / "seed0"))
        np.testing.assert_allclose(*actions, atol=0.02)
        assert log_of(run)[-1][RETURN] == pytest.approx(
            scale * log_of(seeds / "seed0")[-1][RETURN], 0.01
        )

    def test_a_run_that_stops_for_a_signal_or_its_target_ends_the_same(self, seeds, tmp_path):
        stop_after(1, arguments(tmp_path, "fastsac", seed=1, **LATE))
        assert 0 < checkpoints.find(tmp_path).step < 3200
        assert main(resume(tmp_path, "target_return=0", algorithm="fastsac")) == 0
        assert 3200 <= checkpoints.find(tmp_path).step < 6400
        assert main(resume(tmp_path, "target_return=None", algorithm="fastsac")) == 0
        assert_same(whole_state(tmp_path), whole_state(seeds / "seed1"))
        assert without_times(log_of(tmp_path)) == without_times(log_of(seeds / "seed1"))

    def test_an_evaluation_saves_no_buffer_and_a_killed_run_fills_a_new_one(self, tmp_path, capsys):
        def save(run, header, *rest, plain=checkpoints.save):
            if header.step == 6400:
                raise KeyboardInterrupt
            return plain(run, header, *rest)

        with mock.patch.object(checkpoints, "save", save):
            assert main(arguments(tmp_path, "fastsac", **LATE)) == 130
        assert checkpoints.find(tmp_path).step == 3200 and not buffer_of(tmp_path)
        assert main(resume(tmp_path, algorithm="fastsac")) == 0
        assert "starting the replay buffer afresh: the buffer is saved" in capsys.readouterr().err
        assert log_of(tmp_path)[-1][RETURN] > 8.3 and buffer_of(tmp_path)

    def test_a_truncation_bootstraps_from_its_final_observation(self, tmp_path):
        options = {"train_episode_length": 4, "action_repeat": 2, "stagger": False}
        options |= {"network_factory__num_critics": 2, "num_timesteps": 12_800}
        run = fitted(Clock(), tmp_path, action_cost=0.1, noise=0.05, init_alpha=1e-3, **options)
        buffer = buffer_of(run)
        is_final = buffer["obs"][..., 0] == 4
        assert is_final.mean() == pytest.approx(1 / 3, abs=0.01)
        np.testing.assert_array_equal(buffer["is_valid"], ~is_final)
        # As terminations, they would leave it at -2.8. For ever, it is -2 / (1 - 0.8).
        assert log_of(run)[-1]["training/value"] < -7
        # No action matters here, so they show their cost and the noise that was asked for.
        recent = buffer["action"][buffer["is_valid"]]
        assert abs(recent.mean()) < 0.02 and recent.std() == pytest.approx(0.05, abs=0.02)

    def test_no_nan_runaway_or_glitch_is_stored_or_normalized(self, tmp_path):
        inject = {"rate": 0.05, "source": "obs", "growth": 30, "within": 3}
        options = {f"faults__inject__{key}": value for key, value in inject.items()}
        env = Clock(cliff=0.5, glitches=0.001)
        run = fitted(env, tmp_path, max_replay_size=16_384, faults__max_share=1, **options)
        last, buffer = log_of(run)[-1], buffer_of(run)
        assert min(last[f"training/{x}"] for x in ("faults", "runaways", "left_out")) > 5
        arrays = checkpoints.find(run).arrays()
        assert_finite((arrays, buffer))
        assert buffer["obs"].max() == 10 and buffer["reward"].max() == 0
        assert arrays["normalizer/std"] < 4 and arrays["return_bound"] <= 10
        # A fault stays as a termination with a penalty, which teaches the policy to avoid it.
        is_fault = buffer["is_valid"] & (buffer["action"][..., 0] > 0.5)
        assert is_fault.any() and (buffer["discount"][is_fault] == 0).all()
        assert (buffer["reward"][is_fault] < -5).all()
        assert surefoot.load_policy(run)(np.arange(9.0)[:, None]).max() < 0.3

    def test_a_robot_trains_mirrored_in_c_and_its_policy_exports(self, tmp_path, capsys):
        command = ["fastsac", "--config", "Joystick", "--trial", "--out", str(tmp_path)]
        half_mirrored = mock.Mock(wraps=fastsac_update.half_mirrored)
        with mock.patch.object(fastsac_update, "half_mirrored", half_mirrored):
            assert main([*command, f"--config.env_overrides.xml={QUADRUPED}"]) == 0
        assert half_mirrored.called and "reads privileged_state" in capsys.readouterr().out
        policy = surefoot.load_policy(tmp_path)
        terms = policy.checkpoint.header.observation_terms["state"]
        obs = np.random.default_rng(0).normal(size=(4, policy.obs_size)).astype(np.float32)
        image = policy.mirror.of_observation(terms, policy.obs_size).of(obs)
        np.testing.assert_allclose(policy(image), policy.mirror.action.of(policy(obs)), atol=1e-6)
        assert np.abs(policy(obs)).mean() > 1e-3
        assert main(["export", str(tmp_path)]) == 0

    def test_a_stored_run_goes_on(self, tmp_path, capsys):
        run = shutil.copytree(STORED, tmp_path / "run")
        assert main(resume(run, f"env={SLIDER}", "num_timesteps=7040", algorithm="fastsac")) == 0
        assert "afresh" not in capsys.readouterr().err
        assert log_of(run)[-1]["step"] > 6400 and surefoot.evaluate(run)["return_mean"] > 8.5

    @pytest.mark.extended
    def test_a_new_run_starts_from_anothers_networks_in_float64(self, seeds, tmp_path):
        options = {"init_from": seeds / "seed0", "precision": "float64", "num_timesteps": 1280}
        assert min(line[RETURN] for line in train(tmp_path, "fastsac", **LATE | options)) > 8.3
        arrays = checkpoints.find(tmp_path).arrays()
        assert {x.dtype.name for name, x in arrays.items() if "params" in name} == {"float32"}


@pytest.mark.parametrize(
    ("backend", "expected"), [("cpu", [256, 512, 2, 1, 3]), ("gpu", [1024, 2048, 4, 2, 1])]
)
def test_the_defaults_follow_the_device_and_yield_to_a_setting(backend, expected):
    with mock.patch("jax.default_backend", lambda: backend):
        config = algorithms.named("fastsac").resolve({"env": SLIDER, "impl": "jax", "tau": 0.02})
    keys = ("num_envs", "batch_size", "grad_updates_per_step", "network_factory.num_critics")
    assert [config[x] for x in (*keys, "n_steps")] == expected and config.tau == 0.02


def test_init_from_takes_the_sizes_that_another_device_gave_the_networks():
    fastsac, given = algorithms.named("fastsac"), {"init_from": str(STORED)}
    with mock.patch("jax.default_backend", lambda: "gpu"):
        taken = resuming.networks_of_init_from(fastsac, given)
        config = fastsac.resolve(taken | given | {"env": SLIDER, "impl": "jax"})
    resuming.require_same_networks(fastsac, config, checkpoints.find(STORED))
    assert (config.network_factory.num_critics, config.batch_size) == (1, 2048)


def test_without_privileged_state_the_critic_reads_what_the_policy_does(tmp_path, capsys):
    options = {"env_overrides__dict_obs": True, "network_factory__policy_obs_key": "critic"}
    lines = first_lines(arguments(tmp_path, "fastsac", **options), capsys)
    assert lines.count("reads critic (2)") == 2


@pytest.mark.parametrize(
    ("gib", "message"), [(1, "limit is the device's"), (5, "while it is saved")]
)
def test_a_buffer_that_cannot_fit_is_refused_by_its_whole_size(gib, message, tmp_path, capsys):
    """A row has 1 + 2 observations, an action, a reward and a discount, so this is 1.5 GiB."""
    command = arguments(tmp_path / "run", "fastsac", max_replay_size=2**26, **LATE)
    with mock.patch("surefoot.train.devices._HOST_BYTES", gib * 2**30):
        assert message in error_of(command, capsys)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_replay_size": 100}, "Set max_replay_size=144 or more"),
        ({"policy_delay": 3}, "policy_delay=3 must divide"),
        ({"env_overrides__dict_obs": True, "network_factory__value_obs_key": "x"}, "value_obs_key"),
        ({"network_factory__value_obs_key": "critic"}, "is not a dict"),
        ({"network_factory__symmetric": True}, "cannot be symmetric"),
        ({"reward_scaling": 10}, "Remove reward_scaling"),
        ({"noise": 0.5}, "noise must be at most 0.45"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message, tmp_path, capsys):
    assert message in error_of(arguments(tmp_path / "run", "fastsac", **overrides), capsys)
    assert not (tmp_path / "run").exists()
