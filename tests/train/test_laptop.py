"""Training with no GPU: the backend, the sizes, the shaped reward and the tracking error."""

import json
import re
import shutil
from types import SimpleNamespace

import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from commands import (
    RETURN,
    ROOT,
    Fresh,
    arguments,
    error_of,
    first_lines,
    log_of,
    resume,
    settings,
    whole_state,
)
from legged import edited
from pucks import Puck
from toys import assert_same, rollout

import surefoot
from surefoot import algorithms
from surefoot.cli import main
from surefoot.runs import checkpoints
from surefoot.wrappers.sim_to_real import base_of
from surefoot.wrappers.velocity_tracking import ShapeReward, velocity_reader

PUCK, GO1 = f"{ROOT}/tests/pucks.py:Puck", "Go1JoystickFlatTerrain"
ERROR = "eval/tracking_error"


@pytest.mark.parametrize(
    ("algorithm", "given", "expected", "reason"),
    [
        ("ppo", {"env": PUCK}, "c", None),
        ("sac", {"env": PUCK, "env_overrides.solver": "PGS"}, "c", None),
        ("ppo", {"env": PUCK, "impl": "jax"}, "jax", None),
        ("apg", {"env": PUCK}, "jax", None),
        ("ppo", {"env": PUCK, "env_overrides.reads_contacts": True}, "jax", "such as contacts"),
        ("ppo", {"env": "CartpoleBalance"}, "jax", "this small"),
    ],
)
def test_the_default_backend(algorithm, given, expected, reason, tmp_path, capsys):
    shown = first_lines(arguments(tmp_path, algorithm, **given), capsys)
    assert f"({expected}, " in shown.splitlines()[0]
    assert re.search(f"not in C .*{reason}", shown) if reason else "not in C" not in shown


def test_playgrounds_sizes_give_way_to_a_cpus_unless_one_is_set():
    def sizes(**given):
        config = algorithms.named("ppo").resolve({"env": GO1} | given)
        return config.num_envs, config.batch_size * config.num_minibatches

    assert (sizes(), sizes(num_envs=4096)) == ((256, 256), (4096, 8192))


def test_the_shaped_reward_fades_into_the_envs_own_across_episodes():
    env = surefoot.wrap(ShapeReward(Puck(), 8, 2.0, 4, 3.0), 3, impl="c")
    _, states = rollout(env, jnp.zeros((10, 2, 2)))
    near = states.metrics["reward/near"]
    speed = np.array([3, 3, 3, 1.5, 0, 0, 0, 0, 0, 0])[:, None] * (1.5 - (0.01 - near))
    shaped = 0.02 * (near + 2 + speed)
    weights = np.array([1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0, 0])[:, None]
    np.testing.assert_allclose(states.reward, weights * shaped, atol=1e-6)


@pytest.mark.slow
def test_shaping_teaches_what_the_clipped_reward_does_not_and_is_never_scored(tmp_path, capsys):
    options = {"env": PUCK, "shaping__steps": 10**6, "reward_scaling": 50, "seed": "0,1"}
    assert main(arguments(tmp_path, "ppo", **options)) == 0
    assert re.search(r"\(c, .*, C MuJoCo on \d+ thread", capsys.readouterr().out)
    for log in (log_of(tmp_path / f"seed{seed}") for seed in (0, 1)):
        assert log[-1][ERROR] < 0.5 < 0.8 < log[0][ERROR]
        assert log[-1][RETURN] <= 10 * 0.02 * 0.01 < log[-1]["episode/sum_reward"]

    run = tmp_path / "seed0"
    scores = []
    for impl in ([], ["--impl=jax"]):
        assert main(["eval", str(run), "--json", *impl]) == 0
        scores.append(json.loads(capsys.readouterr().out))
    assert [x["impl"] for x in scores] == ["c", "jax"]
    assert scores[0][ERROR] == pytest.approx(scores[1][ERROR], abs=1e-3)

    # Envs that start afresh take the fade up where it was.
    assert main(resume(run, "num_timesteps=13120", "num_envs=16", algorithm="ppo")) == 0
    last = checkpoints.find(run)
    assert (last.rollout_state().arrays_of(0)["envs/info/shaped_steps"] == last.step // 16).all()


@pytest.mark.slow
def test_an_env_object_trains_in_c_and_stays_there(tmp_path):
    surefoot.fit(Puck(), "sac", out=tmp_path, impl="c", **settings("sac", num_timesteps=320))
    surefoot.fit(Puck(), "sac", out=tmp_path, resume=True, num_timesteps=640)
    last = checkpoints.find(tmp_path)
    assert last.step >= 640 and last.header.config["impl"] == "c"


@pytest.mark.slow
@pytest.mark.extended
def test_a_run_resumes_bit_for_bit_on_another_number_of_cores(tmp_path):
    """XLA takes NPROC for the machine's cores. Only large sums are split over them."""
    sizes = {"num_envs": 256, "batch_size": 256, "num_minibatches": 1, "unroll_length": 10}
    sizes |= {"network_factory.policy_hidden_layer_sizes": "128,", "num_evals": 1}
    first, runs = tmp_path / "first", {cores: tmp_path / cores for cores in ("1", "4")}
    Fresh(arguments(first, "ppo", PUCK, num_timesteps=2560, **sizes), NPROC="4").finish()
    for cores, run in runs.items():
        shutil.copytree(first, run)
        Fresh(resume(run, "num_timesteps=5120", algorithm="ppo"), NPROC=cores).finish()
    assert checkpoints.find(runs["1"]).step == 5120
    assert_same(*map(whole_state, runs.values()))


@pytest.mark.parametrize(
    ("algorithm", "given", "message"),
    [
        ("ppo", {"shaping__steps": 9}, "needs a joystick env"),
        ("ppo", {"shaping__alive": 1}, "until shaping.steps is set"),
        ("ppo", {"shaping__steps": 9, "num_resets_per_eval": 1}, "start the shaping over"),
        ("shac", {"env": PUCK, "impl": "c"}, "C MuJoCo has none"),
    ],
)
def test_refusals(algorithm, given, message, tmp_path, capsys):
    assert message in error_of(arguments(tmp_path, algorithm, **given), capsys)


def test_a_loose_ball_before_the_robot_is_neither_tracked_nor_pushed(tmp_path):
    ball = '<worldbody><body pos="9 9 .1"><freejoint/><geom size=".1"/></body>'
    path = edited(tmp_path, "<worldbody>", ball, 'qpos="', 'qpos="9 9 .1 1 0 0 0 ')
    env = SimpleNamespace(mj_model=mujoco.MjModel.from_xml_path(str(path)))
    data = SimpleNamespace(qpos=env.mj_model.qpos0, qvel=np.arange(24.0))
    assert base_of(env, env.mj_model) == env.mj_model.body("trunk").id
    np.testing.assert_allclose(velocity_reader(env)(data), [6, 7])
