"""XLA's flags, JAX's settings and launchers."""

import os
import signal
from pathlib import Path

import jax
import pytest
from commands import Forked, Fresh

import surefoot
from surefoot.train import runtime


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


def test_a_joined_process_does_not_swallow_sigterm():
    child = Forked(script=Path(__file__).with_name("joins_and_is_terminated.py"))
    child.finish(status=-signal.SIGTERM)
