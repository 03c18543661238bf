"""Runs the `surefoot` command, in this process or in another."""

import json
import os
import subprocess
import sys
from pathlib import Path

from surefoot.cli import main

ROOT = Path(__file__).parents[1]
SLIDER = f"{ROOT}/tests/toys.py:Slider"
TINY = {
    "ppo": {
        "num_timesteps": 12_800,
        "num_envs": 32,
        "batch_size": 16,
        "num_minibatches": 2,
        "unroll_length": 10,
        "learning_rate": 0.01,
        "discounting": 0.8,
        "network_factory.policy_hidden_layer_sizes": (8,),
        "network_factory.value_hidden_layer_sizes": (8,),
    },
    "apg": {
        "policy_updates": 40,
        "num_envs": 16,
        "horizon_length": 10,
        "learning_rate": 0.02,
        "network_factory.hidden_layer_sizes": (8,),
    },
}


def arguments(out, algorithm="ppo", env=SLIDER, **overrides):
    """A short run's command line. A double underscore in a keyword stands for a dot."""
    settings = {"episode_length": 10, "num_evals": 3, "num_eval_envs": 16} | TINY[algorithm]
    settings |= {key.replace("__", "."): value for key, value in overrides.items()}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    return [algorithm, "--config", env, "--out", str(out), *flags]


def train(out, algorithm="ppo", **overrides):
    assert main(arguments(out, algorithm, **overrides)) == 0
    return log_of(out)


def log_of(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def start(command, program=("-m", "surefoot"), **environment):
    return subprocess.Popen(
        [sys.executable, *program, *map(str, command)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0, timeout=400):
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def error_of(command, capsys):
    """Runs a command that must fail, and returns its one line."""
    capsys.readouterr()
    assert main([str(part) for part in command]) == 2
    (line,) = [x for x in capsys.readouterr().err.splitlines() if "surefoot: warning" not in x]
    assert line.startswith("surefoot: error: ")
    return line
