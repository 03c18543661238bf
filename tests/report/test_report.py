"""`surefoot report`, on a quadruped that walks and on faults that are planted in it."""

import copy
import functools
import json
import re
import shutil

import jax
import jax.numpy as jnp
import pytest
from commands import ROOT, SLIDER, error_of, train
from legged import QUADRUPED, edited, joystick
from toys import keys

import surefoot
from surefoot.cli import main
from surefoot.policy.remote import Remote
from surefoot.report.assessment import Assessment, Results
from surefoot.report.findings import findings

pytestmark = pytest.mark.slow
WALKING = ROOT / "tests/fixtures/run_v2_walking"
SHORT = ["--episodes=4", "--config.episode_length=150"]
PUCK = f"{ROOT}/tests/pucks.py:Puck"


def reported(run, capsys, *flags):
    capsys.readouterr()
    assert main(["report", str(run), "--json", *map(str, flags)]) == 0
    return json.loads(capsys.readouterr().out)


def by_name(report):
    return {x["name"]: f"{x['text']} {x['fix']}" for x in report["findings"]}


def found_in(report, part, **changes):
    """The findings' names, if that part or its first row were otherwise."""
    results = Results(**{k: copy.deepcopy(x) for k, x in report.items() if k != "findings"})
    target = getattr(results, part)
    (target if isinstance(target, dict) else target[0]).update(changes)
    return [x.name for x in findings(Assessment(results, None, set()))]


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(WALKING, tmp_path / "run")


