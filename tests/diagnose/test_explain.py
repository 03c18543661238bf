"""Planted causes: each must be named rightly, and each fix that is offered must work."""

import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import planted
import pytest
from commands import AND_C, PLANTED, ROOT, SLIDER, arguments, train
from toys import Counter, faults_of, physics_skipped, rollout

import surefoot
from surefoot.cli import main
from surefoot.diagnose import fixes
from surefoot.diagnose.explanation import locate
from surefoot.diagnose.provenance import origin_of_value
from surefoot.envs import building
from surefoot.faults import records
from surefoot.physics.precision import emulated_tf32

pytestmark = pytest.mark.filterwarnings("ignore::surefoot.SurefootWarning")


def fixed(spec, fix):
    assert all(key.startswith("physics.") for key in fix) and fix
    return building.build(spec | {"physics": {k.partition(".")[2]: v for k, v in fix.items()}})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "impl", "driver", "fix"),
    [
        ("stiff spring", "warp", "spring", "physics.substeps"),
        ("stiff damper", "c", "damper", "physics.integrator"),
        pytest.param(
            "stiff damper", "jax", "damper", "physics.integrator", marks=pytest.mark.extended
        ),
    ],
)
def test_a_stiff_model(cause, impl, driver, fix, tmp_path):
    spec = {"env": PLANTED, "impl": impl, "overrides": {"cause": cause}}
    assert faults_of(building.build(spec), tmp_path, history=8)
    report = surefoot.explain(tmp_path)
    assert (report.cause, report.failure.part) == ("physics", "joint 'spring'")
    assert report.culprit.elements == [f"the {driver} of joint 'spring'"]
    (found,) = report.culprit.ranges
    assert found.limit == pytest.approx({"spring": 4 / 0.01**2, "damper": 2 / 0.01}[driver], 1e-3)
    assert report.c_mujoco_is_healthy is (None if impl == "c" else False)
    assert not any(
        x.works for x in report.cures if x.name in ("float64 physics", "more solver iterations")
    )
    assert list(report.fix) == [fix] and f"--config.{fix}=" in str(report)
    assert f"TunePhysics(env, {fix.removeprefix('physics.')}=" in str(report)
    assert not faults_of(fixed(spec, report.fix))

    (keyframe,) = report.files
    qvel = re.search(r'qvel="([^"]*)"', keyframe.read_text())[1]
    recorded = records.read_record(report.record).arrays
    np.testing.assert_array_equal(np.array(qvel.split(), np.float32), recorded["physics/qvel"])
    assert 0 < abs(recorded["history/qvel"][-1, 1]) < abs(recorded["physics/qvel"][1]) <= 1e6


@pytest.mark.slow
@pytest.mark.parametrize("impl", AND_C)
def test_a_contact_is_named_by_its_pair(impl, tmp_path):
    env = surefoot.envs.load(PLANTED, impl, cause="stiff contact")
    assert faults_of(env, tmp_path, bounds=surefoot.Bounds(qvel=100))
    assert "the contact between geom 'wall' and geom 'ball'" in locate(tmp_path, None).where


@physics_skipped()
def test_a_nan_action_and_the_state_for_the_viewer(tmp_path):
    assert faults_of(surefoot.envs.load("BoxDrop", "jax"), tmp_path, action=jnp.nan) == 120
    assert len(list(tmp_path.glob("*.npz"))) == 3
    report = surefoot.explain(tmp_path)
    assert (report.cause, report.sources, report.fix) == ("action", ["action"], {})
    model = mujoco.MjModel.from_binary_path(str(report.files[0]))
    qpos = records.read_record(report.record).arrays["physics/qpos"]
    np.testing.assert_array_equal(model.key("fault").qpos, qpos)


@pytest.mark.parametrize(
    ("cause", "operation", "entry"),
    [
        ("root", "sqrt", "reward"),
        ("huge", "exp", "reward"),
        ("control", "acos", "ctrl"),
        ("reset", "log", "qpos"),
    ],
)
@pytest.mark.slow
def test_the_envs_own_code(cause, operation, entry, tmp_path):
    assert faults_of(surefoot.envs.load(PLANTED, "jax", cause=cause), tmp_path)
    report = surefoot.explain(tmp_path) if cause == "root" else locate(tmp_path, None)
    assert (report.cause, report.fix) == ("env", {})
    assert operation in report.origin.operation and f"{entry} is bad" in report.where
    assert f"planted.py:{planted.line_of(cause)}" in str(report)


