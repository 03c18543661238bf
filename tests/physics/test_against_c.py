"""Under `wrap`, every backend gives what C MuJoCo gives for the same model, compiled anew."""

import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mujoco import mjx
from planted import Rig
from toys import keys, rollout

import surefoot
from surefoot import SurefootError
from surefoot.physics import corrections
from surefoot.upstream import simple_bodies

ENVS, STEPS = 3, 12
# What a user would randomize. Nothing that the compiler derives is among them.
STATED = (
    *("body_mass", "body_inertia", "body_ipos", "body_iquat", "body_pos", "jnt_pos", "jnt_axis"),
    *("qpos0", "qpos_spring", "geom_size", "geom_friction", "site_pos", "dof_armature"),
    *("dof_damping", "jnt_stiffness", "tendon_stiffness", "actuator_gear", "actuator_gainprm"),
    "actuator_biasprm",
)


def drawn_xml(seed, draw, parts):
    """The seed chooses the model, and which of its numbers vary. Draw 0 is the env's own."""
    shape, values = np.random.default_rng(seed), np.random.default_rng([seed, draw])

    def near(*centre, by):
        changes = values.uniform(-by, by, len(centre)) * (draw > 0) * (shape.random() < 0.8)
        return " ".join(f"{x:.5f}" for x in centre + changes)

    def inertial():
        inertia, pos = near(0.004, 0.005, 0.006, by=0.0008), near(0, 0, 0, by=0.01)
        return f'<inertial pos="{pos}" mass="{near(2, by=1.5)}" diaginertia="{inertia}"/>'

    def joint(name, axis):
        return (
            f'<joint name="{name}" type="{shape.choice(["hinge", "slide"])}" '
            f'axis="{near(*axis, by=0.2)}" ref="{near(0, by=0.1)}" stiffness="{near(3, by=2)}" '
            f'armature="{near(0.02, by=0.015)}" damping="{near(0.2, by=0.1)}"/>'
        )

    bodies = f"""
      <body pos="2 0 1"><freejoint/>{inertial()}<site name="imu"/></body>
      <body pos="3 0 1"><joint type="slide" axis="0 0 1"/>{inertial()}</body>
      <body name="upper" pos="{near(0, 0, 1, by=0.02)}">{joint("hip", (0, 1, 0))}{inertial()}
        <body name="lower" pos="{near(0.3, 0, 0, by=0.02)}">{joint("knee", (0, 1, 1))}{inertial()}
          <site name="tip" pos="{near(0.2, 0, 0, by=0.02)}"/></body></body>
      <site name="hook" pos="0.3 0.2 1.4"/>"""
    others = '<sensor><framepos objtype="site" objname="tip"/><gyro site="imu"/></sensor>'
    others += f'<actuator><position joint="hip" kp="{near(9, by=4)}" gear="{near(1, by=0.3)}"/>'
    others += "</actuator>"
    if "contact" in parts:
        bodies += f"""<geom type="plane" size="9 9 1" friction="0.1"/>
          <body pos="-2 0 0.09"><freejoint/>{inertial()}
            <geom size="{near(0.1, by=0.008)}" friction="{near(0.6, by=0.4)}"/></body>"""
    if "loop" in parts:
        kind = shape.choice(['connect anchor="0.2 0 0"', "weld"])
        bodies += f'<body name="link" pos="{near(0.5, 0, 1, by=0.02)}"><freejoint/>{inertial()}'
        bodies += "</body>"
        others += f'<equality><{kind} body1="lower" body2="link"/></equality>'
    if "tendon" in parts:
        others += f"""<tendon><spatial stiffness="{near(80, by=40)}" frictionloss="0.3">
          <site site="hook"/><site site="tip"/></spatial></tendon>"""
    return f'<option timestep="0.004"/><worldbody>{bodies}</worldbody>{others}'


