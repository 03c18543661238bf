"""Which checkpoint and which settings a command takes, and what it refuses to overwrite."""

import json
import shutil

import numpy as np
import on_disk
import orbax.checkpoint as ocp
import pytest
from commands import RETURN, SLIDER, Fresh, arguments, error_of, log_of, resume, settings, train
from toys import Slider

import surefoot
from surefoot.cli import main
from surefoot.runs import scores

pytestmark = pytest.mark.slow  # These train whole runs.


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train(run := tmp_path_factory.mktemp("choices") / "run", episode_length=40)
    return run


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def line(total, length, faults):
    names = ("eval/episode_reward", "eval/avg_episode_length", "eval/episode_fault")
    return dict(zip(names, (total, length, faults), strict=True))


def test_a_fault_never_wins_best_or_reaches_a_target():
    config = {"episode_length": 20, "target_return": -8}
    lines = [line(-10, 20, 0), line(-3, 4, 1), line(0, 1, 1), line(-7, 11, 0.5), None]
    ranks = scores.ranks([(x, config) for x in lines])
    assert max(ranks) == ranks[0]
    assert not any(scores.reaches_target(x, config) for x in lines)
    assert scores.reaches_target(line(-7, 11, 0), config)  # It reached its goal, and ended.


@pytest.mark.parametrize(
    ("other_return", "other_error", "std", "is_chosen"),
    [
        (90.0, 0.51, 0, True),
        (80.0, 0.51, 40, True),  # That is within the noise of 64 episodes.
        (80.0, 0.51, 4, False),
        (90.0, 0.74, 40, False),  # It walks no better.
    ],
)
def test_noise_does_not_make_a_worse_walker_the_best(other_return, other_error, std, is_chosen):
    def scored(total, error):
        more = {f"{RETURN}_std": std, "eval/tracking_error": error}
        return line(total, 1000, 0) | more, {"num_eval_envs": 64}

    pair = [scored(91.8, 0.76), scored(other_return, other_error)]
    assert scores.best(pair) == is_chosen and scores.best(pair[::-1]) == (not is_chosen)


def test_best_is_among_the_scores_of_the_latest_task(run):
    before = on_disk.header(run)
    longer = f"num_timesteps={2 * before['config']['num_timesteps']}"
    assert main(resume(run, "episode_length=2", longer)) == 0
    best = surefoot.load_policy(run, "best").step
    (score,) = (line[RETURN] for line in log_of(run) if line["step"] == best)
    assert best > before["step"] and score < before["metrics"][RETURN]


@pytest.mark.parametrize("of_a_run", [{}, {"versions": {}}])
def test_a_config_that_is_given_again_changes_only_what_was_edited(of_a_run, tmp_path, capsys):
    path, run = tmp_path / "config.json", tmp_path / "run"
    written = settings(env=SLIDER, seed=1, num_timesteps=640, keep_checkpoints=5) | of_a_run
    command = ["toy", "--config", str(path), "--out", str(run)]
    path.write_text(json.dumps(written))
    assert main([*command, "--config.keep_checkpoints=2"]) == 0
    path.write_text(json.dumps(written | {"num_timesteps": 1280}))
    capsys.readouterr()
    assert main([*command, "--resume"]) == 0
    assert "changed        num_timesteps from 640 to 1280\n" in capsys.readouterr().out
    assert on_disk.header(run)["config"]["keep_checkpoints"] == 2


def test_a_checkpoint_that_is_removed_as_it_is_read_gives_way_to_the_next(run, monkeypatch):
    *_, older, newest = on_disk.folders(run)
    waiting, read = newest.rename(run / "waiting"), ocp.Checkpointer.restore

    def replaced_meanwhile(*args):
        if waiting.exists():
            waiting.rename(newest)
            shutil.rmtree(older)
        return read(*args)

    monkeypatch.setattr(ocp.Checkpointer, "restore", replaced_meanwhile)
    assert surefoot.load_policy(run).step == int(newest.name)


def test_an_export_overwrites_only_an_export(run, capsys):
    log = log_of(run)
    for name in ("metrics.jsonl", "curves.png"):
        assert ".onnx" in error_of(["export", run, "--out", run / name], capsys)
    assert log_of(run) == log
    for _ in range(2):
        assert main(["export", str(run), "--out", str(run / "policy.bin")]) == 0


def test_a_large_seed_is_not_a_small_one(tmp_path):
    assert main(arguments(tmp_path, seed=f"0,{2**31},{2**32}", num_evals=1)) == 0
    weights = [on_disk.arrays(run) for run in tmp_path.glob("seed*")]
    assert len({b"".join(x.tobytes() for x in each.values()) for each in weights}) == 3


def test_values_are_taken_as_people_write_them(tmp_path):
    class Keeping(Slider):
        def reset(self, rng):
            return super().reset(rng).replace(info={"a": 0, "b": 0})

    given = settings(keep="a,b", num_evals=np.int64(1), deterministic_eval="no")
    noise = {"observation_noise": np.array([0.5])}
    config = on_disk.header(surefoot.fit(Keeping(), "toy", out=tmp_path, wrappers=noise, **given))[
        "config"
    ]
    assert (config["keep"], config["deterministic_eval"]) == (["a", "b"], False)
    assert config["wrappers"]["observation_noise"] == {"[:]": [0.5]}


@pytest.mark.parametrize(
    ("name", "text", "flags", "message"),
    [
        ("c.json", '{"faults.records": 1, "faults": {"records": 2}}', [], "'faults.records' twice"),
        ("c.json", '{"env": "BoxDrop", "init_from": ""}', [], "init_from is empty"),
        ("c.yaml", "env: BoxDrop", [], "JSON"),
        ("c.json", "{}", ["--config.layers", "64", "64"], "--config.layers=64,64"),
        ("c.json", "{}", ["--out="], "the path is empty"),
    ],
)
def test_a_mistake_is_named(name, text, flags, message, tmp_path, capsys):
    (tmp_path / name).write_text(text)
    assert message in error_of(["ppo", "--config", tmp_path / name, *flags], capsys)


def test_the_trainers_are_listed_and_a_flag_shows_the_traceback(capsys):
    assert "ppo, apg, sac" in error_of(["train"], capsys)
    assert main(["eval", "nowhere", "--traceback"]) == 2
    assert "checkpoints.py" in capsys.readouterr().err


def test_an_error_that_mentions_a_file_is_shown_as_it_is():
    class Picky(type(surefoot.envs.load("Go1Gait"))):
        def __init__(self):
            raise ValueError("unknown gait profile")

    with pytest.raises(surefoot.SurefootError, match=r"ValueError: unknown gait profile$"):
        surefoot.envs.load(Picky, assets=".")


WITHOUT_A_CPU = """
import jax
from jax._src import xla_bridge
from jax.extend.backend import register_backend_factory
register_backend_factory("other", xla_bridge.make_cpu_client)
jax.config.update("jax_platforms", "other")
assert "cpu" not in xla_bridge.backends()
from surefoot.upstream import xla
xla.keep_cpu_backend()
jax.jit(lambda x: jax.debug.print("heard {}", x))(1)
jax.effects_barrier()
"""


def test_the_host_can_be_called_when_jax_platforms_leaves_out_the_cpu():
    assert "heard 1" in Fresh([], program=("-c", WITHOUT_A_CPU)).finish()
