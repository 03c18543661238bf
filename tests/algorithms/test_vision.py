"""Envs that render with Warp, and PPO on images."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import RETURN, TINY, error_of, log_of
from toys import Slider, keys, rollout

import surefoot
from surefoot import algorithms
from surefoot.cli import main

SMALL = {"cnn_output_channels": (4,), "cnn_kernel_size": (2,), "cnn_stride": (2,)}


class Seen(Slider):
    """The position shows only as the brightness of an image."""

    def _observe(self, x):
        return {"pixels/view": jnp.full((4, 4, 1), x - 100), "clock": jnp.zeros(1)}


def test_either_vision_key_turns_on_the_other_with_playgrounds_settings():
    ppo = algorithms.named("ppo")
    config, other = (
        ppo.resolve({"env": "CartpoleBalance", key: True})
        for key in ("vision", "env_overrides.vision")
    )
    assert config.to_dict() == other.to_dict()
    assert (config.impl, config.network_factory.cnn_output_channels) == ("warp", (16, 32))
    with pytest.raises(surefoot.SurefootError, match="does nothing with vision=False"):
        ppo.resolve({"env": "CartpoleBalance", "network_factory.cnn_max_pool": True})
    with pytest.raises(surefoot.SurefootError, match="CheetahRun has no vision"):
        surefoot.envs.load("CheetahRun", vision=True)


@pytest.mark.slow
def test_ppo_learns_from_images_and_the_policy_is_guarded(tmp_path, capsys):
    settings = TINY["ppo"] | {f"network_factory.{k}": x for k, x in SMALL.items()}
    run = surefoot.fit(
        Seen(), out=tmp_path, vision=True, episode_length=10, num_evals=2, **settings
    )
    assert log_of(run)[-1][RETURN] > 8.5 > log_of(run)[0][RETURN]
    images = np.broadcast_to(np.array([-0.7, 0.7, np.nan]).reshape(3, 1, 1, 1), (3, 4, 4, 1))
    actions, flags = surefoot.load_policy(run).with_flag({"pixels/view": images})
    assert np.sign(actions).ravel().tolist() == [1, -1, 0] and flags.tolist() == [0, 0, 1]
    assert "no policy with vision" in error_of(["export", run], capsys)
    with pytest.raises(surefoot.SurefootError, match="vision"):
        surefoot.fit(
            Seen(), "sac", out=tmp_path / "sac", network_factory={"policy_obs_key": "pixels/view"}
        )


@pytest.mark.slow
def test_a_batch_of_any_size_is_rendered_and_a_reset_shows_the_new_start():
    def cartpole(worlds):
        overrides = {"vision": True, "vision_config.cam_res": (32, 32)}
        return surefoot.envs.load("CartpoleSwingup", num_envs=worlds, **overrides)

    exact, actions = cartpole(5), jnp.ones((3, 5, 1))
    expected = jax.jit(jax.vmap(exact.reset))(keys(5)).obs["pixels/view_0"]
    assert len({image.tobytes() for image in np.asarray(expected)}) > 2
    first, states = rollout(surefoot.wrap(cartpole(2), 2, starts="cached"), actions)
    np.testing.assert_allclose(first.obs["pixels/view_0"], expected, atol=1e-6)
    np.testing.assert_allclose(states.obs["pixels/view_0"][1], expected, atol=1e-6)
    assert not states.info["fault"].any()


@pytest.mark.slow
def test_the_command_trains_and_evaluates_playgrounds_cartpole(tmp_path, capsys):
    flags = ["--config.vision", "--config.env_overrides.vision_config.cam_res=16,16", "--trial"]
    flags += ["--config.num_timesteps=160", "--config.num_evals=1"]
    assert main(["ppo", "--config", "CartpoleBalance", "--out", str(tmp_path), *flags]) == 0
    assert "pixels/view_0 (16 x 16 x 3); convolutions 16, 32" in capsys.readouterr().out
    assert log_of(tmp_path)[-1]["training/faults"] == 0
    report = surefoot.evaluate(tmp_path, episodes=3)
    assert report["return_mean"] == pytest.approx(log_of(tmp_path)[-1][RETURN], rel=0.2)
