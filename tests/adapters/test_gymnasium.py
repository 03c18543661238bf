"""`GymnasiumEnv`, against Gymnasium's own vector env and under its wrappers."""

import ctypes.util
import functools
import runpy

import gymnasium
import jax
import numpy as np
import pytest
from commands import ROOT
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from toys import Counter, RichCounter, Slider, assert_same, physics_skipped

import surefoot
from surefoot.adapters import GymnasiumEnv

LIMIT, ENVS = 4, 3
CALM = np.zeros((ENVS, 1), np.float32)


class PlainCounter(gymnasium.Env):
    """`Counter`, as Gymnasium's users would write it."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.count += 1
        ended = action[0] > 0.5
        return np.float32([self.count]), 1.0, ended, self.count == LIMIT and not ended, {}


@functools.cache
def counting(kind=Counter, arrays="numpy"):
    return GymnasiumEnv(kind(), ENVS, episode_length=LIMIT, arrays=arrays)


WRAPPERS = {
    "none": lambda env: env,
    "statistics": vector.RecordEpisodeStatistics,
    "normalized reward": vector.NormalizeReward,
    "clipped reward": lambda env: vector.ClipReward(env, 0.0, 0.5),
    "rescaled action": lambda env: vector.RescaleAction(env, -2.0, 2.0),
    "clipped action": vector.ClipAction,
}


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
@given(actions=hnp.arrays("float32", (9, ENVS, 1), elements=st.sampled_from([0, 0, 0.75, 1.5])))
def test_it_behaves_as_gymnasiums_own_vector_env_does(wrapper, actions):
    reference = SyncVectorEnv([PlainCounter] * ENVS, autoreset_mode=AutoresetMode.SAME_STEP)
    ours, theirs = wrapper(counting()), wrapper(reference)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    assert_same(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    for action in actions:
        (*got, info), (*expected, own) = ours.step(action), theirs.step(action)
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), got, expected)
        assert set(own) <= set(info) and ("final_obs" in info) == ("final_obs" in own)
        if "final_obs" in own:
            assert_same(info["_final_obs"], own["_final_obs"])
            assert_same(*(np.stack(x["final_obs"][own["_final_obs"]]) for x in (info, own)))
        if "episode" in own:
            assert_same([info["episode"][x] for x in "rl"], [own["episode"][x] for x in "rl"])


def test_dict_observations_fit_their_space_and_infos_split_by_env():
    env = counting(RichCounter)
    assert env.single_observation_space["pixels/view"] == gymnasium.spaces.Box(
        0, 255, (2, 2, 3), np.uint8
    )
    assert env.reset()[0] in env.observation_space
    assert env.step(env.action_space.sample())[0] in env.observation_space
    listed = vector.DictInfoToList(env)
    listed.reset()
    obs, *_, infos = listed.step(np.float32([[0], [1], [np.nan]]))
    assert obs["state"][:, 0].tolist() == [1, 0, 0] and "final_obs" not in infos[0]
    assert (
        infos[1]["final_obs"]["state"][0]
        == infos[1]["final_info"]["episode_metrics"]["length"]
        == 1
    )
    assert surefoot.Fault.names(infos[2]["final_info"]["fault"]) == ["action"]


def test_a_seed_repeats_the_starts_and_the_envs_own_generator():
    env = counting(RichCounter)

    def drawn(seed):
        return [*env.reset(seed=seed)[0]["state"][:, 1], env.np_random.random()]

    first, following = drawn(3), drawn(None)
    assert drawn(np.int64(3)) == first and not {*first} & {*following, *drawn(4)}


@pytest.mark.parametrize("arrays", ["jax", pytest.param("torch", marks=pytest.mark.torch)])
def test_other_arrays_hold_the_same_numbers(arrays):
    library = pytest.importorskip({"jax": "jax.numpy"}.get(arrays, arrays))
    env, reference = counting(RichCounter, arrays), counting(RichCounter)
    assert_same(env.reset(seed=1)[0], reference.reset(seed=1)[0])
    action = np.float32([[0], [1], [0]])
    got, expected = env.step(library.asarray(action)), reference.step(action)
    assert {type(x) for x in jax.tree.leaves(got)} == {type(library.zeros(1))}
    assert_same(got[:4], expected[:4])
    assert_same(got[4]["final_obs"]["state"][1], expected[4]["final_obs"][1]["state"])
    assert got[4]["_final_obs"].tolist() == [False, True, False]


@pytest.mark.torch
def test_gymnasiums_conversions_work_through_the_end_of_an_episode():
    torch = pytest.importorskip("torch")
    pytest.importorskip("array_api_compat")
    for env in (vector.NumpyToTorch(counting()), vector.JaxToTorch(counting(arrays="jax"))):
        env.reset()
        *_, info = env.step(torch.tensor([[0.0], [1.0], [0.0]]))
        assert torch.equal(info["final_obs"][1], torch.ones(1))


@pytest.mark.slow
@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs software rendering")
def test_each_env_is_drawn_in_its_own_pose():
    with physics_skipped():
        env = GymnasiumEnv("CartpoleSwingup", 2, render_mode="rgb_array", render_size=(48, 64))
        env.reset()
        state = env.core.state
        env.core.state = state.tree_replace({"data.qpos": state.data.qpos.at[1, 0].set(1.0)})
    first, second = env.render()
    assert first.shape == (48, 64, 3) and first.dtype == np.uint8 and (first != second).any()
    assert_same(env.render([1]), (second,))
    assert env.metadata["render_fps"] == pytest.approx(100)
    with pytest.raises(surefoot.SurefootError, match="from 0 to 1"):
        env.render([2])
    env.close()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GymnasiumEnv(Counter(), 2, arrays="cupy"), "numpy"),
        (lambda: GymnasiumEnv(Counter(), 2, device="cuda:9"), "JAX has no device"),
        (lambda: GymnasiumEnv(Counter(), 2, render_mode="human"), "rgb_array"),
        (lambda: GymnasiumEnv(Counter(), 2, camera=0), "need render_mode"),
        (lambda: GymnasiumEnv(Counter(), 2, render_mode="rgb_array"), "mj_model"),
        (lambda: counting().render(), "render_mode"),
        (lambda: counting().reset(options={"reset_mask": [True]}), "reset_mask"),
        (lambda: counting().reset(seed=[1, 2, 3]), "seed"),
    ],
)
def test_what_cannot_be_applied_is_refused(call, message):
    with pytest.raises(surefoot.SurefootError, match=message):
        call()


@pytest.mark.torch
def test_skrl_learns_through_the_example():
    pytest.importorskip("skrl")
    env = Slider()
    env._config = {"episode_length": 20}
    main = runpy.run_path(str(ROOT / "examples/skrl_cartpole.py"))["main"]
    assert main(env, seed=0, updates=8) > 18  # Standing still earns 13.
