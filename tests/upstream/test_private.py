"""A private name that has moved breaks only what needs it, and says so."""

import sys

import jax
import jax.numpy as jnp
import pytest
from planted import Planted
from toys import Counter, keys

import surefoot
from surefoot.upstream import patches, stepping


def test_a_repair_that_is_not_needed_reads_nothing(monkeypatch):
    monkeypatch.delattr("mujoco.mjx._src.io._resolve_impl_and_device")
    monkeypatch.setitem(sys.modules, "warp._src.jax.ffi", None)
    monkeypatch.setitem(sys.modules, "mujoco.mjx._src.solver", None)
    patches.place_models_locally()
    assert jax.eval_shape(surefoot.wrap(Counter()).reset, keys(2)).done.shape == (2,)
    assert patches.needed()["large sensor masks on Warp"] is None

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(
        surefoot.SurefootError, match=r"for runs of several processes.* mujoco-mjx 4"
    ):
        patches.place_models_locally()


def test_gradients_name_what_they_miss_and_leave_no_patch_behind(monkeypatch):
    from mujoco.mjx._src import solver

    env, solve = Planted(), solver.solve
    state = jax.eval_shape(env.reset, keys(1)[0])
    monkeypatch.delattr("mujoco.mjx._src.math.quat_sub")
    with pytest.raises(surefoot.SurefootError, match=r"math\.quat_sub for gradients"):
        jax.eval_shape(surefoot.Differentiable(env).step, state, jnp.zeros(1))
    assert solver.solve is solve


def test_a_module_that_is_gone_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco.mjx.third_party.mujoco_warp._src.io", None)
    with pytest.raises(surefoot.SurefootError, match=r"unless naconmax is set.*surefoot doctor"):
        stepping.default_contacts_per_world(None)
