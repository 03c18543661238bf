"""Configs and flags, as the commands and `fit` take them."""

import codecs
import json
import math
import re
import shutil

import jax.monitoring
import numpy as np
import pytest
from commands import ROOT, SLIDER, error_of
from hypothesis import given
from hypothesis import strategies as st

import surefoot
from surefoot import algorithms
from surefoot.algorithms.base import Algorithm
from surefoot.cli import main
from surefoot.upstream import playground

ADAPTIVE = "--config.learning_rate_schedule=ADAPTIVE_KL"
HUGE_BATCH = f"--config.batch_size={2**24} --config.num_minibatches={2**24}"
MANY_ENVS = "--config.num_envs=1e6 --config.batch_size=1e6"


class Resolved(Exception):
    pass


def config_of(call):
    """Stops a command or `fit` once it has its config, before it builds an env."""

    def resolve(*args, **kwargs):
        raise Resolved(plain(*args, **kwargs))

    plain = Algorithm.resolve
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Resolved) as stop:
        patch.setattr(Algorithm, "resolve", resolve)
        call()
    return stop.value.args[0]


def resolved(source, *flags, algorithm="ppo"):
    return config_of(lambda: main([algorithm, "--config", str(source), *flags]))


def fitted(algorithm="ppo", **settings):
    return config_of(lambda: surefoot.fit("BoxDrop", algorithm, out="unused", **settings))


def refusal(source, *flags, capsys, algorithm="ppo"):
    return error_of([algorithm, "--config", source, *flags], capsys)


def test_an_envs_name_brings_playgrounds_tuned_settings():
    config = resolved("Go1JoystickFlatTerrain")
    assert (config.num_envs, config.discounting) == (256, 0.97)
    assert config.network_factory.value_obs_key == "privileged_state"
    assert config.randomization == "episode"
    assert config.impl == ("warp" if jax.default_backend() == "gpu" else "auto")
    assert resolved("CheetahRun").randomization == "off"
    sac = resolved("CheetahRun", algorithm="sac")
    assert (sac.num_timesteps, sac.max_replay_size) == (10_000_000, 4 * 2**20)
    assert sac.network_factory.q_network_layer_norm


def test_a_tuned_budget_is_what_playground_really_spends():
    def last_step(name):
        config = resolved(name)
        update = config.batch_size * config.num_minibatches * config.unroll_length
        assert config.num_timesteps % (update * config.action_repeat) == 0, name
        return config.num_timesteps

    assert (last_step("HumanoidRun"), last_step("WalkerRun")) == (88_473_600, 176_947_200)
    for name in playground.suites():
        assert playground.tuned("ppo", name)["num_timesteps"] <= last_step(name)
    assert resolved("HumanoidRun", "--config.num_timesteps=1e6").num_timesteps == 10**6


def test_every_env_and_every_shipped_config_resolves():
    for name in surefoot.envs.catalogue():
        assert resolved(name).env == name
    for path in (ROOT / "configs").glob("*.py"):
        algorithm = path.stem.rpartition("_")[2]
        xml = ROOT / "examples/quadruped.xml"
        robot = (
            [f"--config.env_overrides.xml={xml}"]
            if path.stem in ("joystick_ppo", "rough_ppo")
            else []
        )
        by_path, by_name = (resolved(x, *robot, algorithm=algorithm) for x in (path, path.stem))
        assert by_path == by_name


