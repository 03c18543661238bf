"""The `wrappers` section: what it builds, and that runs and records build it again."""

import json

import numpy as np
import onnxruntime
import pytest
from commands import SLIDER, arguments, error_of, settings, train
from toys import Slider, keys

import surefoot
from surefoot.cli import main
from surefoot.upstream import envs

OWN = """
import surefoot
class Bonus(surefoot.Wrapper):
    def __init__(self, env, size=1.0):
        super().__init__(env)
        self.size = size
    def step(self, state, action):
        state = super().step(state, action)
        return state.replace(reward=state.reward + self.size)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrapped")
    (folder / "own.py").write_text(OWN)
    wrappers = {"action_delay": "0,1", "observation_history": 2, "observation_noise": 0.01}
    wrappers |= {"own": f"{folder}/own.py:Bonus", "own_arguments.Bonus.size": 100}
    options = {f"wrappers.{key}": value for key, value in wrappers.items()}
    inject = {"faults.inject.rate": 0.1, "faults.inject.source": "obs", "faults.inject.within": 5}
    train(folder / "run", **options, **inject, faults__max_share=1)
    return folder / "run"


def test_evaluation_builds_them_again(run):
    clean = {"faults": {"inject": {"rate": 0}}}
    assert surefoot.evaluate(run, **clean)["return_mean"] == pytest.approx(1005, abs=6)
    never = surefoot.evaluate(run, wrappers={"action_delay": 10, "own": ()}, **clean)
    assert never["return_mean"] == pytest.approx(6.7, abs=2)
    assert surefoot.load_policy(run).make_env().reset(keys(1)[0]).obs.shape == (2,)
    with pytest.raises(surefoot.SurefootError, match="observation_history=2, and this config"):
        surefoot.evaluate(run, wrappers={"observation_history": 3})


def test_a_given_envs_wrappers_take_the_place_of_their_like(run):
    given = surefoot.ObservationDelay(surefoot.ActionDelay(Slider(), 9), 2)
    layers = list(envs.layers(surefoot.load_policy(run).make_env(given)))
    delays = [(type(x).__name__, x.steps) for x in layers if "steps" in vars(x)]
    assert delays == [("ActionDelay", (9, 9)), ("ObservationDelay", (2, 2))]
    with pytest.raises(surefoot.SurefootError, match="also set by a wrapper"):
        surefoot.evaluate(run, surefoot.Wrapper(given), wrappers={"action_delay": 0})


def test_a_sweep_may_begin_with_its_wrapper_off(run, capsys):
    command = ["eval", str(run), "--config.wrappers.observation_delay_keys=state"]
    assert "does nothing until" in error_of(command, capsys)
    assert main([*command, "--sweep", "wrappers.observation_delay=0"]) == 0


def test_a_fault_under_them_is_replayed(run, capsys):
    assert main(["explain", str(run), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["reproduced"] and "Bonus" not in str(report["notes"])


def test_the_export_states_the_history_and_the_delay(run, capsys):
    assert "of training" in error_of(["export", run, "--config.wrappers.action_delay=7"], capsys)
    assert main(["export", str(run)]) == 0
    metadata = onnxruntime.InferenceSession(run / "policy.onnx").get_modelmeta().custom_metadata_map
    assert {key: x for key, x in metadata.items() if key not in ("step", "obs_key")} == {
        "obs_size": "2",
        "action_size": "1",
        "observation_history": "2",
        "action_delay": "[0, 1]",
    }


def test_a_sweep_gives_each_values_own_evaluation(run, capsys):
    command = ["eval", str(run), "--config.faults.inject.rate=0"]
    assert main([*command, "--json", "--sweep", "wrappers.action_delay=0, [0,3], 10"]) == 0
    printed = capsys.readouterr()
    rows = json.loads(printed.out)["rows"]
    assert [row["value"] for row in rows] == [0, [0, 3], 10]
    assert f"{rows[2]['return_mean']:.1f}" in printed.err.splitlines()[-1]
    assert main([*command, "--json", "--config.wrappers.action_delay=10"]) == 0
    assert json.loads(capsys.readouterr().out)["return_mean"] == rows[2]["return_mean"]
    assert len({row["return_mean"] for row in rows}) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sweep seed", "KEY=a,b,c"),
        ("--sweep seed=1,,2", "KEY=a,b,c"),
        ("--sweep wrappers.action_dealy=1,2", "wrappers.action_delay"),
        ("--sweep wrappers.action_delay=1,-2", "0 or more"),
        ("--sweep learning_rate=1,2", "only for training"),
        ("--sweep seed=1,2 --config.seed=3", "both swept and set"),
        ("--sweep seed=1,2 --sweep episode_length=1,2", "one key"),
        ("--sweep seed=1,2 --video", "not allowed"),
        (f"--sweep seed={'1,' * 101}", "at most 100"),
    ],
    ids=range(9),
)
def test_a_bad_sweep_is_refused_before_any_episode(run, flags, message, capsys, monkeypatch):
    monkeypatch.delattr("surefoot.policy.evaluation.Evaluator")
    assert message in error_of(["eval", run, *flags.split()], capsys)


def test_wrappers_around_an_object_become_the_runs_keys(tmp_path, capsys):
    env = surefoot.ObservationHistory(surefoot.ActionDelay(surefoot.envs.load(SLIDER), 1), 3)
    run = surefoot.fit(env, "toy", out=tmp_path, **settings(num_timesteps=16))
    assert "ActionDelay(steps=[1, 1]), ObservationHistory(length=3)" in capsys.readouterr().out
    assert json.loads((run / "config.json").read_text())["wrappers"]["action_delay"] == [1, 1]
    rebuilt, given = (surefoot.evaluate(run, x)["return_mean"] for x in (None, env))
    assert np.isclose(rebuilt, given)
    with pytest.raises(surefoot.SurefootError, match="also set by a wrapper"):
        surefoot.fit(surefoot.ActionDelay(Slider(), 1), out=run, wrappers={"action_delay": 2})


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("action_delay", "0.5", "whole number"),
        ("action_delay", "1,2,3", "the least and the most"),
        ("observation_noise.state[4:6]", "0.1", "not within"),
        ("push_interval", "10", "until wrappers.push_strength is set"),
        ("push_strength", "1", "mj_model"),
        ("own", "Bonus", "path/to/file.py:Class"),
        ("own_arguments.Bonus.size", "1", "must be a class in wrappers.own"),
    ],
)
def test_bad_settings_leave_no_run(key, value, message, tmp_path, capsys):
    assert message in error_of(arguments(tmp_path / "run", **{f"wrappers.{key}": value}), capsys)
    assert not (tmp_path / "run").exists()
