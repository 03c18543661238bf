"""The Go1 envs' own code."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from toys import physics_skipped

import surefoot
from surefoot.envs import load
from surefoot.envs.go1 import Go1Trot

pytestmark = pytest.mark.filterwarnings("ignore:.*placeholder meshes")


def test_it_loads_offline_with_playgrounds_physics_commands_and_tracking():
    env = load("Go1Gait", "jax", **{"reward_config.scales.alive": -3})
    parent = load("Go1JoystickFlatTerrain", "jax", placeholder_meshes=True)
    for name in ("body_mass", "dof_damping", "geom_solimp", "geom_solref", "actuator_gainprm"):
        np.testing.assert_array_equal(getattr(env.mj_model, name), getattr(parent.mj_model, name))
    assert env.mj_model.opt == parent.mj_model.opt and surefoot.envs.randomizer("Go1Gait")

    def stepped(env):
        return jax.jit(lambda key: env.step(env.reset(key), jnp.ones(12)))(jax.random.PRNGKey(0))

    with physics_skipped():
        ours, theirs = stepped(env), stepped(parent)
    assert ours.metrics["reward/tracking_lin_vel"] == theirs.metrics["reward/tracking_lin_vel"] > 0
    np.testing.assert_array_equal(ours.obs["state"], [*theirs.obs["state"], 0, 1])
    terms = [x for name, x in ours.metrics.items() if name.startswith("reward/")]
    assert ours.reward == pytest.approx(sum(terms)) and ours.reward < 0


def test_the_reference_trot_lifts_diagonal_feet_straight_up():
    env = load(type("Mine", (Go1Trot,), {}), "jax")  # A subclass needs no download either.
    data, feet = mujoco.MjData(env.mj_model), []
    for phase in (0, 0.25, 0.75):
        data.time = phase / env._config.gait_config.frequency
        data.qpos[7:] = env._reference(data)
        mujoco.mj_kinematics(env.mj_model, data)
        feet.append(data.site_xpos[env._feet_site_id])
    lifts = np.array([[1, 0, 0, 1], [0, 1, 1, 0]])[..., None] * [0, 0, 0.07]
    np.testing.assert_allclose(np.array(feet[1:]) - feet[0], lifts, atol=0.008)
