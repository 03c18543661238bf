"""An env's own code on C MuJoCo's physics."""

import json
import shutil

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from commands import ROOT, error_of
from mujoco import mjx
from rigs import Tethered
from toys import Slider, rollout

import surefoot
from surefoot.cli import main
from surefoot.physics.c_backend import stepping_in_c

STORED = ROOT / "tests/fixtures/run_v1"
STATE = ("qpos", "qvel", "act", "mocap_pos", "qfrc_applied", "qacc_warmstart")


def in_c(env, actions, **options):
    with stepping_in_c(env):
        return rollout(surefoot.wrap(env, starts="cached", **options), actions)


def by_hand(model, starts, world, actions, substeps=2):
    data = mujoco.MjData(model)
    for name in STATE:
        setattr(data, name, getattr(starts, name)[world])
    for data.ctrl in actions:
        mujoco.mj_step(model, data, substeps)
    return data


def test_each_world_moves_as_c_mujoco_does_with_its_own_parameters(impl):
    def randomize(model):
        factors = jnp.array([1.0, 1.5, 3.0])
        values = {name: jnp.multiply.outer(factors, getattr(model, name)) for name in fields}
        axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(fields, 0))
        return model.tree_replace(values), axes

    env, fields = Tethered(impl), ("body_mass", "body_inertia", "actuator_gainprm")
    actions = jnp.linspace(-1, 1, 30).reshape(10, 3, 1)
    first, states = in_c(env, actions, randomization_fn=randomize, recompute=True)
    for world, factor in enumerate([1.0, 1.5, 3.0]):
        model = Tethered("jax").mj_model
        for name in fields:
            getattr(model, name)[...] *= factor
        mujoco.mj_setConst(model, mujoco.MjData(model))
        data = by_hand(model, first.data, world, actions[:, world])
        np.testing.assert_allclose(states.data.qpos[-1, world], data.qpos, atol=1e-4)
        np.testing.assert_allclose(states.obs[-1, world], data.sensordata, atol=0.02)


def test_the_physics_keys_reach_c():
    env, actions = Tethered("jax"), jnp.ones((5, 1, 1))
    first, states = in_c(surefoot.TunePhysics(env, substeps=3, integrator="rk4"), actions)
    env.mj_model.opt.timestep /= 3
    env.mj_model.opt.integrator = mujoco.mjtIntegrator.mjINT_RK4
    data = by_hand(env.mj_model, first.data, 0, actions[:, 0], substeps=6)
    np.testing.assert_allclose(states.data.qvel[-1, 0], data.qvel, atol=1e-4)


def test_a_blow_up_is_a_fault_although_c_mujoco_resets_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, states = in_c(Tethered("jax"), jnp.array([[[0.0], [2.0], [0.0]]] * 2))
    assert (states.info["fault"] != 0).tolist() == [[False, True, False]] * 2
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_what_c_lays_out_otherwise_comes_from_mjx():
    env = Tethered("jax", peek=lambda data: data._impl.contact.dist)
    with pytest.warns(surefoot.SurefootWarning, match="reads contact.dist"):
        _, states = in_c(env, jnp.zeros((2, 1, 1)))
    assert -0.05 < states.reward[0, 0] < states.reward[1, 0] < -0.02


def test_an_env_that_c_cannot_step_is_refused():
    class Stored(Tethered):
        physics = staticmethod(mjx.step)

        def step(self, state, action):
            return state.replace(data=self.physics(self.mjx_model, state.data))

    for env, message in (
        (Slider(), "needs an env with an `mj_model`"),
        (Stored("jax"), "store it"),
    ):
        with pytest.raises(surefoot.SurefootError, match=message), stepping_in_c(env):
            pass


def test_a_stored_policy_balances_in_c(tmp_path, capsys, monkeypatch):
    def counted(*args):
        calls.append(args)
        return step(*args)

    calls, step, run = [], mujoco.mj_step, shutil.copytree(STORED, tmp_path / "run")
    monkeypatch.setattr(mujoco, "mj_step", counted)
    flags = ["--episodes=3", "--config.episode_length=200", "--config.faults.inject.rate=0"]
    assert main(["eval", str(run), "--impl", "c", "--json", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["impl"], len(calls)) == ("c", 600) and report["return_min"] > 190
    assert "for Warp" in error_of(["eval", run, "--impl=c", "--config.physics.njmax=9"], capsys)


@pytest.mark.slow
@pytest.mark.extended
def test_a_brax_env_runs_in_c():
    env, actions = surefoot.envs.load("inverted_pendulum"), jnp.full((4, 2, 1), 0.05)
    expected = rollout(surefoot.wrap(env, starts="cached"), actions)[1].obs
    np.testing.assert_allclose(in_c(env, actions)[1].obs, expected, atol=1e-4)