def test_overrides_take_their_keys_types():
    config = resolved(
        ROOT / "configs/cartpole_ppo.py",
        *("--config.seed", "3", "--config.num_timesteps=1e6", "--noconfig.stagger"),
        *(
            "--config.keep=level,goal",
            "--config.max_grad_norm=None",
            "--config.log.wandb_project=2024",
        ),
        "--config.network_factory.policy_hidden_layer_sizes=(8, 8)",
        "--config.env_overrides.reward_config.scales.pose=0.5",
    )
    assert (config.seed, config.num_timesteps, config.stagger) == (3, 10**6, False)
    assert (config.keep, config.max_grad_norm) == (("level", "goal"), None)
    assert config.log.wandb_project == "2024"
    assert config.network_factory.policy_hidden_layer_sizes == (8, 8)
    assert config.env_overrides.reward_config.scales.pose == 0.5


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--config CartpoleBalanse", "Did you mean 'CartpoleBalance'"),
        (f"--config {ROOT}/configs/cartpole_pop.py", "cartpole_ppo.py'?"),
        ("--config cartpole_ppo --config.sede=3", "Did you mean 'seed'"),
        ("--config cartpole_ppo --config.max_share=1", "Did you mean 'faults.max_share'"),
        ("--config cartpole_ppo --config.seed=many", "seed must be a whole number"),
        ("--config cartpole_ppo --config.num_envs=0", "num_envs must be"),
        ("--config cartpole_ppo --config.discounting=2", "from 0 to 1"),
        ("--config cartpole_ppo --config.impl=wrap", "Did you mean 'warp'"),
        ("--config cartpole_ppo --config.algorithm=PPO", "Did you mean 'ppo'"),
        ("--config cartpole_sac", "Run `surefoot sac`"),
        ("--config cartpole_ppo --config.num_envs=250", "num_envs=256 or batch_size=125"),
        ("--config cartpole_ppo --config.randomization=once", "has no randomizer"),
        ("--config cartpole_ppo --config.env_overrides.simdt=1", "Did you mean 'sim_dt'"),
        ("--config cartpole_ppo --config.vision --config.impl=jax", "needs Warp"),
        ("--config cartpole_ppo --resum", "Did you mean '--resume'"),
        ("--config cartpole_ppo --coordinator localhost:1", "go together"),
        ("--config missing.py:Env", "There is no file missing.py"),
        (f"--config {SLIDER}s", "Did you mean 'Slider'"),
        (f"--config {SLIDER} --config.env_overrides.defekt=1", "Did you mean 'defect'"),
        (f"--config {SLIDER} --config.bootstrap_on_timeout", 'needs info["time_out"]'),
        (f"--config {SLIDER} --config.augment_pixels", "needs an observation named pixels/"),
        (f"--config {SLIDER} --config.clipping_epsilon=-0.2", "must be 0 or more; got -0.2"),
        (f"--config {SLIDER} --config.learning_rate=inf", "must be finite; got inf"),
        (f"--config {SLIDER} --config.use_distributional_critic", "needs clipping_epsilon_value"),
        (f"--config {SLIDER} --config.learning_rate_schedule_max_lr=1", "=ADAPTIVE_KL, or leave"),
        (f"--config {SLIDER} --config.restore_value_fn=false", "without init_from"),
        (f"--config {SLIDER} --config.restore_params=x", "set init_from"),
        (f"--config {SLIDER} --config.network_factory=x", "is a section"),
        (
            f"--config {SLIDER} --config.network_factory.value_network_kernel_init_kwargs.gain=2",
            "does not take {'gain': 2}",
        ),
        (f"--config {SLIDER} --config.network_factory.init_noise_std=0", "must be above zero"),
        (f"--config {SLIDER} {ADAPTIVE} --config.desired_kl=0", "desired_kl must be above zero"),
        (f"--config {SLIDER} --config.batch_size=1e9 --config.num_envs=768", "at most 16,777,216"),
        (f"--config {SLIDER} {HUGE_BATCH} --config.num_envs=768", "is num_envs=512 or"),
        (f"--config {SLIDER} --config.episode_length=10000000000", "at most 16,777,216"),
        (f"--config {SLIDER} --config.seed={10**400}", "too large"),
        ("--config BoxDrop --config.env_overrides.a=1 --config.env_overrides.a.b=1", "a section"),
        (f"--config BoxDrop --config.env_overrides{'.a' * 2000}=1", "nested more than 64"),
        ("--config BoxDrop --config.network_factory.init_noise_std=2", "does nothing with"),
        ("--config BoxDrop --config.shaping.alive=2", "until shaping.steps is set"),
        (
            "--config BoxDrop --config.shaping.steps=9 --config.num_resets_per_eval=1",
            "shaping over",
        ),
        ("--config BoxDrop --config.keep a b", "--config.keep=a,b"),
        ("", "Give --config"),
    ],
    ids=lambda text: text.replace(str(ROOT), "")[:120],
)
def test_a_mistake_gets_one_line_before_anything_compiles(flags, expected, tmp_path, capsys):
    compiles = []

    def listener(event, *_, **__):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        line = error_of(["ppo", *flags.split(), "--out", tmp_path / "run"], capsys)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert expected in line
    assert not compiles and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (HUGE_BATCH, "limit is the device's memory"),
        (f"--config.faults.history=1e7 {MANY_ENVS}", "Lower num_envs or faults.history"),
        ("--config.network_factory.value_hidden_layer_sizes=1e7,1e7", "Lower the layer sizes"),
        ("--config.env=BoxDrop --config.env_overrides.episode_length=1e10", "env's episode_length"),
        ("--config.init_from=nowhere", "There is no run"),
    ],
)
def test_what_is_refused_once_the_env_is_built_leaves_no_folder(flags, expected, tmp_path, capsys):
    command = ["ppo", "--config", SLIDER, *flags.split(), "--out", tmp_path / "new/run"]
    assert expected in error_of(command, capsys) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flag", "expected"),
    [("max_replay_size=8000", "=8192 or more"), ("num_timesteps=8192", "leaves none of")],
)
def test_a_replay_buffer_that_cannot_fill_is_refused(flag, expected, tmp_path, capsys):
    command = ["sac", "--config", SLIDER, f"--config.{flag}", "--out", tmp_path]
    assert expected in error_of(command, capsys)


