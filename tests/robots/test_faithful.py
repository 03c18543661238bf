"""The robot that trains, and the one that is deployed, are the robot in the file.

Each is held to plain C MuJoCo on the file itself, for robots that are drawn at random.
"""

import json
import runpy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from commands import ROOT
from drawn_robots import LEGS, DrawnRobot, PlainMuJoCo
from legged import episode, joystick
from ml_collections import ConfigDict
from toys import keys

import surefoot
from surefoot.train import deployment
from surefoot.wrappers.velocity_tracking import velocity_reader

deploy = runpy.run_path(str(ROOT / "examples/deploy.py"))
# So short that it hardly matters how a PD loop's damping is integrated.
SIM_DT, STEPS = 0.0001, 12
SENSORS = ("effort", "rotor_force", "rotor_angle", "local_linvel")
SEEDS = [*range(2), *(pytest.param(x, marks=pytest.mark.slow) for x in range(2, 14))]


class Trial:
    """A drawn robot's env, its first state and later ones under random actions, and its file."""

    def __init__(self, seed, folder):
        self.robot = robot = DrawnRobot(seed)
        self.folder, self.path = folder, folder / "robot.xml"
        self.path.write_text(robot.xml())
        self.driven = [x for x in robot.joints if x not in robot.held]
        self.gains = {x: (25, 0.6) for x in robot.joints}
        stated = {"joints": self.driven, "sim_dt": SIM_DT, "noise_level": 0.0, "action_scale": 0.4}
        if motors := [f"*_{k}" for k, x in robot.motors.items() if not x.is_servo]:
            stated |= {"kp": dict.fromkeys(motors, 25), "kv": dict.fromkeys(motors, 0.6)}
        self.env = joystick(self.path, "c", **stated)
        actions = np.random.default_rng(seed).uniform(-1, 1, (STEPS // 3, len(self.driven)))
        actions = np.repeat(actions, 3, axis=0)
        self.targets = [robot.pose(x) for x in self.driven] + 0.4 * actions
        self.first, self.later = jax.device_get(episode(self.env, jnp.array(actions)))

    def plain(self):
        """Of the file's options, it changes only those that the summary owns up to."""
        plain, summary = PlainMuJoCo(self.robot, self.gains), self.env.summary
        option = plain.model.opt
        if "timestep" in summary:
            option.timestep = float(summary["timestep"].split()[0])
        if "integrator" in summary:
            option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        if "solver" in summary:
            option.iterations = int(summary["solver"].split()[0])
        plain.start(self.first.data.qpos, self.first.data.qvel)
        return plain

    def term(self, name, step):
        terms = self.env.observation_terms["privileged_state"]
        ends = np.cumsum([x.size for x in terms])
        parts = np.split(self.later.obs["privileged_state"][step], ends[:-1])
        return next(x / t.scale for x, t in zip(parts, terms, strict=True) if t.name == name)


@pytest.fixture(scope="module", params=SEEDS)
def trial(request, tmp_path_factory):
    return Trial(request.param, tmp_path_factory.mktemp("drawn"))


def senses(plain):
    """Gravity's direction, and the velocity of the trunk's middle, in the base's frame."""
    data, robot = plain.data, plain.robot
    mujoco.mju_quat2Mat(rotation := np.zeros(9), data.qpos[3:7])
    rotation = rotation.reshape(3, 3)
    velocity = data.qvel[:3] @ rotation - np.cross(data.qvel[3:6], robot.origin)
    return robot.gravity @ rotation / np.linalg.norm(robot.gravity), velocity


def test_the_env_moves_and_senses_as_the_file_does(trial):
    plain, env, close = trial.plain(), trial.env, np.testing.assert_allclose
    for name in ("timestep", "integrator", "iterations", "ls_iterations", "disableflags"):
        assert getattr(env.mj_model.opt, name) == getattr(plain.model.opt, name)
    tracked = velocity_reader(env)
    for i, targets in enumerate(trial.targets):
        plain.step(dict(zip(trial.driven, targets, strict=True)), env.dt)
        data = jax.tree.map(lambda x, i=i: x[i], trial.later.data)
        close(data.qpos, plain.data.qpos, atol=0.003)
        gravity, velocity = senses(plain)
        close(trial.term("gravity", i), gravity, atol=0.003)
        close(trial.term("velocity", i), velocity, atol=0.04)
        close(tracked(data), velocity[:2], atol=0.04)
        for name in SENSORS:
            sensor = env.mj_model.sensor(name)
            own = data.sensordata[sensor.adr[0] :][: sensor.dim[0]]
            close(own, plain.sensor(name), atol=0.4, rtol=0.05)
        # A foot that sticks or slips would magnify any rounding, so each step starts from the same.
        plain.data.qpos[:], plain.data.qvel[:] = data.qpos, data.qvel


def test_a_foots_load_is_all_that_it_bears(trial):
    env, model = trial.env, trial.env.mj_model
    data, forces = mujoco.MjData(model), dict.fromkeys(LEGS, 0.0)
    data.qpos[:], data.ctrl[:] = env.robot.qpos, env.robot.ctrl
    data.qpos[2] -= 0.01
    mujoco.mj_forward(model, data)
    for i, contact in enumerate(data.contact):
        mujoco.mj_contactForce(model, data, i, force := np.zeros(6))
        forces[model.geom(max(contact.geom)).name[:2]] += force[0]
    sensed = trial.first.data.replace(sensordata=data.sensordata)
    share = model.body_mass.sum() * -trial.robot.gravity[2] / 4
    loads = env.readings(sensed, trial.first.info)["load"] * share
    assert loads.tolist() == pytest.approx(list(forces.values()), rel=1e-4) and loads.sum() > 1


def test_every_start_is_one_that_the_file_allows(trial):
    plain = trial.plain()
    starts = np.array(jax.vmap(trial.env.start_pose)(keys(200)))
    assert (starts.std(axis=0) > 0.01).sum() >= len(trial.driven)
    for qpos in starts:
        plain.start(qpos, 0)
        gaps = plain.data.efc_pos
        assert np.abs(gaps[: plain.data.ne]).max(initial=0) < 2e-4 and gaps.min(initial=0) > -2e-4


def test_the_randomizer_keeps_the_contacts_near_the_files_friction(trial):
    env, model = trial.env, trial.env.mj_model.__copy__()
    jax.eval_shape(surefoot.wrap(env, randomization_fn=env.domain_randomize).reset, keys(4))
    drawn, frictions = env.domain_randomize(env.mjx_model, keys(50))[0], []
    for i in range(50):
        model.geom_friction[:] = drawn.geom_friction[i]
        model.pair_friction[:] = drawn.pair_friction[i] if model.npair else 0
        data = mujoco.MjData(model)
        data.qpos[:] = env.robot.qpos
        data.qpos[2] -= 0.002
        mujoco.mj_forward(model, data)
        frictions.append(data.contact.friction[0, 0] / trial.robot.friction)
    assert 0.6 <= min(frictions) < 0.8 and 1.6 < max(frictions) <= 1.8


def test_the_usual_timestep_and_what_it_softens_are_said(trial):
    env, robot = joystick(trial.path, "c"), trial.robot
    timestep = env.mj_model.opt.timestep
    assert timestep == robot.timestep or env.summary["timestep"].startswith(f"{timestep:g} s")
    assert ("contacts" in env.summary) == (max(robot.solref, 2 * robot.timestep) < 2 * timestep)


def test_deploy_moves_and_senses_as_the_file_does_whatever_its_order_of_legs(trial, monkeypatch):
    monkeypatch.setitem(deploy["driver"].__globals__, "DRIVER_RATE", 1 / SIM_DT)
    shapes = jax.tree.map(np.shape, trial.first.obs)
    meta = deployment.describe(trial.env, ConfigDict({"action_repeat": 1}), "state", shapes)
    meta["action_size"] = trial.env.action_size
    meta, close = json.loads(json.dumps(meta, allow_nan=False)), np.testing.assert_allclose
    (path := trial.folder / "other.xml").write_text(trial.robot.xml(order=LEGS[::-1]))
    deployed, plain = deploy["Simulation"](str(path), meta), trial.plain()
    plain.model.opt.iterations = trial.robot.iterations
    plain.start(trial.env.robot.qpos, 0)
    joints = [plain.model.joint(i).name for i in range(plain.model.njnt)]
    ours, theirs = ([x.data.joint(name or 0) for name in joints] for x in (deployed, plain))

    for targets in trial.targets:
        for own, other in zip(ours, theirs, strict=True):
            close(own.qpos, other.qpos, atol=0.003)
            other.qpos, other.qvel = own.qpos, own.qvel
        assert not deployed.has_fallen()
        deployed.step(np.clip(targets, *deploy["ranges"](meta, "control_range")))
        plain.step(dict(zip(trial.driven, targets, strict=True)), meta["control_period"])
        readings, (gravity, velocity) = deployed.readings(), senses(plain)
        close(readings["gravity"], gravity, atol=0.003)
        close(deployed.velocity()[3:], velocity, atol=0.04)
        for name in SENSORS:
            close(readings[name], plain.sensor(name), atol=0.4, rtol=0.05)
