import re

import jax
import jax.numpy as jnp
import mujoco
import pytest
from mujoco import mjx
from planted import Planted
from toys import keys, physics_skipped, types_of

import surefoot
from surefoot.physics.precision import matmul_precision


def matmuls(fn, *args):
    return re.findall(r"stablehlo\.dot_general.*", jax.jit(fn).lower(*args).as_text())


@pytest.mark.slow
def test_physics_matmuls_are_float32_forward_and_backward_and_the_networks_are_not():
    env = surefoot.wrap(Planted("stiff contact"), differentiable=True)
    state = jax.eval_shape(env.reset, keys(2))

    def loss(weights, state):
        def step(state, _):
            state = env.step(state, (state.obs @ weights)[:, :1])
            return state, state.reward

        return jax.lax.scan(step, state, length=2)[1].sum()

    found = matmuls(jax.grad(loss), jnp.ones((2, 77)), state)
    network = [line for line in found if "77" in line.partition(" : ")[2]]
    physics = [line for line in found if line not in network]
    assert len(network) >= 2 and len(physics) > 20
    assert all("HIGHEST" in line for line in physics)
    assert not any("HIGHEST" in line for line in network)
    assert jax.config.jax_default_matmul_precision is None


@pytest.mark.slow
def test_the_matmuls_that_mjx_pins_are_reached_too():
    xml = """<mujoco><asset><mesh name="m" vertex="0 0 0  1 0 0  0 1 0  0 0 1"/></asset><worldbody>
        <geom type="box" size="1 1 1"/><body><freejoint/><geom type="box" size="1 1 1"/></body>
        <body><freejoint/><geom type="mesh" mesh="m"/></body></worldbody></mujoco>"""
    model = mjx.put_model(mujoco.MjModel.from_xml_string(xml), impl="jax")
    data = mjx.make_data(model, impl="jax")
    assert any("[HIGH, HIGH]" in line for line in matmuls(mjx.collision, model, data))
    with matmul_precision("float32"):
        assert all("HIGHEST" in line for line in matmuls(mjx.collision, model, data))


@physics_skipped()
def test_the_outermost_physics_setting_wins():
    class Reporting(surefoot.Wrapper):
        def reset(self, rng):
            seen.append((self.mjx_model.opt.iterations, self.mjx_model.opt.ls_iterations))
            return self.env.reset(rng)

    seen, env = [], Reporting(surefoot.envs.load("PushPuck", "jax"))
    env = surefoot.TunePhysics(env, iterations=2, ls_iterations=3)
    jax.eval_shape(surefoot.TunePhysics(env, iterations=40).reset, keys(1)[0])
    assert seen == [(40, 3)]


def test_the_default_policy_leaves_matmuls_alone():
    env = surefoot.Precision(Planted(), "default")
    state = jax.eval_shape(env.reset, keys(1)[0])
    assert any("DEFAULT" in line for line in matmuls(env.step, state, jnp.zeros(1)))


def test_float64_physics_has_a_float32_face(x64):
    env = surefoot.wrap(Planted(), 10, 2, precision="float64")
    state = jax.eval_shape(env.reset, keys(2))
    stepped = jax.eval_shape(env.step, state, jnp.zeros((2, 1), jnp.float32))
    assert types_of(stepped) == types_of(state)
    assert state.data.qpos.dtype == jnp.float64
    signals = (state.obs, state.reward, state.done, state.metrics, state.info["episode_metrics"])
    assert {leaf.dtype.name for leaf in jax.tree.leaves(signals)} == {"float32"}


def test_float64_physics_takes_an_envs_float32_controls(x64):
    class Narrowing(surefoot.Wrapper):
        def step(self, state, action):
            return super().step(state, action.astype(jnp.float32))

    env = surefoot.Precision(Narrowing(surefoot.envs.load("Gantry", "jax")), "float64")
    with physics_skipped():
        state = jax.eval_shape(lambda key: env.step(env.reset(key), jnp.zeros(2)), keys(1)[0])
    assert state.data.ctrl.dtype == jnp.float64


@pytest.mark.parametrize(("impl", "reason"), [("warp", "float32 only"), ("jax", "jax_enable_x64")])
def test_impossible_float64_is_refused(impl, reason):
    with pytest.raises(surefoot.SurefootError, match=reason):
        surefoot.wrap(surefoot.envs.load("BoxDrop", impl), precision="float64")
