"""PPO, APG and SAC are Brax's own: the same arguments, and the same parameters at the end."""

import functools
import inspect

import jax
import pytest
from brax.training.agents.apg import networks as apg_networks
from brax.training.agents.apg import train as apg
from brax.training.agents.ppo import networks as ppo_networks
from brax.training.agents.ppo import train as ppo
from brax.training.agents.sac import networks as sac_networks
from brax.training.agents.sac import train as sac
from commands import RETURN, SHORT, TINY, log_of
from toys import Slider, assert_same

import surefoot
from surefoot import algorithms
from surefoot.core.nested import unflatten
from surefoot.core.trees import named_leaves
from surefoot.runs import checkpoints
from surefoot.wrappers.episode_statistics import EpisodeStatistics

BRAX = {
    "ppo": (ppo.train, ppo_networks.make_ppo_networks),
    "apg": (apg.train, apg_networks.make_apg_networks),
    "sac": (sac.train, sac_networks.make_sac_networks),
}
# Each key that is named here changes the result, so it must reach Brax.
UNUSUAL = {
    "ppo": {
        "entropy_cost": 1e-3,
        "num_updates_per_batch": 3,
        "learning_rate_schedule": "ADAPTIVE_KL",
        "learning_rate_schedule_min_lr": 5e-3,
        "learning_rate_schedule_max_lr": 2e-2,
        "normalize_observations_mode": "ema",
        "normalize_until_count": 1000,
        "use_distributional_critic": True,
        "clipping_epsilon_value": 1.0,
        "network_factory.num_quantiles": 4,
    },
    "apg": {"use_schedule": False, "max_gradient_norm": 0.5, "adam_b": (0.6, 0.9)},
    "sac": {"tau": 0.05, "network_factory.policy_network_layer_norm": True},
}


@pytest.mark.parametrize("name", BRAX)
def test_every_argument_is_a_key_or_says_what_takes_its_place(name):
    algorithm, (train, factory) = algorithms.named(name), BRAX[name]
    unknown = set(inspect.signature(train).parameters) - {*algorithm.keys, *algorithm.not_keys}
    assert unknown == {"network_factory"}
    _, _, _, *options = inspect.signature(factory).parameters
    assert {x for x in options if f"network_factory.{x}" not in algorithm.keys} <= set(
        algorithm.keys
    )


@pytest.mark.parametrize("name", ["ppo", "apg", pytest.param("sac", marks=pytest.mark.slow)])
def test_a_run_ends_with_the_parameters_of_braxs_own_train(name, tmp_path):
    shared = unflatten(TINY[name] | UNUSUAL[name]) | {"seed": 3, "episode_length": 10}
    run = surefoot.fit(Slider(), name, out=tmp_path, faults={"records": 0}, **SHORT | shared)
    assert log_of(run)[-1][RETURN] > 8.5 > log_of(run)[0][RETURN]

    train, factory = BRAX[name]
    options = shared.pop("network_factory")
    options |= {"use_distributional_critic": True} if name == "ppo" else {}
    own = {"differentiable" if name == "apg" else "stagger": True}

    def wrap(env, **kwargs):
        """The same layers as ours, because XLA rounds another program differently."""
        if env is not training_env:
            return surefoot.wrap(env, **kwargs)
        return EpisodeStatistics(surefoot.wrap(env, **kwargs, **own, on_incident=print))

    _, params, _ = train(
        training_env := Slider(),
        eval_env=Slider(),
        wrap_env_fn=wrap,
        network_factory=functools.partial(factory, **options),
        normalize_observations=True,
        **shared,
    )
    expected = named_leaves(dict(zip(("normalizer", "policy", "value"), params, strict=False)))
    ours = checkpoints.find(run).arrays()
    assert_same({key: ours[key] for key in expected}, jax.device_get(expected))


def test_a_trainer_without_an_epoch_is_refused_and_jax_is_left_alone(tmp_path, monkeypatch):
    pmap = jax.pmap
    monkeypatch.setattr(ppo, "train", lambda *_, **__: jax.pmap(abs))
    with pytest.raises(surefoot.SurefootError, match="hands no training_epoch"):
        surefoot.fit(Slider(), out=tmp_path)
    assert jax.pmap is pmap
