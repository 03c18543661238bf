"""Runs in each stored format go on. The fixtures are never written again."""

import json
import shutil
import warnings

import numpy as np
import on_disk
import pytest
from commands import LEVELS, ROOT, SLIDER, log_of, resume
from legged import scene
from toys import assert_same, physics_skipped

import surefoot
from surefoot.cli import main
from surefoot.diagnose import rebuilding
from surefoot.faults import records

FIXTURES = ROOT / "tests/fixtures"
KERNEL = "policy/params/hidden_0/kernel"


def resumed(name, tmp_path, *flags):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    before = on_disk.folders(run)[-1]
    algorithm = on_disk.header(before)["config"]["algorithm"]
    assert main(resume(run, *flags, algorithm=algorithm)) == 0
    assert_same(on_disk.arrays(before), on_disk.arrays(FIXTURES / name))
    assert log_of(run)[:-1] == log_of(FIXTURES / name)
    return before, on_disk.folders(run)[-1]


def tells_only_of_new_defaults(err):
    return all("Using the recorded values" in line for line in err.splitlines())


@physics_skipped()
def test_format_1_resumes_from_its_networks_and_its_fault_is_explained(tmp_path, capsys):
    flags = ["num_timesteps=1507329", "num_eval_envs=4", "learning_rate=1e-9"]
    before, after = resumed("run_v1", tmp_path, *flags)
    assert "format 1 holds only the networks" in capsys.readouterr().err
    assert (
        int(after.name) == on_disk.arrays(after)["normalizer/count/lo"] == int(before.name) + 8192
    )
    np.testing.assert_allclose(
        on_disk.arrays(after)[KERNEL], on_disk.arrays(before)[KERNEL], atol=1e-6
    )
    assert on_disk.header(after)["totals"]["training/faults"] >= 48
    assert surefoot.explain(tmp_path / "run").origin.file.endswith("inject.py")


def test_format_1_resumes_apg_at_its_decayed_learning_rate(tmp_path):
    flags = [f"env={SLIDER}", "policy_updates=21"]
    before, after = resumed("run_v1_apg", tmp_path, *flags)
    # Adam's first step moves a weight by just the learning rate.
    change = np.abs(on_disk.arrays(after)[KERNEL] - on_disk.arrays(before)[KERNEL]).max()
    assert change == pytest.approx(0.02 * 0.9**20, rel=1e-2)


def test_format_2_resumes_with_its_optimizer_and_its_curriculum(tmp_path, capsys):
    flags = [f"env={LEVELS}", "num_timesteps=12801"]
    before, after = resumed("run_v2", tmp_path, *flags)
    assert not capsys.readouterr().err
    # The 41 updates are rounded up to whole epochs, as in an unbroken run.
    assert (
        int(after.name) == 42 * 320
        and on_disk.arrays(after)["learner/optimizer_state/0/count"] == 42 * 4 * 2
    )
    old, new = (on_disk.rollout_arrays(x)["envs/info/level"] for x in (before, after))
    assert (new >= old).all() and old.min() > 10


def test_format_2_of_a_joystick_resumes_on_the_robot_that_it_keeps(tmp_path, capsys):
    before, after = resumed("run_v2_joystick", tmp_path, "num_timesteps=1280")
    assert int(after.name) > int(before.name) and tells_only_of_new_defaults(
        capsys.readouterr().err
    )
    for key in ("observation_terms", "deployment"):
        assert on_disk.header(after)[key].items() >= on_disk.header(before)[key].items()


@physics_skipped()
def test_a_joystick_from_before_the_scan_gets_none_in_a_scene_with_a_step(tmp_path):
    step = '<geom type="plane" size="0 0 1"/><geom type="box" size=".2 1 .1" pos="1 0 0"/>'
    with pytest.warns(surefoot.SurefootWarning, match="Using the recorded"):
        found = surefoot.evaluate(
            FIXTURES / "run_v2_joystick", env_overrides={"xml": str(scene(tmp_path, step))}
        )
    assert found["length_mean"] > 0


def test_a_joystick_that_trained_on_its_xml_scores_as_it_did_on_its_kept_robot(tmp_path, capsys):
    """That has six digits, and the XML had eight."""
    run = FIXTURES / "run_v2_kept_robot"
    assert main(["eval", str(run), "--json", "--episodes=2048"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["return_mean"] == pytest.approx(0.305, abs=0.01)
    assert tells_only_of_new_defaults(err)
    before, after = resumed(run.name, tmp_path, "num_timesteps=1280")
    assert int(after.name) == 1280 and tells_only_of_new_defaults(capsys.readouterr().err)
    kept = json.loads((tmp_path / "run/env_config.json").read_text())
    assert kept["reward_weights"]["alive"] == 5 and not kept["positive_reward"]
    old, new = (on_disk.header(x)["deployment"] for x in (before, after))
    assert new.items() >= old.items()
    record = records.read_record(tmp_path / "run/faults/fault-0000.npz")
    env = rebuilding.env_of(record, None, notes := [])
    assert env.mj_model.nmesh == 1 and not notes and surefoot.explain(record.path).reproduced
    assert env.mjx_model.geom_priority.tolist() == record.saved_model().geom_priority.tolist()


def test_a_run_with_fingerprints_for_paths_finds_its_code_from_its_own_folder(tmp_path, capsys):
    run = FIXTURES / "run_v2_portable"
    assert on_disk.header(run)["config"]["env"].endswith("/../../toys.py:Slider")
    surefoot.trust(ROOT / "tests/toys.py")
    with warnings.catch_warnings(action="ignore"):  # That file has changed since.
        assert surefoot.evaluate(run)["episodes"] == 8
        assert surefoot.explain(run).reproduced
    _, after = resumed(run.name, tmp_path, f"env={SLIDER}", "num_timesteps=1280")
    assert int(after.name) == 1280 and "afresh" not in capsys.readouterr().err
