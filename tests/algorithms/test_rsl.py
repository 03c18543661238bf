"""`surefoot rsl`. What comes after training works without torch, and is tested on a stored run."""

import functools
import json
import os
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
from commands import (
    LEVELS,
    RETURN,
    ROOT,
    SLIDER,
    arguments,
    error_of,
    log_of,
    resume,
    stop_after,
    train,
    whole_state,
    without_times,
)
from toys import Slider, assert_same

import surefoot
from surefoot.cli import main
from surefoot.runs import checkpoints
from surefoot.upstream import rsl

STORED = ROOT / "tests/fixtures/run_v2_rsl"
FAULTY = {"env": LEVELS, "faults__inject__rate": 0.05, "faults__inject__source": "obs"}
FAULTY |= {"faults__max_share": 1}
PRIVILEGED = {"env_overrides__dict_obs": True, "network_factory__value_obs_key": "critic"}


@pytest.fixture(scope="module")
def torch():
    pytest.importorskip("rsl_rl")
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def unbroken(torch, tmp_path_factory):
    run = tmp_path_factory.mktemp("rsl")
    train(run, "rsl", **FAULTY)
    return run


@pytest.fixture
def without_torch(monkeypatch):
    for name in ("torch", "rsl_rl", "rsl_rl.runners"):
        monkeypatch.setitem(sys.modules, name, None)


def exported(run):
    assert main(["export", str(run)]) == 0
    session = onnxruntime.InferenceSession(run / "policy.onnx")
    return lambda obs: session.run(["action"], {session.get_inputs()[0].name: obs})[0]


@pytest.mark.torch
def test_it_trains_in_c_mujoco(torch, tmp_path):
    log = train(tmp_path, "rsl", env=f"{ROOT}/tests/pucks.py:Puck", shaping__steps=10**6)
    assert checkpoints.find(tmp_path).header.config["impl"] == "c"
    assert log[-1]["eval/tracking_error"] < 0.7 * log[0]["eval/tracking_error"]


def test_a_stored_run_is_evaluated_and_exported_without_torch(without_torch, tmp_path, capsys):
    run = shutil.copytree(STORED, tmp_path / "run")
    expected = json.loads((STORED.parent / "run_v2_rsl_actions.json").read_text())
    actions = exported(run)(np.float32(expected["obs"]))
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)
    assert surefoot.evaluate(run, Slider())["return_mean"] > 8
    assert "`rsl` extra" in error_of(arguments(tmp_path / "new", "rsl"), capsys)
    assert not (tmp_path / "new").exists()


def test_playgrounds_tuned_settings_are_translated():
    config = surefoot.algorithms.named("rsl").resolve({"env": "G1JoystickRoughTerrain"})
    networks = config["network_factory"]
    assert (config["num_steps_per_env"], config["entropy_coef"]) == (24, 0.001)
    assert networks["policy_hidden_layer_sizes"] == (512, 256, 128)
    assert (networks["policy_obs_key"], networks["value_obs_key"]) == ("state", "privileged_state")


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("num_timesteps=5", "max_iterations"),
        ("discounting=0.9", "gamma"),
        ("policy.actor_hidden_dims=(8,)", "network_factory.policy_hidden_layer_sizes"),
        ("max_devices_per_host=2", "must be 1"),
        ("network_factory.policy_hidden_layer_sizes=()", "at least one layer"),
    ],
)
def test_settings_that_it_cannot_apply_are_refused(flag, advice, tmp_path, capsys):
    assert advice in error_of(
        ["rsl", "--config", SLIDER, f"--config.{flag}", "--out", tmp_path], capsys
    )


@pytest.mark.torch
def test_it_learns_through_faults_and_logs_them(unbroken):
    first, *_, last = log_of(unbroken)
    assert last["step"] == 16 * 320 and last[RETURN] > first[RETURN] + 1
    assert last["training/faults"] > 0 and list((unbroken / "faults").iterdir())
    assert {"training/v_loss", "training/noise_std", "episode/sum_reward"} <= set(last)


@pytest.mark.torch
def test_a_stopped_run_ends_the_same_and_torchs_generator_is_left_alone(torch, unbroken, tmp_path):
    before = torch.get_rng_state()
    stop_after(1, arguments(tmp_path, "rsl", **FAULTY))
    assert 0 < checkpoints.find(tmp_path).step < 16 * 320
    assert main(resume(tmp_path, algorithm="rsl")) == 0
    assert_same(whole_state(tmp_path), whole_state(unbroken))
    assert without_times(log_of(tmp_path)) == without_times(log_of(unbroken))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.torch
