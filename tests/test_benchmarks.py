"""The benchmarks' plumbing. Their figures are not tested."""

import importlib
import shutil

import pytest
from commands import ROOT

# A stand-in for gpu.py's jobs, which notes how many were ready when it had its turn.
JOB = """
import json, pathlib, sys, time
job, folder = sys.argv[1], pathlib.Path(sys.argv[3])
time.sleep({"slow": 0.7, "late": 60}.get(job, 0))
assert job != "broken"
(folder / f"{job}.ready").touch()
sys.stdin.readline()
row = [job, len(list(folder.glob("*.ready"))), len(list(folder.glob("*.json")))]
(folder / f"{job}.json").write_text(json.dumps([["Title", ["a", "b", "c"], [row]]]))
"""


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return importlib.import_module


def test_every_published_section_has_its_place_and_replaces_only_that(
    benchmark, tmp_path, monkeypatch
):
    harness = benchmark("harness")
    monkeypatch.setattr(harness, "PAGE", page := shutil.copy(harness.PAGE, tmp_path / "page.md"))
    names = ["gpu", *(f"cpu {section}" for section in benchmark("run").PUBLISHED)]
    for text in ("An old table", "A new table"):
        for name in names:
            harness.publish(name, text)
    assert page.read_text().count("A new table") == len(names)
    assert "An old table" not in page.read_text() and "## Learning" in page.read_text()
    with pytest.raises(SystemExit, match="has no <!-- other -->"):
        harness.publish("other", "")


def test_gpu_jobs_take_turns_once_all_are_ready_and_fail_alone(benchmark, tmp_path, monkeypatch):
    gpu = benchmark("gpu")
    (tmp_path / "job.py").write_text(JOB)
    monkeypatch.setattr(gpu, "__file__", str(tmp_path / "job.py"))
    monkeypatch.setattr(gpu, "READY_BY", 6)
    (table,), missing = gpu.supervise(["quick", "broken", "late", "slow"], tmp_path, trial=False)
    assert table.rows == [["quick", 2, 0], ["slow", 2, 1]]
    assert missing == ["`broken` failed.", "`late` ran out of time."]
