"""`surefoot.step` against central differences, in float64."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mujoco import mjx
from toys import assert_same

import surefoot
from surefoot.physics import singularities

# A sliding ball that is not yet turning, a ball joint at rest, and an arm with a massless tip.
XML = """<mujoco>
  <option timestep="0.005" tolerance="0" ls_tolerance="1e-10" {options}/>
  <default><geom contype="0" conaffinity="0"/><joint axis="0 1 0" damping="0.1"/></default>
  <worldbody>
    <geom type="plane" size="5 5 1" conaffinity="1" friction="0.1"/>
    <body pos="0 0 0.098"><freejoint/><geom size="0.1" contype="1" friction="0.4"/></body>
    <body name="bob" pos="2 0 1">
      <joint type="ball" stiffness="5"/><geom size="0.1" pos="0.1 0.05 0"/>
    </body>
    <body name="upper" pos="1 0 1">
      <joint name="a" range="-10 10"/><geom size="0.1" pos="0.2 0 0"/>
      <body name="lower" pos="0.3 0 0">
        <joint name="b" frictionloss="0.2"/><joint name="c" axis="0 0 1"/>
        <geom size="0.05" pos="0.2 0 0"/>
        <body pos="0.3 0 0"><site/></body>
      </body>
    </body>
  </worldbody>
  <tendon>
    <fixed range="-0.1 0.1" frictionloss="0.1">
      <joint joint="a" coef="1"/><joint joint="c" coef="1"/>
    </fixed>
  </tendon>
  <equality><joint joint1="b" joint2="c"/>{equality}</equality>
  <actuator><motor joint="b"/></actuator>