def test_the_stored_run_resumes_with_its_optimizer(torch, tmp_path, capsys):
    run = shutil.copytree(STORED, tmp_path / "run")
    with torch.no_grad():  # The caller's mode must not reach the updates.
        assert main(resume(run, f"env={SLIDER}", "max_iterations=24", algorithm="rsl")) == 0
    assert "afresh" not in capsys.readouterr().err
    assert checkpoints.find(run).learner()["optimizer/0/step"] == 24 * 2 * 4


@pytest.mark.torch
def test_too_many_faults_stop_it(torch, tmp_path, capsys):
    assert main(arguments(tmp_path, "rsl", env_overrides__defect="nan_reward")) != 0
    assert "faults.max_share" in capsys.readouterr().err
    assert all(line["step"] < 16 * 320 for line in log_of(tmp_path))


@pytest.mark.torch
def test_rsl_rls_own_runner_loads_a_checkpoint_and_acts_as_the_export_does(torch, tmp_path):
    from rsl_rl.runners import OnPolicyRunner

    run, options = tmp_path / "run", {"network_factory__noise_std_type": "log", "clip_actions": 0.5}
    train(run, "rsl", **PRIVILEGED, **options)
    path = checkpoints.find(run).path / "model.pt"
    env = surefoot.adapters.RslRlEnv(Slider(dict_obs=True), 64)
    runner = OnPolicyRunner(env, torch.load(path, weights_only=True)["infos"]["train_cfg"])
    runner.load(path)
    obs = env.get_observations()
    actions = runner.get_inference_policy()(obs).detach().numpy()
    assert 0 < (abs(actions) > 0.5).mean() < 1
    np.testing.assert_allclose(
        exported(run)(obs["state"].numpy()), actions.clip(-0.5, 0.5), atol=1e-4
    )

    runner.learn(1)
    runner.save(theirs := tmp_path / "model_16.pt")
    train(tmp_path / "next", "rsl", init_from=theirs, target_return=-1e9, **PRIVILEGED, **options)
    weight = checkpoints.find(tmp_path / "next").arrays()["critic/mlp.0.weight"]
    assert_same(weight, runner.alg.critic.state_dict()["mlp.0.weight"].numpy())


@pytest.mark.torch
def test_a_models_file_gives_its_noise_unless_one_is_set_and_other_models_are_refused(
    torch, tmp_path, capsys
):
    saved = torch.load(checkpoints.find(STORED).path / "model.pt", weights_only=True)
    actor, path = saved["actor_state_dict"], tmp_path / "model_0.pt"
    torch.save(saved, path)
    for std, given in [
        (actor[rsl.NOISE["scalar"]].item(), {}),
        (0.125, {"init_noise_std": 0.125}),
    ]:
        own = {f"network_factory__{key}": value for key, value in given.items()}
        train(run := tmp_path / str(std), "rsl", init_from=path, target_return=-1e9, **own)
        assert checkpoints.find(run).arrays()[f"actor/{rsl.NOISE['scalar']}"] == std

    def error(entries, **flags):
        torch.save(saved | {"actor_state_dict": actor | entries}, path)
        return error_of(arguments(tmp_path / "refused", "rsl", init_from=path, **flags), capsys)

    assert "activation=elu" in error({}, network_factory__activation="tanh")
    assert "your own runner" in error({"rnn.rnn.weight_ih_l0": torch.zeros(1)})
    assert "not finite" in error({"mlp.0.bias": torch.full((8,), torch.nan)})


@pytest.mark.torch
@pytest.mark.parametrize(("ours", "theirs"), rsl.ACTIVATIONS.items())
def test_each_activation_is_the_same_function_in_both_libraries(torch, ours, theirs):
    import jax
    from rsl_rl.utils import resolve_nn_activation

    x = np.linspace(-4, 4, 17, dtype=np.float32)
    expected = resolve_nn_activation(theirs)(torch.tensor(x))
    np.testing.assert_allclose(getattr(jax.nn, ours)(x), expected, atol=1e-5)


@pytest.mark.torch
def test_no_code_in_a_torch_file_is_run(torch, tmp_path, capsys):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"actor_state_dict": Payload()}, path := tmp_path / "model_0.pt")
    error = functools.partial(error_of, capsys=capsys)
    assert "more than tensors" in error(arguments(tmp_path / "run", "rsl", init_from=path))
    assert "init_from" in error(["eval", path]) and not (tmp_path / "ran").exists()
