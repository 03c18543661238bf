"""Runs whose networks are averaged with their mirror images, and those that start from them."""

import json
import shutil

import jax
import numpy as np
import onnxruntime
import pytest
from commands import ROOT
from legged import JOINTS, QUADRUPED, joystick
from ml_collections import ConfigDict

import surefoot
from surefoot import ObservationTerm, SurefootError, algorithms
from surefoot.algorithms import networks, symmetric
from surefoot.cli import main
from surefoot.envs import Joystick
from surefoot.runs import checkpoints
from surefoot.train import deployment, environments, mirroring

FIXTURES = ROOT / "tests/fixtures"
MIRRORED, OLD = FIXTURES / "run_v2_mirrored", FIXTURES / "run_v2_kept_robot"
ORDER, SIGNS = [3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8], np.array([-1, 1, 1] * 4)


def image(obs):
    """Of the quadruped's "state", written out by hand."""
    gyro, gravity, *joints, task = np.split(obs, [3, 6, 18, 30, 42], axis=-1)
    parts = [gyro * [-1, 1, -1], gravity * [1, -1, 1], *(x[..., ORDER] * SIGNS for x in joints)]
    return np.concatenate([*parts, task * [1, -1, -1, -1, -1]], axis=-1, dtype=np.float32)


def layout_of(env):
    shapes = environments.shapes_of(environments.observation_types(env))
    return shapes, deployment.terms_of(env, shapes)


@pytest.fixture(scope="module")
def quadruped():
    env = joystick(impl="c")
    return env.find_mirror().mirror, *layout_of(env)


@pytest.mark.parametrize(
    "settings",
    [
        {
            "network_factory.distribution_type": "normal",
            "network_factory.state_dependent_std": True,
        },
        {"use_distributional_critic": True, "clipping_epsilon_value": 1},  # And a squashed policy.
    ],
)
def test_the_policy_its_noise_and_the_critic_respect_the_mirror(quadruped, settings):
    (mirror, shapes, terms), ppo = quadruped, algorithms.named("ppo")
    config = ppo.resolve({"env": "Joystick"} | settings)
    nets = symmetric.averaged(ppo.make_networks(config, shapes, 12), config, mirror, terms)
    random = np.random.default_rng(0)
    normalizer = networks.init_normalizer(shapes)
    lopsided = jax.tree.map(lambda x: random.normal(size=x.shape), normalizer.mean)
    obs = random.normal(size=(3, 2, 47)).astype(np.float32)

    @jax.jit
    def outputs(obs):
        policy, value = (
            x.apply(
                normalizer.replace(mean=lopsided), x.init(jax.random.PRNGKey(0)), {"state": obs}
            )
            for x in (nets.policy_network, nets.value_network)
        )
        distribution = nets.parametric_action_distribution.create_dist(policy)
        return distribution.loc, distribution.scale, value

    (mean, std, value), theirs = outputs(obs), outputs(image(obs))
    expected = (mean[..., ORDER] * SIGNS, std[..., ORDER], value)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), theirs, expected)
    assert mean.shape == (3, 2, 12) and np.abs(mean).mean() > 0.01


