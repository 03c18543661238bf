"""`surefoot check`."""

import json
import re

import jax
import planted
import pytest
from commands import PLANTED, ROOT, SLIDER
from toys import Changing, Counter, Slider, physics_skipped

import surefoot
from surefoot.cli import main
from surefoot.diagnose import checks, gradients
from surefoot.diagnose.findings import Report

SMALL = {"num_envs": 4, "steps": 20}


def defects(report):
    return {x.name: x.detail for x in report.findings if x.status == "defect"}


@pytest.mark.slow
def test_a_healthy_env_passes_on_warp_and_through_its_jax_twin(capsys):
    command = ["check", PLANTED, "--impl", "warp", "--num-envs", "4", "--steps", "20", "--json"]
    assert main(command) == 0
    report = json.loads(capsys.readouterr().out)
    statuses = {x["name"]: x["status"] for x in report["findings"]}
    assert statuses["gradient"] == statuses["extreme actions, unbatched"] == "ok"
    tf32, float32, float64 = report["precisions"]
    assert ("emulated" in tf32["label"]) == (jax.default_backend() == "cpu")
    assert tf32["drift"] >= float32["drift"] > float64["drift"] == 0
    assert tf32["holds"]
    assert report["recommended_precision"] == ("float32" if tf32["is_emulated"] else "default")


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


def test_check_looks_for_runaways_unless_told_not_to():
    env = surefoot.InjectFaults(Slider(), 1.0, "obs", within=1, growth=2.0)
    small = {"num_envs": 2, "steps": 8, "gradient": False}
    report = surefoot.check(env, **small)
    assert len(defects(report)) == 4 and "obs grows" in str(report)
    assert surefoot.check(env, runaways=False, **small)


def test_check_takes_wraps_options(tmp_path):
    options = {"episode_length": 5, "record_faults": tmp_path, "on_incident": print}
    assert surefoot.check(Counter(), gradient=False, **options, **SMALL)


@pytest.mark.parametrize("as_json", [False, True])
def test_an_interrupt_loses_no_finding(as_json, capsys, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(gradients, "add_findings", interrupt)
    assert main(["check", SLIDER, "--num-envs=2", "--steps=2", *["--json"] * as_json]) == 130
    out, err = capsys.readouterr()
    shown = err if as_json else out
    assert shown.count("no fault in") == 4 and "contract" in shown
    assert bool(out) != as_json


@pytest.mark.parametrize("in_float64", [False, True])
@physics_skipped()
def test_only_an_error_in_float64_is_blamed_on_it(in_float64):
    class Fussy(planted.Planted):
        def step(self, state, action):
            if (state.data.qpos.dtype == "float64") == in_float64:
                raise ValueError("no")
            return super().step(state, action)

    report = Report()
    checks._compare_precisions(Fussy(), report, 2, 2, {})
    (finding,) = report.findings
    assert "ValueError: no" in finding.detail and ("float64" in finding.detail) == in_float64


def test_a_nan_gradient_is_a_defect():
    found = defects(surefoot.check(Slider("nan_gradient"), **SMALL))
    assert list(found) == ["gradient"] and "jnp.where(x > 100" in found["gradient"]


@pytest.mark.slow
def test_faults_are_found_and_located(capsys):
    flags = ["--config.env_overrides.cause=root", "--no-gradient", "--no-precision", "--steps", "9"]
    assert main(["check", PLANTED, *flags]) == 1
    out = capsys.readouterr().out
    assert out.count("bad reward") == 4 and f"planted.py:{planted.line_of('root')}" in out


@pytest.mark.slow
def test_warps_buffers_are_measured_and_the_size_that_is_advised_passes(capsys):
    command = ["check", f"{ROOT}/tests/piles.py:Pile", "--no-gradient", "--no-precision"]
    command += ["--num-envs=4", "--steps=20", "--config.num_envs=512", "--config.physics.njmax=99"]
    assert main([*command, "--config.physics.naconmax=256"]) == 1
    advice = re.search(r"(naconmax=\d+) is enough for 512 envs", capsys.readouterr().out)
    assert main([*command, f"--config.physics.{advice[1]}", "--json"]) == 0
    assert 4 <= json.loads(capsys.readouterr().out)["warp_buffers"]["contacts"] <= 24
