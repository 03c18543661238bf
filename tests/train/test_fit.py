"""`surefoot.fit`, and what can be done with its runs."""

import json
import signal

import jax
import jax.numpy as jnp
import pytest
from commands import (
    RETURN,
    SHORT,
    SLIDER,
    TINY,
    error_of,
    log_of,
    resume,
    settings,
    signalled_in,
)
from toys import Counter, Drifter, RichCounter, Slider, assert_same

import surefoot
from surefoot.cli import main
from surefoot.runs import checkpoints

pytestmark = pytest.mark.slow  # These train whole runs.


class Bonus(surefoot.Wrapper):
    """Adds the model's mass to each reward."""

    def __init__(self, mass=0.0):
        super().__init__(Slider())
        self.env.mjx_model = {"mass": jnp.float32(mass)}

    def step(self, state, action):
        state = super().step(state, action)
        return state.replace(reward=state.reward + self.mjx_model["mass"])


def heavy(model, rng):
    return {"mass": model["mass"] + jnp.full(len(rng), 10.0)}, {"mass": 0}


def fit(env, out, **overrides):
    return surefoot.fit(env, "toy", out=out, **settings(**overrides))


def test_an_object_trains_as_its_name_does_and_the_run_works_like_any_other(tmp_path, capsys):
    named, run = fit(SLIDER, str(tmp_path / "named")), fit(Slider(), tmp_path / "object")
    assert named == tmp_path / "named"
    assert_same(checkpoints.find(run).learner(), checkpoints.find(named).learner())
    policy = surefoot.load_policy(run)
    assert policy([99.0]) > 0 > policy([101.0])
    assert main(["export", str(run)]) == main(["plot", str(run), "--out", str(run / "a.png")]) == 0

    report = surefoot.evaluate(run, Slider(), episodes=8, episode_length=5)
    assert (report["episodes"], report["length_mean"]) == (8, 5)
    assert (
        report["return_mean"]
        == surefoot.evaluate(named, episodes=8, episode_length=5)["return_mean"]
    )
    for command in (["eval", run], resume(run, "num_timesteps=2560")):
        line = error_of(command, capsys)
        assert "env is a Python object, Slider" in line and "--config.env=" in line
    with pytest.raises(surefoot.SurefootError, match="cannot be rebuilt"):
        policy.make_env()
    assert policy.make_env(Slider()).episode_length == 10

    surefoot.fit(Slider(), "toy", out=run, resume=True, num_timesteps=2560)
    assert main(resume(named, "num_timesteps=2560")) == 0
    assert_same(checkpoints.find(run).learner(), checkpoints.find(named).learner())
    assert main(["eval", str(run), f"--config.env={SLIDER}"]) == 0


def test_a_loaded_env_is_stored_by_name_until_it_is_changed(tmp_path):
    def stored(env, name):
        run = fit(env, tmp_path / name, target_return=-1e9)
        return json.loads((run / "config.json").read_text())

    env = surefoot.envs.load(SLIDER, defect="constant")
    config = stored(env, "loaded")
    assert config["env"].endswith("/toys.py:Slider")
    assert config["env_overrides"] == {"defect": "constant"}
    assert surefoot.evaluate(tmp_path / "loaded")["return_min"] == 10
    env.defect = None
    assert stored(env, "changed")["env"] == "<object Slider>"


def test_an_evaluation_env_and_a_randomizer_are_applied(tmp_path, capsys):
    run = fit(Bonus(), tmp_path, eval_env=Bonus(100), randomization_fn=heavy)
    last = log_of(run)[-1]
    assert 10 < last["training/reward"] < 11 and 1100 < last[RETURN] < 1110
    assert 100 < surefoot.evaluate(run, Bonus(), randomization_fn=heavy)["return_mean"] < 110
    assert surefoot.evaluate(run, Bonus(), randomization="off")["return_mean"] < 10
    with pytest.raises(surefoot.SurefootError, match="randomization_fn is a Python object, heavy"):
        surefoot.evaluate(run, Bonus())
    command = ["eval", run, "--config.randomization=off"]
    assert "eval_env is a Python object, Bonus(Slider)" in error_of(command, capsys)


def test_explain_takes_the_object_that_fit_was_given(tmp_path, capsys):
    env = type("InANotebook", (Slider,), {"__module__": "__main__"})()
    inject = {"rate": 1, "source": "reward", "within": 1}
    with pytest.raises(surefoot.SurefootError, match="recent episodes ended in a fault"):
        fit(env, tmp_path, faults={"inject": inject})
    assert surefoot.explain(tmp_path, env).origin.file.endswith("inject.py")
    assert "surefoot.explain(record, env=your_env)" in error_of(["explain", tmp_path], capsys)


def test_ctrl_c_saves_the_run_and_then_interrupts_the_program(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with pytest.raises(KeyboardInterrupt), signalled_in(2, signal.SIGINT):
        fit(Slider(), tmp_path)
    assert surefoot.load_policy(tmp_path).step == 256


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Slider, {}, "must be an env's name, or an object"),
        (surefoot.Batch(Counter()), {}, "already batched"),
        (Slider(), {"impl": "warp"}, "impl='warp' cannot be applied to a Slider"),
        (Slider(), {"env_overrides": {"defect": "constant"}}, "already built"),
        (Slider(), {"eval_env": RichCounter()}, "eval_env has 4 observations"),
        (Slider(), {"sede": 1}, "Did you mean 'seed'"),
        (Slider(), {"network_factory": dict}, "is a section"),
        (Slider(), {"algorithm": "pop"}, "Did you mean 'ppo'"),
        (Slider(), {"randomization_fn": 3}, "must be a function"),
        (Bonus(), {"randomization_fn": heavy, "randomization": "off"}, "would never call"),
        (Slider(), {"xla": {"deterministic": True}}, "Too late"),
    ],
)
def test_mistakes_are_named_and_leave_no_folder(env, options, message, tmp_path):
    jax.devices()
    with pytest.raises(surefoot.SurefootError, match=message):
        surefoot.fit(env, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["ppo", pytest.param("sac", marks=pytest.mark.slow)])
def test_runaways_are_counted_in_the_log_and_kept_from_the_normalizer(name, tmp_path):
    class Privileged(Drifter):
        def reset(self, rng):
            return (state := super().reset(rng)).replace(obs={"state": state.obs, "x": state.data})

        def step(self, state, action):
            state = super().step(state, action)
            return state.replace(obs={"state": state.obs, "x": state.data})

    settings = SHORT | TINY[name] | {"episode_length": 10, "faults.records": 0}
    run = surefoot.fit(Privileged(growth=1.5, share=0.05), name, out=tmp_path, **settings)
    last, arrays = log_of(run)[-1], checkpoints.find(run).arrays()
    assert last["training/faults"] == 0  # They all reach the time limit first.
    assert 0.01 < last["training/runaways"] / (last["step"] / 10) < 0.06
    assert last["training/left_out"] > 2 * last["training/runaways"]
    assert max(x.max() for key, x in arrays.items() if key.startswith("normalizer/std")) < 0.8
