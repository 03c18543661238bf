import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mujoco.mjx import make_data
from mujoco_playground import registry
from piles import Pile
from toys import keys, physics_skipped, rollout

import surefoot

ENVS, STEPS = 4, 30


def run(env, **options):
    def view(state):
        return state.info["overflow"], state.metrics["overflow"], state.info["fault"], state.done

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", surefoot.SurefootWarning)
        env = surefoot.wrap(env, STEPS - 2, **options)
        _, views = jax.block_until_ready(rollout(env, jnp.zeros((STEPS, ENVS, 1)), view=view))
        jax.effects_barrier()
    return *views, [str(w.message) for w in caught if w.category is surefoot.SurefootWarning]


@pytest.mark.parametrize("small", [{"naconmax": 5, "njmax": 64}, {"naconmax": 64, "njmax": 4}])
@pytest.mark.slow
def test_overflow_is_flagged_and_one_message_gives_a_size_that_is_enough(small, capfd):
    overflow, metric, fault, _, messages = run(Pile(**small), end_on_overflow=False)
    assert not overflow[:3].any() and overflow[STEPS - 3].all()
    assert not overflow[-2:].any()  # It does not stick: the balls are in the air again.
    np.testing.assert_array_equal(metric, overflow != 0)
    assert not fault.any()
    assert "please increase" not in "".join(capfd.readouterr())

    (message,) = messages
    sizes = {name: int(size) for name, size in re.findall(r"(\w+max)=(\d+)", message)}
    assert min(small, key=small.get) in sizes
    # One solver iteration sets Warp's own flag on every step with a contact.
    overflow, *_, messages = run(Pile(**small | sizes))
    assert not overflow.any() and not messages


@pytest.mark.slow
def test_overflow_ends_the_episode():
    overflow, metric, fault, done, _ = run(Pile(naconmax=5, njmax=64))
    assert overflow.any()
    np.testing.assert_array_equal(metric, overflow != 0)
    np.testing.assert_array_equal(fault, (overflow != 0) * int(surefoot.Fault.OVERFLOW))
    assert done[overflow != 0].all()


def test_the_contact_buffer_follows_the_number_of_envs():
    def naconmax(env):
        return jax.eval_shape(env.reset, keys(1)[0]).data._impl.naconmax

    assert naconmax(surefoot.TunePhysics(Pile(), num_envs=100)) == 100 * naconmax(Pile())
    assert naconmax(surefoot.TunePhysics(Pile(naconmax=7), num_envs=100)) == 7
    sizes = [
        surefoot.envs.load("WalkerWalk", "warp", num_envs=8, **given)._config.naconmax
        for given in ({}, {"naconmax": 77})
    ]
    assert sizes == [25 * 8 + 256, 77]


def sizes_under_wrap(env, count):
    with physics_skipped():
        data = jax.eval_shape(surefoot.wrap(env).reset, keys(count)).data
    return data._impl.naconmax, data._impl.njmax


def test_under_wrap_buffers_follow_the_batch_unless_they_were_stated():
    class ByName(Pile):
        def reset(self, rng):
            return super().reset(rng).replace(data=make_data(self.mj_model, impl="warp"))

    assert sizes_under_wrap(ByName(), 512)[0] == 512 * sizes_under_wrap(Pile(), 1)[0]
    assert sizes_under_wrap(Pile(naconmax=7), 512)[0] == 7
    assert sizes_under_wrap(surefoot.envs.load("BoxDrop", "warp"), 512)[0] == 8 * 512 + 256
    assert sizes_under_wrap(surefoot.envs.load("BoxDrop", "warp", naconmax=99), 512)[0] == 99


def test_playgrounds_reacher_gets_room_for_its_joint_limit():
    assert sizes_under_wrap(registry.load("ReacherEasy", None, {"impl": "warp"}), 2)[1] == 1
    assert sizes_under_wrap(surefoot.envs.load("ReacherEasy", "warp", njmax=0), 2)[1] == 0


@pytest.mark.slow
def test_warp_resets_under_an_outer_vmap():
    env = surefoot.wrap(surefoot.envs.load("BoxDrop", "warp", num_envs=4), 1)
    first = jax.jit(jax.vmap(env.reset))(keys(4).reshape(2, 2, 2))
    second = jax.jit(jax.vmap(env.step))(first, jnp.zeros((2, 2, 1)))
    assert len(np.unique([first.obs[..., 0], second.obs[..., 0]])) == 8
    assert second.done.all() and not second.info["fault"].any()
