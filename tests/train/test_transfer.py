"""Observation terms, and `init_from` on an env that has more of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import ROOT, arguments, train
from toys import Termed

import surefoot
from surefoot import ObservationTerm, SurefootError, observe
from surefoot.cli import main
from surefoot.runs import checkpoints

TERMED = f"{ROOT}/tests/toys.py:Termed"
MORE = ("wave", "extra", "position")


def test_observe_adds_the_noise_and_then_takes_off_the_offset_and_scales():
    terms = [
        ObservationTerm("b", 2, scale=2, offset=[1, 2]),
        ObservationTerm("a", 1, noise=3, scale=2),
    ]
    readings = {"a": 5, "b": jnp.array([[1], [4]]), "unused": 0}
    assert observe(terms, readings).tolist() == [0, 4, 10]
    noisy = jax.vmap(lambda key: observe(terms, readings, key))(
        jax.random.split(jax.random.key(0), 999)
    )
    np.testing.assert_allclose(noisy.std(axis=0), [0, 0, 6], rtol=0.1)
    with pytest.raises(SurefootError, match="'b' has size 2, and its reading 1"):
        observe(terms, readings | {"b": 1})
    with pytest.raises(SurefootError, match="'a' has no reading"):
        observe(terms, {"b": readings["b"]})


def test_terms_that_do_not_add_up_are_refused_before_training(tmp_path):
    env = Termed()
    env._observe = Termed(MORE)._observe
    with pytest.raises(SurefootError, match="observation_terms has 3 values for 'state'"):
        surefoot.fit(env, "toy", out=tmp_path)


@pytest.mark.parametrize(
    "algorithm",
    [
        "ppo",
        pytest.param("sac", marks=[pytest.mark.slow, pytest.mark.extended]),
        pytest.param("fastsac", marks=[pytest.mark.slow, pytest.mark.extended]),
        pytest.param("rsl", marks=pytest.mark.torch),
    ],
)
def test_the_networks_go_on_as_they_were_with_terms_added_and_moved(algorithm, tmp_path, capsys):
    if algorithm == "rsl":
        pytest.importorskip("rsl_rl")
    shared = {"env": TERMED, "wrappers__observation_history": 2}
    if algorithm != "sac":
        shared["network_factory__value_obs_key"] = "critic"
    old, new = tmp_path / "old", tmp_path / "new"
    train(old, algorithm, **shared)
    log = train(new, algorithm, init_from=old, env_overrides__terms=MORE, **shared)

    def actions(run, terms):
        env = surefoot.ObservationHistory(Termed(terms), 2)
        states = jax.vmap(env.reset)(jax.random.split(jax.random.PRNGKey(0), 8))
        return surefoot.load_policy(run)(jax.vmap(env.step)(states, jnp.ones((8, 1))).obs)

    first, before = checkpoints.folders_in(new)[0], actions(old, ("position", "wave"))
    assert np.ptp(before) > 0.5 and log[-1]["eval/episode_reward"] > 8
    np.testing.assert_allclose(actions(first, MORE), before, atol=1e-4)
    if algorithm == "ppo":  # Its critic reads position, extra, wave, and read wave, position.
        was, now = (
            checkpoints.find(x).arrays()["value/params/hidden_0/kernel"] for x in (old, first)
        )
        np.testing.assert_array_equal(now, [was[2], *np.zeros((3, 8)), was[0], was[1]])

    for changed in ({"env_overrides__terms": ("position", "extra")}, {"env_overrides__scale": 2}):
        assert main(arguments(tmp_path / "no", algorithm, init_from=old, **shared, **changed)) == 2
        assert "which this env lacks" in capsys.readouterr().err
    with pytest.raises(
        SurefootError, match=r"trained on the observation terms position \(1\), wave"
    ):
        surefoot.evaluate(old, env_overrides={"terms": ("wave", "position")})