def test_a_good_policy_gets_no_alarm_and_its_figures_are_plain_mujocos(run, capsys, monkeypatch):
    report = reported(run, capsys, *SHORT)
    assert report["findings"] == [] and list(report["left_out"]) == ["terrain"]
    assert len(report["commands"]) == 21 and report["falls"]["trials"] == 19
    for row in report["commands"]:
        assert row["achieved"] == pytest.approx(row["commanded"], abs=0.15)
    assert report["trained"]["friction"] == [0.6, 1.8] and report["trained"]["latency"] == [0, 1]
    for part, rows in report["robustness"].items():  # Each sweep reaches the physics.
        errors = {x["value"]: x["tracking_error"] for x in rows}
        furthest = min(errors) if part == "friction" else max(errors)
        assert errors[furthest] > 1.2 * errors[1 if part == "friction" else 0], part
    assert report["robustness"]["push"][-1]["fall_rate"] >= 0.5
    for foot in report["feet"]:  # As its clock asks.
        assert foot["frequency"] == pytest.approx(3.6, rel=0.25)
        assert foot["clearance"] == pytest.approx(0.047, rel=0.4)

    page = (run / "report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 3 + 4 + 12
    assert "href" not in page and "<script" not in page and str(run.parent) not in page

    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.report import gaps, in_plain_mujoco

    assert main(["export", str(run)]) == 0
    worst = gaps(report, in_plain_mujoco(run / "policy.onnx", QUADRUPED, report))
    assert max(worst.values()) < 0.15, worst  # These trials are short.

    # The findings that this policy cannot be made to have.
    found = functools.partial(found_in, report)
    assert found("joints", at_stop=0.2) == ["stops"]
    assert found("joints", shake_torque=5) == ["shake"]
    assert found("joints", torque_limit=None) == ["no torque limit"]
    assert found("feet", slip=0.3) == ["slip"] and found("feet", clearance=0.002) == ["clearance"]
    assert found("drift", turn=0.3) == ["drift"] and found("faults", count=1) == ["faults"]
    assert found("falls", count=2) == ["falls"] and found("trained", push=(0, 9)) == ["push"]


def test_weak_motors_and_ice_are_named_and_names_stay_text(run, tmp_path, capsys):
    name = "<b>$x\N{CJK UNIFIED IDEOGRAPH-8DB3}"
    escaped = name.replace("<", "&lt;").replace(">", "&gt;")
    robot = edited(tmp_path, '"-17 17"', '"-4 4"', "front_left_foot", escaped)
    flags = [
        f"--config.env_overrides.xml={robot}",
        "--config.env_overrides.randomize.friction=0.01,0.19",
    ]
    report = reported(run, capsys, *flags, *SHORT, "--out", tmp_path / "other.html")
    found = by_name(report)
    assert "_knee" in found["torque"] and "env_overrides.torque_limit" in found["torque"]
    assert "Feet slip" in found["ice"] and report["friction"] == pytest.approx(0.1, abs=0.01)
    assert report["trained"]["friction"] == [0.6, 1.8]  # And not what was asked for here.
    page = (tmp_path / "other.html").read_text()
    assert escaped in page and name not in page and not (run / "report.html").exists()
    assert page.index("torque limit is reached") < page.index("<img")


def test_a_policy_that_only_stands_and_has_met_no_latency_is_named(tmp_path, capsys):
    command = ["ppo", "--config", "joystick_ppo", "--trial", "--out", str(tmp_path)]
    flags = [f"env_overrides.xml={QUADRUPED}", "wrappers.action_delay=0", "episode_length=10"]
    flags += ["learning_rate=1e-9", "network_factory.mean_kernel_init_kwargs.scale=0"]
    assert main([*command, *(f"--config.{x}" for x in flags)]) == 0
    capsys.readouterr()
    assert main(["report", str(tmp_path), *SHORT]) == 0
    text = capsys.readouterr().out
    assert "to fix" in text and re.search(r"only stands.*\n.*reward_weights.speed", text)
    assert re.search(r"trained with no latency.*\n.*wrappers.action_delay", text)
    assert "It holds" not in text and "does poorly" in text


def test_any_env_with_a_command_gets_the_parts_that_apply(tmp_path, capsys):
    train(tmp_path, "ppo", env=PUCK, impl="warp", num_timesteps=640, num_evals=2)
    short = ["--episodes=2", "--config.episode_length=8"]
    report, on_warp = (reported(tmp_path, capsys, *short, *x) for x in ([], ["--impl=warp"]))
    assert (report["impl"], on_warp["impl"]) == ("c", "warp")
    assert set(report["left_out"]) == {"joints", "feet", "friction", "terrain"}
    assert report["commands"][0].items() >= {"axis": "forward", "commanded": -1}.items()
    pushed, same = (
        [x["tracking_error"] for x in y["robustness"]["push"]] for y in (report, on_warp)
    )
    assert pushed[-1] > 1.2 * pushed[0] and pushed == pytest.approx(same, rel=1e-3)
    assert report["findings"] and "env_overrides" not in str(report["findings"])
    assert "No actuator drives a hinge" in (tmp_path / "report.html").read_text()


@pytest.mark.filterwarnings("ignore:.*Using the recorded")
def test_terrain_is_passed_while_its_steps_are_low(run, capsys):
    terrain = "--config.env_overrides.terrain"
    flags = [f"{terrain}.kinds=stairs_up,flat", f"{terrain}.step_height=0.04"]
    report = reported(run, capsys, *flags, f"{terrain}.tread=0.2", "--episodes=4")
    shares = {x["height"]: x["share"] for x in report["terrain"]}
    assert len(report["terrain"]) == 6 and shares[0.01] >= 0.5 and shares[0.06] == 0
    assert report["trained"]["terrain"] == [0, 0] and report["falls"]["count"] == 0
    assert found_in(report, "trained", terrain=(0, 0.06)) == [*by_name(report), "terrain"]


def test_a_command_holds_through_a_repeated_action():
    env = joystick(impl="c")
    remote, wrapped = Remote(env), surefoot.wrap(env, action_repeat=4, starts="cached")

    def stepped():
        state = remote.applied(wrapped.reset(keys(2)), jnp.full((2, 3), 0.25), jnp.zeros(2))
        return wrapped.step(state, jnp.zeros((2, 12))).info["command"]

    assert (jax.jit(stepped)() == 0.25).all()


def test_a_sweep_of_eval_has_the_tracking_error_and_the_fall_rate(run, capsys):
    command = ["eval", str(run), "--json", *SHORT, "--config.wrappers.push_interval=30"]
    assert main([*command, "--sweep", "wrappers.push_strength=0.01,5"]) == 0
    printed = capsys.readouterr()
    calm, shoved = json.loads(printed.out)["rows"]
    assert (calm["fall_rate"], shoved["fall_rate"]) == (0, 1)
    header, row, _ = printed.err.splitlines()[-3:]
    assert header.endswith("tracking error  fall rate")
    assert row.split()[-2:] == [f"{calm['eval/tracking_error']:.2f}", "0%"]


def test_what_a_report_cannot_do_is_refused_at_once(run, tmp_path, capsys):
    for flag, message in (
        ("--config.wrappers.push_strength=1", "its own pushes"),
        ("--episodes=1000000", "lower --episodes"),
        ("--config.episode_length=2", "Raise episode_length"),
        ("--config.learning_rate=1", "only for training"),
        (f"--out={tmp_path}/missing/report.html", "in a folder of yours"),
        (f"--out={run}/config.json", "an .html file"),
    ):
        assert message in error_of(["report", run, flag], capsys)
    train(tmp_path / "toy", env=SLIDER)
    assert "mj_model" in error_of(["report", tmp_path / "toy"], capsys)