@pytest.mark.parametrize("algorithm", ["ppo", "apg", "sac", "fastsac", "shac", "rsl"])
def test_help_shows_every_key_and_its_default_is_within_its_range(algorithm, capsys):
    with pytest.raises(SystemExit):
        main([algorithm, "--help"])
    text, keys = " ".join(capsys.readouterr().out.split()), algorithms.reference(algorithm)
    for key, _, _, meaning in keys:
        assert f"--config.{key}" in text and meaning in text
        assert meaning[0].isupper(), key
    assert "inject.rate (default: 0.0) Plant" in text and "Takes: from 0 to 1" in text
    defaults = {x.key: x.default for x in keys if x.key != "env"}
    cpus = {
        name: x.on_cpu.value for name, x in algorithms.named(algorithm).keys.items() if x.on_cpu
    }
    assert fitted(algorithm, **defaults | cpus) == fitted(algorithm)


@pytest.mark.parametrize(
    ("flags", "listed"),
    [
        ("--config joystick_ppo --help", "randomize.friction (default: (0.6, 1.8))"),
        ("-h --config rough_ppo", "terrain.kinds (default: auto)"),
        ("--help --config.env=Go1Getup", "reward_config.scales.orientation"),
        (f"--config {SLIDER} --help", "dict_obs (default: False)"),
    ],
    ids=range(4),
)
def test_help_lists_the_keys_of_the_configs_env(flags, listed, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["ppo", *flags.split()])
    text = " ".join(capsys.readouterr().out.split())
    assert f"--config.env_overrides.{listed}" in text and "env_overrides.impl" not in text


@given(st.floats() | st.integers(-3, 3))
def test_a_number_means_the_same_typed_or_given_and_is_taken_only_within_its_range(number):
    flag = f"--config.discounting={number}"
    if 0 <= number <= 1:
        assert resolved("BoxDrop", flag).discounting == number
        assert fitted(discounting=number).discounting == number
    else:
        assert main(["ppo", "--config", "BoxDrop", flag]) == 2
        with pytest.raises(surefoot.SurefootError, match="discounting must be"):
            fitted(discounting=number)


@pytest.mark.parametrize("algorithm", ["ppo", "apg", "sac", "fastsac", "shac", "rsl"])
def test_every_number_has_a_range(algorithm):
    keys = algorithms.reference(algorithm)
    numbers = {x.key for x in keys if {"int", "float"} & {*x.type.split()}}
    cases = [(key, -1) for key in numbers - {"entropy_cost", "target_return"}]
    cases += [(key, math.nan) for key in numbers]
    cases += [("reward_scaling", 0), ("tau", 0), ("tau", 2), ("schedule_decay", 9.97)]
    assert len(numbers) > 30
    for key, value in (case for case in cases if case[0] in numbers):
        with pytest.raises(surefoot.SurefootError, match=f"{key} must be"):
            fitted(algorithm, **{key: value})


def test_settings_that_are_probably_not_meant_get_a_warning(tmp_path, capsys):
    resolved("cartpole_ppo", "--config.entropy_cost=-0.01")
    assert "penalizes exploration" in capsys.readouterr().err
    flags = ["--config.env_overrides.episode_length=50", "--config.episode_length=9"]
    main(["ppo", "--config", "BoxDrop", *flags, "--config.augment_pixels", "--out", str(tmp_path)])
    assert "Set episode_length=50 too" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "key", "expected"),
    [
        ("--config.placeholder_meshes BoxDrop", "placeholder_meshes", True),
        ("--config.seed 3 --config.stagger false BoxDrop", "stagger", False),
        ("--config.stagger off BoxDrop", "stagger", False),
        ("BoxDrop --config.env_overrides.noisy --json", "env_overrides.noisy", True),
        ("BoxDrop --config.env_overrides.mode fast", "env_overrides.mode", "fast"),
    ],
)
def test_a_switch_leaves_the_next_word_to_the_command(command, key, expected):
    config = config_of(lambda: main(["check", *command.split()]))
    assert (config.env, config[key]) == ("BoxDrop", expected)


