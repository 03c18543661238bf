"""Each stable range against C MuJoCo: just inside it the motion dies, and just outside it grows."""

import re

import mujoco
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot.diagnose import forces, replay, stability
from surefoot.physics.c_models import with_values

ARM = """<mujoco><option timestep="0.01" gravity="0 0 0" integrator="{integrator}">{flags}</option>
  <default><geom type="capsule" size=".03" fromto="0 0 0 .3 0 0" contype="0" conaffinity="0"/>
    <joint axis="0 1 0" damping=".001"/></default>
  <worldbody><body><joint name="a" {a}/><geom/>
    <body pos=".3 0 0"><joint name="b" {b}/><geom/></body></body></worldbody>
  <tendon><fixed name="t" {tendon}><joint joint="a" coef="1"/><joint joint="b" coef="-2"/></fixed>
  </tendon><actuator>{actuators}</actuator><equality>{equality}</equality></mujoco>"""
PARTS = {"integrator": "Euler"} | dict.fromkeys(
    ["flags", "a", "b", "tendon", "actuators", "equality"], ""
)


def servos(gains):
    return {"actuators": f'<position joint="a" gear="2" {gains}/><position joint="b" {gains}/>'}


# Each has a {x}, and perhaps a {y}, for the parameters that are named after its kind.
CASES = {
    "kp": (servos('kp="{x}" kv=".02"'), "actuators", {"kp": 3000}),
    "kd": (servos('kp="1" kv="{x}"'), "actuators", {"kd": 30}),
    "both": (servos('kp="{x}" kv="{y}"'), "actuators", {"kp": 3000, "kd": 30}),
    "implicit kd": (
        servos('kp="{x}" kv="5"') | {"integrator": "implicitfast"},
        "actuators",
        {"kp": 30000},
    ),
    "rk4": (servos('kp="{x}" kv=".02"') | {"integrator": "RK4"}, "actuators", {"kp": 3000}),
    "filter": (
        {"actuators": '<general joint="a" dyntype="filter" dynprm="{x}"/>'},
        "actuators",
        {"time constant": 0.001},
    ),
    "spring": ({"b": 'stiffness="{x}" damping="3"'}, "joint spring", {"stiffness": 1e4}),
    "ball": ({"b": 'type="ball" stiffness="{x}"'}, "joint spring", {"stiffness": 1e4}),
    "damper": (
        {"b": 'damping="{x}"', "flags": '<flag eulerdamp="disable"/>'},
        "joint damper",
        {"damping": 50},
    ),
    "tendon spring": ({"tendon": 'stiffness="{x}"'}, "tendon spring", {"stiffness": 1e4}),
    "tendon damper": ({"tendon": 'damping="{x}"'}, "tendon damper", {"damping": 50}),
    "equality": (
        {"equality": '<joint joint1="b" solref="-{x} -10" solimp=".99 .99"/>'},
        "equalities",
        {"solref's stiffness": 1e6},
    ),
}


def arm(parts, *values):
    xml = ARM.format(**PARTS | parts).format(**dict(zip("xy", values, strict=False)))
    if "ball" in xml:  # A fixed tendon takes no ball joint.
        xml = xml.replace('<joint joint="b" coef="-2"/>', "")
    return mujoco.MjModel.from_xml_string(xml)


def at_limits(parts, found, factor):
    """The ranges come in the order of the XML's placeholders."""
    limits = iter(x.limit * factor for x in found)
    return arm({k: re.sub("{[xy]}", lambda _: str(next(limits)), x) for k, x in parts.items()})


def grows(model):
    data = mujoco.MjData(model)
    data.qvel, data.act = 1e-9, 1e-9
    for _ in range(400):
        mujoco.mj_step(model, data)
        if np.abs(data.qvel).max() > 1e-5:
            return True
    return False


def ranges_of(model, which):
    kinds = forces.by_kind(model)
    everything = [x for elements in kinds.values() for x in elements]
    elements = kinds.get(which) or [x for x in everything if x.group == which][-1:]
    return stability.ranges(model, elements, [model.qpos0])


@pytest.mark.parametrize("case", CASES)
def test_a_range_ends_where_the_simulation_starts_to_grow(case):
    parts, which, values = CASES[case]
    found = ranges_of(arm(parts, *values.values()), which)
    assert {x.parameter: x.value for x in found} == pytest.approx(values)
    assert all(x.together == (case == "both") for x in found)
    margin = 1 / 1.03 if case == "filter" else 1.03
    inside, outside = (at_limits(parts, found, x) for x in (1 / margin, margin))
    assert not grows(inside) and grows(outside)
    assert not ranges_of(inside, which)


def test_a_range_worked_by_hand_uses_the_randomized_mass():
    model = mujoco.MjModel.from_xml_string(
        """<mujoco><option timestep=".01"/><worldbody><body><joint name="a" type="slide"/>
        <geom size=".1" mass="1"/></body></worldbody>
        <actuator><position name="servo" joint="a" kp="50000" kv="10"/></actuator></mujoco>"""
    )
    model = with_values(model, {"body_mass": np.array([0, 0.5])})
    (found,) = ranges_of(model, "actuators")
    assert found.limit == pytest.approx((4 * 0.5 - 2 * 0.01 * 10) / 0.01**2, rel=1e-4)
    assert str(found).endswith("kp is 50000, and is stable up to 17900 (effective inertia 0.5)")


def test_a_heavy_joint_keeps_its_own_wider_range():
    body = '<body><joint type="slide" stiffness="1e9"/><geom size=".1" mass="{}"/></body>'
    bodies = body.format(1) + body.format(50)
    model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{bodies}</worldbody></mujoco>")
    found = stability.ranges(model, forces.by_kind(model)["springs and dampers"], [model.qpos0])
    assert [x.limit for x in found] == pytest.approx([4 / 0.002**2, 200 / 0.002**2], rel=1e-4)


def test_a_gain_of_the_wrong_sign_and_a_fellow_culprit():
    model = arm({"actuators": '<general joint="a" biastype="affine" biasprm="0 -2 5"/>'})
    assert grows(model)
    assert "kd is -5, and is stable down to 0" in str(ranges_of(model, "actuators")[0])
    both = arm({"a": 'stiffness="1e5"', "b": 'stiffness="1e4"'})
    assert [x.value for x in ranges_of(both, "joint spring")] == [1e5, 1e4]


@given(st.integers(3, 40), st.sampled_from([1.25, 1.5, 2, 30]), st.integers(0, 99))
def test_the_onset_of_a_growth_is_found_after_ordinary_motion(calm, rate, seed):
    motion = np.random.default_rng(seed).uniform(2.8, 3, calm)
    growing = 3 * rate ** np.arange(1, np.log(1e5) / np.log(rate))
    assert replay.onset([*motion, *growing, np.nan]) == calm - 1


def test_a_slow_growth_is_told_from_a_steady_acceleration():
    assert replay.still_grows(list(50 * 1.11 ** np.arange(21)))
    assert not any(replay.still_grows(list(150.0 * np.arange(length))) for length in range(1, 60))
