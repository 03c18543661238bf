"""XLA's flags, JAX's settings and launchers."""

import os
import signal
from pathlib import Path
from unittest import mock

import jax
import pytest
from commands import Forked, Fresh
from jax._src import distributed

import surefoot
from surefoot.cli import main
from surefoot.train import memory, runtime


@pytest.mark.slow
def test_flags_keep_the_users_own_and_never_kill_the_process():
    code = (
        "import os, jax; from surefoot.train import runtime\n"
        "with runtime.configured({'xla.autotuner_fix': 'no_autotune', 'xla.deterministic': 1}):\n"
        " runtime.add_xla_flags(['--xla_no_such_flag=1'])\n"
        " print(jax.lax.abs(1.0), jax.config.jax_default_matmul_precision, os.getenv('XLA_FLAGS'))"
    )
    own = "--xla_gpu_autotune_level=2 --xla_gpu_triton_gemm_any=true"
    output = Fresh([code], ["-c"], XLA_FLAGS=own).finish()
    last = output.splitlines()[-1].split()
    assert last[:3] == ["1.0", "highest", "--xla_gpu_autotune_level=2"]
    assert {"--xla_gpu_enable_triton_gemm=false", "--xla_gpu_deterministic_ops=true"} <= set(last)
    assert "--xla_gpu_triton_gemm_any=true" not in last and "Leaving out --xla_no_such" in output


def test_flags_that_come_too_late_are_reported():
    jax.devices()
    before = os.environ.get("XLA_FLAGS")
    with pytest.warns(surefoot.SurefootWarning, match="Too late"):
        runtime.add_xla_flags(["--xla_gpu_autotune_level=0"])
    assert os.environ.get("XLA_FLAGS") == before


def test_a_runs_settings_do_not_outlast_it():
    before = dict(jax.config.values)
    own = {"precision": "float64", "xla.autotuner_fix": "float32", "xla.cache": False}
    with runtime.configured(own):
        assert jax.numpy.zeros(()).dtype == "float64"
        assert jax.config.jax_default_matmul_precision == "highest"
        assert not jax.config.jax_enable_compilation_cache
    assert jax.config.values == before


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


OPEN_MPI_5 = {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_LOCAL_RANK": 1}
SLURM = {"SLURM_JOB_ID": 1, "SLURM_STEP_NODELIST": "localhost", "SLURM_PROCID": 1}
SLURM |= {"SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2, "SLURM_LOCALID": 0}


@pytest.fixture
def join_under(monkeypatch):
    """JAX's own `initialize` runs, for a process that is not the first, and connects to nothing."""

    def join(variables, coordinator=None):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        runtime.join(runtime.Cluster(coordinator))
        return state.num_processes, state.process_id, jax.config.values["jax_cuda_visible_devices"]

    jax.devices()
    state, before = distributed.State(), dict(jax.config.values)
    monkeypatch.setattr(distributed, "global_state", state)
    monkeypatch.setattr(distributed._jax, "get_distributed_runtime_client", mock.Mock())
    monkeypatch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: False)
    monkeypatch.setattr("surefoot.upstream.xla.backend_has_started", lambda: False)
    yield join
    for name, value in before.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)


def test_open_mpi_5_needs_only_a_coordinator_and_is_told_so(join_under):
    with pytest.raises(surefoot.SurefootError, match="Give them all --coordinator"):
        join_under(OPEN_MPI_5)
    with pytest.raises(surefoot.SurefootError, match="takes HOST:PORT"):
        join_under(OPEN_MPI_5, "localhost")
    assert join_under(OPEN_MPI_5 | {"OMPI_COMM_WORLD_LOCAL_SIZE": 2}, "localhost:1") == (2, 1, "1")


@pytest.mark.parametrize(
    ("variables", "visible"),
    [
        (SLURM | {"SLURM_STEP_NUM_NODES": 2}, "all"),
        (SLURM | {"SLURM_STEP_NUM_NODES": 2, "JAX_LOCAL_DEVICE_IDS": "2,3"}, "2,3"),
        (OPEN_MPI_5 | {"OMPI_COMM_WORLD_LOCAL_SIZE": 1, "OMPI_MCA_orte_hnp_uri": "1"}, "all"),
    ],
)
def test_a_task_that_is_alone_on_its_node_gets_all_its_gpus(variables, visible, join_under):
    assert join_under(variables, "localhost:1") == (2, 1, visible)


def test_tasks_that_share_a_node_get_one_gpu_each_and_hear_of_the_rest(join_under):
    variables = SLURM | {"SLURM_STEP_NUM_NODES": 1, "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    with pytest.warns(surefoot.SurefootWarning, match="6 of this node's GPUs stay idle"):
        assert join_under(variables) == (2, 1, "0")


def test_running_out_of_memory_names_what_to_lower():
    explained = memory.exhaustion_explained("num_envs")
    with pytest.raises(surefoot.SurefootError, match="Lower num_envs"), explained:
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")


def test_a_joined_process_does_not_swallow_sigterm():
    child = Forked(script=Path(__file__).with_name("joins_and_is_terminated.py"))
    child.finish(status=-signal.SIGTERM)


OLDER = "--xla_cpu_use_fusion_emitters=false"


@pytest.mark.parametrize(
    ("command", "version", "own", "expected"),
    [
        ("ppo --config cartpole_ppo", "0.10.2", "--a=1", f"--a=1 {OLDER}"),
        ("ppo --config cartpole_ppo", "0.10.2", f"{OLDER[:-5]}true", f"{OLDER[:-5]}true"),
        ("ppo --config cartpole_ppo", "0.12.0", "", ""),
        ("ppo --config cartpole_ppo --config.num_timesteps=1e8", "0.10.2", "", ""),
        ("ppo --config CheetahRun", "0.10.2", "", ""),
        ("sac --config CheetahRun --trial", "0.10.2", "", OLDER),
        ("check BoxDrop", "0.10.2", "", OLDER),
    ],
)
def test_short_commands_take_the_older_emitters_where_they_exist_unless_told_otherwise(
    command, version, own, expected, monkeypatch
):
    def configured(_settings):
        raise surefoot.SurefootError("The flags are settled.")

    monkeypatch.setattr("jaxlib.__version__", version)
    monkeypatch.setattr("surefoot.upstream.xla.backend_has_started", lambda: False)
    monkeypatch.setattr(runtime, "configured", configured)
    monkeypatch.setenv("XLA_FLAGS", own)
    assert main(command.split()) == 2
    assert os.environ["XLA_FLAGS"] == expected
