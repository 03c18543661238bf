"""Several seeds in one command, and their plots."""

import json
import shutil

import jax
import numpy as np
import pytest
from commands import (
    LEVELS,
    RETURN,
    arguments,
    error_of,
    log_of,
    resume,
    stop_after,
    train,
    without_times,
)
from matplotlib.figure import Figure
from toys import assert_same

from surefoot.cli import main
from surefoot.runs import checkpoints

pytestmark = pytest.mark.slow  # These train whole runs.

FAULTY = {"faults__inject__rate": 0.1, "faults__inject__source": "obs", "faults__records": 2}
FAULTY |= {"faults__inject__within": 5, "faults__max_share": 1}


@pytest.fixture
def figures(monkeypatch):
    def savefig(figure, *args, save=Figure.savefig, **kwargs):
        drawn.append(figure)
        save(figure, *args, **kwargs)

    drawn = []
    monkeypatch.setattr(Figure, "savefig", savefig)
    return drawn


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    assert main(arguments(folder, env=LEVELS, seed="0,1,5")) == 0
    return folder


@pytest.mark.parametrize(
    "algorithm", ["toy", *(pytest.param(x, marks=pytest.mark.slow) for x in ("ppo", "sac", "apg"))]
)
def test_a_later_seed_compiles_nothing_large_and_equals_a_run_of_its_own(algorithm, tmp_path):
    def note(event, _start, _end, fun_name=""):
        if event.endswith("backend_compile_duration") and (tmp_path / "seed1/config.json").exists():
            compiled.append(fun_name)

    compiled, short = [], {"policy_updates": 4} if algorithm == "apg" else {"num_timesteps": 1280}
    jax.monitoring.register_event_time_span_listener(note)
    try:
        assert main(arguments(tmp_path, algorithm, seed="0,1", **FAULTY, **short)) == 0
        shared, compiled = compiled, []
        alone = train(tmp_path / "alone", algorithm, seed=1, **FAULTY, **short)
    finally:
        jax.monitoring.unregister_event_time_span_listener(note)
    large = {x for x in compiled if any(y in x for y in ("epoch", "evaluate", "prefill"))}
    assert large and not large & set(shared)
    first, second = (without_times(log_of(tmp_path / f"seed{seed}")) for seed in (0, 1))
    assert first != second == without_times(alone) and second[-1]["training/faults"] > 2
    assert_same(*(checkpoints.find(tmp_path / x).arrays() for x in ("seed1", "alone")))
    assert [len(list(tmp_path.glob(f"seed{x}/faults/*.npz"))) for x in (0, 1)] == [2, 2]


def test_a_signal_stops_the_rest_and_a_resume_finds_them(seeds, tmp_path):
    stop_after(1, arguments(tmp_path, env=LEVELS, seed="0,1,5"))
    assert not list((tmp_path / "seed1").iterdir())
    assert main(resume(tmp_path)) == 0
    for name in ("seed0", "seed1", "seed5"):
        assert log_of(tmp_path / name)[-1][RETURN] == log_of(seeds / name)[-1][RETURN]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": "1,1"}, "twice"),
        ({"seed": "0,-1"}, "0 or more"),
        ({"seed": "[]"}, "from 1 to"),
        ({"seed": "0,1", "env_overrides__wrong": 1}, "no argument"),
    ],
)
def test_bad_input_leaves_no_folder(options, message, tmp_path, capsys):
    assert message in error_of(arguments(tmp_path / "a/b", **options), capsys)
    assert not list(tmp_path.iterdir())


def test_a_folder_of_seeds_is_not_taken_for_one_run(seeds, capsys):
    assert "--resume" in error_of(arguments(seeds, env=LEVELS), capsys)
    assert "Name one" in error_of(["explain", seeds], capsys)
    assert main(resume(seeds, "seed=1")) == 0
    assert "leaves out 0, 5" in capsys.readouterr().err


