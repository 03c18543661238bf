"""Checkpoints that Brax's own trainers wrote."""

import functools
import json
import shutil
from typing import NamedTuple

import jax
import numpy as np
import on_disk
import onnxruntime
import pytest
from brax.training.acme import running_statistics
from brax.training.agents.ppo import checkpoint as ppo_checkpoint
from brax.training.agents.ppo import networks as ppo_networks
from brax.training.agents.ppo import train as ppo
from brax.training.agents.sac import networks as sac_networks
from brax.training.agents.sac import train as sac
from commands import RETURN, SLIDER, TINY, arguments, error_of, log_of
from toys import Slider

import surefoot
from surefoot.algorithms.networks import ACTIVATIONS
from surefoot.cli import main

pytestmark = pytest.mark.slow  # These train whole runs.

OBS = np.linspace(98, 102, 9, dtype=np.float32)[:, None]
EPISODES = 8192  # Brax draws other starts, and returns spread by about 3.
KINDS = {
    "ppo": {
        "policy_hidden_layer_sizes": (12, 6),
        "value_hidden_layer_sizes": (7,),
        "activation": jax.nn.gelu,
        "distribution_type": "normal",
        "value_obs_key": "critic",
    },
    "sac": {
        "hidden_layer_sizes": (9,),
        "activation": jax.nn.silu,
        "policy_network_layer_norm": True,
    },
}


class Trained(NamedTuple):
    algorithm: str
    folder: object
    actions: np.ndarray
    score: float

    @property
    def env_flags(self):
        return [f"--config.env_overrides.dict_obs={self.algorithm == 'ppo'}"]


