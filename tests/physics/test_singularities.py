"""Derivatives where MJX's own are NaN. `derivative_sweep.py` has the whole sweep."""

import derivative_sweep as derivatives
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mujoco import mjx
from mujoco.mjx._src import collision_driver, collision_sdf, constraint, math, ray, smooth, types
from toys import Slider, assert_same

import surefoot
from surefoot.physics.implicit import implicit_gradients

ALTIMETER = """<mujoco><worldbody><geom type="plane" size="1 1 1"/><geom size=".1" pos="3 0 0"/>
  <body pos="0 0 .5"><joint type="slide"/><geom size=".1" contype="0" conaffinity="0"/>
  <site name="down" quat="0 1 0 0"/></body></worldbody>
  <sensor><rangefinder site="down"/></sensor></mujoco>"""
MODEL = mjx.put_model(mujoco.MjModel.from_xml_string(ALTIMETER), impl="jax")
BALL = mjx.put_model(
    mujoco.MjModel.from_xml_string(
        """<mujoco><worldbody><body><joint name="j" type="ball"/><geom size="1"/></body></worldbody>
        <actuator><position joint="j"/></actuator></mujoco>"""
    ),
    impl="jax",
)
CAN = mjx.put_model(
    mujoco.MjModel.from_xml_string(
        """<mujoco><worldbody><geom type="plane" size="1 1 1"/>
        <body><freejoint/><geom type="cylinder" size=".1 .1"/></body></worldbody></mujoco>"""
    ),
    impl="jax",
)

# Each is looked up when it is called, and takes six numbers.
FUNCTIONS = {
    "ray": lambda x: jnp.nan_to_num(jnp.stack(ray._ray_quad(x[0] ** 2, x[1], x[2])), posinf=0),
    "division": lambda x: math.safe_div(x[0], x[1] * 1e-25),
    "impedance": lambda x: jnp.stack(
        constraint._kbi(MODEL, -jnp.abs(x[:2]), jnp.array([0.9, 0.95, 0.5, 0.5, 1.5]), x[2])
    ),
    "cylinder": lambda x: jax.grad(collision_sdf._cylinder)(x[:3], 0.5 + x[3:] ** 2),
    "upright cylinder": lambda x: (
        collision_driver.collision(
            CAN, mjx.kinematics(CAN, mjx.make_data(CAN).replace(qpos=CAN.qpos0.at[4:].add(x[:3])))
        )._impl.contact.dist
    ),
    "ball's actuator": lambda x: (
        smooth.transmission(
            BALL, mjx.make_data(BALL).replace(qpos=x[:4].at[0].set(1))
        ).actuator_length
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_replacement_has_mjxs_values_and_finite_derivatives_where_mjx_has_not(name):
    def both(x):
        return FUNCTIONS[name](x), jax.jacrev(FUNCTIONS[name])(x)

    stock = jax.jit(jax.vmap(both))
    inputs = np.random.default_rng(0).choice([0, 0, 0.25, -1, 2], (300, 6)).astype(np.float32)
    values, gradients = stock(inputs)
    with implicit_gradients():
        our_values, our_gradients = stock(inputs)
    assert_same(our_values, values)
    assert np.isfinite(our_gradients).all()
    assert not np.allclose(our_gradients, gradients)


def test_an_env_still_gets_the_angle_of_no_rotation():
    with implicit_gradients():
        assert math.quat_to_axis_angle(jnp.array([1.0, 0, 0, 0]))[1] == 0


@given(st.integers(0, 1000))
def test_a_cylinders_distance_follows_its_size(seed):
    x = np.random.default_rng(seed).uniform(0.1, 1, 5)
    with jax.enable_x64(True), implicit_gradients():
        gradients = cylinder(x)[1]
        steps = 1e-6 * np.eye(5)
        differences = [(cylinder(x + h)[0] - cylinder(x - h)[0]) / 2e-6 for h in steps]
    np.testing.assert_allclose(gradients, differences, atol=1e-6)


@jax.jit
@jax.value_and_grad
def cylinder(x):
    return collision_sdf._cylinder(x[:3], jnp.append(x[3:], 0))


def test_a_rangefinder_needs_no_material_and_has_gradient_one_beside_a_sphere_that_it_misses():
    def reading(height):
        return surefoot.step(MODEL, mjx.make_data(MODEL).replace(qpos=height[None])).sensordata[0]

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(reading))(0.1), (0.6, 1), rtol=1e-6)


def test_an_envs_rangefinder_needs_no_material():
    class Altimeter(Slider):
        mjx_model = property(lambda self: self._mjx_model)

        def __init__(self):
            self._mjx_model = MODEL

    env = Altimeter()
    surefoot.Precision(env)
    assert jax.eval_shape(mjx.forward, env.mjx_model, mjx.make_data(MODEL)).sensordata.size == 1


def test_the_sweep_has_every_pair_and_sensor_that_mjx_has():
    scenes = derivatives.singular_poses
    pairs = {(a.name.lower(), b.name.lower()) for a, b in collision_driver._COLLISION_FUNC}
    assert pairs <= set(scenes.PAIRS)
    swept = {*scenes.sensors().model.sensor_type, *scenes.rays().model.sensor_type}
    assert {x.name for x in types.SensorType if int(x) not in swept} == {"TACTILE"}


def test_the_sweep_tells_a_kink_from_a_wrong_gradient():
    def verdict(function, gradient):
        around = function(
            np.outer(derivatives._STEPS, np.arange(-2, 3))[..., None, None]
            * derivatives._directions(1).T
        )
        return derivatives._judged(around[0, 2, 0], np.array([[gradient]]), around).word

    assert verdict(np.sin, 1) == "exact" and verdict(np.abs, 1) == "one-sided"
    assert verdict(np.sin, 1.0001) == "off by 1e-04" and verdict(np.abs, np.nan) == "NaN"


@pytest.mark.slow
@pytest.mark.extended
def test_the_whole_sweep():
    for name, scene in derivatives.SCENES.items():
        found = derivatives.sweep(scene())
        assert {x.word for poses in found.values() for x in poses.values()} <= {
            "exact",
            "one-sided",
            "one-sided†",
        }, name
        jax.clear_caches()
