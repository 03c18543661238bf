"""Run by test_devices.py, in a process with two CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.agents.ppo import train as ppo
from commands import PLANTED
from test_brax import PPO
from toys import Counter, Slider, assert_finite, keys

import surefoot
from surefoot.train.runtime import use_compilation_cache


class BadOnOneDevice(Slider):
    def step(self, state, action):
        state = super().step(state, action)
        try:
            is_bad = (jax.lax.axis_index("i") == 1) & (state.data[0] > 100.5)
        except NameError:  # Evaluation runs outside pmap.
            return state
        return state.replace(obs=jnp.where(is_bad, jnp.nan, state.obs))


def sharded(env, check_vma, steps=3):
    def run(rng):
        def step(state, _):
            state = env.step(state, jnp.zeros((len(rng), env.action_size)))
            return state, state.obs

        return jax.lax.scan(step, env.reset(rng), length=steps)[0]

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("i",))
    specs = {"in_specs": jax.P("i"), "out_specs": jax.P("i"), "check_vma": check_vma}
    return jax.jit(jax.shard_map(run, mesh=mesh, **specs))(keys(8))


def main():
    assert jax.local_device_count() == 2
    use_compilation_cache()
    incidents = []
    env = surefoot.staggered(BadOnOneDevice(), 10, on_incident=incidents.append)
    _, params, _ = ppo.train(**env, **PPO)  # Brax asserts that the parameters are replicated.
    assert_finite(params)
    assert incidents

    for check_vma in (False, True):
        state = sharded(surefoot.wrap(Counter(), 1, on_incident=print), check_vma)
        assert len(np.unique(state.info["goal"])) == 8
    for impl in ("jax", "warp", "c"):
        state = sharded(surefoot.wrap(surefoot.envs.load(PLANTED, impl), 2), check_vma=impl == "c")
        assert len(np.unique(state.obs[:, 0])) == 8
        assert (state.info["steps"] == 1).all() and not state.info["fault"].any()
    print("passed")


if __name__ == "__main__":
    main()