@pytest.fixture(scope="module", params=["ppo", pytest.param("sac", marks=pytest.mark.slow)])
def trained(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("brax")
    train, factory, saving = {
        "ppo": (ppo.train, ppo_networks.make_ppo_networks, "save_checkpoint_path"),
        "sac": (sac.train, sac_networks.make_sac_networks, "checkpoint_logdir"),
    }[name]
    make_policy, params, metrics = train(
        Slider(dict_obs=name == "ppo"),
        episode_length=10,
        num_evals=3,
        num_eval_envs=EPISODES,
        normalize_observations=True,
        deterministic_eval=True,
        wrap_env_fn=surefoot.wrap,
        network_factory=functools.partial(factory, **KINDS[name]),
        **{saving: str(folder / "checkpoints")},
        **{key: x for key, x in TINY[name].items() if "." not in key},
    )
    obs = {"state": OBS} if name == "ppo" else OBS
    actions, _ = make_policy(params, deterministic=True)(obs, jax.random.PRNGKey(0))
    assert np.ptp(actions) > 0.2  # Or a wrong network could give the same.
    return Trained(name, folder, actions, metrics[RETURN])


@pytest.fixture
def copied(trained, tmp_path):
    return shutil.copytree(max((trained.folder / "checkpoints").iterdir()), tmp_path / "mine[1]")


def exported_actions(path):
    return onnxruntime.InferenceSession(path).run(None, {"obs": OBS})[0]


def change(folder, **arguments):
    (path,) = folder.glob("*_network_config.json")
    stored = json.loads(path.read_text())
    stored["network_factory_kwargs"] |= arguments
    path.write_text(json.dumps(stored))


def test_loaded_and_exported_it_acts_as_braxs_own_inference(trained, copied, capsys):
    for path in (trained.folder, trained.folder / "checkpoints", copied):
        np.testing.assert_allclose(surefoot.load_policy(path)(OBS), trained.actions, atol=1e-6)
    assert main(["export", str(copied)]) == 0
    assert "say nothing of the robot" in capsys.readouterr().err
    np.testing.assert_allclose(exported_actions(copied / "policy.onnx"), trained.actions, atol=1e-5)


def test_evaluation_needs_the_env(trained, capsys):
    assert "--config.env=" in error_of(["eval", trained.folder], capsys)
    flags = [f"--config.env={SLIDER}", "--config.episode_length=10", *trained.env_flags]
    assert main(["eval", str(trained.folder), "--json", f"--episodes={EPISODES}", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["return_mean"] == pytest.approx(trained.score, abs=0.2)
    wrong = [f"--config.env={SLIDER}", "--config.env=CartpoleBalance"]
    assert "reads 1 observations" in error_of(["eval", trained.folder, *wrong], capsys)
    assert surefoot.load_policy(trained.folder).make_env(Slider()).action_size == 1


def test_a_new_run_starts_from_it_with_its_networks(trained, tmp_path, capsys):
    settings = {"init_from": trained.folder, "num_timesteps": 640, "num_eval_envs": EPISODES}
    command = arguments(tmp_path, trained.algorithm, **settings)
    assert "was trained with network_factory" in error_of([*command, *trained.env_flags], capsys)
    command = [x for x in command if not x.startswith("--config.network_factory")]
    assert main([*command, *trained.env_flags]) == 0
    assert ("saved no critic" in capsys.readouterr().err) == (trained.algorithm == "sac")
    assert log_of(tmp_path)[0][RETURN] == pytest.approx(trained.score, abs=0.2)
    old, new = (
        surefoot.load_policy(x).params["normalizer"].std for x in (trained.folder, tmp_path)
    )
    np.testing.assert_allclose(new, old, rtol=0.3)


@pytest.mark.parametrize("trained", ["ppo"], indirect=True)
def test_every_activation_is_exported_as_jax_computes_it(trained, copied):
    seen = set()
    for activation in ACTIVATIONS:
        change(copied, activation=activation)
        assert main(["export", str(copied)]) == 0  # Which compares the two.
        seen.add(exported_actions(copied / "policy.onnx").tobytes())
    assert len(seen) >= len(ACTIVATIONS) - 4  # Two have two names, celu is elu, and relu6 relu.


@pytest.mark.parametrize(
    "options",
    [
        {"mean_clip_scale": 2.0, "state_dependent_std": True, "num_quantiles": 8},
        {"distribution_type": "normal", "policy_hidden_layer_sizes": ()},
    ],
)
def test_arguments_that_brax_ignores_and_a_linear_policy(options, tmp_path):
    factory = functools.partial(ppo_networks.make_ppo_networks, **options)
    nets, key = factory(1, 1), jax.random.PRNGKey(0)
    normalizer = running_statistics.init_state(np.zeros(1, np.float32))
    params = (normalizer, nets.policy_network.init(key), nets.value_network.init(key))
    ppo_checkpoint.save(tmp_path, 1, params, ppo_checkpoint.network_config(1, 1, False, factory))
    expected, _ = ppo_networks.make_inference_fn(nets)(params, deterministic=True)(OBS, key)
    assert main(["export", str(tmp_path)]) == 0
    np.testing.assert_allclose(exported_actions(tmp_path / "policy.onnx"), expected, rtol=1e-4)
    command = arguments(run := tmp_path / "run", "ppo", init_from=tmp_path, target_return=-1e9)
    assert main([x for x in command if not x.startswith("--config.network_factory")]) == 0
    assert on_disk.header(run)["config"]["network_factory"]["num_quantiles"] == 32


def test_what_cannot_be_done_is_refused(trained, copied, capsys):
    resuming = [trained.algorithm, "--out", trained.folder, "--resume"]
    assert "init_from" in error_of(resuming, capsys)
    assert "no scores" in error_of(["export", trained.folder, "--checkpoint=best"], capsys)
    assert "does nothing in an export" in error_of(["export", copied, "--config.seed=1"], capsys)
    shutil.rmtree(copied / "d")
    assert "damaged" in error_of(["export", copied], capsys)
    change(copied, activation="glu")
    assert "Cannot build the networks" in error_of(["export", copied], capsys)
    next(copied.glob("*_network_config.json")).unlink()
    assert "save_checkpoint_path" in error_of(["export", copied], capsys)
