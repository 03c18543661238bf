"""What the last release's manual shows keeps working.

`fixtures/released_names.json` has its names, arguments, flags, keys and `info` entries. Add to it
at a release, and take nothing out without a line in the changelog.
"""

import dataclasses
import inspect
import json
import pkgutil
import re

import jax
import pytest
from commands import ROOT
from toys import Counter, keys

import surefoot
from surefoot import algorithms
from surefoot.cli import main
from surefoot.core.nested import flatten

RELEASED = json.loads((ROOT / "tests/fixtures/released_names.json").read_text())
# Each of these has its line in the changelog.
NEW_DEFAULTS = {"on_fault": "auto", "end_on_overflow": True, "recompute": True}
NEW_DEFAULTS |= {"episode_length": None, "action_repeat": None}


def test_names_are_there_and_calls_bind_as_they_did():
    for path, call in RELEASED["names"].items():
        found = pkgutil.resolve_name(path)
        if call is None:
            continue
        signature = inspect.signature(found)
        bound = signature.bind_partial(*call["positional"])
        assert list(bound.arguments) == call["positional"], path
        for name, default in call["defaults"].items():
            expected = repr(NEW_DEFAULTS[name]) if name in NEW_DEFAULTS else default
            assert repr(signature.parameters[name].default) == expected, (path, name)
        required = {x.name for x in signature.parameters.values() if _is_required(x)}
        assert required <= {*call["positional"], "out"}, path  # `fit` takes `out` by name.


def _is_required(parameter):
    return parameter.default is parameter.empty and "VAR" not in parameter.kind.name


def test_results_keep_their_fields():
    for path, names in RELEASED["fields"].items():
        cls = pkgutil.resolve_name(path)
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


@pytest.mark.parametrize("algorithm", RELEASED["keys"])
def test_config_keys_keep_their_defaults_and_are_accepted(algorithm):
    before = RELEASED["shared_keys"] | RELEASED["keys"][algorithm]
    today = {key: NEW_DEFAULTS.get(key.rpartition(".")[2], x) for key, x in before.items()}
    for given, expected in (({"env": "BoxDrop", "impl": "jax"}, today), (before, before)):
        now = json.loads(json.dumps(flatten(algorithms.named(algorithm).resolve(given))))
        assert {key: now[key] for key in before} == expected


def test_info_and_metrics_keep_their_keys():
    env = Counter()
    env.mjx_model = {"mass": jax.numpy.ones(())}
    env = surefoot.wrap(
        env,
        randomization_fn=lambda _, rng: ({"mass": jax.numpy.ones(len(rng))}, {"mass": 0}),
        metrics_by_source=True,
    )
    state = jax.eval_shape(lambda rng: env.step(env.reset(rng), jax.numpy.zeros((3, 1))), keys(3))
    assert set(RELEASED["info"]) <= set(state.info)
    assert set(RELEASED["metrics"]) <= set(state.metrics)
    assert set(RELEASED["episode_metrics"]) <= set(state.info["episode_metrics"])
