"""`joystick_ppo` on other robots and devices, and the physics that it trains on."""

from unittest import mock

import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from legged import QUADRUPED, edited, episode, joystick, scene, walker
from toys import physics_skipped

from surefoot import SurefootError, algorithms
from surefoot.config import sources
from surefoot.envs.objects import NO_OBJECTS
from surefoot.train import environments

FOUR_HIPS = [(x, y) for x in (0.2, -0.2) for y in (0.1, -0.1)]
ELLIPTIC = ("<worldbody>", '<option cone="elliptic" impratio="100"/><worldbody>')


def resolved(xml=QUADRUPED, backend="cpu", **given):
    settings = sources.read_source("joystick_ppo") | {"env_overrides.xml": str(xml), "impl": "c"}
    with mock.patch("jax.default_backend", return_value=backend):
        return algorithms.named("ppo").resolve(settings | given)


def test_a_gpu_gets_more_envs_and_a_biped_more_steps(tmp_path):
    cpu, gpu = resolved(), resolved(backend="gpu")
    biped = resolved(walker(tmp_path, [(0, 0.1), (0, -0.1)]))
    assert (cpu.num_envs, cpu.batch_size, gpu.num_envs, gpu.batch_size) == (256, 64, 1024, 256)
    assert cpu.num_timesteps < gpu.num_timesteps < biped.num_timesteps <= 10_000_000
    assert biped.frequent_commands and not cpu.frequent_commands
    assert resolved(num_envs=4096).batch_size == 1024 and resolved(num_envs=64).batch_size == 64


def test_uneven_ground_gets_more_steps_and_only_endless_terrain_a_curriculum(tmp_path):
    rough = {"env_overrides.terrain.kinds": "auto"}
    step = '<geom type="plane" size="0 0 1"/><geom type="box" size=".2 1 .1" pos="1 0 0"/>'
    floor, endless, own = resolved(), resolved(**rough), resolved(scene(tmp_path, step), **rough)
    assert [x.terrain_curriculum for x in (floor, endless, own)] == [False, True, False]
    assert 5 * floor.num_timesteps < endless.num_timesteps == own.num_timesteps
    assert endless.num_timesteps <= resolved(backend="gpu", **rough).num_timesteps < 25_000_000


def test_a_quadruped_explores_stairs_more_than_a_biped_does_unless_that_is_stated(tmp_path):
    rough = sources.read_source("rough_ppo")
    biped = walker(tmp_path, [(0, 0.1), (0, -0.1)])
    found = resolved(**rough), resolved(biped, **rough), resolved(**rough | {"entropy_cost": 0.1})
    pairs = [(x.discounting, x.entropy_cost) for x in found]
    assert pairs == [(0.98, 0.004), (0.97, 0.002), (0.98, 0.1)]


@pytest.mark.parametrize("steps", ["auto", 1_000_000, 7_000_000, 10**9])
def test_evaluations_take_few_of_a_runs_steps(steps):
    config = resolved(num_timesteps=steps)
    assert config.num_evals >= 2
    assert config.num_evals * config.num_eval_envs * 1000 < config.num_timesteps / 5


def test_a_small_robot_gets_gentler_pushes_and_a_quicker_controller(tmp_path):
    usual = resolved(path := walker(tmp_path, FOUR_HIPS, size=2))
    assert usual.wrappers.push_strength == (0.1, 0.5) and joystick(path).dt == 0.02
    small = resolved(path := walker(tmp_path, FOUR_HIPS, size=0.3))
    assert small.wrappers.push_strength == pytest.approx((0.06, 0.28), abs=0.01)
    assert joystick(path).dt == 0.01 and joystick(path, ctrl_dt=0.02).dt == 0.02
    assert joystick(path, sim_dt=0.004).dt == 0.02  # No multiple of that is shorter and even.
    assert resolved(path, **{"wrappers.push_strength": 1}).wrappers.push_strength == (1,)


def test_another_env_takes_the_config_too_but_has_no_cheap_physics():
    ppo = algorithms.named("ppo")
    config = ppo.resolve(sources.read_source("joystick_ppo") | {"env": "BoxDrop"})
    assert not config.cheap_physics and config.wrappers.push_strength == (0.1, 0.5)
    assert resolved().cheap_physics and not resolved(**{"physics.substeps": 2}).cheap_physics
    config = ppo.resolve({"env": "BoxDrop", "cheap_physics": True})
    with pytest.raises(SurefootError, match="cheap_physics is for an env such as Joystick"):
        environments.as_trained_on(
            config, NO_OBJECTS, environments.build(config, NO_OBJECTS, {})[0], {}
        )


def test_only_training_has_the_cheaper_physics_and_its_steps_last_as_long(tmp_path):
    config = resolved(edited(tmp_path, *ELLIPTIC))
    env, for_evaluation, _ = environments.build(config, NO_OBJECTS, {})
    cheap = environments.as_trained_on(config, NO_OBJECTS, env, {})
    options = [x.mjx_model.opt for x in (for_evaluation, cheap)]
    assert [(x.cone, x.impratio) for x in options] == [
        (mujoco.mjtCone.mjCONE_ELLIPTIC, 100),
        (mujoco.mjtCone.mjCONE_PYRAMIDAL, 1),
    ]
    assert [float(x.timestep) for x in options] == pytest.approx([0.005, 0.01])
    assert "pyramidal" in cheap.summary["cheap physics"] and "cheap physics" not in env.summary
    assert episode(cheap, jnp.zeros((3, 12)))[1].data.time[-1] == pytest.approx(0.06)


@pytest.mark.parametrize(
    ("changes", "overrides"),
    [
        ((), {"sim_dt": 0.005}),
        ((), {"ctrl_dt": 0.015}),
        (("<geom rgba", '<geom solref="0.01 1" rgba'), {}),
        (("<motor ctrlrange", '<motor delay="0.005" nsample="3" ctrlrange'), {}),
        ((), {"kp": 300, "kv": 0.1, "torque_limit": 200}),
    ],
    ids=["stated", "odd", "stiff contacts", "delay", "stiff servos"],
)
def test_the_timestep_stays_where_a_longer_one_would_be_another_robot(tmp_path, changes, overrides):
    env = joystick(edited(tmp_path, *changes), "c", cheap_physics=True, **overrides)
    assert env.sim_dt == env._config.sim_dt and not env.summary["cheap physics"]


def test_training_has_more_commands_and_more_stops_than_an_evaluation():
    keys = {"env_overrides.command.seconds": 0.6, "wrappers.action_delay": 0}
    config = resolved(frequent_commands=True, **keys)
    env = environments.build(config, NO_OBJECTS, {})[1]

    def changes_and_stops(env):
        with physics_skipped():
            commands = np.array(episode(env, jnp.zeros((6000, 12)))[1].info["command"])
        return (commands[1:] != commands[:-1]).any(axis=1).sum(), (~commands.any(axis=1)).mean()

    changes, stops = changes_and_stops(env)
    more = changes_and_stops(environments.as_trained_on(config, NO_OBJECTS, env, {}))
    assert more[0] == pytest.approx(2.7 * changes, rel=0.2) and more[1] > 1.5 * stops > 0
