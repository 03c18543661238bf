import codecs
import json

import jax.monitoring
import pytest
from commands import ROOT, SLIDER, error_of
from hypothesis import given
from hypothesis import strategies as st

import surefoot
from surefoot import algorithms
from surefoot.cli import main
from surefoot.config.sources import Text, read_source, split_overrides


def resolved(source, *flags, algorithm="ppo"):
    return algorithms.named(algorithm).resolve(
        read_source(str(source)) | split_overrides(list(flags))[0]
    )


def test_an_envs_name_brings_playgrounds_tuned_settings():
    config = resolved("Go1JoystickFlatTerrain")
    assert (config.num_envs, config.discounting) == (8192, 0.97)
    assert config.network_factory.value_obs_key == "privileged_state"
    assert config.randomization == "episode"
    assert config.impl == ("warp" if jax.default_backend() == "gpu" else "jax")
    assert resolved("CheetahRun").randomization == "off"
    sac = resolved("CheetahRun", algorithm="sac")
    assert (sac.num_timesteps, sac.max_replay_size) == (10_000_000, 4 * 2**20)
    assert sac.network_factory.q_network_layer_norm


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
        ("--config cartpole_ppo --config.env_overrides.vision=true", "not supported"),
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
        ("", "Give --config"),
    ],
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
    ],
)
def test_broken_json_is_explained(text, expected, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(surefoot.SurefootError, match=expected):
        resolved(tmp_path / "config.json")
