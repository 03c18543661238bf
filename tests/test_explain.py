"""Planted causes: each must be named rightly, and each cure that is offered must work."""

import json
import re

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import planted
import pytest
from commands import ROOT, arguments, error_of, train
from toys import Counter, rollout

import surefoot
from surefoot.cli import main
from surefoot.diagnose.explanation import locate
from surefoot.diagnose.provenance import origin_of_value
from surefoot.envs import recipes
from surefoot.upstream.matmuls import emulated_tf32
from surefoot.faults import records
from surefoot.faults.recorder import recipe_of

PLANTED = f"{ROOT}/tests/planted.py:Planted"
pytestmark = pytest.mark.filterwarnings("ignore::surefoot.SurefootWarning")


def faults_of(env, folder=None, action=0.0, history=0, **options):
    """Rolls out with a recorder, and returns how many env steps had a fault or an overflow."""
    recorder = folder and surefoot.FaultRecorder(folder, limit=3, history=history)
    env = surefoot.wrap(env, 100, record_faults=recorder, starts="cached", **options)
    actions = jnp.full((30, 4, env.action_size), action)
    _, bad = rollout(env, actions, view=lambda x: x.info["fault"] | x.info["overflow"])
    count = np.count_nonzero(bad)
    jax.effects_barrier()
    return count


def cured(recipe, fix):
    assert all(key.startswith("physics.") for key in fix) and fix
    return recipes.build(recipe | {"physics": {k.partition(".")[2]: v for k, v in fix.items()}})


@pytest.mark.parametrize(
    ("cause", "impl", "driver", "fix"),
    [
        ("stiff spring", "jax", "springs", "physics.substeps"),
        pytest.param("stiff spring", "warp", "springs", "physics.substeps", marks=pytest.mark.slow),
        pytest.param(
            "stiff damper", "jax", "dampers", "physics.integrator", marks=pytest.mark.slow
        ),
    ],
)
def test_a_stiff_model(cause, impl, driver, fix, tmp_path):
    recipe = {"env": PLANTED, "impl": impl, "overrides": {"cause": cause}}
    assert faults_of(recipes.build(recipe), tmp_path, history=8)
    report = surefoot.explain(tmp_path)
    assert (report.cause, report.failure.part) == ("physics", "joint 'spring'")
    assert driver in report.failure.driver
    assert report.c_mujoco_is_healthy is False
    assert not any(
        x.works for x in report.cures if x.name in ("float64 physics", "more solver iterations")
    )
    assert list(report.fix) == [fix] and f"--config.{fix}=" in str(report)
    assert not faults_of(cured(recipe, report.fix))

    keyframe, plot = report.files
    qvel = re.search(r'qvel="([^"]*)"', keyframe.read_text())[1]
    recorded = records.read_record(report.record).arrays
    np.testing.assert_array_equal(np.array(qvel.split(), np.float32), recorded["physics/qvel"])
    assert 0 < abs(recorded["history/qvel"][-1, 1]) < abs(recorded["physics/qvel"][1]) <= 1e6
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_contact_is_named_by_its_pair(impl, tmp_path):
    env = surefoot.envs.load(PLANTED, impl, cause="stiff contact")
    assert faults_of(env, tmp_path, bounds=surefoot.Bounds(qvel=100))
    assert "the contact between geom 'wall' and geom 'ball'" in locate(tmp_path, None).where


def test_a_nan_action_and_the_state_for_the_viewer(impl, tmp_path):
    assert faults_of(surefoot.envs.load("BoxDrop", impl), tmp_path, action=jnp.nan) == 120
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
def test_the_envs_own_code(cause, operation, entry, tmp_path):
    assert faults_of(surefoot.envs.load(PLANTED, "jax", cause=cause), tmp_path)
    report = surefoot.explain(tmp_path)
    assert (report.cause, report.fix) == ("env", {})
    assert operation in report.origin.operation and f"{entry} is bad" in report.where
    assert f"planted.py:{planted.line_of(cause)}" in str(report)


@pytest.mark.slow
def test_tf32_rounding_is_cured_by_float32_matmuls(tmp_path):
    env = surefoot.envs.load(PLANTED, "jax", cause="rounding")
    with emulated_tf32():
        assert faults_of(env, tmp_path, precision="default")
        assert not faults_of(env, precision="float32")
    record = records.read_record(tmp_path / "fault-0000.npz")
    if not record.header["tf32"]:
        assert "Could not reproduce" in str(surefoot.explain(tmp_path))
    report = surefoot.explain(
        records.write_record(tmp_path, record.header | {"tf32": True}, record.arrays)
    )
    assert report.origin.line == planted.line_of("rounding")
    assert report.fix == {"precision": "float32"}


def test_a_warp_overflow(tmp_path):
    recipe = {"env": f"{ROOT}/tests/piles.py:Pile", "overrides": {"naconmax": 5, "njmax": 64}}
    assert faults_of(recipes.build(recipe), tmp_path)
    assert len(list(tmp_path.glob("*.npz"))) == 1
    report = surefoot.explain(tmp_path)
    assert report.cause == "overflow" and "physics.naconmax" in report.fix
    assert not faults_of(cured(recipe, report.fix))