def test_check_refuses_sizes_past_the_limit(capsys):
    assert "--steps must be at most" in error_of(["check", SLIDER, "--steps", 2**25], capsys)


@pytest.mark.parametrize("algorithm", ["ppo", "apg", "sac"])
def test_no_resets_between_evaluations_is_accepted(algorithm):
    config = resolved("BoxDrop", "--config.num_resets_per_eval=0.0", algorithm=algorithm)
    assert config.get("num_resets_per_eval", 0) == 0


def test_a_runs_config_is_strict_json_and_reads_back_the_same(tmp_path):
    odd = [
        "a\n\tb",
        math.inf,
        -math.inf,
        math.nan,
        "caf\udce9",
        "NaN",
        '\\"Infinity',
        "é€😀",
        1e-320,
    ]
    settings = {"env_overrides": {"defect": odd}, "faults": {"bounds": {"obs": np.inf}}}
    settings |= {"num_timesteps": 16, "num_evals": 1, "episode_length": 2}
    run = surefoot.fit(SLIDER, "toy", out=tmp_path, **settings)
    for path in run.glob("*.json"):
        json.loads(path.read_text(), parse_constant=pytest.fail)
    again = resolved(run / "config.json", algorithm="toy")
    assert repr(again.env_overrides.defect) == repr(odd) and again.faults.bounds.obs == math.inf


def test_a_resumed_run_keeps_values_that_a_new_one_may_not_have(tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests/fixtures/run_v1_apg", tmp_path / "run")
    for path in (run / "config.json", *run.glob("checkpoints/*/checkpoint.json")):
        idle = '"use_schedule": false, "schedule_decay": 1.9'
        path.write_text(path.read_text().replace('"schedule_decay": 0.9', idle))
    command = ["apg", "--resume", "--out", str(run), f"--config.env={SLIDER}"]
    assert config_of(lambda: main(command)).schedule_decay == 1.9
    assert "from 0 to 1" in error_of([*command, "--config.schedule_decay=1.8"], capsys)
    assert "does nothing" in error_of([*command, "--config.schedule_decay=0.8"], capsys)


def test_impossible_backends_are_refused(capsys):
    warp = "--config.impl=warp"
    assert "float32 only" in refusal("BoxDrop", warp, "--config.precision=float64", capsys=capsys)
    assert 'Use impl="jax"' in refusal("CartpoleBalance", warp, algorithm="apg", capsys=capsys)


def test_apg_needs_a_multiple_of_the_devices_on_each(monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: 4)
    with pytest.raises(surefoot.SurefootError, match="num_envs=32, or set max_devices_per_host=1"):
        fitted("apg", num_envs=28)
    assert fitted("apg", num_envs=28, max_devices_per_host=1).num_envs == 28


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_json_as_windows_saves_it(encode, tmp_path):
    config = resolved("cartpole_ppo", "--config.assets=Müller")
    text = json.dumps(config.to_dict(), indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_bytes(encode(text))
    assert resolved(tmp_path / "config.json") == config


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"env": "BoxDrop",\n"seed": 1,\n}', r"line \d, is not valid JSON"),
        (r'{"env": "BoxDrop", "init_from": "C:\runs\new"}', "single backslash"),
        ('{"env": "BoxDrop", "seed": 1, "seed": 2}', "'seed' twice"),
        ('{"env": "BoxDrop", "format_version": 99}', "Upgrade Surefoot"),
        ('{"env": "BoxDrop", "algorithm": "apg"}', "surefoot apg"),
        (json.dumps({"env_overrides": dict.fromkeys(range(100_000))}), "more than 50,000 keys"),
        ('{"a":' * 2000 + "1" + "}" * 2000, "nested more than 64"),
        ('{"keep":' + "[" * 200 + "]" * 200 + "}", "nested more than 64"),
        ('{"seed": ' + "9" * 5000 + "}", "thousands of digits"),
    ],
    ids=lambda text: text[:50],
)
def test_broken_json_is_explained(text, expected, tmp_path, capsys):
    (tmp_path / "config.json").write_text(text)
    assert re.search(expected, refusal(tmp_path / "config.json", capsys=capsys))