class Drawn(Rig):
    def reset(self, rng):
        data = mjx.make_data(self.mj_model, impl=self.impl)
        data = data.replace(qpos=self.mjx_model.qpos0, qvel=jnp.full(self.mj_model.nv, 0.2))
        return playground.State(data, data.qpos, jnp.zeros(()), jnp.zeros(()), {}, {})


def in_c(model, steps):
    data = mujoco.MjData(model)
    data.qvel, data.ctrl = 0.2, 0.5
    mujoco.mj_step(model, data, steps)
    return data


def in_plain_mjx(model, steps):
    """For loops on JAX, whose constraints lack C's term in the square of the speed."""
    data = mjx.make_data(model).replace(qvel=jnp.full(model.nv, 0.2), ctrl=jnp.full(1, 0.5))
    step, model = jax.jit(mjx.step), mjx.put_model(model)
    for _ in range(steps):
        data = step(model, data)
    return data


def differences(impl, seed, parts, **options):
    own, *drawn = (drawn_xml(seed, draw, parts) for draw in range(1 + ENVS))
    models = [mujoco.MjModel.from_xml_string(f"<mujoco>{xml}</mujoco>") for xml in drawn]

    def randomize(model):
        fields = {x: jnp.float32([getattr(m, x) for m in models]) for x in STATED}
        fields = {name: x for name, x in fields.items() if x.size}
        in_axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(fields, 0))
        return model.tree_replace(fields), in_axes

    env = Drawn(own, "jax" if impl == "c" else impl)
    env = surefoot.wrap(env, 99, 1, randomize, impl=impl, starts="cached", **options)
    names = ("qpos", "qvel", "sensordata")
    _, results = rollout(
        env, jnp.full((STEPS, ENVS, 1), 0.5), view=lambda x: [getattr(x.data, k) for k in names]
    )
    reference = in_plain_mjx if impl == "jax" and "loop" in parts else in_c
    expected = [reference(model, STEPS) for model in models]
    return {
        name: np.abs(ours[-1] - np.array([getattr(x, name) for x in expected])).max()
        for name, ours in zip(names, results, strict=True)
    }


def cases():
    for seed in range(12):
        parts = [("contact",), ("loop",), ("tendon",), ("contact", "loop", "tendon")][seed % 4]
        for impl in ("jax", "warp", "c"):
            is_in_ci = impl == "c" or (seed, impl) in ((0, "jax"), (1, "jax"), (3, "warp"))
            marks = [pytest.mark.slow, *[pytest.mark.extended] * (not is_in_ci)]
            yield pytest.param(impl, seed, parts, marks=marks, id=f"{impl}-{seed}")


@pytest.mark.parametrize(("backend", "seed", "parts"), list(cases()))
def test_a_randomized_model_moves_as_one_compiled_anew(backend, seed, parts):
    assert max(differences(backend, seed, parts).values()) < 2e-3


@pytest.mark.slow
def test_the_comparison_sees_stale_constants():
    assert differences("c", 3, ("loop", "tendon"), recompute=False)["qvel"] > 0.02


@given(st.integers(0, 999), st.booleans())
def test_a_model_with_its_whole_inertia_is_the_one_that_the_compiler_makes(seed, is_alone):
    xml = BOX.format("pyramidal") if is_alone else drawn_xml(seed, 0, ("loop",))
    spec = mujoco.MjSpec.from_string(f"<mujoco>{xml}</mujoco>")
    model = spec.compile()
    made = simple_bodies.with_whole_inertia(model, np.arange(model.nbody) > 0)
    for body in spec.bodies:
        body.simple = False
    expected = spec.compile()
    assert made.nC == expected.nC > model.nC
    for name in ("M_rownnz", "M_rowadr", "M_colind", "mapM2M", "mapM2D", "mapD2M", "dof_simplenum"):
        np.testing.assert_array_equal(getattr(made, name), getattr(expected, name), name)


