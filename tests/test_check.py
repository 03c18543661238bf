"""`surefoot check`, `surefoot doctor` and the XLA settings."""

import json
import os
import re

import jax
import planted
import pytest
from commands import ROOT, finish, start
from piles import Pile
from test_episodes import Changing
from toys import Counter

import surefoot
from surefoot.core import storage
from surefoot.cli import main
from surefoot.diagnose import doctor
from surefoot.diagnose.findings import Report
from surefoot.train import runtime

SMALL = {"num_envs": 4, "steps": 20}


def defects(report):
    return {x.name: x.detail for x in report.findings if x.status == "defect"}


@pytest.mark.parametrize(
    "flags",
    [
        [f"{ROOT}/tests/planted.py:Planted", "--impl", "jax"],
        pytest.param(["CartpoleBalance", "--impl", "warp"], marks=pytest.mark.slow),
    ],
)
def test_a_healthy_env_passes(flags, capsys):
    assert main(["check", *flags, "--num-envs", "4", "--steps", "20", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    statuses = {x["name"]: x["status"] for x in report["findings"]}
    assert statuses["gradient"] == statuses["extreme actions, unbatched"] == "ok"
    tf32, float32, float64 = report["precisions"]
    assert ("emulated" in tf32["label"]) == (jax.default_backend() == "cpu")
    assert tf32["drift"] >= float32["drift"] > float64["drift"] == 0
    assert report["recommended_precision"] == ("default" if tf32["holds"] else "float32")


def test_a_broken_contract():
    leaky = planted.Planted("leak")
    assert "leaked into self.last_data" in defects(surefoot.check(leaky))["contract"]
    assert not hasattr(leaky, "last_data")
    report = surefoot.check(Changing(phase=0.5))
    assert not report and "is int32" in defects(report)["contract"]


def test_a_broken_curriculum_is_a_broken_contract():
    class Forgetful(Counter):
        keep = ("level",)

        def reset_from(self, rng, kept):
            return kept["stage"]

    assert "stage" in defects(surefoot.check(Forgetful()))["contract"]


def test_check_takes_wraps_options(tmp_path):
    options = {"episode_length": 5, "record_faults": tmp_path, "on_incident": print}
    assert surefoot.check(Counter(), gradient=False, **options, **SMALL)


def test_faults_are_found_and_located(capsys):
    env = f"{ROOT}/tests/planted.py:Planted"
    flags = ["--config.env_overrides.cause=root", "--no-gradient", "--no-precision", "--steps", "9"]
    assert main(["check", env, *flags]) == 1
    out = capsys.readouterr().out
    assert out.count("bad reward") == 4 and f"planted.py:{planted.line_of('root')}" in out


def test_a_nan_gradient_is_a_defect():
    found = defects(surefoot.check(planted.Planted("norm"), precisions=False, **SMALL))
    assert (
        list(found) == ["gradient"] and f"planted.py:{planted.line_of('norm')}" in found["gradient"]
    )


@pytest.mark.slow
def test_warps_headroom():
    options = {"gradient": False, "precisions": False} | SMALL
    assert "naconmax=" in defects(surefoot.check(Pile(naconmax=2), **options))["Warp buffers"]
    report = surefoot.check(Pile(naconmax=64), **options)
    assert report.ok and 4 <= report.data["warp_buffers"]["contacts"] <= 24


@pytest.mark.slow
def test_check_accepts_the_size_that_it_advises(capsys):
    command = ["check", f"{ROOT}/tests/piles.py:Pile", "--no-gradient", "--no-precision"]
    command += ["--num-envs=4", "--steps=20", "--config.num_envs=512", "--config.physics.njmax=99"]
    assert main([*command, "--config.physics.naconmax=256"]) == 1
    advice = re.search(r"(naconmax=\d+) is enough for 512 envs", capsys.readouterr().out)
    assert main([*command, f"--config.physics.{advice[1]}"]) == 0


def test_doctor_passes_here_and_fails_on_a_flag_that_kills_xla(monkeypatch, capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["jax"] == jax.__version__
    assert report["devices"][0]["kind"] == jax.devices()[0].device_kind
    assert report["repairs"]["jax.device_put_replicated, for Brax's trainers"]
    monkeypatch.setenv("XLA_FLAGS", "--xla_no_such_flag=1")
    assert main(["doctor"]) == 1
    assert "xla_no_such_flag=1 Remove it" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changed", "plugin", "driver", "ok", "expected"),
    [
        ({}, None, "580.1", True, "pip install 'jax[cuda13]'"),
        ({}, "0.4.1", "580.1", False, "but jaxlib is"),
        ({}, jax.__version__, "550.2", False, "needs driver 580"),
        ({"mujoco-mjx": "3.2.0"}, None, None, False, "pip install 'mujoco-mjx>=4.2'"),
        ({"brax": None}, None, None, False, "missing"),
    ],
)
def test_mismatches_come_with_their_fix(changed, plugin, driver, ok, expected):
    report = Report()
    plugins = {"13": plugin} if plugin else {}
    doctor.check_versions(report, storage.versions() | changed, plugins, driver)
    assert report.ok == ok and expected in str(report)


@pytest.mark.slow
def test_flags_keep_the_users_own_and_never_kill_the_process():
    code = (
        "import os, jax; from surefoot.train import runtime\n"
        "runtime.prepare({'xla.autotuner_fix': 'no_autotune', 'xla.deterministic': True})\n"
        "runtime.add_xla_flags(['--xla_no_such_flag=1'])\n"
        "print(jax.numpy.ones(()), jax.config.jax_default_matmul_precision, os.getenv('XLA_FLAGS'))"
    )
    own = "--xla_gpu_autotune_level=2 --xla_gpu_triton_gemm_any=true"
    output = finish(start([code], ["-c"], XLA_FLAGS=own))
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
