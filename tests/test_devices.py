"""Several devices, and several processes on loopback."""

import signal
import socket
import time

import pytest
from commands import ROOT, arguments, finish, log_of, start

from surefoot.runs import checkpoints
from surefoot.train import runtime

TWO_CPUS = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}


@pytest.mark.slow
def test_wrap_on_two_devices():
    assert "passed" in finish(start([], [ROOT / "tests/two_devices.py"], **TWO_CPUS))


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("apg", {"env_overrides__dict_obs": True, "num_envs": 14}),
        pytest.param("ppo", {"env": "BoxDrop", "impl": "jax"}, marks=pytest.mark.slow),
        pytest.param("ppo", {"env": "BoxDrop", "impl": "warp"}, marks=pytest.mark.slow),
    ],
)
def test_training_on_two_devices(algorithm, overrides, tmp_path):
    inject = {"faults__inject__rate": 0.05, "faults__inject__source": "obs"}
    command = arguments(tmp_path, algorithm, faults__inject__within=5, **inject, **overrides)
    assert "2 x cpu" in finish(start(command, **TWO_CPUS))
    assert log_of(tmp_path)[-1]["training/faults"] > 0
    assert list((tmp_path / "faults").glob("*.npz"))


def two_processes(tmp_path, **overrides):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cluster = ["--coordinator", f"127.0.0.1:{port}", "--num-processes", 2, "--process-id"]
    commands = [[*arguments(tmp_path / str(i), **overrides), *cluster, i] for i in range(2)]
    return [start(command, JAX_PLATFORMS="cpu") for command in commands]


def test_two_processes_train_and_a_signal_to_one_stops_both(tmp_path):
    processes = two_processes(tmp_path, num_timesteps=10**9, num_evals=10**5)
    try:
        deadline = time.monotonic() + 200
        while len(checkpoints.folders_in(tmp_path / "0")) < 3 and time.monotonic() < deadline:
            if any(process.poll() is not None for process in processes):
                break
            time.sleep(0.2)
        processes[1].send_signal(signal.SIGTERM)
        outputs = [finish(process, timeout=60) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert "Stopped at step" in outputs[0] and "step" not in outputs[1]
    assert max(line["eval/episode_reward"] for line in log_of(tmp_path / "0")) > 8
    assert not (tmp_path / "1").exists()


@pytest.mark.slow
def test_too_many_faults_stop_both_processes_of_a_physics_run(impl, tmp_path):
    inject = {"faults__inject__rate": 1, "faults__inject__within": 1}
    processes = two_processes(tmp_path, env="BoxDrop", impl=impl, num_timesteps=10**9, **inject)
    try:
        outputs = [finish(process, status=2) for process in processes[::-1]]
    finally:
        for process in processes:
            process.kill()
    assert all("qvel (" in output for output in outputs)
    last = log_of(tmp_path / "0")[-1]
    assert last["training/faults"] == last["step"]  # Both processes' envs are counted.


@pytest.mark.parametrize(
    ("variable", "size", "joins"),
    [
        ("SLURM_STEP_NUM_TASKS", 4, 1),
        ("OMPI_COMM_WORLD_SIZE", 2, 1),
        ("SLURM_STEP_NUM_TASKS", 1, 0),
    ],
)
def test_launchers_are_detected(variable, size, joins, monkeypatch):
    calls = []
    monkeypatch.setenv(variable, str(size))
    monkeypatch.setattr("jax.distributed.initialize", lambda *args, **_: calls.append(args))
    monkeypatch.setattr("surefoot.upstream.xla.backend_has_started", lambda: False)
    runtime.join(runtime.Cluster())
    assert calls == [(None, None, None)] * joins
