"""Legged robots' MJCF, made from the tutorial's quadruped."""

import jax
import mujoco
import numpy as np
from commands import ROOT

import surefoot

QUADRUPED = ROOT / "examples/quadruped.xml"
LEGS = ("front_left", "front_right", "rear_left", "rear_right")
JOINTS = [f"{leg}_{joint}" for leg in LEGS for joint in ("roll", "pitch", "knee")]
POSE = [0, 0.8, -1.6] * 4


def edited(folder, *changes, name="robot.xml"):
    """`changes` are pairs of old text and new."""
    text = QUADRUPED.read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text, old
        text = text.replace(old, new)
    (path := folder / name).write_text(text)
    return path


def with_mesh(folder, geom='contype="0" conaffinity="0" mass="0"', exists=True):
    if exists:
        (folder / "meshes").mkdir()
        corners = "".join(f"v {x} {y} {z}\n" for x, y, z in [*np.eye(3) / 20, (0, 0, 0)])
        (folder / "meshes/hat.obj").write_text(corners + "f 1 2 3\nf 1 4 2\nf 2 4 3\nf 3 4 1\n")
    return edited(
        folder,
        *(
            'angle="radian"/>',
            'angle="radian" meshdir="meshes"/><asset><mesh file="hat.obj"/></asset>',
        ),
        *("<freejoint/>", f'<freejoint/><geom type="mesh" mesh="hat" pos="0 0 .04" {geom}/>'),
    )


def light_legged(folder):
    """Strong damping, and no rotor to slow a joint down."""
    servo = '<position kp="60" kv="4" forcerange="-17 17"/>'
    changes = ('<motor ctrlrange="-17 17"/>', servo, "<motor", "<position")
    return edited(folder, *changes, 'armature="0.01"', 'armature="0"', name="light.xml")


def walker(folder, hips, size=1.0, turn=0):
    """A box on a bent leg at each (x, y) of `hips`, drawn standing, and turned within its base."""
    spec = mujoco.MjSpec()
    base = spec.worldbody.add_body(name="base", pos=[0, 0, size])
    base.add_freejoint()
    trunk = base.add_body(euler=[0, 0, turn])
    trunk.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=np.array([0.08, 0.06, 0.04]) * size)
    for i, (x, y) in enumerate(hips):
        link, at = trunk, np.array([x, y, 0]) * size
        for name, reach in (("hip", [0.08, 0, -0.15]), ("knee", [-0.08, 0, -0.15])):
            link = link.add_body(name=f"{name}{i}", pos=at)
            link.add_joint(name=link.name, axis=[0, 1, 0], armature=0.01 * size**5)
            at = np.array(reach) * size
            link.add_geom(
                type=mujoco.mjtGeom.mjGEOM_CAPSULE, fromto=[0, 0, 0, *at], size=[0.01 * size, 0, 0]
            )
            spec.add_actuator(target=link.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        sole = np.array([0.05, 0.02, 0.015]) * size
        link.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, pos=at, size=sole)
    spec.compile()
    (path := folder / "walker.xml").write_text(spec.to_xml())
    return path


def joystick(xml=QUADRUPED, impl="jax", **overrides):
    return surefoot.envs.load("Joystick", impl, xml=str(xml), **overrides)


def episode(env, actions):
    """The first state of a single env, and all later ones stacked."""
    env = surefoot.Wrapper(env)

    @jax.jit
    def run():
        first = env.reset(jax.random.PRNGKey(0))
        return first, jax.lax.scan(lambda s, a: (s := env.step(s, a), s), first, actions)[1]

    return run()


def scene(folder, geoms, assets=""):
    return edited(folder, "<worldbody>", f"{assets}<worldbody>{geoms}")


def of_pairs(folder):
    """Nothing collides but by a pair, and the floor is not at 0."""
    pairs = "".join(f'<pair geom1="{x}_foot" geom2="floor" friction=".7 .7"/>' for x in LEGS)
    floor = '<geom name="floor" type="plane" size="0 0 1" pos="0 0 -.5"/>'
    sensor = '<sensor><contact name="down" geom1="front_left_foot" geom2="floor"/></sensor>'
    spec = mujoco.MjSpec.from_file(str(scene(folder, floor, f"<contact>{pairs}</contact>{sensor}")))
    for geom in spec.geoms:
        geom.contype = geom.conaffinity = 0
    (path := folder / "pairs.xml").write_text(spec.to_xml())
    return path