@pytest.mark.slow
def test_an_overflow_of_an_empty_buffer(tmp_path):
    recipe = {"env": "ReacherEasy", "impl": "warp"}  # Playground leaves no row for its joint limit.
    assert faults_of(recipes.build(recipe), tmp_path, action=1.0)
    report = surefoot.explain(tmp_path)
    assert report.cause == "overflow" and report.fix == {"physics.njmax": 1}
    assert not faults_of(cured(recipe, report.fix), action=1.0)


def test_a_record_holds_its_envs_randomized_model_and_replays_without_the_code(tmp_path):
    def stiffen(model, rng):
        stiffness = jnp.zeros((len(rng), 2)).at[-1, 1].set(2e5)
        in_axes = jax.tree.map(lambda _: None, model).replace(jnt_stiffness=0)
        return model.replace(jnt_stiffness=stiffness), in_axes

    in_a_script = type("Scripted", (planted.Planted,), {"__module__": "__main__"})
    assert faults_of(in_a_script(), tmp_path, randomization_fn=stiffen)
    assert records.read_record(tmp_path / "fault-0000.npz").header["env_index"] == 3
    report = locate(tmp_path, None)
    assert report.failure.part == "joint 'spring'" and "Only the saved model" in str(report)


def test_a_bad_start_is_recorded_with_the_model_that_made_it(tmp_path):
    class Scaled(Counter):
        def __init__(self):
            self.mjx_model = {"mass": jnp.ones(())}

        def reset(self, rng):
            return super().reset(rng).replace(obs=jnp.sqrt(self.mjx_model["mass"])[None])

    def randomize(model, rng):
        return {"mass": jnp.ones(len(rng)).at[-1].set(-1)}, {"mass": 0}

    assert faults_of(Scaled(), tmp_path, randomization_fn=randomize, randomize="episode") == 1
    record = records.read_record(tmp_path / "fault-0000.npz")
    assert record.group("info/randomized") == {"mass": -1}


def test_a_bad_start_from_a_curriculum_points_to_the_hook(tmp_path):
    class Steep(Counter):
        keep = ("level",)

        def reset_from(self, rng, kept):
            return self.reset(rng).replace(obs=jnp.sqrt(-kept["level"])[None])

    rollout(surefoot.wrap(Steep(), 1, record_faults=tmp_path), jnp.zeros((2, 4, 1)))
    jax.effects_barrier()
    assert "reset_from" in locate(tmp_path, Steep()).where


def test_two_recorders_share_their_folders_limit(tmp_path):
    envs = [surefoot.wrap(Counter(), record_faults=tmp_path) for _ in range(2)]
    for env in envs:
        rollout(env, jnp.full((2, 4, 1), jnp.nan))
        jax.effects_barrier()
    assert len(list(tmp_path.glob("*.npz"))) == 10


def test_nested_physics_settings_are_recorded_as_they_act():
    inner = surefoot.TunePhysics(surefoot.envs.load("BoxDrop", "jax"), iterations=1, substeps=2)
    outer = surefoot.TunePhysics(inner, iterations=8, ls_iterations=5, substeps=3)
    assert recipe_of(outer)["physics"] == {"iterations": 8, "ls_iterations": 5, "substeps": 6}


@pytest.mark.parametrize(("cause", "operation"), [("division", "div"), ("norm", "norm")])
def test_a_nan_gradient_behind_a_finite_value(cause, operation):
    env = planted.Planted(cause)
    state = env.reset(jax.random.PRNGKey(0))
    assert np.isfinite(jax.jit(env.step)(state, jnp.zeros(1)).reward)
    origin = surefoot.explain_gradient(lambda x: env.step(state, x).reward, jnp.zeros(1))
    assert operation in origin.operation and origin.line == planted.line_of(cause)


def test_a_masked_nan_is_not_blamed_even_in_the_same_array():
    def fn(x):
        harmless = jnp.log(x)
        real = jnp.sqrt(x)
        return jax.lax.scan(lambda c, y: (c + y, c), 0.0, jnp.stack([harmless, real]).T[0][1:])[0]

    assert origin_of_value(fn, -jnp.ones(1)).code == "real = jnp.sqrt(x)"
    assert origin_of_value(fn, jnp.ones(1)) is None


def test_explain_on_runs(tmp_path, capsys):
    assert main(arguments(tmp_path / "ppo", env_overrides__defect="nan_reward")) == 2
    capsys.readouterr()
    assert main(["explain", str(tmp_path / "ppo"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "jnp.sqrt(-1" in report["origin"]["code"] and len(report["records"]) == 10

    log = train(tmp_path / "apg", "apg", env_overrides__defect="nan_gradient", policy_updates=4)
    assert log[-1]["training/dropped_gradients"] > 0
    capsys.readouterr()
    assert main(["explain", str(tmp_path / "apg")]) == 0
    assert "jnp.where(x > 100" in capsys.readouterr().out


def test_bad_records_are_refused(tmp_path, capsys):
    faults_of(Counter(), tmp_path, action=jnp.nan)
    record = records.read_record(tmp_path / "fault-0000.npz")
    newer = records.write_record(tmp_path, record.header | {"format_version": 2}, record.arrays)
    assert "Upgrade Surefoot" in error_of(["explain", newer], capsys)
    record.path.write_bytes(record.path.read_bytes()[:99])
    assert "not a whole fault record" in error_of(["explain", record.path], capsys)
    np.savez(newer, header=np.array([{}], object))
    assert "allow_pickle=False" in error_of(["explain", newer], capsys)