@pytest.mark.slow
def test_tf32_rounding_is_fixed_by_float32_matmuls(tmp_path):
    env = surefoot.envs.load(PLANTED, "jax", cause="rounding")
    with emulated_tf32():
        assert faults_of(env, tmp_path, precision="default")
        assert not faults_of(env, precision="float32")
    record = records.read_record(tmp_path / "fault-0000.npz")
    if not record.header.tf32:
        assert "Could not reproduce" in str(surefoot.explain(tmp_path))
    report = surefoot.explain(
        records.write_record(tmp_path, dataclasses.replace(record.header, tf32=True), record.arrays)
    )
    assert report.origin.line == planted.line_of("rounding")
    assert report.fix == {"precision": "float32"}
    assert report.fix_in_python == "surefoot.wrap(env, precision='float32')"


@pytest.mark.slow
@pytest.mark.parametrize("small", [{"naconmax": 5}, {"njmax": 0}], ids=["too small", "empty"])
def test_a_warp_overflow(small, tmp_path):
    sizes = {"naconmax": 64, "njmax": 64} | small
    spec = {"env": f"{ROOT}/tests/piles.py:Pile", "overrides": sizes}
    assert faults_of(building.build(spec), tmp_path / "kept", end_on_overflow=False)
    assert len(list(tmp_path.glob("kept/*.npz"))) == 1
    assert faults_of(building.build(spec), tmp_path / "ended")
    report = surefoot.explain(tmp_path / "ended")
    assert report.cause == "overflow" and f"physics.{next(iter(small))}" in report.fix
    assert not faults_of(fixed(spec, report.fix))


def test_a_bad_start_from_a_curriculum_points_to_the_hook(tmp_path):
    class Steep(Counter):
        keep = ("level",)

        def reset_from(self, rng, kept):
            return self.reset(rng).replace(obs=jnp.sqrt(-kept["level"])[None])

    rollout(surefoot.wrap(Steep(), 1, record_faults=tmp_path), jnp.zeros((2, 4, 1)))
    jax.effects_barrier()
    assert "reset_from" in locate(tmp_path, Steep()).where


@pytest.mark.parametrize(("cause", "operation"), [("division", "div"), ("norm", "norm")])
@physics_skipped()
def test_a_nan_gradient_behind_a_finite_value(cause, operation):
    env = planted.Planted(cause)
    state = env.reset(jax.random.PRNGKey(0))
    assert np.isfinite(jax.jit(env.step)(state, jnp.zeros(1)).reward)
    origin = surefoot.explain_gradient(lambda x: env.step(state, x).reward, jnp.zeros(1))
    assert operation in origin.operation and origin.line == planted.line_of(cause)


def test_a_runs_faults_are_explained(tmp_path, capsys):
    assert main(arguments(tmp_path, env_overrides__defect="nan_reward")) == 2
    capsys.readouterr()
    assert main(["explain", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "jnp.sqrt(-1" in report["origin"]["code"] and len(report["records"]) == 10


def test_an_interrupted_explanation_has_shown_what_it_found(tmp_path, capsys, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    assert faults_of(surefoot.envs.load(SLIDER, defect="nan_reward"), tmp_path)
    monkeypatch.setattr(fixes, "Trials", interrupt)
    assert main(["explain", str(tmp_path)]) == 130
    assert "jnp.sqrt(-1" in capsys.readouterr().out


@pytest.mark.slow
def test_a_runs_dropped_gradients_are_explained(tmp_path, capsys):
    log = train(tmp_path, "apg", env_overrides__defect="nan_gradient", policy_updates=4)
    assert log[-1]["training/dropped_gradients"] > 0
    capsys.readouterr()
    assert main(["explain", str(tmp_path)]) == 0
    assert "jnp.where(x > 100" in capsys.readouterr().out


def test_a_masked_nan_is_not_blamed_even_in_the_same_array():
    def fn(x):
        harmless = jnp.log(x)
        real = jnp.sqrt(x)
        return jax.lax.scan(lambda c, y: (c + y, c), 0.0, jnp.stack([harmless, real]).T[0][1:])[0]

    assert origin_of_value(fn, -jnp.ones(1)).code == "real = jnp.sqrt(x)"
    assert origin_of_value(fn, jnp.ones(1)) is None