</mujoco>"""
LOOP = '<connect body1="lower" body2="bob" anchor="0.3 0 0"/><weld body1="bob" solref="0.2 1"/>'
LOWER = 4


def scene(options, equality=""):
    model = mujoco.MjModel.from_xml_string(XML.format(options=options, equality=equality))
    qpos, qvel = model.qpos0.copy(), np.zeros(model.nv)
    qpos[-3:], qvel[:3], qvel[-3:] = (0.2, 0.03, 0.01), (1.0, 0.3, -0.3), (0.5, -0.4, 0.3)
    mass, friction = model.body_mass[LOWER], model.geom_friction[1, 0]
    return model, np.concatenate([qpos, qvel, [0.3, mass, friction]])


def mjx_outputs(model, step):
    base, data = mjx.put_model(model, impl="jax"), mjx.make_data(model, impl="jax")

    def outputs(x):
        varied = base.replace(
            body_mass=base.body_mass.at[LOWER].set(x[-2]),
            geom_friction=base.geom_friction.at[1, 0].set(x[-1]),
        )
        d = step(varied, data.replace(qpos=x[: model.nq], qvel=x[model.nq : -3], ctrl=x[-3:-2]))
        return jnp.concatenate([d.qpos, d.qvel])

    return outputs


def c_step(model, x):
    model = copy.copy(model)
    model.body_mass[LOWER], model.geom_friction[1, 0] = x[-2:]
    model.body_subtreemass[LOWER - 1 : LOWER + 1] = np.cumsum(model.body_mass[[LOWER, LOWER - 1]])[
        ::-1
    ]
    data = mujoco.MjData(model)
    data.qpos, data.qvel, data.ctrl = x[: model.nq], x[model.nq : -3], x[-3]
    mujoco.mj_step(model, data)
    return data


def c_outputs(model):
    def outputs(x):
        data = c_step(model, x)
        return np.concatenate([data.qpos, data.qvel])

    return outputs


def differences(fn, x, h=1e-6):
    return np.stack([(fn(x + h * e) - fn(x - h * e)) / (2 * h) for e in np.eye(len(x))], axis=1)


def assert_close_by_input(actual, expected, model):
    for columns in np.split(np.arange(actual.shape[1]), [model.nq, -3, -2, -1]):
        size = np.linalg.norm(expected[:, columns])
        assert np.linalg.norm((actual - expected)[:, columns]) <= 1e-6 * size
        assert size > 1e-4


def test_the_scene_has_every_kind_of_constraint_active():
    data = c_step(*scene('iterations="30"'))
    active = {mujoco.mjtConstraint(kind).name for kind in data.efc_type[data.efc_force != 0]}
    kinds = "EQUALITY FRICTION_DOF FRICTION_TENDON LIMIT_JOINT LIMIT_TENDON CONTACT_PYRAMIDAL"
    assert active == {f"mjCNSTR_{kind}" for kind in kinds.split()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ('iterations="8" cone="elliptic" jacobian="dense"', jax.jacrev),
        ('iterations="300" solver="CG" jacobian="sparse" integrator="implicitfast"', jax.jacfwd),
    ],
)
def test_derivatives_match_c_mujoco(x64, options, mode):
    model, x = scene(options)
    outputs = mjx_outputs(model, surefoot.step)
    jacobian, value = jax.jit(mode(lambda x: (outputs(x),) * 2, has_aux=True))(x)
    model.opt.solver, model.opt.iterations = mujoco.mjtSolver.mjSOL_NEWTON, 100
    np.testing.assert_allclose(value, c_outputs(model)(x), atol=1e-7)
    assert_close_by_input(jacobian, differences(c_outputs(model), x), model)


@pytest.mark.slow
def test_closed_loops_match_mjxs_own_differences(x64):
    model, x = scene('iterations="30"', LOOP)
    outputs = mjx_outputs(model, surefoot.step)
    both = jax.jit(jax.jacrev(lambda x: (outputs(x),) * 2, has_aux=True))
    assert_close_by_input(both(x)[0], differences(lambda x: both(x)[1], x), model)


PUCK = """<mujoco><option {}/><worldbody><geom type="plane" size="5 5 1"/>
    <body pos="0 0 0.099"><joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/>
    <geom size="0.1"/></body></worldbody></mujoco>"""


def puck(step, options='iterations="8"'):
    model = mjx.put_model(mujoco.MjModel.from_xml_string(PUCK.format(options)), impl="jax")
    data = mjx.make_data(model)
    return lambda qvel: step(model, data.replace(qvel=qvel)).qvel


@pytest.mark.slow
def test_values_are_mjxs_and_transformations_compose(x64):
    qvel = jnp.array([[0.3, -0.1], [1.0, -0.5]])
    step = puck(surefoot.step)
    assert_same(jax.jit(jax.vmap(step))(qvel), jax.jit(jax.vmap(puck(mjx.step)))(qvel))

    def speed(qvel):
        scanned = jax.checkpoint(lambda qvel, _: (jax.vmap(step)(qvel), None))
        return jax.lax.scan(scanned, qvel.reshape(2, 2), length=3)[0][:, 0].sum()

    both = jax.jit(jax.value_and_grad(speed))
    expected = differences(lambda x: both(x)[0][None], qvel.ravel())[0]
    np.testing.assert_allclose(both(qvel.ravel())[1], expected, rtol=1e-6)


@pytest.mark.slow
def test_rk4_matches_differences(x64):
    step = puck(surefoot.step, 'iterations="30" tolerance="0" integrator="RK4"')
    both, qvel = jax.jit(jax.jacrev(lambda x: (step(x),) * 2, has_aux=True)), np.array([0.3, -0.1])
    np.testing.assert_allclose(both(qvel)[0], differences(lambda x: both(x)[1], qvel), atol=1e-6)


def test_an_unconverged_solve_has_a_bounded_gradient():
    step = puck(surefoot.step, 'iterations="2" solver="CG"')
    jacobian = jax.jit(jax.jacrev(step))(jnp.array([0.3, -0.1]))
    assert 0.1 < np.abs(jacobian).max() < 2


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.slow
def test_plain_mjx_is_unaffected_in_either_order(ours_first, monkeypatch):
    monkeypatch.setattr(mjx, "step", jax.jit(mjx.step))  # Both now share one trace cache.
    for ours in (ours_first, not ours_first):
        gradient = jax.jacrev(puck(surefoot.step if ours else mjx.step))
        if ours:
            assert jax.eval_shape(gradient, jnp.ones(2)).shape == (2, 2)
        else:
            with pytest.raises(ValueError, match="while_loop"):
                jax.eval_shape(gradient, jnp.ones(2))


def test_what_has_no_gradient_is_refused_by_name():
    box = surefoot.envs.load("BoxDrop", "warp")
    with pytest.raises(surefoot.SurefootError, match=r'Warp.*impl="jax"'):
        surefoot.step(box.mjx_model, None)
    with pytest.raises(surefoot.SurefootError, match=r'Warp.*impl="jax"'):
        surefoot.wrap(box, differentiable=True)


@given(st.integers(0, 1000), st.sampled_from([0, 1e-5, 1e-2, 1, 3]))
def test_the_smooth_rotations_are_mujocos(seed, scale):
    random = np.random.default_rng(seed)
    quat, velocity = random.normal(size=4), scale * random.uniform(-0.5, 0.5, 3)
    quat /= np.linalg.norm(quat)
    turned = quat.copy()
    mujoco.mju_quatIntegrate(turned, velocity, 1.0)
    with jax.enable_x64(True):
        np.testing.assert_allclose(singularities.integrate(quat, velocity, 1.0), turned, atol=1e-13)
        np.testing.assert_allclose(singularities.subtract(turned, quat), velocity, atol=1e-13)