BOX = """<option cone="{}"/><worldbody><geom name="ice" type="plane" size="9 9 1" friction="0"/>
  <body pos="0 0 .06"><freejoint/><geom type="box" size=".05 .05 .05" friction="0"/></body>
</worldbody>"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "cone", ["pyramidal", pytest.param("elliptic", marks=pytest.mark.extended)]
)
def test_a_box_rests_on_a_floor_without_friction(cone):
    env = surefoot.wrap(Drawn(BOX.format(cone)), starts="cached")
    _, states = rollout(env, jnp.zeros((150, 1, 0)), view=lambda x: (x.obs, x.info["fault"]))
    assert not states[1].any()
    np.testing.assert_allclose(states[0][-1, 0, :3], in_c(env.mj_model, 150).qpos[:3], atol=1e-3)


def test_rays_meet_height_fields_and_cylinders_where_they_do_in_c():
    model = mujoco.MjModel.from_xml_string("""<mujoco>
      <asset><hfield name="land" nrow="5" ncol="7" size="1 .8 .4 .1"/><material name="m"/></asset>
      <worldbody><geom type="hfield" hfield="land" pos=".1 0 0" euler="5 0 20"/>
        <geom type="cylinder" size=".2 .3" pos="0 0 .9" euler="30 20 0"/>
        <geom size=".2" pos=".7 0 .7"/></worldbody></mujoco>""")
    random = np.random.default_rng(0)
    model.hfield_data = random.random(35)
    mujoco.mj_forward(model, data := mujoco.MjData(model))
    starts = random.uniform([-1.5, -1.5, -0.5], 1.5, (400, 3))
    directions = random.uniform(-0.8, 0.8, (400, 3)) - starts
    directions[:100] = 0, 0, -1
    geoms = np.zeros((400, 1), np.int32)
    expected = [
        mujoco.mj_ray(model, data, *ray, None, 1, -1, geom)
        for *ray, geom in zip(starts, directions, geoms, strict=True)
    ]
    on_jax = mjx.put_model(model, impl="jax"), mjx.put_data(model, data, impl="jax")
    with corrections.applied():
        distances, hit = jax.jit(jax.vmap(lambda *ray: mjx.ray(*on_jax, *ray)))(starts, directions)
    assert set(geoms.ravel()) == {-1, 0, 1, 2}
    np.testing.assert_allclose(distances, expected, atol=1e-4)
    np.testing.assert_array_equal(hit, geoms.ravel())


SLIDER = """<option {option}/><worldbody><body>
  <joint name="rail" type="slide" axis="1 0 0" {joint}/>
  <geom size=".1" mass="1"/></body></worldbody><actuator><motor name="drive" joint="rail" {motor}/>
  </actuator><sensor><jointvel name="speed" joint="rail" {sensor}/></sensor>"""


def slider(**parts):
    return SLIDER.format(**dict.fromkeys(("option", "joint", "motor", "sensor"), "") | parts)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"sensor": 'delay=".02" nsample="5"'}, "delay of sensor 'speed'"),
        ({"motor": 'delay=".02" nsample="5"'}, "delay of actuator 'drive'"),
        ({"motor": 'armature="1"'}, "armature of actuator 'drive'"),
        ({"joint": 'damping="0 9"'}, "nonlinear damping of joint 'rail'"),
        ({"option": 'actuatorgroupdisable="0"'}, "actuatorgroupdisable"),
    ],
)
def test_what_jax_would_ignore_is_refused_by_name_and_c_takes_it(parts, message):
    with pytest.raises(SurefootError, match=message):
        surefoot.wrap(Rig(slider(**parts)))
    assert surefoot.wrap(Rig(slider(**parts)), impl="c").action_size == 1


@pytest.mark.filterwarnings("ignore:geom . *. friction")
def test_no_friction_is_refused_on_warp():
    with pytest.raises(SurefootError, match="friction between geoms 'ice' and 1"):
        surefoot.wrap(Rig(BOX.format("pyramidal"), "warp"))


@pytest.mark.parametrize("field", ["dof_frictionloss", "opt.viscosity"])
def test_a_force_that_the_xml_lacks_has_its_gradient(field):
    rig = Rig(slider())
    data = mjx.make_data(rig.mj_model, impl="jax").replace(qvel=jnp.full(1, 0.2))

    def speed(value, step=surefoot.step):
        value = value[None] if field == "dof_frictionloss" else value
        return step(rig.mjx_model.tree_replace({field: value}), data.replace(ctrl=jnp.full(1, 0.5)))

    before = in_c(rig.mj_model, 1).qvel[0]
    setattr(*((rig.mj_model.opt, "viscosity") if "." in field else (rig.mj_model, field)), 1e-3)
    slope = (in_c(rig.mj_model, 1).qvel[0] - before) / 1e-3
    assert jax.jit(jax.grad(lambda x: speed(x).qvel[0]))(0.0) == pytest.approx(slope, rel=1e-2)
    assert jax.tree.structure(jax.eval_shape(speed, 0.0)) == jax.tree.structure(data)
    with pytest.raises(SurefootError, match=f"{field} is 0 in the XML"):
        jax.eval_shape(jax.grad(lambda x: speed(x, jax.jit(surefoot.step)).qvel[0]), 0.0)


@pytest.mark.slow
def test_check_names_the_sensor_that_differs(monkeypatch):
    def findings():
        report = surefoot.check(Rig(xml), num_envs=2, steps=4, gradient=False, precisions=False)
        return next(x for x in report.findings if x.name == "against C MuJoCo")

    xml = """<asset><material name="m"/></asset><worldbody>
      <geom type="cylinder" size="1 .1" contype="0" conaffinity="0"/>
      <body pos="0 0 1"><joint type="slide"/><geom size=".1"/><site name="s" zaxis="0 0 -1"/></body>
      </worldbody><sensor><rangefinder name="lidar" site="s"/></sensor>"""
    assert findings().status == "ok"
    monkeypatch.setattr(corrections, "_to_cylinder", lambda *_: jnp.inf)
    _, status, detail = findings()
    assert status == "defect" and "sensor 'lidar'" in detail


def test_an_env_that_is_wrapped_and_randomized_inside_a_trace_leaks_nothing():
    def randomize(model, rng):
        shifts = jax.random.normal(rng[0], (len(rng), *model.body_ipos.shape))
        in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_ipos": 0})
        return model.replace(body_ipos=shifts), in_axes

    def first_pose(rng):
        return surefoot.Batch(env, randomize, recompute=False).reset(rng).data.qpos

    env = Drawn(slider())
    with jax.checking_leaks():
        assert jax.eval_shape(first_pose, keys(2)).shape == (2, 1)


def test_a_randomizer_may_use_numpy():
    def randomize(model, rng):
        scale = np.ones((len(rng), 1))
        scale[0, 0] = rng[0, 0] / 2.0**32  # NumPy raises an error of its own here.
        scale += np.asarray(rng)[:, :1] / 2**32
        in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
        return model.replace(body_mass=scale * np.asarray(model.body_mass * 1)), in_axes

    env = surefoot.Batch(Rig(slider()), randomize, "episode")
    masses = jax.jit(lambda rng: env.reset(rng).info["randomized"]["body_mass"][:, 1])
    assert len(np.unique([masses(keys(8, seed)) for seed in (0, 1)])) > 12
    with pytest.raises(SurefootError, match="just `model` and `rng`"):
        surefoot.Batch(Rig(slider()), lambda model, rng, spread: None)


def test_settings_that_cannot_reach_the_step_are_refused():
    class Imported(Rig):
        physics = staticmethod(mjx.step)

        def step(self, state, action):
            return state.replace(data=self.physics(self.stored[0], state.data))

    env = Imported(slider())
    env.stored = [env.mjx_model]
    for setting in ("substeps", "iterations"):
        tuned = surefoot.TunePhysics(env, **{setting: 4})
        with pytest.raises(SurefootError, match=setting):
            jax.eval_shape(lambda k, e=tuned: e.step(e.reset(k), jnp.zeros(1)), keys(1)[0])
