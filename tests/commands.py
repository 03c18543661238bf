"""Runs the `surefoot` command, in this process or in another."""

import contextlib
import itertools
import json
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import pytest
import warp

from surefoot import algorithms
from surefoot.cli import main
from surefoot.runs import checkpoints
from surefoot.train import runtime

ROOT = Path(__file__).parents[1]
SLIDER, LEVELS = (f"{ROOT}/tests/toys.py:{name}" for name in ("Slider", "SliderLevels"))
PLANTED = f"{ROOT}/tests/planted.py:Planted"
RETURN = "eval/episode_reward"
WARP_IN_CI = ["warp", pytest.param("jax", marks=pytest.mark.extended)]  # JAX compiles for longer.
AND_C = [*WARP_IN_CI, "c"]
C_IN_CI = ["c", *(pytest.param(x, marks=pytest.mark.extended) for x in ("jax", "warp"))]
SHORT = {"episode_length": 10, "num_evals": 3, "num_eval_envs": 16}
TINY = {
    "toy": {},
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
    "shac": {
        "num_timesteps": 3840,
        "num_envs": 16,
        "horizon_length": 4,
        "learning_rate": 0.02,
        "critic_learning_rate": 0.02,
        "discounting": 0.8,
        "critic_steps": 4,
        "decay_steps": 3840,
        "network_factory.policy_hidden_layer_sizes": (8,),
        "network_factory.value_hidden_layer_sizes": (8,),
    },
    "fastsac": {
        "num_timesteps": 6400,
        "num_envs": 16,
        "unroll_length": 8,
        "batch_size": 64,
        "max_replay_size": 2048,
        "learning_rate": 0.003,
        "critic_learning_rate": 0.01,
        "discounting": 0.8,
        "network_factory.policy_hidden_layer_sizes": (16,),
        "network_factory.value_hidden_layer_sizes": (32,),
    },
    "rsl": {
        "max_iterations": 16,
        "num_envs": 32,
        "num_steps_per_env": 10,
        "num_learning_epochs": 2,
        "learning_rate": 0.01,
        "gamma": 0.8,
        "network_factory.policy_hidden_layer_sizes": (8,),
        "network_factory.value_hidden_layer_sizes": (8,),
    },
    "sac": {
        "num_timesteps": 6400,
        "num_envs": 16,
        "batch_size": 32,
        "grad_updates_per_step": 2,
        "min_replay_size": 64,
        "max_replay_size": 1024,
        "learning_rate": 0.01,
        "discounting": 0.8,
        "reward_scaling": 10,
        "network_factory.hidden_layer_sizes": (16,),
    },
}

# A child is forked from a process that has imported these, which takes ten seconds.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["surefoot.train.launch", "surefoot.algorithms.ppo", "pytest"])


def quicken():
    """Adds the toy algorithm, and spares Warp from optimizing its kernels."""
    algorithms.ALGORITHMS["toy"] = algorithms.Entry("toy_algorithm:Greedy", "Train a toy.")
    warp.config.optimization_level = 0
    runtime.TICK_SECONDS = 3600  # Or what a command prints would depend on the machine's speed.


def settings(algorithm="toy", **overrides):
    """A short run's. A double underscore in a keyword stands for a dot."""
    return SHORT | TINY[algorithm] | {k.replace("__", "."): v for k, v in overrides.items()}


def arguments(out, algorithm="toy", env=SLIDER, **overrides):
    flags = [f"--config.{key}={value}" for key, value in settings(algorithm, **overrides).items()]
    return [algorithm, "--config", env, "--out", str(out), *flags]


def resume(run, *flags, algorithm="toy"):
    return [algorithm, "--out", str(run), "--resume", *(f"--config.{flag}" for flag in flags)]


def train(out, algorithm="toy", **overrides):
    assert main(arguments(out, algorithm, **overrides)) == 0
    return log_of(out)


def log_of(run, name="metrics.jsonl"):
    return [json.loads(line) for line in (Path(run) / name).read_text().splitlines()]


def without_times(log):
    timed = ("sps", "walltime", "_time")
    return [{k: v for k, v in line.items() if not k.endswith(timed)} for line in log]


def whole_state(run):
    latest = checkpoints.find(run)
    return latest.step, latest.learner(), latest.rollout_state().arrays_of(0)


@contextlib.contextmanager
def signalled_in(which, number=signal.SIGTERM, algorithm="toy"):
    """Sends this process the signal, in that epoch of the block, counting from 1."""
    kind, count = type(algorithms.named(algorithm)), itertools.count(1)

    def start(self, job, plain=kind.start):
        trainer = plain(self, job)

        def epoch(*args):
            result = trainer.epoch(*args)
            if next(count) == which:
                signal.raise_signal(number)
            return result

        return trainer._replace(epoch=epoch)

    with mock.patch.object(kind, "start", start):
        yield


def stop_after(epochs, command):
    """The signal comes in the epoch after these, which the run finishes too."""
    with signalled_in(epochs + 1, algorithm=command[0]):
        assert main(command) == 0


def first_lines(command, capsys):
    """What a training command says before it compiles anything."""
    kind = type(algorithms.named(command[0]))
    with mock.patch.object(kind, "start", side_effect=KeyboardInterrupt):
        assert main([str(part) for part in command]) == 130
    return capsys.readouterr().out


def error_of(command, capsys):
    """Runs a command that must fail, and returns its one line."""
    capsys.readouterr()
    assert main([str(part) for part in command]) == 2
    lines = capsys.readouterr().err.splitlines()
    (line,) = [x for x in lines if not x.startswith("surefoot: warning")]
    assert line.startswith("surefoot: error: ")
    return line


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Child:
    """A process that writes to a file. A pipe that nobody reads would fill up and block it."""

    def __init__(self):
        self._output = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115

    @property
    def output(self):
        return Path(self._output.name).read_text()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait_for(self, condition, timeout=400):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.status is None or condition(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.002)

    def finish(self, status=0):
        with self:
            self.wait_for(lambda: self.status is not None)
        assert self.status == status, self.output
        return self.output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self.wait_for(lambda: self.status is not None)

    @property
    def pid(self):
        return self._process.pid


class Fresh(Child):
    """A new interpreter, for what depends on how a process begins or ends."""

    def __init__(self, command, program=("-m", "surefoot"), **environment):
        super().__init__()
        self._process = subprocess.Popen(
            [sys.executable, *map(str, program), *map(str, command)],
            env=os.environ | environment,
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )

    @property
    def status(self):
        return self._process.poll()


class Forked(Child):
    """The command, or a script, in a process whose JAX has not started. `options` are JAX's."""

    def __init__(self, command=(), script=None, **options):
        super().__init__()
        own = (list(map(str, command)), script, options, self._output.name)
        self._process = _FORKS.Process(target=_in_child, args=own, daemon=True)
        self._process.start()

    @property
    def status(self):
        return self._process.exitcode


def _in_child(command, script, options, output):
    with open(output, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    for name, value in options.items():
        jax.config.update(f"jax_{name}", value)
    quicken()
    if script:
        runpy.run_path(str(script), run_name="__main__")
    else:
        sys.exit(main(command))
