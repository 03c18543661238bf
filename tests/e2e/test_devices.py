"""Several devices, and several processes on loopback."""

import contextlib
import signal

import pytest
from commands import (
    C_IN_CI,
    LEVELS,
    PLANTED,
    RETURN,
    ROOT,
    Forked,
    arguments,
    free_port,
    log_of,
    resume,
)

from surefoot.cli import main
from surefoot.runs import checkpoints

TWO_CPUS = {"num_cpu_devices": 2, "platforms": "cpu"}


def test_wrap_on_two_devices():
    assert "passed" in Forked(script=ROOT / "tests/e2e/two_devices.py", **TWO_CPUS).finish()


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("apg", {"env_overrides__dict_obs": True, "num_envs": 16}),
        ("shac", {"env_overrides__dict_obs": True, "num_timesteps": 1280}),
        pytest.param("sac", {"num_timesteps": 1280}, marks=pytest.mark.extended),
        ("fastsac", {"env": PLANTED, "impl": "warp", "num_timesteps": 1280}),
        ("ppo", {"env": PLANTED, "impl": "warp", "num_timesteps": 1280}),
        ("ppo", {"env": "Gantry", "impl": "c", "num_timesteps": 1280}),
    ],
)
def test_training_on_two_devices(algorithm, overrides, tmp_path):
    inject = {"faults__inject__rate": 0.05, "faults__inject__source": "obs"}
    command = arguments(tmp_path, algorithm, faults__inject__within=5, **inject, **overrides)
    assert "2 x cpu" in Forked(command, **TWO_CPUS).finish()
    assert log_of(tmp_path)[-1]["training/faults"] > 0
    assert list((tmp_path / "faults").glob("*.npz"))


def test_a_run_from_two_devices_goes_on_with_one(tmp_path, capsys):
    Forked(arguments(tmp_path), **TWO_CPUS).finish()
    assert main(resume(tmp_path, "num_timesteps=1408", "max_devices_per_host=1")) == 0
    assert "devices changed from 1 x 2 to 1 x 1" in capsys.readouterr().err
    assert log_of(tmp_path)[-1][RETURN] > 8


@contextlib.contextmanager
def two_processes(*commands):
    cluster = ["--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", 2, "--process-id"]
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Forked([*command, *cluster, i], platforms="cpu"))
            for i, command in enumerate(commands)
        ]


@pytest.mark.newest
def test_two_processes_train_and_a_signal_to_one_stops_both(tmp_path):
    endless = {"env": LEVELS, "num_timesteps": 10**9, "num_evals": 10**5}
    run, unused = tmp_path / "0", tmp_path / "1"
    with two_processes(*(arguments(x, "ppo", **endless) for x in (run, unused))) as processes:
        processes[0].wait_for(lambda: len(checkpoints.folders_in(run)) >= 3)
        processes[1].send_signal(signal.SIGTERM)
        outputs = [process.finish() for process in processes]
    assert "Stopped at step" in outputs[0] and "step" not in outputs[1]
    assert max(line[RETURN] for line in log_of(run)) > 8
    assert not unused.exists()

    # Each process gets its own envs back: no env has a level that one more update cannot explain.
    def levels():
        saved = checkpoints.find(run).rollout_state()
        return [saved.arrays_of(process)["envs/info/level"] for process in range(2)]

    before, step = levels(), checkpoints.find(run).step
    assert (before[0] != before[1]).any()
    command = resume(run, f"num_timesteps={step + 1}", algorithm="ppo")
    with two_processes(command, command) as processes:
        assert not any("afresh" in process.finish() for process in processes)
    assert all(((b - a >= 0) & (b - a <= 1)).all() for a, b in zip(before, levels(), strict=True))


def test_processes_with_envs_of_different_sizes_are_refused(tmp_path):
    commands = [arguments(tmp_path / str(size), num_envs=size) for size in (16, 32)]
    with two_processes(*commands) as processes:
        assert all("all the same config" in process.finish(status=2) for process in processes)


@pytest.mark.parametrize("impl", C_IN_CI)
def test_too_many_faults_stop_both_processes_of_a_physics_run(impl, tmp_path):
    options = {"env": PLANTED, "impl": impl, "faults__inject__rate": 1, "faults__inject__within": 1}
    commands = [arguments(tmp_path / x, "ppo", num_timesteps=10**9, **options) for x in "01"]
    with two_processes(*commands) as processes:
        assert all("qvel (" in process.finish(status=2) for process in processes)
    last = log_of(tmp_path / "0")[-1]
    assert last["training/faults"] == last["step"]  # Both processes' envs are counted.
