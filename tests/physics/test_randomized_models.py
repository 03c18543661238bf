"""A randomized model is the one that C MuJoCo would compile, or it is refused."""

import functools

import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mujoco import mjx
from toys import Counter, keys, rollout

import surefoot
from surefoot import SurefootError
from surefoot.physics.constants import InertialConstants, geom_bounds

BALL = """<mujoco><option timestep="0.005"/><worldbody>
  <geom type="plane" size="1 1 1" condim="1"/>
  <body pos="0 0 0.21"><joint type="slide" axis="0 0 1"/>
    <geom size="0.05" mass="1" condim="1"/></body>
</worldbody></mujoco>"""

ZOO = """<mujoco>
<asset><mesh name="rock" vertex="0 0 0  .1 0 0  0 .1 0  0 0 .1"/></asset>
<worldbody>
  <geom name="floor" type="plane" size="1 1 1" priority="1" contype="2" conaffinity="2"/>
  <body name="post" pos="1 0 0"><geom name="pillar" size=".1" contype="4" conaffinity="4"/></body>
  <body pos="0 0 1" euler="10 20 30"><freejoint/><geom type="box" size=".1 .2 .3"/><site name="a"/>
    <body pos=".3 0 0" euler="0 40 0"><joint type="ball" pos="0 .1 0" armature=".01"/>
      <geom type="capsule" size=".05 .1" pos=".1 0 0"/>
      <body pos=".3 .1 0"><joint name="hinge" axis="1 1 0" pos=".05 0 0" frictionloss=".1"/>
        <joint name="slide" type="slide" axis="0 1 1"/><geom type="cylinder" size=".05 .1"
          contype="0" conaffinity="0"/>
        <body pos="0 0 .2"><geom type="mesh" mesh="rock"/><site name="b"/></body>
      </body></body></body>
  <body pos="0 2 1"><joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/>
    <geom name="foot" size=".1" contype="2" conaffinity="2"/></body>
  <body pos="0 3 1"><joint axis="0 1 0"/><geom type="ellipsoid" size=".1 .2 .15"
    contype="0" conaffinity="0"/></body>
</worldbody>
<tendon><spatial name="rope" armature=".2"><site site="a"/><site site="b"/></spatial></tendon>
<actuator><motor joint="hinge" gear="3" armature=".01"/><motor tendon="rope"/></actuator>
</mujoco>"""


class Dropping(Counter):
    def __init__(self, xml=BALL, impl="jax"):
        self.mj_model = mujoco.MjModel.from_xml_string(xml)
        self.mjx_model = mjx.put_model(self.mj_model, impl=impl)

    def reset(self, rng):
        data = mjx.make_data(self.mj_model, impl=self.mjx_model.impl, naconmax=16, njmax=16)
        return playground.State(data, data.qpos, 0.0, 0.0, {}, {})

    def step(self, state, action):
        data = mjx.step(self.mjx_model, state.data)
        return state.replace(data=data, obs=data.qpos)


def setting(**rows):
    """A randomizer from each field's values, with `__` for a dot."""

    def randomize(model):
        drawn = {name.replace("__", "."): jnp.asarray(x) for name, x in rows.items()}
        in_axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(drawn, 0))
        return model.tree_replace(drawn), in_axes

    return randomize


def test_a_ball_rests_where_c_mujoco_has_it_whatever_its_size_and_mass(any_impl):
    balls = [(0.05, 1), (0.1, 3), (0.2, 30)]
    compiled = [
        mujoco.MjModel.from_xml_string(BALL.replace('"0.05" mass="1"', f'"{size}" mass="{mass}"'))
        for size, mass in balls
    ]
    expected = []
    for model in compiled:
        mujoco.mj_step(model, data := mujoco.MjData(model), 200)
        expected.append(data.qpos[0])
    drawn = {x: np.float32([getattr(m, x) for m in compiled]) for x in ("geom_size", "body_mass")}
    ball = surefoot.envs.load(Dropping, any_impl)
    env = surefoot.wrap(ball, 999, 1, setting(**drawn), starts="cached")
    _, heights = rollout(env, jnp.zeros((200, 3, 1)), view=lambda state: state.obs)
    np.testing.assert_allclose(heights[-1, :, 0], expected, atol=1e-5)

    plain = surefoot.wrap(ball, 999, 1, setting(**drawn), recompute=False)
    derived = set(jax.eval_shape(plain.reset, keys(3)).info["randomized"]) - set(drawn)
    assert derived == {"geom_rbound", "geom_aabb"}


