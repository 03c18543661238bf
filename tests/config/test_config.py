import codecs
import json
import math

import jax.monitoring
import pytest
from commands import ROOT, SLIDER, error_of
from hypothesis import example, given
from hypothesis import strategies as st
from toys import Slider

import surefoot
from surefoot import algorithms
from surefoot.cli import main
from surefoot.config.resolution import settle_from_env
from surefoot.config.sources import Text, read_source, split_overrides
from surefoot.core.nested import flatten
from surefoot.runs import run_folder
from surefoot.train.schedule import Schedule
from surefoot.upstream import playground

ADAPTIVE = "--config.learning_rate_schedule=ADAPTIVE_KL"
HUGE_BATCH = f"--config.batch_size={2**24} --config.num_minibatches={2**24}"
MANY_ENVS = "--config.num_envs=1e6 --config.batch_size=1e6"


def resolved(source, *flags, algorithm="ppo"):
    return algorithms.named(algorithm).resolve(
        read_source(str(source)) | split_overrides(list(flags))[0]
    )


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
        return Schedule(algorithms.named("ppo").budget(config), config.num_evals).last_step

    assert (last_step("HumanoidRun"), last_step("WalkerRun")) == (88_473_600, 176_947_200)
    for name in playground.suites():
        tuned = playground.tuned("ppo", name)
        assert tuned["num_timesteps"] <= resolved(name).num_timesteps
        assert last_step(name) == pytest.approx(resolved(name).num_timesteps, rel=0.01), name
    assert resolved("HumanoidRun", "--config.num_timesteps=1e6").num_timesteps == 10**6


def test_every_env_and_every_shipped_config_resolves():
    for name in surefoot.envs.catalogue():
        assert resolved(name).env == name
    for path in (ROOT / "configs").glob("*.py"):
        algorithm = path.stem.rpartition("_")[2]
        assert resolved(path, algorithm=algorithm) == resolved(path.stem, algorithm=algorithm)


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
        (f"--config {SLIDER} --config.learning_rate=inf", "must be above zero; got inf"),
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


@pytest.mark.parametrize("algorithm", ["ppo", "apg", "sac"])
def test_help_shows_every_key_and_its_default_is_within_its_range(algorithm, capsys):
    with pytest.raises(SystemExit):
        main([algorithm, "--help"])
    text = " ".join(capsys.readouterr().out.split())
    for name, key in algorithms.named(algorithm).schema.keys.items():
        assert f"--config.{name}" in text and key.help in text
        assert key.default == {} or key.checked(name, key.default) == key.default
    assert (
        "--config.faults.inject.rate (default: 0.0) Plant" in text and "Takes: from 0 to 1" in text
    )


@given(st.floats() | st.integers(-3, 3))
def test_a_number_means_the_same_typed_or_given_and_is_taken_only_within_its_range(number):
    key = algorithms.named("ppo").schema.keys["discounting"]
    for value in (number, Text(number)):
        if 0 <= number <= 1:
            assert key.checked("discounting", value) == number
        else:
            with pytest.raises(surefoot.SurefootError, match="discounting must be"):
                key.checked("discounting", value)


@pytest.mark.parametrize("algorithm", ["ppo", "apg", "sac"])
def test_every_number_has_a_range(algorithm):
    def takes(name, value):
        try:
            keys[name].checked(name, value)
        except surefoot.SurefootError as error:
            assert name in str(error)
            return False
        return True

    keys = algorithms.named(algorithm).schema.keys
    numbers = [name for name in keys if takes(name, 1.0) or takes(name, 0.5)]
    numbers = [name for name in numbers if not isinstance(keys[name].default, bool | dict)]
    assert {name for name in numbers if takes(name, -1)} <= {"entropy_cost", "target_return"}
    assert len(numbers) > 30 and not any(takes(name, math.nan) for name in numbers)
    for name, value in (("reward_scaling", 0), ("tau", 0), ("tau", 2), ("schedule_decay", 9.97)):
        assert name not in keys or not takes(name, value)


def test_settings_that_are_probably_not_meant_get_a_warning():
    with pytest.warns(surefoot.SurefootWarning, match="penalizes exploration"):
        resolved("cartpole_ppo", "--config.entropy_cost=-0.01")
    config = resolved("cartpole_ppo", "--config.env_overrides.episode_length=50")
    with pytest.warns(surefoot.SurefootWarning, match="Set episode_length=50 too"):
        settle_from_env(config, Slider())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--config.placeholder_meshes Go1Getup", {"placeholder_meshes": True}),
        ("--config.seed 3 --config.stagger false Go1Getup", {"seed": "3", "stagger": "false"}),
        ("--config.env_overrides.noisy Go1Getup --json", {"env_overrides.noisy": True}),
        ("Go1Getup --config.env_overrides.mode fast", {"env_overrides.mode": "fast"}),
    ],
)
def test_a_switch_leaves_the_next_word_to_the_command(command, expected, monkeypatch):
    seen = []
    monkeypatch.setattr("surefoot.cli.actions.check", seen.append)
    assert main(["check", *command.split()]) == 0
    assert (seen[0].env, seen[0].overrides) == ("Go1Getup", expected)


@pytest.mark.parametrize("algorithm", ["ppo", "apg", "sac"])
def test_no_resets_between_evaluations_is_accepted(algorithm):
    config = resolved("BoxDrop", "--config.num_resets_per_eval=0.0", algorithm=algorithm)
    assert config.get("num_resets_per_eval", 0) == 0


@pytest.mark.filterwarnings("ignore:.*single backslash")
@given(st.text() | st.floats() | st.lists(st.floats() | st.sampled_from(["NaN", '\\"Infinity'])))
@example("a\n\tb")
@example([math.inf, -math.inf, math.nan, "caf\udce9"])
def test_a_runs_config_is_strict_json_and_reads_back_the_same(tmp_path_factory, value):
    folder = tmp_path_factory.getbasetemp()
    given = {"env": SLIDER, "env_overrides.defect": value, "faults.bounds.obs": math.inf}
    config = algorithms.named("ppo").resolve(given)
    run_folder.write_config(folder, config.to_dict(), {"defect": value})
    for name in ("config.json", "env_config.json"):
        json.loads((folder / name).read_text(), parse_constant=pytest.fail)
    again = resolved(folder / "config.json")
    assert repr(sorted(flatten(again).items())) == repr(sorted(flatten(config).items()))


def test_a_backslash_in_an_override_that_looks_like_a_path_gets_a_warning(tmp_path):
    (tmp_path / "a.json").write_text(r'{"env": "BoxDrop", "env_overrides": {"x": "a\robot.xml"}}')
    with pytest.warns(surefoot.SurefootWarning, match="single backslash"):
        resolved(tmp_path / "a.json")


def test_an_idle_key_that_released_configs_may_set_only_warns():
    with pytest.warns(surefoot.SurefootWarning, match="schedule_decay does nothing"):
        config = resolved("cartpole_apg", "--noconfig.use_schedule", algorithm="apg")
    assert not config.use_schedule


def test_impossible_backends_are_refused():
    with pytest.raises(surefoot.SurefootError, match="float32 only"):
        resolved("cartpole_ppo", "--config.impl=warp", "--config.precision=float64")
    with pytest.raises(surefoot.SurefootError, match='Use impl="jax"'):
        resolved("CartpoleBalance", "--config.impl=warp", algorithm="apg")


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
def test_broken_json_is_explained(text, expected, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(surefoot.SurefootError, match=expected):
        resolved(tmp_path / "config.json")