def test_a_folder_of_seeds_is_evaluated_seed_by_seed(seeds, tmp_path, capsys):
    def printed(run, *flags):
        capsys.readouterr()
        assert main(["eval", str(run), "--episodes=4", *flags]) == 0
        return capsys.readouterr().out

    (folder := shutil.copytree(seeds, tmp_path / "runs")).joinpath("seed7").mkdir()
    found = json.loads(printed(folder, "--json"))
    returns = {row["value"]: row["return_mean"] for row in found["rows"]}
    assert list(returns) == [0, 1, 5] and len(set(returns.values())) == 3
    assert returns[5] == json.loads(printed(folder / "seed5", "--json"))["return_mean"]
    mean = np.mean(list(returns.values()))
    assert found["mean"]["return_mean"] == pytest.approx(mean)
    first, *_, last = printed(folder).splitlines()
    assert "seed7 has no checkpoint" in first and last.split()[:2] == ["mean", f"{mean:.1f}"]


def test_seeds_with_other_settings_are_plotted_apart(seeds, figures, tmp_path):
    config = shutil.copytree(seeds, tmp_path / "runs") / "seed5/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"episode_length": 3}))
    assert main(["plot", str(tmp_path / "runs"), "--out", str(tmp_path / "plot.png")]) == 0
    both, alone = (text.get_text() for text in figures[-1].legends[0].texts)
    assert both.endswith("of 2 seeds") and alone.endswith("seed5")


def test_existing_runs_are_not_overwritten_or_mistaken(seeds, capsys):
    assert "seed5 already holds a run" in error_of(arguments(seeds, seed="4,5"), capsys)
    assert "holds a single run" in error_of(arguments(seeds / "seed0", seed="4,5"), capsys)
    assert "Name one, such as" in error_of(["eval", seeds, "--video"], capsys)
    assert not (seeds / "seed4").exists()


@pytest.mark.parametrize("pattern", ["", "seed*"])
def test_the_plot_has_the_mean_the_range_and_the_reward_terms(pattern, seeds, figures, tmp_path):
    runs = sorted(seeds.glob(pattern)) if pattern else [seeds]
    assert main(["plot", *map(str, runs), "--out", str(tmp_path / "plot.png")]) == 0
    returns = np.array([[x[RETURN] for x in log_of(run)] for run in seeds.glob("seed*")])
    axes = figures[0].axes
    np.testing.assert_allclose(axes[0].lines[-1].get_ydata(), returns.mean(axis=0))
    band = set(axes[0].collections[0].get_paths()[0].vertices[:, 1])
    assert band == {*returns.min(axis=0), *returns.max(axis=0)}
    assert [x.get_title() for x in axes[4:]] == ["reward/effort"]


def test_any_metric_is_plotted_by_name(seeds, figures, tmp_path, capsys):
    command = ["plot", str(seeds / "seed0"), "--out", str(tmp_path / "plot.png"), "--metric"]
    assert main([*command, "level_per_step", "--metric", "episode/sum_*"]) == 0
    level, training = figures[0].axes
    assert level.get_title() == "eval/episode_level_per_step"
    finer = [x["episode/sum_reward"] for x in log_of(seeds / "seed0", "episodes.jsonl")]
    assert training.lines[0].get_ydata().tolist() == finer
    assert "level_per_step" in error_of([*command, "levl_per_step"], capsys)


def test_the_mean_ends_with_the_shortest_seed(figures, tmp_path):
    for seed, steps in enumerate([(0, 10), (0, 20, 40)]):
        (run := tmp_path / f"seed{seed}").mkdir()
        lines = (json.dumps({"step": step, RETURN: step + 100 * seed}) for step in steps)
        (run / "metrics.jsonl").write_text("\n".join(lines))
    assert main(["plot", str(tmp_path), "--out", str(tmp_path / "plot.png")]) == 0
    _, longer, mean = figures[0].axes[0].lines
    assert mean.get_xydata().tolist() == [[0, 50], [10, 60]]
    assert longer.get_xdata().tolist() == [10, 20, 40]