@functools.cache
def zoo(impl="jax"):
    return Dropping(ZOO, impl)


@functools.cache
def constants():
    derive, model = InertialConstants(zoo().mj_model), zoo().mjx_model
    return jax.jit(lambda changes: derive(model.replace(**changes)))


@given(st.integers(0, 2**32 - 1))
def test_the_inertial_constants_are_those_of_mj_setconst(seed):
    model, random = mujoco.MjModel.from_xml_string(ZOO), np.random.default_rng(seed)
    fields = ("body_mass", "body_inertia", "body_ipos", "dof_armature", "tendon_armature")
    for name in fields:
        getattr(model, name)[:] *= random.uniform(0.3, 3, getattr(model, name).shape)
    mujoco.mj_setConst(model, mujoco.MjData(model))
    for name, value in constants()({x: np.float32(getattr(model, x)) for x in fields}).items():
        np.testing.assert_allclose(value, getattr(model, name), 1e-3, 1e-6, err_msg=name)


def test_the_bounds_of_resized_geoms_are_the_compilers(impl):
    spec = mujoco.MjSpec.from_string(ZOO)
    for geom in spec.geoms:
        geom.size *= [1.5, 3, 0.5]
    model = spec.compile()
    resized = zoo(impl).mjx_model.replace(geom_size=np.float32(model.geom_size))
    for name, value in jax.jit(geom_bounds)(resized).items():
        np.testing.assert_allclose(value.ravel(), getattr(model, name).ravel(), 1e-6, err_msg=name)


def varied(model, name, row):
    """Two draws, of which the second differs in that row."""
    own = np.asarray(functools.reduce(getattr, name.split("__"), model))
    draws = np.stack([own, own])
    draws[(1, *row)] += 1
    return setting(**{name: draws})


@pytest.mark.parametrize(
    ("impl", "name", "row", "message"),
    [
        ("jax", "geom_condim", [2], "geom_condim, which .* compiles it in"),
        ("jax", "opt__iterations", [], "opt.iterations, which .* compiles it in"),
        ("jax", "dof_frictionloss", [10], r"dof_frictionloss\[10\], which .* at 0 in the XML"),
        ("jax", "dof_frictionloss", [9], None),
        ("warp", "dof_frictionloss", [10], None),
        ("jax", "body_gravcomp", [2], r"body_gravcomp\[2\]"),
        ("jax", "opt__viscosity", [], "opt.viscosity, which"),
        ("warp", "opt__density", [], "opt.density, which"),
        ("jax", "jnt_range", [2], "jnt_limited is off"),
        ("jax", "geom_size", [5], r"geom_size\[5\], which .* mesh"),
        (
            "jax",
            "geom_friction",
            [6],
            r"higher priority.* varied on foot \(6\). The geoms that touch are floor \(0\)",
        ),
        ("jax", "geom_friction", [0], None),
        ("warp", "opt__impratio", [], "one value of it for all envs"),
        ("warp", "opt__gravity", [], None),
        ("warp", "geom_pos", [0], "geom floor once"),
        ("warp", "body_pos", [1], "geom pillar once"),
        ("warp", "geom_pos", [2], None),
        ("jax", "geom_pos", [0], None),
    ],
)
def test_a_field_that_cannot_reach_the_physics_is_refused_by_name(impl, name, row, message):
    randomize = varied(zoo(impl).mjx_model, name, row)
    if message is None:
        assert surefoot.Batch(zoo(impl), randomize).is_randomized
        return
    with pytest.raises(SurefootError, match=message):
        surefoot.Batch(zoo(impl), randomize)


def test_a_forgotten_axis_is_refused():
    def forgetful(model):
        return varied(model, "body_mass", [2])(model)[0], jax.tree.map(lambda _: None, model)

    with pytest.raises(SurefootError, match=r"body_mass, which .* in_axes"):
        surefoot.Batch(zoo(), forgetful)


