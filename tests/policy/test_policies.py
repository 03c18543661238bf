"""Loading, evaluating and exporting, on new runs and on one that an earlier release wrote."""

import ctypes.util
import json
import runpy
import shutil

import imageio_ffmpeg
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import on_disk
import onnxruntime
import pytest
from commands import RETURN, ROOT, error_of, train
from toys import keys, physics_skipped

import surefoot
from surefoot.cli import main
from surefoot.policy import export

STORED = ROOT / "tests/fixtures/run_v1"
KINDS = {
    "flat": {},
    "dict, unsquashed": {
        "algorithm": "ppo",
        "env_overrides__dict_obs": True,
        "network_factory__value_obs_key": "critic",
        "network_factory__distribution_type": "normal",
        "network_factory__activation": "tanh",
        "network_factory__mean_clip_scale": 2,
        "network_factory__mean_kernel_init_fn": "orthogonal",
        "network_factory__mean_kernel_init_kwargs__scale": 0.1,
    },
    "apg": {"algorithm": "apg", "env_overrides__dict_obs": True},
    "sac": {"algorithm": "sac", "env_overrides__dict_obs": True},
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(x, marks=() if x == "flat" else pytest.mark.slow) for x in KINDS],
)
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(folder, num_eval_envs=256, **KINDS[request.param])
    return folder


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


def evaluated(capsys, *command):
    capsys.readouterr()
    assert main(["eval", *map(str, command), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_reloaded_policy_scores_as_in_training(run, capsys):
    report = evaluated(capsys, run)
    assert report["return_mean"] == pytest.approx(on_disk.header(run)["metrics"][RETURN], abs=0.2)
    assert report["return_min"] < report["return_mean"] > 8.5
    assert (report["episodes"], report["length_mean"], report["faults"]) == (256, 10, 0)
    # Observations are near 100, so without its normalizer the policy could not tell these apart.
    below, above = surefoot.load_policy(run)([[99.3], [100.7]])
    assert below > 0.3 and above < -0.3


def test_unbatched_under_jit_it_is_guarded(run):
    policy = surefoot.load_policy(run)
    env = policy.make_env()
    state = env.reset(keys(1)[0])
    action = jax.jit(policy)(state.obs)
    batch = jax.tree.map(lambda x: jnp.stack([x] * 3), state.obs)
    np.testing.assert_allclose(policy(batch), np.stack([action] * 3), atol=1e-3)
    for value in (np.nan, np.inf, 1e12):
        action, flag = jax.jit(policy.with_flag)(jnp.array([[value], [99.0]]))
        assert flag.tolist() == [True, False] and action[0] == 0 != action[1]
    state = jax.jit(env.step)(state, jnp.array([jnp.nan]))
    assert (state.info["fault"], state.done) == (surefoot.Fault.ACTION, 1)
    with pytest.raises(surefoot.SurefootError, match="reads 1 values"):
        policy(jnp.zeros(3))


def test_the_export_gives_the_policys_actions(run):
    assert main(["export", str(run)]) == 0
    obs = np.array([[98.5], [100.0], [101.0], [np.nan]], np.float32)
    action, fault = onnxruntime.InferenceSession(run / "policy.onnx").run(None, {"obs": obs})
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_allclose(action, surefoot.load_policy(run)(obs), atol=1e-5)
    assert fault.tolist() == [False, False, False, True]


def test_an_export_that_disagrees_is_not_written(stored, monkeypatch, capsys):
    monkeypatch.setattr(
        export, "_network", lambda graph, *_: graph.add("ReduceMax", "obs", axes=[1])
    )
    assert "differs from the JAX policy" in error_of(["export", stored], capsys)
    assert not (stored / "policy.onnx").exists()


def test_a_stored_run_opens_by_any_of_its_paths(stored, monkeypatch):
    expected = json.loads((STORED.parent / "run_v1_actions.json").read_text())
    monkeypatch.chdir(stored.parent)
    for path in ("run", stored, "run/checkpoints", on_disk.folders(stored)[-1]):
        actions = surefoot.load_policy(path)(expected["obs"])
        np.testing.assert_allclose(actions, expected["actions"], atol=2e-3)
    with pytest.raises(surefoot.SurefootError, match="no run or checkpoint"):
        surefoot.load_policy("elsewhere")


def test_evaluation_refuses_other_networks_than_the_saved_ones(stored):
    with pytest.raises(surefoot.SurefootError, match="trained with normalize_observations=True"):
        surefoot.evaluate(stored, normalize_observations=False)
    assert surefoot.load_policy(stored).step == 1_507_328


def test_the_policy_keeps_its_training_precision(stored):
    on_disk.edit_header(stored, matmul_precision="highest")
    lowered = [jax.jit(surefoot.load_policy(x)).lower(jnp.zeros(5)) for x in (stored, STORED)]
    assert ["HIGHEST" in x.as_text() for x in lowered] == [True, False]


def test_the_exported_cartpole_balances_in_c_mujoco(stored, monkeypatch, capsys):
    assert main(["export", str(stored)]) == 0
    monkeypatch.setattr("sys.argv", ["onnx_cartpole.py", str(stored / "policy.onnx")])
    runpy.run_path(str(ROOT / "examples/onnx_cartpole.py"), run_name="__main__")
    assert float(capsys.readouterr().out.rpartition(": ")[2]) < 5


@pytest.mark.slow
def test_evaluation_on_the_other_backend_counts_faults(stored, capsys):
    flags = ["--impl", "warp", "--episodes", 32, "--config.episode_length=40"]
    inject = ["--config.faults.inject.rate=0.3", "--config.faults.inject.within=1"]
    report = evaluated(capsys, stored, *flags, *inject)
    assert report["impl"] == "warp" and report["return_max"] > 38
    assert 2 < report["faults"] == report["faults_by_source"]["qvel"] < 20


@pytest.mark.slow
@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="It needs libosmesa6.")
def test_an_episode_is_filmed(stored):
    flags = ["--episodes=1", "--config.episode_length=40", "--config.faults.inject.rate=0"]
    assert main(["eval", str(stored), *flags, "--video"]) == 0
    reader = imageio_ffmpeg.read_frames(str(stored / "video.mp4"))
    assert next(reader)["size"] == (640, 480)
    frames = [np.frombuffer(frame, np.uint8) for frame in reader]
    assert len(frames) == 20 and frames[0].std() > 10 and (frames[0] != frames[-1]).any()


def test_rendering_that_is_impossible_names_what_to_install(stored, monkeypatch, capsys):
    def without_gl(*_):
        raise mujoco.FatalError("an OpenGL platform library has not been loaded")

    monkeypatch.setattr(mujoco, "Renderer", without_gl)
    before, flags = set(stored.iterdir()), ["--episodes=1", "--config.episode_length=2", "--video"]
    with physics_skipped():
        line = error_of(["eval", stored, *flags], capsys)
    assert "MUJOCO_GL=egl" in line and "libosmesa6" in line and set(stored.iterdir()) == before