def test_a_stored_policy_and_its_onnx_file_are_mirrored_and_act_as_they_did(tmp_path):
    known = json.loads((FIXTURES / "run_v2_mirrored_actions.json").read_text())
    obs, actions = (np.array(known[x], np.float32) for x in ("obs", "actions"))
    assert main(["export", str(MIRRORED), "--out", str(tmp_path / "policy.onnx")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for act in (surefoot.load_policy(MIRRORED), lambda obs: session.run(None, {"obs": obs})[0]):
        np.testing.assert_allclose(act(obs), actions, atol=1e-5)
        np.testing.assert_allclose(act(image(obs)), actions[:, ORDER] * SIGNS, atol=1e-5)
    assert np.abs(actions).mean() > 0.05


class Undeclared(Joystick):
    def __init__(self, config=None, config_overrides=None):
        super().__init__(config, config_overrides)
        self.observation_terms["state"].insert(0, ObservationTerm("joint_torque", 12, scale=0.1))


class Swapped(surefoot.Wrapper):
    def step(self, state, action):
        return super().step(state, action[::-1])


ENVS = {
    "plain": lambda: joystick(impl="c"),
    "lopsided": lambda: joystick(impl="c", joints=JOINTS[1:]),
    "uneven": lambda: joystick(impl="c", kp={"rear_left_*": 40}),
    "bound": lambda: joystick(impl="c", gait={"offsets": [0, 0, 0.5, 0.5]}),
    "undeclared": lambda: surefoot.envs.load(Undeclared, "c", xml=str(QUADRUPED)),
    "wrapped": lambda: Swapped(joystick(impl="c")),
    "cartpole": lambda: surefoot.envs.load("CartpoleBalance"),
}


def chosen(wanted, name, source=None):
    config, env = ConfigDict({"network_factory": {"symmetric": wanted}}), ENVS[name]()
    return mirroring.chosen(config, env, layout_of(env)[1], source and checkpoints.find(source))


@pytest.mark.parametrize(
    ("wanted", "name", "source", "is_mirrored", "row"),
    [
        ("auto", "plain", None, True, "6 pairs of joints"),
        (False, "plain", None, False, ""),
        ("auto", "cartpole", None, False, ""),
        ("auto", "lopsided", None, False, "none: front_right_roll has no counterpart"),
        ("auto", "undeclared", None, False, "none: the observation term joint_torque declares no"),
        ("auto", "wrapped", None, False, "none: the wrapper Swapped cannot be checked"),
        ("auto", "uneven", None, False, "none: rear_left_roll and rear_right_roll differ"),
        (True, "uneven", None, True, "as asked, although rear_left_roll"),
        ("auto", "plain", OLD, False, "none, as in the policy that it starts from"),
        ("auto", "plain", MIRRORED, True, "that of the policy that it starts from"),
    ],
)
def test_the_summary_says_what_became_of_the_mirror(wanted, name, source, is_mirrored, row):
    mirror, said = chosen(wanted, name, source)
    assert bool(mirror) == is_mirrored and said.startswith(row) and bool(said) == bool(row)


@pytest.mark.parametrize(
    ("wanted", "name", "source", "message"),
    [
        (True, "cartpole", None, "is no `Legged`"),
        (True, "lopsided", None, "has no counterpart"),
        (True, "undeclared", None, "joint_torque declares no mirror"),
        (True, "plain", OLD, "trained without a mirror"),
    ],
)
def test_a_mirror_that_cannot_be_as_asked_is_refused(wanted, name, source, message):
    with pytest.raises(SurefootError, match=message):
        chosen(wanted, name, source)


@pytest.mark.parametrize(
    ("wanted", "name", "message"),
    [
        ("auto", "uneven", "keeps its mirror, although rear_left_roll"),
        ("auto", "bound", "although clock now has another"),
        (False, "plain", "its policy acts otherwise"),
    ],
)
def test_a_policys_mirror_that_no_longer_fits_is_told_of(wanted, name, message):
    with pytest.warns(surefoot.SurefootWarning, match=message):
        assert bool(chosen(wanted, name, MIRRORED)[0]) == bool(wanted)


@pytest.mark.slow
def test_an_earlier_releases_policy_goes_on_in_a_subclass_with_its_own_clock(tmp_path, capsys):
    env = f"--config.env={__file__}:Undeclared"
    command = ["ppo", "--config", f"{OLD}/config.json", f"--config.init_from={OLD}", env]
    assert main([*command, "--out", str(tmp_path)]) == 0
    assert "gait.frequency was 2.8" in capsys.readouterr().err
    policy = surefoot.load_policy(tmp_path)
    assert not policy.mirror and policy.checkpoint.header.deployment["clock_frequency"] == 2.8


@pytest.mark.slow
def test_a_mirrored_policy_begins_as_it_was_beside_a_term_with_no_mirror(tmp_path, capsys):
    command = ["ppo", "--config", f"{MIRRORED}/config.json", f"--config.init_from={MIRRORED}"]
    command += [f"--config.env={__file__}:Undeclared", "--config.keep_checkpoints=2"]
    assert main([*command, "--out", str(tmp_path)]) == 0
    assert "Its image leaves out joint_torque" in capsys.readouterr().out
    before = surefoot.load_policy(MIRRORED)
    first = surefoot.load_policy(tmp_path / "checkpoints/000000000000")
    obs = np.random.default_rng(0).normal(size=(5, 12 + 47))
    np.testing.assert_allclose(first(obs), before(obs[:, 12:]), atol=1e-5)
    assert main(["export", str(tmp_path)]) == 0


@pytest.mark.slow
def test_a_mirrored_run_resumes_whole(tmp_path, capsys):
    run = shutil.copytree(MIRRORED, tmp_path / "run")
    assert main(["ppo", "--out", str(run), "--resume", "--config.num_timesteps=1280"]) == 0
    assert "afresh" not in capsys.readouterr().err
    policy = surefoot.load_policy(run)
    assert policy.step == 1280 and policy.mirror == surefoot.load_policy(MIRRORED).mirror
