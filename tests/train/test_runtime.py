"""XLA's flags, JAX's settings, memory and joining other processes."""

import errno
import os
import signal
from unittest import mock

import jax
import pytest
from commands import Forked, Fresh, arguments, error_of, free_port, settings, train
from jax._src import distributed
from toys import Slider, rollout

import surefoot
from surefoot import algorithms
from surefoot.cli import main
from surefoot.train import environments
from surefoot.upstream import stepping

OLDER = "--xla_cpu_use_fusion_emitters=false"
FEWER_PASSES = (
    "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling=1,xla_cpu_disable_slp_vectorizer=1"
)
OPEN_MPI_5 = {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_LOCAL_RANK": 1}
SLURM = {"SLURM_JOB_ID": 1, "SLURM_STEP_NODELIST": "localhost", "SLURM_PROCID": 1}
SLURM |= {"SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2, "SLURM_LOCALID": 0}
UNKNOWN_KEY = "--config.no_such_key=1"  # It is refused once the process is set up.


@pytest.fixture
def before_jax_starts(monkeypatch):
    jax.devices()
    monkeypatch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: False)


@pytest.mark.slow
def test_xla_takes_every_flag_of_a_key_after_the_users_own(tmp_path):
    code = "import os, sys, surefoot.cli as c; c.main(sys.argv[1:]); print(os.getenv('XLA_FLAGS'))"
    own = f"{os.environ['XLA_FLAGS']} --xla_gpu_triton_gemm_any=true"
    options = {"xla__autotuner_fix": "no_autotune", "xla__deterministic": True}
    command = arguments(tmp_path, "ppo", target_return=-1e9, **options)
    output = Fresh(command, ["-c", code], XLA_FLAGS=own).finish()
    assert "Reached the target" in output
    added = output.splitlines()[-1].removeprefix(own).split()
    assert [flag for flag in added if flag != FEWER_PASSES] == [
        "--xla_gpu_triton_gemm_any=false",
        "--xla_gpu_enable_triton_gemm=false",
        "--xla_gpu_autotune_level=0",
        "--xla_gpu_deterministic_ops=true",
        "--xla_gpu_exclude_nondeterministic_ops=true",
    ]


def test_evaluation_reports_flags_that_come_too_late(tmp_path):
    before, run = os.environ["XLA_FLAGS"], tmp_path
    train(run, target_return=-1e9)
    with pytest.warns(surefoot.SurefootWarning, match="Too late"):
        surefoot.evaluate(run, xla={"deterministic": True})
    assert os.environ["XLA_FLAGS"] == before


def test_a_runs_settings_do_not_outlast_it(tmp_path):
    class Looks(Slider):
        def reset(self, rng):
            assert jax.numpy.zeros(()).dtype == "float64"
            assert not jax.config.jax_enable_compilation_cache
            raise KeyboardInterrupt(jax.config.values["jax_default_matmul_precision"])

    before, xla = dict(jax.config.values), {"autotuner_fix": "float32", "cache": False}
    with pytest.raises(KeyboardInterrupt, match="highest"):
        surefoot.fit(Looks(), "toy", out=tmp_path, precision="float64", xla=xla)
    assert jax.config.values == before


def test_a_full_compilation_cache_is_one_warning(tmp_path, capsys):
    full = OSError(errno.ENOSPC, "No space left on device")
    jax.clear_caches()
    with (
        mock.patch("jax._src.lru_cache.LRUCache.get", return_value=None),
        mock.patch("jax._src.lru_cache.LRUCache.put", side_effect=full) as put,
    ):
        train(tmp_path, target_return=-1e9)
    (line,) = capsys.readouterr().err.splitlines()
    assert put.call_count > 1 and "cannot use its compilation cache" in line and "No space" in line


def test_running_out_of_memory_names_what_to_lower(tmp_path):
    class Hungry(Slider):
        def step(self, state, action):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    with pytest.raises(surefoot.SurefootError, match="Lower num_envs"):
        surefoot.fit(Hungry(), "toy", out=tmp_path, **settings())


@pytest.fixture
def join_under(before_jax_starts, monkeypatch, tmp_path, capsys):
    """JAX's own `initialize` runs, for a process that is not the first, and connects to nothing."""

    def join(variables, *flags):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        line = error_of([*arguments(tmp_path), *flags, UNKNOWN_KEY], capsys)
        if "no_such_key" not in line:
            return line
        return state.num_processes, state.process_id, jax.config.values["jax_cuda_visible_devices"]

    state, before = distributed.State(), dict(jax.config.values)
    monkeypatch.setattr(distributed, "global_state", state)
    monkeypatch.setattr(distributed._jax, "get_distributed_runtime_client", mock.Mock())
    yield join
    for name, value in before.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (SLURM, (2, 1, "0")),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, (2, 1, "2,3")),
        (SLURM | {"SLURM_STEP_NUM_TASKS": 1}, (1, 0, "all")),
        (OPEN_MPI_5 | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"}, (2, 1, "1")),
    ],
)
def test_tasks_of_slurm_and_open_mpi_4_join_without_a_flag(variables, place, join_under):
    assert join_under(variables) == place


