"""What release 0.1.0 offered keeps working. `fixtures/release_0_1_0.json` is never rewritten."""

import dataclasses
import importlib
import inspect
import json
import re

import jax
import pytest
from commands import ROOT
from toys import Counter, keys

import surefoot
from surefoot import algorithms
from surefoot.cli import main
from surefoot.core.nested import flatten

RELEASED = json.loads((ROOT / "tests/fixtures/release_0_1_0.json").read_text())
# These have new defaults, each with its line in the changelog.
NEW_DEFAULTS = {"episode_length": "None", "action_repeat": "None"}
NEW_DEFAULTS |= {"on_fault": "'auto'", "end_on_overflow": "True"}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def found(path):
    module, _, attributes = path.partition(":")
    value = importlib.import_module(module)
    for name in attributes.split("."):
        value = getattr(value, name)
    return value


def parameters(fn):
    """Each one's name, kind and default."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(fn).parameters.values()
    ]


def fullest_state():
    env = Counter()
    env.mjx_model = {"mass": jax.numpy.ones(())}
    env = surefoot.wrap(
        surefoot.InjectFaults(env, 0.1, "obs"),
        action_repeat=2,
        randomization_fn=lambda _, rng: ({"mass": jax.numpy.ones(len(rng))}, {"mass": 0}),
        stagger=True,
        metrics_by_source=True,
        record_faults=surefoot.FaultRecorder("unused", history=2),
    )
    return jax.eval_shape(lambda rng: env.step(env.reset(rng), jax.numpy.zeros((3, 1))), keys(3))


def test_names_are_still_exported():
    for module, names in RELEASED["exports"].items():
        assert set(names) <= set(importlib.import_module(module).__all__)


def test_every_call_still_binds_as_it_did():
    for path, before in RELEASED["signatures"].items():
        now = parameters(found(path))
        before = [[name, kind, NEW_DEFAULTS.get(name, default)] for name, kind, default in before]
        positional = [p for p in before if p[1] in POSITIONAL]
        assert now[: len(positional)] == positional, path
        assert all(p in now for p in before), path
        assert all(p[2] is not None or "VAR" in p[1] for p in now if p not in before), path


def test_results_keep_their_fields():
    for path, names in RELEASED["fields"].items():
        cls = found(path)
        now = getattr(cls, "_fields", None) or [field.name for field in dataclasses.fields(cls)]
        assert list(now[: len(names)]) == names, path
    assert RELEASED["faults"].items() <= {x.name: x.value for x in surefoot.Fault}.items()
    assert set(RELEASED["envs"]) <= set(surefoot.envs.catalogue())


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    usage = capsys.readouterr().out.partition("\n\n")[0]
    assert set(RELEASED["flags"][command]) <= set(re.findall(r"--[\w-]+", usage))


@pytest.mark.parametrize("algorithm", RELEASED["config"])
def test_config_keys_keep_their_defaults_and_are_accepted(algorithm):
    before = RELEASED["config"][algorithm]
    new = {"faults.on_fault": "auto", "faults.end_on_overflow": True}
    for given, expected in (({"env": "BoxDrop", "impl": "jax"}, before | new), (before, before)):
        now = json.loads(json.dumps(flatten(algorithms.named(algorithm).resolve(given))))
        assert {key: now[key] for key in before} == expected


def test_info_and_metrics_keep_their_keys():
    state = fullest_state()
    assert set(RELEASED["info"]) <= set(state.info)
    assert set(RELEASED["metrics"]) <= set(state.metrics)
    assert set(RELEASED["episode_metrics"]) <= set(state.info["episode_metrics"])