class Weighing(Dropping):
    def step(self, state, action):
        return state.replace(reward=self.mjx_model.body_mass[1])


class JittedMethod(Weighing):
    @functools.partial(jax.jit, static_argnums=0)
    def step(self, state, action):
        return super().step(state, action)


MASSES = setting(body_mass=[[0.0, 2], [0, 5]])


@pytest.mark.parametrize("make", [Weighing, JittedMethod])
def test_an_env_that_jits_its_own_step_is_randomized_all_the_same(make):
    env = make()
    if make is Weighing:
        env.step = jax.jit(env.step)
    start = jax.jit(surefoot.Wrapper(env).reset)(keys(1)[0])
    assert env.step(start, jnp.zeros(1)).reward == 1
    for _ in range(2):
        wrapped = surefoot.wrap(env, 9, 1, MASSES, starts="cached")
        _, rewards = rollout(wrapped, jnp.zeros((1, 2, 1)), view=lambda state: state.reward)
        assert rewards.tolist() == [[2, 5]]
    assert env.step(start, jnp.zeros(1)).reward == 1


def test_a_jitted_helper_stays_jitted():
    class Helped(Weighing):
        def step(self, state, action):
            return super().step(state, self.first_set(np.zeros(1), action[0]))

    env = Helped()
    env.first_set = jax.jit(lambda base, x: base.at[0].set(x))
    wrapped = surefoot.wrap(env, 9, 1, MASSES, starts="cached")
    assert rollout(wrapped, jnp.zeros((1, 2, 1)), view=lambda x: x.reward)[1].tolist() == [[2, 5]]


def test_an_env_that_steps_a_stored_copy_of_its_model_is_refused(any_impl):
    class Hoarding(Dropping):
        def __init__(self, impl):
            super().__init__(impl=impl)
            self.stored = [self.mjx_model]

        def step(self, state, action):
            return state.replace(data=self.physics(*self.stored, state.data))

    # C cannot take the place of an `mjx.step` that is stored too.
    Hoarding.physics = staticmethod((lambda m, d: mjx.step(m, d)) if any_impl == "c" else mjx.step)
    wrapped = surefoot.Batch(surefoot.envs.load(Hoarding, any_impl), MASSES)
    with pytest.raises(SurefootError, match=r"body_mass, .* stored elsewhere"):
        jax.eval_shape(lambda rng: wrapped.step(wrapped.reset(rng), jnp.zeros((2, 1))), keys(2))


def test_a_field_of_braxs_older_backends_needs_mujocos_beside_it():
    env = surefoot.envs.load("inverted_pendulum")
    links = {"link__inertia__mass": [[1.0, 1], [2, 2]]}

    def stepped(**rows):
        wrapped = surefoot.Batch(env, setting(**rows))
        return jax.eval_shape(lambda k: wrapped.step(wrapped.reset(k), jnp.zeros((2, 1))), keys(2))

    assert "body_mass" in stepped(**links, body_mass=[[0.0, 1, 1], [0, 2, 2]]).info["randomized"]
    with pytest.raises(SurefootError, match=r"link.inertia.mass, .* only MuJoCo's fields"):
        stepped(**links)


def test_a_friction_that_is_never_the_larger_one_is_refused():
    def batch(*pairs):
        draws = [[[sliding, 0.005, 1e-4] for sliding in pair] for pair in pairs]
        return surefoot.Batch(Dropping(), setting(geom_friction=draws))

    assert batch((0.4, 1), (1.2, 1)).is_randomized and batch((0.4, 0.4), (0.6, 0.6)).is_randomized
    assert batch((0.4, 0.4), (0.4, 0.4)).is_randomized
    with pytest.raises(SurefootError, match=r"geom_friction, .* larger friction"):
        batch((0.4, 1), (1.0, 1))


def test_a_randomizer_may_turn_on_the_limit_that_it_varies():
    def randomize(model):
        limited = model.replace(actuator_forcelimited=np.ones(2, bool))
        return varied(model, "actuator_forcerange", [0, 1])(limited)

    assert surefoot.Batch(zoo(), randomize).is_randomized