def test_open_mpi_5_is_told_which_flags_it_needs(join_under):
    assert "Give them all --coordinator" in join_under(OPEN_MPI_5)
    assert "takes HOST:PORT" in join_under(OPEN_MPI_5, "--coordinator=localhost")
    flags = ["--coordinator=localhost:1", "--num-processes=2"]
    assert "counts from 0" in join_under(OPEN_MPI_5, *flags, "--process-id=2")
    assert join_under(OPEN_MPI_5, *flags, "--process-id=1") == (2, 1, "all")


@pytest.mark.slow
def test_a_joined_process_does_not_swallow_sigterm(tmp_path):
    (env := tmp_path / "env.py").write_text(
        "import signal\nclass Env:\n    def __init__(self): signal.raise_signal(signal.SIGTERM)\n"
    )
    cluster = [f"--coordinator=127.0.0.1:{free_port()}", "--num-processes=1", "--process-id=0"]
    Forked([*arguments(tmp_path / "run", env=f"{env}:Env"), *cluster]).finish(-signal.SIGTERM)


@pytest.mark.parametrize(
    ("command", "version", "own", "expected"),
    [
        ("ppo --config cartpole_ppo", "0.10.2", "--a=1", f"--a=1 {OLDER} {FEWER_PASSES}"),
        (
            "ppo --config cartpole_ppo",
            "0.10.2",
            f"{OLDER[:-5]}true",
            f"{OLDER[:-5]}true {FEWER_PASSES}",
        ),
        ("ppo --config cartpole_ppo", "0.12.0", "", ""),
        ("ppo --config cartpole_ppo --config.num_timesteps=1e8", "0.10.2", "", ""),
        ("ppo --config CheetahRun", "0.10.2", "", ""),
        ("sac --config CheetahRun --trial", "0.10.2", "", f"{OLDER} {FEWER_PASSES}"),
        ("check BoxDrop", "0.10.2", "", f"{OLDER} {FEWER_PASSES}"),
        ("ppo --config joystick_ppo", "0.10.2", "", f"{OLDER} {FEWER_PASSES}"),
    ],
)
def test_short_commands_take_the_older_emitters_where_they_exist_unless_told_otherwise(
    command, version, own, expected, before_jax_starts, monkeypatch
):
    monkeypatch.setattr("jaxlib.__version__", version)
    monkeypatch.setenv("XLA_FLAGS", own)
    assert main([*command.split(), UNKNOWN_KEY]) == 2
    assert os.environ["XLA_FLAGS"] == expected


@pytest.mark.slow
def test_deterministic_reaches_warp_and_leaves_the_users_env_alone():
    given, seen = surefoot.envs.load("BoxDrop", "warp", min_height=0.0), set()
    config = algorithms.named("ppo").resolve({"env": "BoxDrop", "xla.deterministic": True})
    env = environments.single(environments.spec(config, 2) | {"impl": "warp"}, given)
    with stepping.noting_models(lambda model: seen.add(model.opt._impl.deterministic)):
        _, states = rollout(surefoot.wrap(env), -jax.numpy.ones((30, 2, 1)))
    assert seen == {7} and given.mjx_model.opt._impl.deterministic == 0
    assert not states.info["fault"].any() and 0.05 < states.data.qpos[-1, 0, 2] < 0.2
