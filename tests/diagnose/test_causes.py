"""`explain` blames the force that causes a blow-up, and not the one in which it shows."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import mujoco_playground as playground
import pytest
from planted import Rig
from toys import Slider, faults_of, physics_skipped

import surefoot
from surefoot.diagnose import fixes
from surefoot.diagnose.explanation import locate
from surefoot.diagnose.provenance import as_one_operation, origin_of_value
from surefoot.diagnose.replay import Replay
from surefoot.faults import records
from surefoot.wrappers.in_c import on_backend

pytestmark = pytest.mark.filterwarnings("ignore::surefoot.SurefootWarning")

HOPPER = """<option timestep=".004" iterations="2" ls_iterations="4"/>
  <default><joint armature=".01"/><geom contype="0" conaffinity="0" condim="1"/></default>
  <worldbody><geom name="floor" type="plane" size="1 1 1" conaffinity="1"/>
    <body pos="0 0 .54"><joint name="height" type="slide"/><geom size=".1"/>
      <body><joint name="hip" axis="0 1 0" armature="1"/>
        <geom type="capsule" size=".03" fromto="0 0 0 0 0 -.5"/>
        <body pos="0 0 -.5"><joint name="ankle" axis="0 1 0"/>
          <geom name="foot" size=".05" pos=".05 0 0" contype="1"/></body></body></body></worldbody>
  <actuator><position name="hip" joint="hip" kp="3000" kv="30"/>
    <position name="ankle" joint="ankle" kp="3000" kv="30"/></actuator>"""
# Sliders of 1 kg that do not touch. With this step, one is stable up to a stiffness of 40,000.
SLIDERS = """<option timestep=".01" gravity="0 0 0" iterations="2" ls_iterations="4"/>
  <default><joint type="slide"/><geom size=".1" mass="1" contype="0" conaffinity="0"/></default>
  <worldbody><body name="left"><joint name="left" stiffness="10"/><geom/></body>
    <body name="right"><joint name="right" stiffness="10"/><geom/></body></worldbody>
  <actuator><position name="left" joint="left" kp="100"/>
    <position name="right" joint="right" kp="100"/></actuator>"""


def record_in(folder):
    return records.read_record(folder / "fault-0000.npz")


def with_gain(kp):
    def randomize(model, rng):
        prm = jnp.stack([model.actuator_biasprm] * len(rng)).at[-1, 1, 1].set(-kp)
        in_axes = jax.tree.map(lambda _: None, model).replace(actuator_biasprm=0)
        return model.replace(actuator_biasprm=prm), in_axes

    return randomize


@pytest.mark.slow
@pytest.mark.extended
def test_a_hoppers_gains_are_blamed_and_not_its_foot(tmp_path):
    assert faults_of(Rig(HOPPER), tmp_path, runaways=False)
    report = locate(tmp_path, Rig(HOPPER))
    assert [kind for kind, healthy in report.removals if healthy] == ["actuators"]
    assert {"contacts", "applied forces"} < {kind for kind, _ in report.removals}
    assert report.culprit.elements == ["actuator 'ankle'"]
    assert "foot" not in str(report) and "actuator 'ankle'" in report.failure.driver
    assert "actuator 'ankle': kd is 30, and is stable up to" in str(report)
    json.dumps(dataclasses.asdict(report.culprit))


@pytest.mark.slow
def test_a_randomized_gain_runs_away(tmp_path):
    """Its class is in a script, so this replays the saved model, with the script's substeps."""
    in_a_script = type("Scripted", (Rig,), {"__module__": "__main__"})
    env = surefoot.TunePhysics(in_a_script(SLIDERS), substeps=2)
    assert faults_of(env, tmp_path, history=20, randomization_fn=with_gain(162_000))
    lines = []
    report = surefoot.explain(tmp_path, on_line=lines.append)
    assert (report.sources, report.cause) == (["runaway"], "physics")
    assert "randomized actuator_biasprm" in report.where and "Only the saved model" in str(report)
    assert record_in(tmp_path).header.env_index == 3

    (found,) = report.culprit.ranges
    assert (found.element, found.value) == ("actuator 'right'", 162_000)
    assert found.limit == pytest.approx(4 / 0.005**2 - 10, rel=1e-3)
    assert (report.growth.first_step, report.growth.seen_in) == (1, "record")
    assert report.growth.steps == record_in(tmp_path).age + 1 > 3
    assert report.growth.rate == pytest.approx(1.25**2, rel=0.1)

    stops = {fix.name: fix.same_step for fix in report.cures}
    assert stops["a time step 4 times smaller"] and stops["more solver iterations"] is False
    assert report.c_mujoco_is_healthy is False
    assert report.fix == {"physics.substeps": 8}
    assert report.fix_in_python == "env = surefoot.TunePhysics(env, substeps=4)"
    assert lines == str(report).splitlines()


