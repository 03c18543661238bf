"""The benchmarks run, and the manual names each. Their figures are not tested."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest
from commands import ROOT

TRIALS = [
    "step --envs cartpole --variants unroll scan records bare full_reset recipe",
    "update",
    "startup",
    "backends --envs CartpoleBalance",
    "gpu --parts cartpole",
    "nans --tasks cartpole",
    "runaways --tasks gantry --rows unguarded recipe --seeds 0",
    "avoidance --trainers wrap ppo --tasks aim --seeds 0",
    "rsl --seeds 0",
    "delay",
    "shac --runs swingup-shac",
    "fastsac --tasks cartpole joystick --seeds 0",
    "go1 --impls c",
    "joystick --seeds 0",
    "stairs --seeds 0",
    "report --seeds 0",
    "terrain",
    "gradients",
    "healthy --envs CartpoleBalance",
    "catalogue --envs CartpoleBalance --impl c",
]


def output_of(arguments, folder):
    command = [sys.executable, "-m", "benchmarks", *arguments.split()]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_benchmark_has_a_trial_and_a_place_in_the_manual(tmp_path):
    names = set(re.findall(r"^    (\w+)", output_of("--help", tmp_path), re.MULTILINE))
    page = (ROOT / "docs/benchmarks.md").read_text()
    assert names == {trial.split()[0] for trial in TRIALS}
    assert names == set(re.findall(r"`python -m benchmarks ([a-z]\w*)", page))


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.split()[0])
def test_a_trial_prints_its_table(trial, tmp_path):
    if trial.startswith("rsl") and not importlib.util.find_spec("rsl_rl"):
        pytest.skip("needs the rsl extra")
    assert re.search(r"--- \|\n\|.*\d", output_of(f"{trial} --trial", tmp_path))
