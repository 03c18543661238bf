"""Which fields of `Data` a step reads, and that a reset need restore no others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import WARP_IN_CI
from hypothesis import given
from hypothesis import strategies as st
from planted import Planted
from rigs import Tethered
from toys import assert_finite, assert_same, keys, rollout, unrolls

import surefoot
from surefoot.core.trees import is_float, map_named, named_leaves
from surefoot.physics import reads
from surefoot.physics.worlds import filled_from, per_world
from surefoot.upstream import liveness, warp_inputs
from surefoot.wrappers import autoreset


def fields_read(env):
    def analyze(key):
        state = env.reset(key)
        read = reads.fields_read(lambda x: env.step(x, jnp.zeros(1)), state)
        return dict.fromkeys(read & set(named_leaves(per_world(state.data))))

    return set(jax.eval_shape(analyze, keys(1)[0]))


class Peeking(Planted):
    def __init__(self, impl, peek):
        super().__init__(impl=impl)
        self.peek = peek

    def step(self, state, action):
        return super().step(state, action).replace(reward=self.peek(state.data).sum())


@pytest.mark.parametrize(
    ("peek", "more"),
    [
        (lambda data: data.geom_xmat, {"geom_xmat"}),
        (lambda data: jax.jit(lambda x: x._impl.cinert)(data), {"_impl/cinert"}),
        (
            lambda data: jax.lax.cond(
                data.time > 1, lambda x: x.cvel, lambda x: x._impl.cfrc_ext, data
            ),
            {"cvel", "_impl/cfrc_ext"},
        ),
    ],
)
def test_the_envs_own_reads_are_found_and_nothing_else(impl, peek, more):
    plain = fields_read(Planted(impl=impl))
    assert {"qpos", "qvel", "qfrc_applied", "xfrc_applied", "time"} <= plain
    assert not plain & {"xmat", "cvel", "ctrl", "_impl/crb"}
    assert fields_read(Peeking(impl, peek)) == plain | more


def test_on_warp_a_model_that_sleeps_keeps_everything():
    assert "_impl/tree_asleep" not in fields_read(Tethered("warp"))
    sleeping = fields_read(Tethered("warp", flag='<flag sleep="enable"/>'))
    assert {"_impl/tree_asleep", "_impl/body_awake", "_impl/crb"} <= sleeping


def test_an_env_whose_action_is_no_vector_keeps_everything():
    class Keyed(Planted):
        def step(self, state, action):
            return super().step(state, action["force"])

    def stored_fields(env):
        state = jax.eval_shape(surefoot.wrap(env).reset, keys(2))
        return set(named_leaves(state.info["autoreset"][0].starts["physics"]))

    assert "_impl/crb" in stored_fields(Keyed()) - stored_fields(Planted())


@given(st.lists(st.integers(0, 3), min_size=4, max_size=4), st.integers(0, 3), st.integers(1, 5))
def test_whatever_reaches_a_loops_result_is_live(sources, wanted, length):
    def loop(*carry):
        return jax.lax.scan(
            lambda x, _: ([x[i] + 1 for i in sources], None), [*carry], length=length
        )

    live = liveness.live_inputs(jax.make_jaxpr(loop)(*[0.0] * 4), [i == wanted for i in range(4)])
    chain = [sources[wanted]]
    for _ in range(4):
        chain.append(sources[chain[-1]])
    assert live[chain[length - 1]]
    assert live == [i in chain for i in range(4)]


def test_an_effect_keeps_its_input_live():
    program = jax.make_jaxpr(lambda x, y: jax.debug.print("{}", x) or 1.0)(0.0, 0.0)
    assert liveness.live_inputs(program, [True]) == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    ['integrator="RK4" cone="elliptic"', 'integrator="implicitfast" jacobian="sparse" density="1"'],
)
def test_warps_kernels_read_none_of_the_fields_that_are_left_out(options):
    env = Tethered("warp", options)
    step = jax.jit(jax.vmap(lambda state: env.step(state, jnp.ones(1))))
    state = step(jax.jit(jax.vmap(env.reset))(keys(2)))
    assert state.data._impl.nacon.max() > 0

    def public_after(poisons):
        def poisoned(name, leaf):
            bad = jnp.full_like(leaf, jnp.nan) if is_float(leaf) else (leaf == 0).astype(leaf.dtype)
            return bad if poisons(name) else leaf

        data = filled_from(map_named(poisoned, per_world(state.data)), state.data)
        return public(step(state.replace(data=data)).data)

    clean = public_after(lambda name: False)
    assert_same(public_after(lambda name: not warp_inputs.is_input(name)), clean)
    assert np.isnan(public_after(lambda name: name == "_impl/geom_xquat")["geom_xmat"]).any()


def public(data):
    return {name: x for name, x in named_leaves(data).items() if reads.is_public(name)}


@pytest.mark.slow
@pytest.mark.parametrize("impl", WARP_IN_CI)
def test_trajectories_and_public_fields_equal_those_of_the_full_select(impl, monkeypatch):
    env = Tethered(impl, peek=lambda data: data._impl.cfrc_ext.sum() + data.site_xmat.sum())
    actions = np.random.default_rng(0).uniform(-1, 1, (4, 3, 4, 1)).astype(np.float32)
    actions[0, 1, 0] = actions[1, 2, 1] = actions[2, 0, 2] = 2  # These fill the physics with NaN.

    starts = "fresh" if impl == "warp" else "cached"  # On JAX, fresh ones take minutes to compile.

    def collect():
        return unrolls(surefoot.wrap(env, 4, starts=starts), actions, fields=("fault",))

    first, states, data = collect()
    _, by_step = rollout(surefoot.wrap(env, 4, starts=starts), actions.reshape(12, 4, 1))
    monkeypatch.setattr(autoreset, "needed_by", lambda *_: None)
    whole_first, whole, expected = collect()

    assert np.count_nonzero(expected.extras["state_extras"]["fault"]) == 3
    assert whole.done.any() and not whole.done.all()
    # Warp's kernels are the same in every program. XLA rounds its own code differently in each.
    tolerance = 1e-6 if impl == "warp" else 1e-4
    if impl == "warp":
        assert_same((data.next_observation, by_step.obs), (expected.next_observation,) * 2)
    for actual, wanted in [
        ((data.next_observation, data.reward), (expected.next_observation, expected.reward)),
        ((by_step.obs, by_step.reward), (expected.next_observation, expected.reward)),
        (public(states.data), public(whole.data)),
        ({name: x[2::3] for name, x in public(by_step.data).items()}, public(whole.data)),
    ]:
        jax.tree.map(
            lambda x, y: np.testing.assert_allclose(x, y, tolerance, tolerance), actual, wanted
        )
    assert_finite(per_world((states.data, by_step.data)))
    lean, full = (
        sum(x.nbytes for x in jax.tree.leaves(x.info["autoreset"])) for x in (first, whole_first)
    )
    assert lean < 0.7 * full


def test_a_gradient_passes_through_scratch_and_a_bad_start_leaves_no_nan_there():
    class Scribbling(Planted):
        def reset(self, rng):
            state = super().reset(rng)
            return self.scribbled(state, state.data.qpos[0])

        def step(self, state, action):
            return self.scribbled(state, action[0])

        def scribbled(self, state, value):
            crb = jnp.full_like(state.data._impl.crb, value)
            return state.replace(data=state.data.tree_replace({"_impl.crb": crb}))

    env = surefoot.wrap(Scribbling("reset"))
    state = jax.jit(env.reset)(keys(8))
    assert state.info["fault"].any()
    assert_finite(state.data)
    gradient = jax.grad(lambda action: env.step(state, action).data._impl.crb[:, 0, 0].sum())
    assert_same(jax.jit(gradient)(jnp.zeros((8, 1))), np.ones((8, 1)))