@pytest.mark.slow
@pytest.mark.extended
def test_a_reward_that_meets_its_bound_first_is_only_a_symptom(tmp_path):
    """Two springs and an actuator are each unstable, so no one kind's removal fixes it."""

    class Squared(Rig):
        def step(self, state, action):
            state = super().step(state, action)
            return state.replace(reward=-100 * jnp.sum(state.data.qvel**2))

    xml = SLIDERS.replace('"left" stiffness="10"', '"left" stiffness="41000"')
    env = Squared(xml.replace('"right" kp="100"', '"right" kp="41000"'))
    assert faults_of(env, tmp_path, runaways=False)
    report = locate(tmp_path, env)
    assert (report.sources, report.cause) == (["reward"], "physics")
    assert not any(healthy for _, healthy in report.removals)
    assert set(report.culprit.elements) == {"the spring of joint 'left'", "actuator 'right'"}
    assert report.growth.seen_in == "replay"


@pytest.mark.slow
def test_a_nan_that_an_earlier_step_left_in_an_applied_force_is_named(tmp_path):
    class Pushed(Rig):
        def step(self, state, action):
            data = super().step(state, action).data
            force = jnp.where(data.time > 0.015, jnp.nan, 0)
            applied = data.xfrc_applied.at[2, 2].set(force)
            return state.replace(data=data.replace(xfrc_applied=applied))

    assert faults_of(Pushed(SLIDERS), tmp_path)
    report = locate(tmp_path, Pushed(SLIDERS))
    assert report.cause == "env" and "xfrc_applied of body 'right' is bad" in report.where
    assert report.origin.code.startswith("force = jnp.where(")


def test_the_physics_is_never_the_origin_of_what_it_was_handed():
    def step(force):
        return as_one_operation(lambda _, data: data - data, None, force)

    assert origin_of_value(step, jnp.full(2, jnp.nan)) is None
    assert "jnp.inf" in origin_of_value(lambda x: step(x.at[0].set(jnp.inf)), jnp.ones(2)).code


@physics_skipped()
def test_an_env_that_multiplies_its_own_speed_is_blamed(tmp_path):
    class Boosted(Rig):
        def step(self, state, action):
            data = state.data.replace(qvel=3 * state.data.qvel)
            return super().step(state.replace(data=data), action)

    assert faults_of(Boosted(SLIDERS), tmp_path)
    report = surefoot.explain(tmp_path, Boosted(SLIDERS))
    assert (report.cause, report.fix) == ("env", {}) and "3 * state.data.qvel" in report.origin.code


def test_a_runaway_without_physics(tmp_path):
    class Tripling(Slider):
        def step(self, state, action):
            x = state.data * jnp.where(state.reward >= 5, 3, 1)
            return playground.State(x, 10 * x, state.reward + 1, state.done, {}, {})

        def reset(self, rng):
            return super().reset(rng).replace(data=jnp.ones(1), obs=jnp.full(1, 10.0))

    assert faults_of(Tripling(), tmp_path)
    report = surefoot.explain(tmp_path, Tripling())
    assert (report.sources, report.cause) == (["runaway"], "env")
    assert report.origin.code.startswith("x = state.data *")
    assert (report.growth.first_step, report.growth.rate) == (6, pytest.approx(3))


class Delayed(Rig):
    """Its float32 `info` becomes the controls, and shares a branch with the action."""

    def reset(self, rng):
        return super().reset(rng).replace(info={"last": jnp.zeros(2, jnp.float32)})

    def step(self, state, action):
        last = state.info["last"]
        state = super().step(state, last.astype(jnp.float32))
        return state.replace(info={"last": jax.lax.select(state.done > 0, last, action)})


class Cleared(Delayed):
    """Here it shares one with a float32 constant."""

    def step(self, state, action):
        last = jax.lax.select(state.done > 0, jnp.zeros(2, jnp.float32), state.info["last"])
        return Rig.step(self, state, last)


@pytest.mark.slow
def test_float64_is_tried_on_an_env_with_float32_info(tmp_path):
    xml = SLIDERS.replace('kp="100"', 'kp="1e5"')
    assert faults_of(Delayed(xml), tmp_path)
    record, replay = record_in(tmp_path), Replay(Delayed(xml), record_in(tmp_path))
    baseline = replay.run()
    for env in (Delayed(xml), Cleared(xml)):
        _, fix = fixes.Trials(env, record, baseline, True, lambda _: False).of_precision()
        assert (fix.name, fix.note, fix.whole_episode) == ("float64 physics", None, False)


def test_c_mujoco_runs_the_recorded_step_with_the_envs_own_model(tmp_path):
    stiff = Rig(SLIDERS.replace('kp="100"', 'kp="1e5"'))
    soft = Rig(SLIDERS)
    assert faults_of(stiff, tmp_path, impl="c", bounds=surefoot.Bounds(qvel=100))
    record = record_in(tmp_path)
    baseline = Replay(on_backend(stiff, "c"), record).run()
    trials = (fixes.Trials(x, record, baseline, False, lambda _: False) for x in (stiff, soft))
    assert [x.is_healthy_in_c() for x in trials] == [False, True]
